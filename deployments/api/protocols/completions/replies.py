"""Deltas as OpenAI's reply bodies and stream events."""

import secrets
import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from deployments.api.errors import OPENAI_ERRORS
from deployments.api.protocols.tools import freeform_input
from deployments.api.replies import logprobs
from deployments.api.replies.reply import (
    TEXT_BYTES_PER_TOKEN,
    LongList,
    Reply,
    ReplyContext,
    ReplySize,
    json_pieces,
    score_bytes,
)
from postprocess.messages import (
    CallDelta,
    Delta,
    EventTemplate,
    PackedLogprobs,
    PromptReport,
    Update,
)
from preprocess.errors import RequestError
from preprocess.job import Job

# About what each of these takes in JSON.
_CHOICE_BYTES, _TOKEN_ID_BYTES = 200, 7
_DONE = b"data: [DONE]\n\n"
# More would keep the event loop from other requests for over a millisecond.
_MOST_TEMPLATES = 64
_BEAMS_AT_ONCE = 64
_NO_REPORT = PromptReport(0, "", [])


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyOptions:
    """A body itself may be megabytes of small objects, and is dropped once its job is built."""

    stream: bool
    include_usage: bool
    continuous_usage_stats: bool
    return_token_ids: bool
    return_tokens_as_token_ids: bool
    return_prompt_text: bool
    logprobs_by_id: bool
    echo: bool
    wants_no_output: bool
    # How many to give with each token of the output, and of the prompt. None for no scores.
    alternatives: int | None
    prompt_alternatives: int | None
    # The rest is a chat's alone.
    include_reasoning: bool = False
    parallel_tool_calls: bool = False
    # Whether the request itself has chosen the tool to call.
    names_a_tool: bool = False
    # The names of the tools whose input is text.
    custom_tools: frozenset[str] = frozenset()

    def size(self, job: Job, limit: int, prompt_copies: int) -> ReplySize:
        """`prompt_copies` is how often the reply has a prompt's ids and scores."""
        first = job.prompts[0]
        tokens = prompt_copies * sum(len(prompt.token_ids) for prompt in job.prompts)
        id_bytes = _TOKEN_ID_BYTES * self.return_token_ids
        per_prompt_token = id_bytes + score_bytes(first.sampling.prompt_logprobs)
        per_prompt_token += TEXT_BYTES_PER_TOKEN * self.return_prompt_text
        per_choice = sum(_CHOICE_BYTES + len(orjson.dumps(one.echo)) for one in job.prompts)
        alternatives = first.search.alternatives if first.search else first.sampling.logprobs
        scores = 0 if self.alternatives is None else score_bytes(alternatives)
        per_output_token = 0 if self.stream else TEXT_BYTES_PER_TOKEN + id_bytes + scores
        without_output = job.n * per_choice + tokens * per_prompt_token
        last_resort = "use stream" if without_output <= limit else "repeat less of the prompt"
        advice = f"Lower n, send fewer prompts, or {last_resort}."
        return ReplySize(without_output, per_output_token, limit, "n", advice)


class GatheredChoice:
    """One choice of a reply that is not streamed, kept in little memory as its deltas come."""

    __slots__ = ("_calls", "_last", "_logprobs", "_reasoning", "_text", "_token_ids")

    def __init__(self) -> None:
        self._text, self._reasoning = bytearray(), bytearray()
        self._token_ids = array("i")
        self._logprobs = PackedLogprobs()
        # The name and the arguments of each call, by its number.
        self._calls: dict[int, tuple[str | None, bytearray]] = {}

    def add(self, delta: Delta) -> None:
        self._text += delta.text.encode()
        self._reasoning += delta.reasoning.encode()
        self._token_ids.extend(delta.token_ids)
        if delta.logprobs:
            self._logprobs.extend(delta.logprobs)
        if delta.finish_reason:
            self._logprobs.seal()
        for call in delta.calls:
            _, arguments = self._calls.setdefault(call.number, (call.name, bytearray()))
            arguments += call.arguments.encode()
        self._last = delta

    def as_one_delta(self) -> Delta:
        calls = self._calls.items()
        return self._last._replace(
            text=self._text.decode(),
            token_ids=self._token_ids.tolist(),
            logprobs=self._logprobs,
            reasoning=self._reasoning.decode(),
            calls=tuple(CallDelta(number, name, text.decode()) for number, (name, text) in calls),
        )


