"""The ASGI app. It takes a request of any protocol from its body to its reply."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import orjson
from pydantic import BaseModel
from starlette import routing
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.api.admission import OpenRequest, OpenRequests, Uploads
from deployments.api.errors import OPENAI_ERRORS, as_request_error, is_unknown_model
from deployments.api.exchange import Exchange, client_id_of
from deployments.api.keys import Key, Keys
from deployments.api.pages import Pages
from deployments.api.protocols.adapters import AdapterState
from deployments.api.protocols.body import AdapterChange, Change, ShareChange
from deployments.api.protocols.catalogues import CatalogueStates
from deployments.api.protocols.shares import SharesState
from deployments.api.quotas import Quotas
from deployments.api.reading.readers import Readers
from deployments.api.reading.tasks import Outcome, PausedRequest, PreparedJob, ReadResult, ReadTask
from deployments.api.reading.versions import VERSION_HEADER
from deployments.api.replies.reply import Reply
from deployments.api.replies.writer import ReplyWriter
from deployments.api.routes import ROUTES, Route
from deployments.api.served import ServedModel
from deployments.api.shares import Shares
from deployments.api.status import oldest_requests
from deployments.config import Config
from deployments.log import log
from deployments.metrics.reporter import Reporter
from deployments.transport.failures import QueueFull
from preprocess.errors import RequestError
from preprocess.job import Job

if TYPE_CHECKING:
    from deployments.api.tracing import Tracing


@dataclass(frozen=True)
class _RouteApp:
    """Starlette calls an object as plain ASGI. It would wrap a function, and each of its writes."""

    route: Route
    handle: Callable[[Route, Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.handle(self.route, Request(scope, receive), send)
        except asyncio.CancelledError as disconnect:
            # Serve keeps this task in a reference cycle, and its traceback grows until it ends.
            task, error = asyncio.current_task(), disconnect
            assert task is not None
            task.add_done_callback(lambda _: _let_go(error))
            raise


def _let_go(error: BaseException) -> None:
    """Drops its frames, which would keep prompts and pixels until a garbage collection."""
    error.__traceback__ = None
    if error.__context__ is not None:
        _let_go(error.__context__)


class Api:
    def __init__(self, models: Sequence[ServedModel], readers: Readers, reporter: Reporter) -> None:
        self._models = models
        self._readers = readers
        self._reporter = reporter
        config = models[0].config  # It has the keys that all models share.
        self.keys, self._quotas = Keys(config), Quotas(reporter)
        for model in models:
            model.versions = [one for one in models if one.card.name == model.card.name]
        self.shares = Shares(models, reporter)
        self._uploads = Uploads(config)
        self._logs_requests = config.enable_log_requests
        self.tracing = _start_tracing(config.otlp_traces_endpoint)
        # This bounds the requests that are still being read, too.
        self.open_requests = OpenRequests(self._most_open_requests(), reporter.metrics_of(None))
        self._pages = Pages(models, self.open_requests, reporter, self.keys)
        # These are in order of arrival.
        self._exchanges: dict[Exchange, None] = {}
        reporter.requests_source = lambda: oldest_requests(self._exchanges)

        self._router = routing.Router(
            [
                routing.Route(route.path, _RouteApp(route, self._handle), methods=[route.method])
                for route in ROUTES.values()
            ]
        )
        self.app: ASGIApp = self
        if origins := config.allowed_origins:
            self.app = CORSMiddleware(self, origins, allow_methods=["*"], allow_headers=["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # With this, the router raises its refusals and sends none itself.
        try:
            await self._router(scope, receive, send)
        except HTTPException as error:
            await _answer_unrouted(scope, error)(scope, receive, send)

    def reconfigure(self, configs: Sequence[Config]) -> None:
        for model, config in zip(self._models, configs, strict=True):
            model.reconfigure(config)
        self._uploads.config = configs[0]
        self.open_requests.limit = self._most_open_requests()

    def _most_open_requests(self) -> int:
        return sum(model.config.max_open_choices for model in self._models)

    async def _handle(self, route: Route, http: Request, send: Send) -> None:
        exchange = Exchange(route, http, route.id_prefix + secrets.token_hex(16))
        try:
            if route.needs_key:
                exchange.key = http.state.key = self.keys.check(http.headers)
            if route.needs_admin and not exchange.key.is_admin:
                raise RequestError("This takes an admin key.", status=403)
            page = await getattr(self._pages, route.page)(http) if route.page else None
        except Exception as error:
            page = route.errors.response(self._count_error(exchange, error))
            if not route.page:
                self._log_and_trace(exchange)
        await (page(http.scope, http.receive, send) if page else self._respond(exchange, send))

    async def _respond(self, exchange: Exchange, send: Send) -> None:
        """Serve cancels this task when the client disconnects, which aborts the job."""
        writer = ReplyWriter(
            send, lambda: self._quotas.headers(exchange.key) | exchange.version_header
        )
        self._exchanges[exchange] = None
        try:
            async with self.open_requests.admit(exchange.key.team) as request:
                with self._quotas.admit(exchange), ExitStack() as until_the_end:
                    outcome = await self._read(exchange, request, writer, until_the_end)
                    if isinstance(outcome, PreparedJob):
                        assert exchange.model is not None
                        async with exchange.model.adapters.noticing_removal(exchange.adapter):
                            await self._run(exchange, outcome, writer)
                    elif isinstance(outcome, Change):
                        state = await self._change(exchange, outcome)
                        await writer.json([state.model_dump_json().encode()])
                    else:
                        assert isinstance(outcome, bytes)
                        await writer.json([outcome])
            exchange.status = 200
        except ClientDisconnect:
            pass
        except Exception as error:
            answer = self._count_error(exchange, error)
            if exchange.reply and writer.is_streaming:
                await writer.break_off(exchange.reply.failure(answer))
            elif writer.is_streaming:
                body = orjson.dumps(exchange.route.errors.body(answer))
                await writer.break_off(b"event: error\ndata: %b\n\n" % body)
            else:
                await writer.refuse(exchange.route.errors.response(answer))
        finally:
            del self._exchanges[exchange]
            self._log_and_trace(exchange)

    async def _change(self, exchange: Exchange, change: Change) -> BaseModel:
        model = exchange.model
        assert model is not None
        if isinstance(change, AdapterChange):
            await model.adapters.change(change)
            return AdapterState(lora_name=change.name, loaded=bool(change.path))
        exchange.version, name = None, model.card.name
        if isinstance(change, ShareChange):
            return SharesState(model=name, shares=await self.shares.change(name, change.shares))
        is_pinned = VERSION_HEADER in exchange.http.headers
        return CatalogueStates(data=await model.change_catalogue(change, alone=is_pinned))

    async def _read(
        self,
        exchange: Exchange,
        request: OpenRequest,
        writer: ReplyWriter,
        until_the_end: ExitStack,
    ) -> Outcome:
        if exchange.route.needs_engine and not any(
            model.dispatcher.has_capacity(exchange.key.team) for model in self._models
        ):
            raise QueueFull
        async with self._uploads.body_of(exchange.http, request) as body:
            pinned = exchange.http.headers.get(VERSION_HEADER)
            task = ReadTask(exchange.route.path, body, (), exchange.id, version=pinned)
            model, outcome = await self._read_step(exchange, task)
            if pinned and exchange.route.needs_engine:
                _refuse_unready_version(model)
            while isinstance(outcome, PausedRequest) and not outcome.urls:
                if len(model.versions) > 1 and not pinned:
                    exchange.version = None
                self._uploads.blame_for_waiting(request)
                # Its reply depends on what the first engine has room for, so there is none yet.
                comments = writer.kept_alive(Reply().keep_alive)
                with comments if outcome.is_streamed else nullcontext():
                    await model.wait_for_engine(or_another_version=not pinned)
                task = task._replace(body=outcome.state, resumes=True)
                model, outcome = await self._read_step(exchange, task)
            if not (model.images and isinstance(outcome, PausedRequest)):
                return outcome
            images, (state, urls, optional, _) = model.images, outcome
            task = task._replace(version=model.version)
            while True:
                pictures = await images.open(urls, optional)
                sizes = [picture.size if picture else None for picture in pictures]
                task = task._replace(body=state, resumes=True, image_sizes=sizes)
                _, outcome = await self._read_step(exchange, task)
                if not (any(pictures) and isinstance(outcome, PreparedJob)):
                    return outcome
                assert isinstance(outcome.job, Job)
                if job := await images.add_pixels(outcome.job, pictures, until_the_end, optional):
                    return outcome._replace(job=job)
                # Some were broken past their headers. An empty URL will not open at all.
                urls = [url if one else "" for url, one in zip(urls, pictures, strict=True)]

    async def _read_step(self, exchange: Exchange, task: ReadTask) -> tuple[ServedModel, Outcome]:
        result = await self._run_task(task, exchange.key)
        number, outcome, adapter, left_out_tools, passed_over = result
        if passed_over is not None and exchange.route.needs_engine:
            self._models[passed_over].dispatcher.wake()
        if left_out_tools:
            _log_left_out(left_out_tools)
        exchange.model = model = self._models[number]
        exchange.version = model.version
        if adapter:
            exchange.adapter = await model.adapters.find(adapter)
        partition = exchange.key.cache_partition
        if partition and isinstance(outcome, PreparedJob) and isinstance(job := outcome.job, Job):
            # Partitions have one length, so no `cache_salt` leads from one into another.
            outcome = outcome._replace(job=replace(job, salt=partition + job.salt))
        return model, outcome

    async def _run_task(self, task: ReadTask, key: Key) -> ReadResult:
        def with_statuses() -> ReadTask:
            return task._replace(statuses=[model.status_for(key) for model in self._models])

        try:
            return await self._readers.run(with_statuses())
        except RequestError as error:
            if not (is_unknown_model(error) and any(one.config.lora_dir for one in self._models)):
                raise
        # It may be an adapter that has come since the last look.
        await asyncio.gather(*(model.adapters.refresh() for model in self._models))
        return await self._readers.run(with_statuses())

    async def _run(self, exchange: Exchange, prepared: PreparedJob, writer: ReplyWriter) -> None:
        assert exchange.model is not None
        job, reply = prepared
        exchange.reply = reply
        if isinstance(job, Job) and job.wanted_items and job.wanted_items.name is not None:
            job, version = await exchange.model.catalogues[job.wanted_items.name].give_to(job)
            reply.name_catalogue_version(version)
        if isinstance(job, Job) and (exchange.adapter or self.tracing):
            job = replace(job, adapter=exchange.adapter, is_timed=bool(self.tracing))
        key, dispatcher = exchange.key, exchange.model.dispatcher
        self._quotas.check_prompt(key, job.prompt_tokens)
        with writer.kept_alive(reply.keep_alive) if reply.is_streamed else nullcontext():
            async with dispatcher.run(exchange.id, job, exchange.arrived_at, key.team) as in_flight:
                exchange.in_flight = in_flight
                self._quotas.charge(key, "prompt", job.prompt_tokens)
                if reply.is_streamed:
                    in_flight.try_write = writer.try_write
                    await writer.events(())
                    async for updates in in_flight:
                        are_last = in_flight.is_over
                        await writer.events(_events(reply, updates, are_last), are_last)
                else:
                    async for updates in in_flight:
                        reply.gather(updates)
                    await writer.json(reply.whole())

    def _count_error(self, exchange: Exchange, error: Exception) -> RequestError:
        """Count an error, and word it for the route's protocol."""
        answer = as_request_error(error, exchange.id, exchange.label)
        exchange.status, answer.request_id = answer.status, exchange.client_id
        _let_go(error)
        exchange.route.name_field_of(answer)
        metrics = self._reporter.metrics_of(
            exchange.model.config.label if exchange.model else answer.model
        )
        metrics.add("rayloom:request_errors", label=str(answer.status))
        return answer

    def _log_and_trace(self, exchange: Exchange) -> None:
        exchange.ended_at = time.monotonic()
        self._quotas.count(exchange)
        if self._logs_requests:
            log.info("%s", exchange.log_line())
        if self.tracing and exchange.route.needs_engine:
            self.tracing.trace(exchange)
        # It has the request's prompts and pixels, which must not wait for a garbage collection.
        exchange.in_flight = None


