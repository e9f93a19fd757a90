"""Deltas as OpenAI's reply bodies and stream events."""

import time
from collections import defaultdict
from typing import Any

import orjson

from deployments.api.schema import GenerationRequest, StreamOptions
from deployments.transport.generation import Job, Update
from postprocess.messages import Delta, TokenLogprob

DONE = b"data: [DONE]\n\n"


def event(body: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


class CompletionReply:
    """Builds one request's reply, either `whole` or as `events` followed by `closing`."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, request: GenerationRequest, job: Job, request_id: str) -> None:
        self._job = job
        self._with_ids = request.return_token_ids
        self._options = request.stream_options or StreamOptions()
        self._envelope = {
            "id": request_id,
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._tokens_by_choice: dict[int, int] = {}

    def whole(self, updates: list[Update]) -> dict[str, Any]:
        by_choice: dict[int, list[Delta]] = defaultdict(list)
        for index, delta in updates:
            by_choice[index].append(delta)
        body: dict[str, Any] = self._envelope | {"choices": []}
        for index, parts in sorted(by_choice.items()):
            token_ids = [token for part in parts for token in part.token_ids]
            payload = self._whole_payload("".join(part.text for part in parts))
            body["choices"].append(self._choice(index, payload, parts[-1], token_ids))
            self._add_prompt_ids(body, index)
            self._tokens_by_choice[index] = parts[-1].total_tokens
        return body | {"usage": self._total_usage()}

    def events(self, updates: list[Update]) -> bytes:
        chunks = []
        for index, delta in updates:
            # The first goes out even without text, since clients time the first token by it.
            begun = index in self._tokens_by_choice
            if begun and not (delta.text or delta.finish_reason or self._with_ids):
                continue
            payload = self._chunk_payload(delta.text)
            new = [self._chunk(index, payload, delta)]
            if not begun:
                new = self._opening_chunks(index) + new
                self._add_prompt_ids(new[0], index)
            self._tokens_by_choice[index] = delta.total_tokens
            chunks += new
        return b"".join(map(event, chunks))

    def closing(self) -> bytes:
        if not self._options.include_usage:
            return DONE
        return event(self._envelope | {"choices": [], "usage": self._total_usage()}) + DONE

    def _whole_payload(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _chunk_payload(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, entries: list[TokenLogprob]) -> dict[str, Any]:
        return {
            "tokens": [_spelling(entry.raw) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "text_offset": [entry.offset for entry in entries],
            "top_logprobs": [
                {_spelling(raw): value for raw, value in (*entry.top, entry[:2])}
                for entry in entries
            ],
        }

    def _opening_chunks(self, index: int) -> list[dict[str, Any]]:
        return []

    def _holder_of_prompt_ids(self, body: dict[str, Any]) -> dict[str, Any]:
        return body["choices"][-1]

    def _add_prompt_ids(self, body: dict[str, Any], index: int) -> None:
        if self._with_ids:
            prompt = self._job.prompts[index // self._job.n]
            self._holder_of_prompt_ids(body)["prompt_token_ids"] = prompt.token_ids.tolist()

    def _choice(
        self, index: int, payload: dict[str, Any], last: Delta, token_ids: list[int]
    ) -> dict[str, Any]:
        choice = {
            "index": index,
            **payload,
            "logprobs": last.logprobs and self._logprobs(last.logprobs),
            "finish_reason": last.finish_reason,
            "stop_reason": last.stop_reason,
        }
        if last.score is not None:
            choice["score"] = last.score
        if self._with_ids:
            choice["token_ids"] = token_ids
        return choice

    def _chunk(self, index: int, payload: dict[str, Any], delta: Delta) -> dict[str, Any]:
        choice = self._choice(index, payload, delta, delta.token_ids)
        chunk: dict[str, Any] = {**self._envelope, "choices": [choice]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            prompt = self._job.prompts[index // self._job.n]
            chunk["usage"] = _usage(len(prompt.token_ids), delta.total_tokens)
        return chunk

    def _total_usage(self) -> dict[str, int]:
        prompt_tokens = sum(len(prompt.token_ids) for prompt in self._job.prompts)
        return _usage(prompt_tokens, sum(self._tokens_by_choice.values()))


class ChatReply(CompletionReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_payload(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk_payload(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}}

    def _logprobs(self, entries: list[TokenLogprob]) -> dict[str, Any]:
        def describe(raw: bytes, logprob: float) -> dict[str, Any]:
            return {"token": _spelling(raw), "logprob": logprob, "bytes": list(raw)}

        content = [
            describe(raw, logprob) | {"top_logprobs": [describe(*other) for other in top]}
            for raw, logprob, _, top in entries
        ]
        return {"content": content}

    def _opening_chunks(self, index: int) -> list[dict[str, Any]]:
        nothing_yet = Delta(0, "", [], 0, None, None)
        return [self._chunk(index, {"delta": {"role": "assistant", "content": ""}}, nothing_yet)]

    def _holder_of_prompt_ids(self, body: dict[str, Any]) -> dict[str, Any]:
        return body


def _spelling(raw: bytes) -> str:
    """Escapes, unlike U+FFFD, keep the pieces of different characters apart."""
    return raw.decode(errors="backslashreplace")


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
