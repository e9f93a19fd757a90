"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.api.body import read_body
from deployments.api.errors import ApiError, json_response
from deployments.api.jobs import JobBuilder
from deployments.api.replies import DONE, ChatReply, CompletionReply, event
from deployments.api.schema import GenerationRequest
from deployments.config import Config
from deployments.model_card import ModelCard
from deployments.transport.dispatcher import (
    Dispatcher,
    Generation,
    GenerationFailed,
    Job,
    QueueFull,
    Unavailable,
)

# Up to here, tokenizing takes about a millisecond, and a thread would cost more than it saves.
_INLINE_BODY_BYTES = 4096
# From here on it can take seconds, which ordinary long prompts must not queue behind.
_HUGE_BODY_BYTES = 2**20
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class _Deferred(Response):
    """Runs as the response, so that starting a job and ending it share one `with` block."""

    def __init__(self, respond: ASGIApp) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


def create_app(
    config: Config, card: ModelCard, jobs: JobBuilder, dispatcher: Dispatcher
) -> FastAPI:
    app = FastAPI(title="Rayloom", openapi_url=None)
    long_bodies, huge_bodies = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
    started = int(time.time())

    async def generate(
        build_job: Callable[[bytes], tuple[GenerationRequest, Job]],
        reply_class: type[CompletionReply],
        http: Request,
    ) -> Response:
        dispatcher.check_capacity()
        body = await read_body(http, config.max_body_bytes)
        if len(body) <= _INLINE_BODY_BYTES:
            request, job = build_job(body)
        else:
            threads = huge_bodies if len(body) > _HUGE_BODY_BYTES else long_bodies
            request, job = await asyncio.wrap_future(threads.submit(build_job, body))

        # Serve cancels this task when the client disconnects, which aborts the job.
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with dispatcher.run(job) as generation:
                reply = reply_class(card.name, request, job, generation.first_id)
                if request.stream:
                    await _stream(generation, reply, send)
                else:
                    deltas = [delta async for batch in generation for delta in batch]
                    await json_response(reply.whole(deltas))(scope, receive, send)

        return _Deferred(respond)

    async def models(_: Request) -> Response:
        model = {
            "id": card.name,
            "object": "model",
            "created": started,
            "owned_by": "rayloom",
            "root": config.model,
            "parent": None,
            "max_model_len": card.max_model_len,
            "permission": [],
        }
        return json_response({"object": "list", "data": [model]})

    async def health(_: Request) -> Response:
        return Response(status_code=200 if dispatcher.ready else 503)

    app.add_route("/v1/completions", partial(generate, jobs.completion, CompletionReply), ["POST"])
    app.add_route("/v1/chat/completions", partial(generate, jobs.chat, ChatReply), ["POST"])
    app.add_route("/v1/models", models, ["GET"])
    app.add_route("/health", health, ["GET"])
    for kind in (ApiError, HTTPException, QueueFull, Unavailable, GenerationFailed, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


async def _stream(generation: Generation, reply: CompletionReply, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for deltas in generation:
            body = reply.events(deltas)
            await send({"type": "http.response.body", "body": body, "more_body": True})
        ending = reply.closing()
    except GenerationFailed as error:
        ending = event(_as_api_error(error).body) + DONE
    await send({"type": "http.response.body", "body": ending})


async def _answer_error(_: Request, error: Exception) -> Response:
    return _as_api_error(error).response()


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.detail, status=error.status_code)
        case QueueFull():
            return ApiError("The server's queue is full. Try again shortly.", status=429)
        case Unavailable():
            return ApiError("The model is not ready. Try again shortly.", status=503)
        case GenerationFailed():
            return ApiError(str(error), status=500)
    return ApiError("The server failed on this request; its log has the cause.", status=500)