def _refuse_unready_version(model: ServedModel) -> None:
    """One that is asleep is woken, and the only one is waited for as always."""
    if len(model.versions) > 1 and not model.dispatcher.can_answer:
        version = f"The version `{model.version}` of `{model.card.name}`"
        raise RequestError(f"{version} is not ready. {model.dispatcher.trouble}", status=503)


def _events(reply: Reply, updates: list[Any], are_last: bool) -> Iterator[bytes]:
    """The closing events go with the last output, which saves a write."""
    yield from reply.events(updates)
    if are_last:
        yield from reply.closing()


@lru_cache(64)
def _log_left_out(tool_types: tuple[str, ...]) -> None:
    """This is logged only once, since an agent sends the same tools with every turn."""
    log.info(
        "Requests have tools that cannot be called here, which are left out: %r", tool_types[:16]
    )


def _start_tracing(endpoint: str | None) -> "Tracing | None":
    if endpoint is None:
        return None
    # It is imported late, because most servers do without it.
    from deployments.api.tracing import Tracing

    return Tracing(endpoint)


def _answer_unrouted(scope: Scope, error: HTTPException) -> Response:
    path = scope["path"]
    message = f"{error.detail}: there is no route {scope['method']} {path:.200}"
    answer = RequestError(message, status=error.status_code)
    answer.request_id = client_id_of(Request(scope))
    answer.headers |= error.headers or {}
    nearest = next((route for route in ROUTES.values() if path.startswith(route.path)), None)
    return (nearest.errors if nearest else OPENAI_ERRORS).response(answer)
