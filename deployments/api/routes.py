"""The HTTP routes."""

import asyncio
import secrets
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.api.card import ModelCard
from deployments.api.errors import ApiError, json_response
from deployments.api.jobs.builder import AwaitingImages
from deployments.api.jobs.images import ImageLoader
from deployments.api.keys import Keys
from deployments.api.open_requests import OpenRequest, OpenRequests
from deployments.api.openapi import OPEN_ROUTES, describe
from deployments.api.reading.readers import Readers
from deployments.api.reading.tasks import Prepared, Route, Task
from deployments.api.reading.uploads import Uploads
from deployments.api.replies.openai import ChatReply, CompletionReply
from deployments.api.replies.writer import ReplyWriter
from deployments.config import Config
from deployments.log import log
from deployments.metrics.exposition import render
from deployments.metrics.reporter import Reporter
from deployments.transport.dispatcher import Dispatcher, QueueFull, RetriesExhausted
from deployments.transport.generation import GenerationFailed, Stuck, Unavailable
from preprocess.families.family import Family, Size

_Handler = Callable[[Request], Awaitable[Response]]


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
    if error.__context__ is not None:
        _let_go(error.__context__)


class Routes:
    def __init__(
        self,
        config: Config,
        card: ModelCard,
        readers: Readers,
        dispatcher: Dispatcher,
        reporter: Reporter,
        family: Family | None = None,
    ) -> None:
        self._config = config
        self._card = card
        self._dispatcher = dispatcher
        self._reporter = reporter
        self._readers = readers
        self._uploads = Uploads(config)
        self._keys = Keys(config.api_key)
        self._images = ImageLoader(config, family) if family else None
        self._started = int(time.time())
        # This bounds the requests that are still being read, or that wait for an engine.
        self.open_requests = OpenRequests(config.max_open_choices, reporter.tally)

        self.app = app = FastAPI(title="Rayloom", openapi_url=None)
        routes: list[tuple[str, str, _Handler]] = [
            ("POST", "/v1/completions", partial(self._generate, "completion", CompletionReply)),
            ("POST", "/v1/chat/completions", partial(self._generate, "chat", ChatReply)),
            ("POST", "/tokenize", partial(self._convert, "tokenize")),
            ("POST", "/detokenize", partial(self._convert, "detokenize")),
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

    async def _convert(self, route: Route, http: Request) -> Response:
        try:
            async with (
                self.open_requests.admit() as request,
                self._uploads.body_of(http, request) as body,
            ):
                answer = await self._readers.run(Task(route, body, self._dispatcher.room))
                return Response(answer, media_type="application/json")
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            return self._record(f"tokn-{secrets.token_hex(16)}", error).response()

    async def _generate(
        self, route: Route, reply_class: type[CompletionReply], http: Request
    ) -> Response:
        request_id = f"{reply_class.id_prefix}-{secrets.token_hex(16)}"
        arrived_at = time.monotonic()

        async def answer(request: OpenRequest, writer: ReplyWriter) -> None:
            with ExitStack() as until_the_end:
                prepared = await self._prepare(route, http, request, until_the_end)
                reply = reply_class(self._card.name, prepared, request_id)
                async with self._dispatcher.run(request_id, prepared.job, arrived_at) as generation:
                    if prepared.options.stream:
                        await writer.begin_stream()
                        async for updates in generation:
                            await writer.events(reply.events(updates))
                        await writer.end(reply.closing())
                    else:
                        async for updates in generation:
                            reply.gather(updates)
                        await writer.json(reply.whole())

        # Serve cancels this task when the client disconnects, which aborts the job.
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            writer = ReplyWriter(send)
            try:
                async with self.open_requests.admit() as request:
                    await answer(request, writer)
            except ClientDisconnect:
                pass
            except Exception as error:
                await writer.fail(self._record(request_id, error))

        return _Deferred(respond)

    async def _prepare(
        self, route: Route, http: Request, request: OpenRequest, until_the_end: ExitStack
    ) -> Prepared:
        self._dispatcher.check_capacity()
        async with self._uploads.body_of(http, request) as body:
            if not self._dispatcher.room:  # A search is checked against it.
                await self._dispatcher.wait_until_ready(self._config.recovery_timeout_s)
            task = Task(route, body, self._dispatcher.room)
            result = await self._readers.run(task)
            if self._images and isinstance(result, AwaitingImages):
                prepare = partial(self._prepare_with_images, task)
                result = await self._images.load(result.urls, prepare, until_the_end)
        assert isinstance(result, Prepared)
        return result

    async def _prepare_with_images(self, task: Task, sizes: list[Size]) -> Prepared:
        result = await self._readers.run(task._replace(image_sizes=sizes))
        assert isinstance(result, Prepared)
        return result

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
        if room := self._dispatcher.room:
            context = min(context, room.max_model_len)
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
        is_serving = self._dispatcher.ready and not self.open_requests.stopping
        return Response(status_code=200 if is_serving else 503)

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
