"""The HTTP routes."""

import asyncio
import re
import secrets
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.api.body import read_body
from deployments.api.errors import ApiError, json_response
from deployments.api.jobs.builder import JobBuilder
from deployments.api.jobs.images import AwaitingImages, ImageLoader
from deployments.api.keys import Keys
from deployments.api.openapi import OPEN_ROUTES, describe
from deployments.api.replies import DONE, ChatReply, CompletionReply, event
from deployments.api.schema import GenerationRequest
from deployments.config import Config
from deployments.log import log
from deployments.metrics.exposition import render
from deployments.metrics.reporter import Reporter
from deployments.model_card import ModelCard
from deployments.transport.dispatcher import Dispatcher, QueueFull, RetriesExhausted
from deployments.transport.generation import Generation, GenerationFailed, Job, Stuck, Unavailable

_Built = tuple[GenerationRequest, Job | AwaitingImages]
_BuildJob = Callable[[bytes], _Built]
_Handler = Callable[[Request], Awaitable[Response]]
_Result = TypeVar("_Result")

# Up to here, tokenizing takes about a millisecond, and a thread would cost more than it saves.
_INLINE_BODY_BYTES = 4096
# From here on it can take seconds, which ordinary long prompts must not queue behind.
_HUGE_BODY_BYTES = 2**20
# A short body may still have a grammar that is slow to check. JSON can spell any key in escapes.
_MAY_HAVE_A_GRAMMAR = re.compile(
    rb'"(response_format|structured_outputs|tools|functions|guided_(json|regex|choice|grammar))"'
    rb"|\\u00[5-7]"
)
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
        try:
            await self._respond(scope, receive, send)
        except asyncio.CancelledError as disconnect:
            _let_go(disconnect)
            raise


def _let_go(error: BaseException) -> None:
    """Or its traceback keeps the request's prompts and pixels until a full garbage collection."""
    traceback.clear_frames(error.__traceback__)