def _event(body: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


def _event_pieces(body: dict[str, Any]) -> Iterator[bytes]:
    yield b"data: "
    yield from json_pieces(body)
    yield b"\n\n"


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"
    # Whether the prompt's ids and scores stand once at the top of the reply, or in each choice.
    prompt_at_the_top = False

    def __init__(self, context: ReplyContext, job: Job, options: ReplyOptions) -> None:
        self.is_streamed = options.stream
        copies = 1 if self.prompt_at_the_top and not options.stream else job.n
        self.size = options.size(job, context.max_bytes, copies)
        self._job, self._options = job, options
        self._has_details = context.has_prompt_tokens_details
        self._spell = logprobs.as_id if options.return_tokens_as_token_ids else logprobs.as_text
        self._envelope = {
            "id": context.request_id,
            "object": self.chunk_object if options.stream else self.whole_object,
            "created": int(time.time()),
            "model": context.model,
            "system_fingerprint": context.version,
        }
        self._tokens_by_choice: dict[int, int] = {}
        self._reports: dict[int, PromptReport] = {}
        self._gathered: dict[int, GatheredChoice] = defaultdict(GatheredChoice)
        # These come whole.
        self._beams: dict[int, Delta] = {}
        self._num_gathered_tokens = 0

    def name_catalogue_version(self, version: str) -> None:
        self._envelope["catalogue_version"] = version

    def gather(self, updates: list[Update]) -> None:
        for index, delta in updates:
            if (delta := self._take(index, delta)).score is None:
                self._gathered[index].add(delta)
            else:
                self._beams[index] = delta
            self._tokens_by_choice[index] = delta.total_tokens
            self._num_gathered_tokens += len(delta.token_ids)
        self.size.check(self._num_gathered_tokens)

    def whole(self) -> Iterator[bytes]:
        def choice(index: int) -> dict[str, Any]:
            delta = self._beams.pop(index, None) or self._gathered.pop(index).as_one_delta()
            made = self._choice(index, delta, first=True)
            return made if self.prompt_at_the_top else made | self._prompt_fields(index)

        indices = sorted(self._tokens_by_choice)
        size = _BEAMS_AT_ONCE if self._beams and not self._options.echo else 1
        runs = (indices[at : at + size] for at in range(0, len(indices), size))
        choices = LongList(list(map(choice, run)) for run in runs)
        at_the_top = self._prompt_fields(0) if self.prompt_at_the_top else {}
        return json_pieces(
            self._envelope | {"choices": choices, **at_the_top, "usage": self._total_usage()}
        )

    def event_templates(self) -> list[EventTemplate]:
        job, options = self._job, self._options
        has_more_than_text = (
            options.alternatives is not None
            or options.return_token_ids
            or options.continuous_usage_stats
            or options.wants_no_output
        )
        if has_more_than_text or not options.stream or job.sequences > _MOST_TEMPLATES:
            return []
        # Nothing else in an event can be this, since the id is random.
        gap = f"<{self._envelope['id']}>"

        def pieces(index: int, **fields: Any) -> list[bytes]:
            choice = self._choice(index, Delta.empty(0)._replace(**fields), first=False)
            return _event(self._chunk(index, choice)).split(orjson.dumps(gap))

        return [
            EventTemplate(
                pieces(index, text=gap), pieces(index, reasoning=gap) if job.text.markup else ()
            )
            for index in range(job.sequences)
        ]

    def events(self, updates: list[Update | bytes]) -> Iterator[bytes]:
        for update in updates:
            if isinstance(update, bytes):
                yield update
                continue
            index, delta = update
            # The first goes out even without text, since clients time the first token by it.
            first, delta = index not in self._tokens_by_choice, self._take(index, delta)
            self._tokens_by_choice[index] = delta.total_tokens
            if first:
                new = [*self._opening_choices(index), self._choice(index, delta, first)]
                opening = [self._chunk(index, choice) for choice in new]
                holder = opening[0] if self.prompt_at_the_top else new[0]
                holder |= self._prompt_fields(index)
                for chunk in opening:
                    yield from _event_pieces(chunk)
            elif self._options.alternatives is not None:
                yield from _event_pieces(self._chunk(index, self._choice(index, delta, first)))
            elif (
                delta.text
                or delta.finish_reason
                or delta.reasoning
                or delta.calls
                or self._options.return_token_ids
            ):
                yield _event(self._chunk(index, self._choice(index, delta, first)))

    def closing(self) -> list[bytes]:
        if not self._options.include_usage:
            return [_DONE]
        return [_event(self._envelope | {"choices": [], "usage": self._total_usage()}), _DONE]

    def failure(self, error: RequestError) -> bytes:
        return _event(OPENAI_ERRORS.body(error)) + _DONE

    def _take(self, index: int, delta: Delta) -> Delta:
        if delta.prompt:
            self._reports.setdefault(index // self._job.n, delta.prompt)
        if self._options.wants_no_output:
            return Delta.empty(delta.sequence_id, finish_reason="length")
        return delta

    def _payload(self, index: int, delta: Delta, first: bool) -> dict[str, Any]:
        options, text = self._options, delta.text
        if options.logprobs_by_id or not (options.echo or options.alternatives is not None):
            return {"text": text, "logprobs": None}
        report, scores = self._report(index), None
        # With offsets to follow, the echo must be the text that they count in.
        is_scored = options.echo and options.alternatives is not None
        echo = report.text if is_scored else self._job.prompts[index // self._job.n].echo
        if options.alternatives is not None:
            echoed = report.logprobs if first and options.echo else []
            count = _or_all(options.alternatives)
            scores = logprobs.for_completion(
                echoed, delta.logprobs or [], self._spell, count, len(echo)
            )
        return {"text": echo + text if first else text, "logprobs": scores}

    def _opening_choices(self, index: int) -> list[dict[str, Any]]:
        return []

    def _prompt_fields(self, index: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._options.return_token_ids:
            fields["prompt_token_ids"] = self._job.prompts[index // self._job.n].token_ids
        if self._options.return_prompt_text:
            fields["prompt_text"] = self._job.prompts[index // self._job.n].text
        if (count := self._options.prompt_alternatives) is not None:
            scores = self._report(index).logprobs
            fields["prompt_logprobs"] = logprobs.by_id(scores, _or_all(count))
        return fields

    def _report(self, index: int) -> PromptReport:
        return self._reports.get(index // self._job.n, _NO_REPORT)

    def _choice(self, index: int, delta: Delta, first: bool) -> dict[str, Any]:
        choice = {
            "index": index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self._payload(index, delta, first),
        }
        if self._options.logprobs_by_id:
            count = _or_all(self._options.alternatives or 0)
            choice["logprobs_by_id"] = logprobs.by_id(delta.logprobs or [], count)
        if delta.score is not None:
            choice["score"] = delta.score
        if delta.item_ids is not None:
            choice["item_ids"] = delta.item_ids
        if self._options.return_token_ids:
            ids = delta.token_ids
            choice["token_ids"] = np.frombuffer(ids, np.int32) if isinstance(ids, array) else ids
        return choice

    def _chunk(self, index: int, choice: dict[str, Any]) -> dict[str, Any]:
        chunk: dict[str, Any] = {**self._envelope, "choices": [choice]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            prompt = self._job.prompts[index // self._job.n]
            output, cached = self._tokens_by_choice[index], self._report(index).cached_tokens
            chunk["usage"] = self._usage(len(prompt.token_ids), output, cached)
        return chunk

    def _total_usage(self) -> dict[str, Any]:
        prompt_tokens = sum(len(prompt.token_ids) for prompt in self._job.prompts)
        cached = sum(report.cached_tokens for report in self._reports.values())
        return self._usage(prompt_tokens, sum(self._tokens_by_choice.values()), cached)

    def _usage(self, prompt_tokens: int, completion_tokens: int, cached: int) -> dict[str, Any]:
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached} if self._has_details else None,
        }


class ChatReply(CompletionReply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    prompt_at_the_top = True

    def __init__(self, context: ReplyContext, job: Job, options: ReplyOptions) -> None:
        super().__init__(context, job, options)
        self._have_called: set[int] = set()
        self._unsent_calls: dict[int, list[CallDelta]] = defaultdict(list)

    def _payload(self, index: int, delta: Delta, first: bool) -> dict[str, Any]:
        options = self._options
        message: dict[str, Any] = {"content": self._job.prompts[0].echo * first + delta.text}
        if delta.reasoning and options.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls or (options.custom_tools and delta.finish_reason):
            calls, broken = self._calls_to_send(index, delta)
            message["content"] += broken
            if calls:
                self._have_called.add(index)
                message["tool_calls"] = calls
        if not message["content"] and len(message) > 1:
            message["content"] = None
        scores = None
        if options.alternatives is not None and not options.logprobs_by_id:
            scores = {"content": logprobs.with_bytes(delta.logprobs or [], self._spell)}
        payload: dict[str, Any]
        if options.stream:
            payload = {"delta": message, "logprobs": scores}
        else:
            payload = {"message": {"role": "assistant"} | message, "logprobs": scores}
        chose = index in self._have_called and not options.names_a_tool
        if chose and delta.finish_reason == "stop":
            payload["finish_reason"] = "tool_calls"
        return payload

    def _calls_to_send(self, index: int, delta: Delta) -> tuple[list[dict[str, Any]], str]:
        """Also gives the text of the custom calls that are broken, which have no other form."""
        options, unsent = self._options, self._unsent_calls[index]
        unsent += (one for one in delta.calls if options.parallel_tool_calls or not one.number)
        # A custom call's input is known only once its arguments are whole.
        if options.custom_tools and not delta.finish_reason:
            return [], ""
        calls: list[dict[str, Any]] = []
        broken = ""
        for call in _tool_calls(self._unsent_calls.pop(index), options.stream):
            if (name := call["function"].get("name")) in options.custom_tools:
                arguments = call.pop("function")["arguments"]
                if (text := freeform_input(arguments)) is None:
                    broken += f"{name}({arguments})"
                    continue
                call |= {"type": "custom", "custom": {"name": name, "input": text}}
            calls.append(call | {"index": len(calls)} if broken and options.stream else call)
        return calls, broken

    def _opening_choices(self, index: int) -> list[dict[str, Any]]:
        choice = self._choice(index, Delta.empty(0), first=False)
        return [choice | {"delta": {"role": "assistant", "content": ""}, "logprobs": None}]


def _tool_calls(deltas: list[CallDelta], streamed: bool) -> list[dict[str, Any]]:
    pieces = defaultdict(list)
    for delta in deltas:
        pieces[delta.number].append(delta)
    calls = []
    for number, own in pieces.items():
        function = {"arguments": "".join(delta.arguments for delta in own)}
        call: dict[str, Any] = {"index": number} if streamed else {}
        if (name := own[0].name) is not None:
            # Mistral's template takes no other length.
            call |= {"id": secrets.token_hex(5)[:9], "type": "function"}
            function = {"name": name} | function
        calls.append(call | {"function": function})
    return calls


def _or_all(count: int) -> int:
    return sys.maxsize if count == -1 else count
