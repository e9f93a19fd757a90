"""The `Ingress` deployment."""

import asyncio
import logging
import os
import sys

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.jobs import JobBuilder
from deployments.api.routes import create_app
from deployments.config import Config
from deployments.model_card import ModelCard, load_tokenizer
from deployments.transport.dispatcher import Dispatcher
from preprocess.prompts import PromptEncoder

_log = logging.getLogger("rayloom")

_FAST_PATH = ("RAY_SERVE_ENABLE_HA_PROXY", "RAY_SERVE_THROUGHPUT_OPTIMIZED")
_CONNECT_S = 5.0


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: Config, card: ModelCard, engines: DeploymentHandle, pool: DeploymentHandle
    ) -> None:
        if sys.platform == "linux" and any(os.environ.get(name) != "1" for name in _FAST_PATH):
            _log.warning(
                "Serving on Ray's slower path: set %s=1 and %s=1 when the cluster starts, "
                "or under controller_options as serve.yaml does.",
                *_FAST_PATH,
            )
        encoder = PromptEncoder(load_tokenizer(config), card.vocab_size, card.max_model_len)
        self._dispatcher = Dispatcher(config, engines, pool)
        self._app = create_app(config, card, JobBuilder(config, card, encoder), self._dispatcher)
        # A replica that joins a running app must not get requests before it has found the
        # actors. One that starts before them goes on after this, and answers 503 meanwhile.
        for _ in range(50):
            if not self._dispatcher.ready:
                await asyncio.sleep(_CONNECT_S / 50)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def __del__(self) -> None:
        if hasattr(self, "_dispatcher"):
            await self._dispatcher.close()
