"""The `Ingress` deployment."""

import asyncio
import contextlib
import os
import sys

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.card import ModelCard
from deployments.api.reading.readers import Readers
from deployments.api.reading.tasks import ReaderSetup
from deployments.api.routes import Routes
from deployments.config import Config
from deployments.garbage import collect_rarely
from deployments.local.home import Home
from deployments.log import log
from deployments.metrics.reporter import Reporter
from deployments.model_card import load_preprocessing
from deployments.scaling import LOAD
from deployments.tokenizer import load_tokenizer
from deployments.transport.dispatcher import Dispatcher
from deployments.transport.generation import Unavailable

_FAST_PATH = ("RAY_SERVE_ENABLE_HA_PROXY", "RAY_SERVE_THROUGHPUT_OPTIMIZED")
_EDGE = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
_CONNECT_S = 5.0


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        config: Config,
        card: ModelCard,
        packed_tokens: bytes,
        engines: DeploymentHandle,
        pool: DeploymentHandle,
        home: Home | None,
    ) -> None:
        if sys.platform == "linux" and any(os.environ.get(name) != "1" for name in _FAST_PATH):
            log.warning(
                "Serving on Ray's slower path: set %s=1 and %s=1 when the cluster starts, "
                "or under controller_options as serve.yaml does.",
                *_FAST_PATH,
            )
        if not os.environ.get(_EDGE):
            log.warning("Some headers can make a request fail: set %s as serve.yaml does.", _EDGE)
        encoder, family = load_preprocessing(config, load_tokenizer(config))
        self._config = config
        self._readers = Readers(
            ReaderSetup(
                config=config,
                card=card,
                encoder=encoder,
                family=family,
                packed_tokens=packed_tokens,
            )
        )
        await self._readers.start()
        self._reporter = Reporter(engines.app_name)
        self._dispatcher = Dispatcher(config, card.model_id, engines, pool, self._reporter)
        self._routes = Routes(config, card, self._readers, self._dispatcher, self._reporter, family)
        if home is not None:
            self._drainer = asyncio.create_task(self._drain_when_asked(home))
        collect_rarely()
        # A replica that joins a running app should not get requests before it has found the
        # actors. One that starts before them goes on after this, and its requests wait.
        with contextlib.suppress(Unavailable):
            await self._dispatcher.wait_until_ready(_CONNECT_S)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._routes.app

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD: len(self._routes.open_requests) / self._config.ingress_target_requests}

    async def _drain_when_asked(self, home: Home) -> None:
        incoming, outgoing = await asyncio.open_unix_connection(str(home.drain_socket))
        await incoming.read()
        await self._routes.open_requests.drain(self._config.shutdown_timeout_s)
        outgoing.close()

    async def __del__(self) -> None:
        if hasattr(self, "_readers"):
            self._readers.close()
        if hasattr(self, "_dispatcher"):
            await self._dispatcher.close()
            await self._reporter.close()
