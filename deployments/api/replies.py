"""Deltas as OpenAI's reply bodies and stream events."""

import secrets
import sys
import time
from collections import defaultdict
from typing import Any

import orjson

from deployments.api import logprobs
from deployments.api.schema import ChatRequest, GenerationRequest, StreamOptions
from deployments.transport.generation import Job, Update
from postprocess.messages import CallDelta, Delta, PromptReport

DONE = b"data: [DONE]\n\n"
_NO_REPORT = PromptReport(0, "", [])


def event(body: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


class CompletionReply:
    """Builds one request's reply, either `whole` or as `events` followed by `closing`."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, request: GenerationRequest, job: Job, request_id: str) -> None:
        self._job = job
        self._request = request
        self._options = request.stream_options or StreamOptions()
        self._spell = logprobs.as_id if request.return_tokens_as_token_ids else logprobs.as_text
        self._shows_every_token = request.return_token_ids or request.alternatives is not None
        self._envelope = {
            "id": request_id,
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._tokens_by_choice: dict[int, int] = {}
        self._reports: dict[int, PromptReport] = {}

    def whole(self, updates: list[Update]) -> dict[str, Any]:
        by_choice: dict[int, list[Delta]] = defaultdict(list)
        for index, delta in updates:
            by_choice[index].append(self._take(index, delta))
        body: dict[str, Any] = self._envelope | {"choices": []}
        for index, parts in sorted(by_choice.items()):
            body["choices"].append(self._choice(index, _joined(parts), first=True))
            self._add_prompt_fields(body, index)
            self._tokens_by_choice[index] = parts[-1].total_tokens
        return body | {"usage": self._total_usage()}

    def events(self, updates: list[Update]) -> bytes:
        chunks = []
        for index, delta in updates:
            # The first goes out even without text, since clients time the first token by it.
            first, delta = index not in self._tokens_by_choice, self._take(index, delta)
            self._tokens_by_choice[index] = delta.total_tokens
            if first:
                new = [*self._opening_choices(index), self._choice(index, delta, first)]
                opening = [self._chunk(index, choice) for choice in new]
                self._add_prompt_fields(opening[0], index)
                chunks += opening
            elif (
                delta.text
                or delta.finish_reason
                or delta.reasoning
                or delta.calls
                or self._shows_every_token
            ):
                chunks.append(self._chunk(index, self._choice(index, delta, first)))
        return b"".join(map(event, chunks))

    def closing(self) -> bytes:
        if not self._options.include_usage:
            return DONE
        return event(self._envelope | {"choices": [], "usage": self._total_usage()}) + DONE

    def _take(self, index: int, delta: Delta) -> Delta:
        if delta.prompt:
            self._reports.setdefault(index // self._job.n, delta.prompt)
        if self._request.max_tokens == 0:
            return Delta.empty(delta.sequence_id, finish_reason="length")
        return delta

    def _payload(self, index: int, delta: Delta, first: bool) -> dict[str, Any]:
        request, text = self._request, delta.text
        if not (request.echo or request.alternatives is not None):
            return {"text": text, "logprobs": None}
        report, scores = self._report(index), None
        # With offsets to follow, the echo must be the text that they count in.
        echo = (
            report.text if request.echoes_logprobs else self._job.prompts[index // self._job.n].echo
        )
        if request.alternatives is not None:
            count = _or_all(request.alternatives)
            scores = logprobs.for_completion(delta.logprobs or [], self._spell, count, len(echo))
            if first and request.echo:
                ahead = logprobs.for_completion(report.logprobs, self._spell, count, 0)
                scores = {key: ahead[key] + values for key, values in scores.items()}
        return {"text": echo + text if first else text, "logprobs": scores}

    def _opening_choices(self, index: int) -> list[dict[str, Any]]:
        return []

    def _holder_of_prompt_fields(self, body: dict[str, Any]) -> dict[str, Any]:
        return body["choices"][-1]

    def _add_prompt_fields(self, body: dict[str, Any], index: int) -> None:
        holder = self._holder_of_prompt_fields(body)
        if self._request.return_token_ids:
            holder["prompt_token_ids"] = self._job.prompts[index // self._job.n].token_ids.tolist()
        if (count := self._request.prompt_logprobs) is not None:
            holder["prompt_logprobs"] = logprobs.for_prompt(
                self._report(index).logprobs, _or_all(count)
            )

    def _report(self, index: int) -> PromptReport:
        return self._reports.get(index // self._job.n, _NO_REPORT)

    def _choice(self, index: int, delta: Delta, first: bool) -> dict[str, Any]:
        choice = {
            "index": index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self._payload(index, delta, first),
        }
        if delta.score is not None:
            choice["score"] = delta.score
        if self._request.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _chunk(self, index: int, choice: dict[str, Any]) -> dict[str, Any]:
        chunk: dict[str, Any] = {**self._envelope, "choices": [choice]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            prompt = self._job.prompts[index // self._job.n]
            output, cached = self._tokens_by_choice[index], self._report(index).cached_tokens
            chunk["usage"] = _usage(len(prompt.token_ids), output, cached)
        return chunk

    def _total_usage(self) -> dict[str, Any]:
        prompt_tokens = sum(len(prompt.token_ids) for prompt in self._job.prompts)
        cached = sum(report.cached_tokens for report in self._reports.values())
        return _usage(prompt_tokens, sum(self._tokens_by_choice.values()), cached)


class ChatReply(CompletionReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _request: ChatRequest

    def __init__(self, model: str, request: GenerationRequest, job: Job, request_id: str) -> None:
        super().__init__(model, request, job, request_id)
        self._have_called: set[int] = set()

    def _payload(self, index: int, delta: Delta, first: bool) -> dict[str, Any]:
        request = self._request
        message: dict[str, Any] = {"content": self._job.prompts[0].echo * first + delta.text}
        if delta.reasoning and request.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if calls := [one for one in delta.calls if request.parallel_tool_calls or not one.number]:
            self._have_called.add(index)
            message["tool_calls"] = _tool_calls(calls, request.stream)
        if not message["content"] and len(message) > 1:
            message["content"] = None
        scores = None
        if request.logprobs:
            scores = logprobs.for_chat(delta.logprobs or [], self._spell)
        if request.stream:
            payload = {"delta": message, "logprobs": scores}
        else:
            payload = {"message": {"role": "assistant"} | message, "logprobs": scores}
        chose = index in self._have_called and request.tool_mode != "named"
        return (
            payload | {"finish_reason": "tool_calls"}
            if chose and delta.finish_reason == "stop"
            else payload
        )

    def _opening_choices(self, index: int) -> list[dict[str, Any]]:
        choice = self._choice(index, Delta.empty(0), first=False)
        return [choice | {"delta": {"role": "assistant", "content": ""}, "logprobs": None}]

    def _holder_of_prompt_fields(self, body: dict[str, Any]) -> dict[str, Any]:
        return body


def _joined(parts: list[Delta]) -> Delta:
    return parts[-1]._replace(
        text="".join(part.text for part in parts),
        token_ids=[token for part in parts for token in part.token_ids],
        logprobs=[entry for part in parts for entry in part.logprobs or ()],
        reasoning="".join(part.reasoning for part in parts),
        calls=tuple(call for part in parts for call in part.calls),
    )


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


def _usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
