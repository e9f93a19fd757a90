"""The `Ingress` deployment."""

import asyncio
import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import ray
import uvicorn
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments.api.app import Api
from deployments.api.calls import answer_call
from deployments.api.reading.readers import Readers
from deployments.api.reading.tasks import ModelSetup
from deployments.api.served import ServedModel
from deployments.config import Config
from deployments.config.models import with_limits
from deployments.failed_start import reporting_failure
from deployments.folder_digests import refuse_changed_files
from deployments.garbage import collect_rarely
from deployments.log import log
from deployments.metrics.demand import Demand
from deployments.metrics.handover import IngressState
from deployments.metrics.ledger import Answer
from deployments.metrics.reporter import Reporter
from deployments.preprocessing import load_preprocessing, load_tokenizer
from deployments.redeploy import wait_to_take_over
from deployments.server_folder import SOCKET_VARIABLE, ServerFolder
from deployments.transport.directory import Directory
from deployments.transport.dispatcher import Deployments, Dispatcher
from deployments.transport.endpoint import Identity
from engine.config import StartupError
from preprocess.card import ModelCard
from rayloom.transports import Answers

_FAST_PATH = ("RAY_SERVE_ENABLE_HA_PROXY", "RAY_SERVE_THROUGHPUT_OPTIMIZED")
_EDGE = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
_CONNECT_S, _LAST_SPANS_S = 5.0, 2.0
ACCEPTS_PER_TURN = 64


class ModelEntry(NamedTuple):
    """What the app's builder tells the ingress of each model."""

    config: Config
    card: ModelCard
    packed_tokens: bytes


class HandleIngress:
    """It takes calls only by handle, as an app can have only one deployment that speaks HTTP."""

    async def __init__(  # type: ignore[misc]
        self,
        entries: list[ModelEntry],
        engines: list[DeploymentHandle],
        prefills: list[DeploymentHandle | None],
        pool: DeploymentHandle | None,
        pool_id: str,
        server_folder: ServerFolder | None,
    ) -> None:
        with reporting_failure(server_folder):
            self._prepare()
            self._config = entries[0].config  # It has the keys that all models share.
            self._setups = list(map(_load, entries))
            self._limits: Any = {}
            self._readers = Readers(self._setups, watched_thread=threading.get_native_id())
            await self._readers.start()
            app_name, self._actor = engines[0].app_name, ray.get_runtime_context().current_actor
            self._reporter, self._directory = Reporter(app_name, self._actor), Directory()
            self._dispatchers = [
                Dispatcher(
                    config,
                    Deployments(
                        _identity(handle, card.model_id),
                        None if card.embedding or pool is None else _identity(pool, pool_id),
                        None if prefill is None else _identity(prefill, card.model_id),
                    ),
                    self._directory,
                    self._reporter,
                )
                for (config, card, _), handle, prefill in zip(
                    entries, engines, prefills, strict=True
                )
            ]
            models = list(map(ServedModel, self._setups, self._dispatchers))
            self._catalogues = [one for model in models for one in model.catalogues.values()]
            for catalogue in self._catalogues:
                await catalogue.start(app_name)
            self._api = Api(models, self._readers, self._reporter)
            self._key_follower = asyncio.create_task(self._api.keys.follow_file())
            self._serving_since = 0.0
            self._ending: asyncio.Task[None] | None = None
            self._reporter.demand_sources.append(self._demand)
            self._reporter.state_source = self._state
            self._reporter.listeners.append(self._end_if_told)
            if path := os.environ.get(SOCKET_VARIABLE):
                self._drainer = asyncio.create_task(self._drain_when_asked(path))
            collect_rarely()
            await wait_to_take_over(self._state, partial(self._directory.end_unused, app_name))
            # A replica that joins a running app should not get requests before it has found the
            # actors. One that starts before them goes on after this, and its requests wait.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CONNECT_S):
                    while not all(one.can_answer for one in self._dispatchers):  # noqa: ASYNC110
                        await asyncio.sleep(0.02)
            self._serving_since = time.time()
            self._reporter.metrics_of(None).set("rayloom:replicas", 1, "Ingress")
            self._reporter.report_now()

    def _prepare(self) -> None:
        # Serve gives a second one another name. The two would share one ledger.
        if serve.get_replica_context().deployment != "Ingress":
            raise StartupError(
                "an app can have only one deployment named Ingress, so call rayloom.bind once, "
                "with several `models`"
            )

    async def answer(self, path: str, bodies: Sequence[bytes], key: str) -> Answers:
        """The `rayloom` package calls this by handle."""
        async with contextlib.aclosing(answer_call(self._api.app, path, bodies, key)) as call:
            async for pieces in call:
                yield pieces

    async def reconfigure(self, limits: Any) -> None:
        """Serve calls this with the deployment's `user_config`, at start and when that changes."""
        if (limits := limits or {}) != self._limits:
            await self._change_limits(limits)
        await self._api.shares.follow_config()

    async def _change_limits(self, limits: Any) -> None:
        try:
            configs = with_limits([setup.config for setup in self._setups], limits)
        except StartupError as error:
            # Raising is the only way to fail the deploy. Serve then changes no more replicas.
            log.error(cause := f"The ingress's user_config is not valid: {error}")
            raise StartupError(cause) from None
        self._limits = limits
        self._api.reconfigure(configs)
        pairs = zip(self._setups, configs, strict=True)
        await self._readers.reconfigure([replace(setup, config=config) for setup, config in pairs])

    def _demand(self) -> dict[str, Demand]:
        load = len(self._api.open_requests) / self._config.ingress_target_requests
        return {"Ingress": Demand(loads={self._reporter.address: load})}

    def _state(self) -> IngressState:
        needs: dict[str, list[list[str]]] = {}
        for one in self._dispatchers:
            needs.setdefault(one.config.model_names[0], []).append(one.needs)
        return IngressState(
            serve.get_replica_context().code_version,
            self._serving_since,
            self._config.room_timeout_s or 0,
            {name: found for one in self._dispatchers for name, found in one.actors.items()},
            list(needs.values()),
        )

    def _end_if_told(self, answer: Answer) -> None:
        if answer.must_end and not self._ending:
            self._ending = asyncio.create_task(self._make_room_for_successor())

    async def _make_room_for_successor(self) -> None:
        await self._api.open_requests.drain(self._config.shutdown_timeout_s)
        await self.__del__()
        ray.kill(self._actor)

    async def _drain_when_asked(self, path: str) -> None:
        incoming, outgoing = await asyncio.open_unix_connection(path)
        outgoing.write(b"%f" % self._config.shutdown_timeout_s)
        await incoming.read()
        await self._api.open_requests.drain(self._config.shutdown_timeout_s)
        await self._send_last_spans()
        outgoing.close()

    async def _send_last_spans(self) -> None:
        if tracing := self._api.tracing:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(tracing.flush), _LAST_SPANS_S)

    async def __del__(self) -> None:
        if hasattr(self, "_readers"):
            self._readers.close()
        if hasattr(self, "_api"):
            await self._send_last_spans()
            await asyncio.gather(*(catalogue.close() for catalogue in self._catalogues))
        if hasattr(self, "_dispatchers"):
            self._directory.close()
            await asyncio.gather(*(dispatcher.close() for dispatcher in self._dispatchers))
            self._reporter.metrics_of(None).set("rayloom:replicas", 0, "Ingress")
            await self._reporter.close()


