"""Results under vLLM's names, and how each is read from the app's reply."""

import base64
from array import array
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

from rayloom.params import LoRARequest

Reply = dict[str, Any]
_Output = TypeVar("_Output")


@dataclass(slots=True)
class Logprob:
    logprob: float
    # The likeliest token has rank 1.
    rank: int | None = None
    decoded_token: str | None = None


def _logprobs(places: list[Reply | None] | None) -> Any:
    if places is None:
        return None
    return [
        place and {int(token): Logprob(**one) for token, one in place.items()} for place in places
    ]


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    # These two are None unless `logprobs` was asked for.
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None
    # In a chat, these are taken out of the text. Calls have OpenAI's shape.
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None

    @classmethod
    def read(cls, choice: Reply, adapter: LoRARequest | None, with_text: bool = True) -> Self:
        message = choice.get("message") or choice.get("delta") or {}
        token_ids, logprobs = choice["token_ids"], _logprobs(choice.get("logprobs_by_id"))
        total = None
        if logprobs is not None:
            total = sum(place[one].logprob for one, place in zip(token_ids, logprobs, strict=False))
        return cls(
            choice["index"],
            (choice.get("text") or message.get("content") or "") if with_text else "",
            token_ids,
            total,
            logprobs,
            choice["finish_reason"],
            choice["stop_reason"],
            adapter,
            message.get("reasoning", ""),
            message.get("tool_calls", []),
        )

    def followed_by(self, new: Self) -> Self:
        calls = self.tool_calls.copy()
        for call in new.tool_calls:
            if (at := call["index"]) == len(calls):
                calls.append(call)
                continue
            function = calls[at]["function"]
            arguments = function["arguments"] + call["function"]["arguments"]
            calls[at] = calls[at] | {"function": function | {"arguments": arguments}}
        whole = replace(
            new,
            text=self.text + new.text,
            token_ids=self.token_ids + new.token_ids,
            reasoning=self.reasoning + new.reasoning,
            tool_calls=calls,
        )
        if self.logprobs is not None:
            whole.logprobs = self.logprobs + (new.logprobs or [])
            whole.cumulative_logprob = (self.cumulative_logprob or 0) + (
                new.cumulative_logprob or 0
            )
        return whole


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    # It is None for a prompt of token ids. A chat's is what its template has made of it.
    prompt: str | None
    prompt_token_ids: list[int]
    # Nothing comes before the first token, so its place has None.
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    lora_request: LoRARequest | None = None
    num_cached_tokens: int | None = None

    @classmethod
    def read(
        cls, reply: Reply, text: str | None, adapter: LoRARequest | None, with_text: bool
    ) -> Self:
        """`reply` may be an event of a stream, and then only the first has the prompt."""
        # A chat has its prompt at the top, and a completion in each choice.
        prompt = reply if "prompt_token_ids" in reply else reply["choices"][0]
        return cls(
            reply["id"],
            prompt.get("prompt_text", text),
            prompt.get("prompt_token_ids", []),
            _logprobs(prompt.get("prompt_logprobs")),
            [CompletionOutput.read(one, adapter, with_text) for one in reply["choices"]],
            lora_request=adapter,
            num_cached_tokens=cached_tokens(reply),
        )


def cached_tokens(reply: Reply) -> int | None:
    details = (reply.get("usage") or {}).get("prompt_tokens_details")
    return details and details["cached_tokens"]


@dataclass(slots=True)
class BeamSearchSequence:
    # As in vLLM, these two begin with the prompt.
    tokens: list[int]
    text: str
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    finish_reason: str | None
    stop_reason: int | str | None
    lora_request: LoRARequest | None
    # The beams are sorted by this, which has the length penalty in it.
    score: float
    # These are the ids of the catalogue's items that the beam spells, if the items have any.
    item_ids: list[int | str] | None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]

    @classmethod
    def read(cls, reply: Reply, text: str | None, adapter: LoRARequest | None) -> Self:
        def sequence(choice: Reply) -> BeamSearchSequence:
            beam = CompletionOutput.read(choice, adapter)
            return BeamSearchSequence(
                choice["prompt_token_ids"] + beam.token_ids,
                (choice["prompt_text"] if text is None else text) + beam.text,
                beam.logprobs or [],
                beam.cumulative_logprob or 0.0,
                beam.finish_reason,
                beam.stop_reason,
                adapter,
                choice["score"],
                choice.get("item_ids"),
            )

        return cls(list(map(sequence, reply["choices"])))


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    @classmethod
    def read(cls, entry: Reply) -> Self:
        return cls(array("f", base64.b64decode(entry["embedding"])).tolist())


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]
    label: str

    @property
    def num_classes(self) -> int:
        return len(self.probs)

    @classmethod
    def read(cls, entry: Reply) -> Self:
        return cls(entry["probs"], entry["label"])


@dataclass(slots=True)
class ScoringOutput:
    score: float

    @classmethod
    def read(cls, entry: Reply) -> Self:
        return cls(entry["score"])


@dataclass(slots=True)
class PoolingRequestOutput(Generic[_Output]):
    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    finished: bool = True
