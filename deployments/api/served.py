"""One version of a model, as an ingress replica serves it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from deployments.api.adapters import Adapters
from deployments.api.images import ImageLoader
from deployments.api.keys import Key
from deployments.api.reading.tasks import ModelSetup, ModelStatus
from deployments.api.reading.versions import VersionStatus
from deployments.config import Config
from deployments.transport.dispatcher import Dispatcher
from deployments.transport.failures import Unavailable

_LOOK_AROUND_S = 0.5


class ServedModel:
    def __init__(self, setup: ModelSetup, dispatcher: Dispatcher) -> None:
        self._setup, self.card = setup, setup.card
        self.dispatcher = dispatcher
        self.adapters = Adapters(setup.config, setup.card)
        self.images = ImageLoader(setup.config, setup.family) if setup.family else None
        self.version = setup.version
        # All that have its name, itself included.
        self.versions: Sequence[ServedModel] = [self]
        # An admin's share, which stands in for the config's.
        self.ordered_share: float | None = None

    @property
    def config(self) -> Config:
        return self.dispatcher.config

    @property
    def share(self) -> float:
        share = self.config.traffic_share if self.ordered_share is None else self.ordered_share
        return 100.0 if share is None else share

    def status_for(self, key: Key) -> ModelStatus:
        adapters = self.adapters.names
        return ModelStatus(
            self.dispatcher.capacity,
            not self.dispatcher.has_capacity(key.team),
            adapters if key.models is None else [name for name in key.models if name in adapters],
            not key.may_use(*self.config.model_names),
            VersionStatus(self.share, self.dispatcher.ready, self.dispatcher.has_failed),
        )

    async def wait_for_engine(self, or_another_version: bool) -> None:
        """It wakes this version, or another if this one has failed to start."""
        if len(self.versions) == 1 or not or_another_version:
            await self.dispatcher.wait_until_ready()
            return
        dispatchers = [one.dispatcher for one in (self, *self.versions)]
        deadline = asyncio.get_running_loop().time() + self.config.recovery_timeout_s
        while not any(one.ready for one in dispatchers):
            awaited = min(dispatchers, key=lambda one: one.has_failed)
            if asyncio.get_running_loop().time() > deadline:
                raise Unavailable(awaited.trouble)
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(awaited.wait_until_ready(), _LOOK_AROUND_S)
            except Unavailable:
                if all(one.has_failed for one in dispatchers):
                    raise

    @property
    def max_model_len(self) -> int:
        return self._setup.context(self.dispatcher.capacity)

    def reconfigure(self, config: Config) -> None:
        self.dispatcher.config = config
        if self.images:
            self.images.config = config