class Routes:
    def __init__(
        self,
        config: Config,
        card: ModelCard,
        jobs: JobBuilder,
        dispatcher: Dispatcher,
        reporter: Reporter,
    ) -> None:
        self._config = config
        self._card = card
        self._dispatcher = dispatcher
        self._reporter = reporter
        self._long_bodies, self._huge_bodies = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._grammars = ThreadPoolExecutor(2)
        self._keys = Keys(config.api_key)
        self._images = ImageLoader(config)
        self._started = int(time.time())
        self.open_requests = 0

        self.app = app = FastAPI(title="Rayloom", openapi_url=None)
        routes: list[tuple[str, str, _Handler]] = [
            ("POST", "/v1/completions", partial(self._generate, jobs.completion, CompletionReply)),
            ("POST", "/v1/chat/completions", partial(self._generate, jobs.chat, ChatReply)),
            ("POST", "/tokenize", partial(self._convert, jobs.tokenize)),
            ("POST", "/detokenize", partial(self._convert, jobs.detokenize)),
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{id:path}", self._model),
            ("GET", "/health", self._health),
            ("GET", "/metrics", self._metrics),
            ("GET", "/version", self._version),
            ("GET", "/openapi.json", self._openapi),
            ("GET", "/docs", self._docs),
        ]
        for method, path, handler in routes:
            app.add_route(
                path, handler if path in OPEN_ROUTES else partial(self._guard, handler), [method]
            )
        app.add_exception_handler(HTTPException, _answer_unrouted)
        if origins := config.allowed_origins:
            app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])

    async def _guard(self, handler: _Handler, http: Request) -> Response:
        try:
            self._keys.check(http.headers.get("authorization", ""))
        except ApiError as error:
            return self._record("", error).response()
        return await handler(http)

    async def _convert(self, convert: Callable[[bytes], dict[str, Any]], http: Request) -> Response:
        self._count_open(1)
        try:
            return json_response(await self._work_on(await self._body(http), convert))
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            return self._record(f"tokn-{secrets.token_hex(16)}", error).response()
        finally:
            self._count_open(-1)

    async def _generate(
        self, build_job: _BuildJob, reply_class: type[CompletionReply], http: Request
    ) -> Response:
        request_id, arrived_at = (
            f"{reply_class.id_prefix}-{secrets.token_hex(16)}",
            time.monotonic(),
        )

        # Serve cancels this task when the client disconnects, which aborts the job.
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            self._count_open(1)
            try:
                request, draft = await self._read(build_job, http)
                async with (
                    self._images.completed(draft) as job,
                    self._dispatcher.run(request_id, job, arrived_at) as generation,
                ):
                    reply = reply_class(self._card.name, request, job, request_id)
                    if request.stream:
                        await self._stream(generation, reply, send)
                    else:
                        updates = [update async for batch in generation for update in batch]
                        # Scores can be a million small objects.
                        scored = (
                            request.alternatives is not None or request.prompt_logprobs is not None
                        )
                        whole = (
                            await asyncio.to_thread(reply.whole, updates)
                            if scored
                            else reply.whole(updates)
                        )
                        await json_response(whole)(scope, receive, send)
            except ClientDisconnect:
                pass
            except Exception as error:
                await self._record(request_id, error).response()(scope, receive, send)
            finally:
                self._count_open(-1)

        return _Deferred(respond)

    async def _read(self, build_job: _BuildJob, http: Request) -> _Built:
        self._dispatcher.check_capacity()
        body = await self._body(http)
        if not self._dispatcher.kv_blocks:  # A search is checked against it.
            await self._dispatcher.wait_until_ready(self._config.recovery_timeout_s)
        return await self._work_on(body, build_job)

    async def _body(self, http: Request) -> bytes:
        # This bounds the requests that are still being read, or that wait for an engine.
        if self.open_requests > self._config.max_open_choices:
            raise QueueFull
        return await read_body(http, self._config.max_body_bytes)

    async def _work_on(self, body: bytes, work: Callable[[bytes], _Result]) -> _Result:
        if len(body) > _HUGE_BODY_BYTES:
            threads = self._huge_bodies
        elif _MAY_HAVE_A_GRAMMAR.search(body):
            threads = self._grammars
        elif len(body) > _INLINE_BODY_BYTES:
            threads = self._long_bodies
        else:
            return work(body)
        return await asyncio.wrap_future(threads.submit(work, body))

    async def _stream(self, generation: Generation, reply: CompletionReply, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for updates in generation:
                if body := reply.events(updates):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            ending = reply.closing()
        except Exception as error:
            ending = event(self._record(generation.request_id, error).body) + DONE
        await send({"type": "http.response.body", "body": ending})

    def _count_open(self, change: int) -> None:
        self.open_requests += change
        self._reporter.tally.set("rayloom:open_requests", self.open_requests)

    def _record(self, request_id: str, error: Exception) -> ApiError:
        """Count an error and word it. A client's mistake may quote its text, so is not logged."""
        if isinstance(error, ApiError):
            answer = error
        elif isinstance(error, QueueFull):
            answer = ApiError("The server's queue is full. Try again shortly.", status=429)
        elif isinstance(error, Stuck):
            answer = ApiError(str(error))
        elif isinstance(error, GenerationFailed):
            log.error("Request %s failed. %s", request_id, error)
            status = 503 if isinstance(error, Unavailable) else 500
            answer = ApiError(f"{error} (request {request_id})", status=status)
            if isinstance(error, RetriesExhausted):
                answer.headers["x-should-retry"] = "false"  # OpenAI's clients obey this
        else:
            log.error("Request %s failed.", request_id, exc_info=error)
            message = f"The server failed; its log has the cause. (request {request_id})"
            answer = ApiError(message, status=500)
        _let_go(error)
        self._reporter.tally.add("rayloom:request_errors", label=str(answer.status))
        return answer

    async def _models(self, _: Request) -> Response:
        models = list(map(self._describe_model, self._config.model_names))
        return json_response({"object": "list", "data": models})

    async def _model(self, http: Request) -> Response:
        if not (name := http.path_params["id"]):  # the list's path, with a slash at its end
            return await self._models(http)
        if name not in self._config.model_names:
            unknown = ApiError(f"The model `{name:.200}` does not exist.", "model", 404)
            return self._record("", unknown).response()
        return json_response(self._describe_model(name))

    def _describe_model(self, name: str) -> dict[str, Any]:
        context = self._card.max_model_len
        # The size of the cache is not known until an engine is ready.
        if kv_blocks := self._dispatcher.kv_blocks:
            context = min(context, kv_blocks * self._config.block_size)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "rayloom",
            "root": self._config.model,
            "parent": None,
            "max_model_len": context,
            "permission": [],
        }

    async def _health(self, _: Request) -> Response:
        return Response(status_code=200 if self._dispatcher.ready else 503)

    async def _version(self, _: Request) -> Response:
        return json_response({"version": version("rayloom")})

    async def _openapi(self, _: Request) -> Response:
        return json_response(self._description)

    @cached_property
    def _description(self) -> dict[str, Any]:
        return describe(version("rayloom"), needs_key=bool(self._config.api_key))

    async def _docs(self, _: Request) -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="Rayloom")

    async def _metrics(self, _: Request) -> Response:
        if (totals := await self._reporter.report(read=True)) is None:
            return ApiError("The metrics are not ready. Try again shortly.", status=503).response()
        return Response(render(totals, self._card.name), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _answer_unrouted(http: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: there is no route {http.method} {http.scope['path']:.200}"
    answer = ApiError(message, status=error.status_code)
    answer.headers |= error.headers or {}
    return answer.response()