@serve.ingress()
class Ingress(HandleIngress):
    def _prepare(self) -> None:
        _warn_of_missing_settings()
        accept_in_bursts()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api.app


def _identity(handle: DeploymentHandle, model_id: str) -> Identity:
    """No call goes by the handle. Binding it is what makes its deployment a part of the app."""
    return Identity(handle.app_name, handle.deployment_name, model_id)


def _warn_of_missing_settings() -> None:
    if sys.platform == "linux" and any(os.environ.get(name) != "1" for name in _FAST_PATH):
        log.warning(
            "Serving on Ray's slower path: set %s=1 and %s=1 when the cluster starts, "
            "or under controller_options as serve.yaml does.",
            *_FAST_PATH,
        )
    if not os.environ.get(_EDGE):
        log.warning("Some headers can make a request fail: set %s as serve.yaml does.", _EDGE)


def _load(entry: ModelEntry) -> ModelSetup:
    config, card, packed_tokens = entry
    # The node that built the app may have lacked the variable.
    config = config.with_key_from_environment()
    refuse_changed_files(card.digests)
    encoder, family = load_preprocessing(config, load_tokenizer(config))
    return ModelSetup(
        config=config, card=card, encoder=encoder, family=family, packed_tokens=packed_tokens
    )


class BurstServer(uvicorn.Server):
    """Accepts many connections in each turn of the event loop.

    uvloop accepts one a turn from each listening socket, and a busy replica's turns are long. A
    crowd of new clients could wait a minute, and HAProxy's health check would time out behind them.
    """

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        # The copies share one queue of connections, and uvloop accepts from each of them.
        copies = [one.dup() for one in sockets or () for _ in range(ACCEPTS_PER_TURN - 1)]
        await super().serve(sockets and sockets + copies)


def accept_in_bursts() -> None:
    """Serve starts its `uvicorn.Server` after the replica's `__init__`, and takes no other."""
    uvicorn.Server = BurstServer  # type: ignore[misc]
