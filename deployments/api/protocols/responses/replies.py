"""An answer's blocks as a response's output items, and as its stream of events."""

import time
from collections.abc import Iterator
from typing import Any

import orjson

from deployments.api.errors import ApiError
from deployments.api.protocols.error_shapes import OPENAI_ERRORS
from deployments.api.replies.blocks import Block, BlockReply, Event
from deployments.api.replies.logprobs import as_text, with_bytes
from deployments.api.replies.pieces import json_pieces
from deployments.api.replies.reply import Heading
from deployments.transport.job import Job
from postprocess.messages import Logprobs

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
# What the events of a block's growth and of its end are named after.
_SUBJECTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseReply(BlockReply):
    def __init__(
        self,
        heading: Heading,
        job: Job,
        is_streamed: bool,
        parallel_calls: bool,
        settings: dict[str, Any],
    ) -> None:
        """`settings` are the fields of the body that a response repeats."""
        super().__init__(heading, job, is_streamed, parallel_calls)
        # As JSON already, since tools may be megabytes of small objects.
        self._settings = {name: orjson.dumps(value) for name, value in settings.items()}
        self._created_at = int(time.time())
        self._num_events = 0

    def whole(self) -> Iterator[bytes]:
        return json_pieces(self._finished())

    def closing(self) -> Iterator[bytes]:
        response = self._finished()
        return self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> bytes:
        """With `error` inside the first event too, which makes OpenAI's client raise."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        problem = {"code": code, "message": str(error)}
        events = (
            *(() if self._has_begun else self._opening(0)),
            *self._event("error", **problem, param=error.param, **OPENAI_ERRORS.body(error)),
            *self._event("response.failed", response=self._response("failed", error=problem)),
        )
        return b"".join(events)

    def _opening(self, cached_tokens: int) -> Iterator[bytes]:
        for name in ("response.created", "response.in_progress"):
            yield from self._event(name, response=self._response("in_progress"))

    def _frames(self, event: Event) -> Iterator[bytes]:
        block, subject = event.block, _SUBJECTS[event.block.kind]
        is_call = block.kind == "call"
        of_item = {"output_index": block.index}
        of_part = of_item | {"item_id": _item_id(block)} | ({} if is_call else {"content_index": 0})
        if event.change == "opened":
            yield from self._event("response.output_item.added", **of_item, item=_new_item(block))
            if not is_call:
                yield from self._event("response.content_part.added", **of_part, part=_part(block))
        elif event.change == "grew":
            scores = _logprobs(block, list(event.logprobs))
            yield from self._event(f"{subject}.delta", **of_part, delta=event.text, **scores)
        else:
            whole = (
                {"name": block.name, "arguments": block.text} if is_call else {"text": block.text}
            )
            scores = _logprobs(block, block.logprobs)
            yield from self._event(f"{subject}.done", **of_part, **whole, **scores)
            if not is_call:
                yield from self._event("response.content_part.done", **of_part, part=_part(block))
            yield from self._event("response.output_item.done", **of_item, item=_item(block))

    def _event(self, name: str, /, **fields: Any) -> Iterator[bytes]:
        yield b"event: %b\ndata: " % name.encode()
        yield from json_pieces({"type": name, "sequence_number": self._num_events, **fields})
        yield b"\n\n"
        self._num_events += 1

    def _finished(self) -> dict[str, Any]:
        answer = self._answer
        is_cut, output_tokens = answer.last.finish_reason == "length", answer.last.total_tokens
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": answer.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": self._prompt_tokens + output_tokens,
        }
        return self._response(
            "incomplete" if is_cut else "completed",
            completed_at=None if is_cut else int(time.time()),
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            output=list(map(_item, answer.blocks)),
            usage=usage,
        )

    def _response(self, status: str, **outcome: Any) -> dict[str, Any]:
        return {
            "id": self._heading.request_id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._heading.model,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **{"background": False, "store": False, "truncation": "disabled"},
            **{name: orjson.Fragment(value) for name, value in self._settings.items()},
            **outcome,
        }


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _new_item(block: Block) -> dict[str, Any]:
    item = {"id": _item_id(block), "status": "in_progress"}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": ""}
        return {"type": "function_call", **item, **call}
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": []}
    return {"type": "message", **item, "role": "assistant", "content": []}


def _item(block: Block) -> dict[str, Any]:
    filling = {"arguments": block.text} if block.kind == "call" else {"content": [_part(block)]}
    return _new_item(block) | filling | {"status": "incomplete" if block.is_cut else "completed"}


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    scores = _logprobs(block, block.logprobs)
    return {"type": "output_text", "text": block.text, "annotations": [], **scores}


def _logprobs(block: Block, entries: Logprobs) -> dict[str, Any]:
    if block.kind != "text":
        return {}
    return {"logprobs": with_bytes(entries, as_text) if len(entries) else []}
