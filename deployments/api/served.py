"""One version of a model, as an ingress replica serves it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from deployments.api.adapters import Adapters
from deployments.api.catalogues import FollowedCatalogue
from deployments.api.images import ImageLoader
from deployments.api.keys import Key
from deployments.api.protocols.catalogues import CatalogueState
from deployments.api.reading.tasks import ModelSetup, ModelStatus
from deployments.api.reading.versions import VersionStatus
from deployments.config import Config
from deployments.transport.dispatcher import Dispatcher
from deployments.transport.failures import Unavailable
from preprocess.catalogues.changes import CatalogueChange
from preprocess.errors import RequestError

_LOOK_AROUND_S = 0.5


class ServedModel:
    def __init__(self, setup: ModelSetup, dispatcher: Dispatcher) -> None:
        self._setup, self.card = setup, setup.card
        self.dispatcher = dispatcher
        self.adapters = Adapters(setup.config, setup.card)
        self.images = ImageLoader(setup.config, setup.family) if setup.family else None
        self.catalogues = {
            name: FollowedCatalogue(
                source, setup.encoder.speller(self.card.eos_token_ids), dispatcher
            )
            for name, source in setup.card.catalogues.items()
        }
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

    def catalogue_states(self) -> list[CatalogueState]:
        return [one.state(self.card.name, self.version) for one in self.catalogues.values()]

    async def change_catalogue(self, change: CatalogueChange, alone: bool) -> list[CatalogueState]:
        """Of all the model's versions, or of this one `alone`. Those with one file share it."""
        models = [self] if alone else self.versions
        found = [one.catalogues[change.name] for one in models if change.name in one.catalogues]
        if not found:
            raise RequestError(f"There is no catalogue {change.name!r}.", "name", 404)
        if not all(one.source.file.updatable for one in found):
            problem = f"The catalogue {change.name!r} is not updatable in this server's config."
            raise RequestError(problem, "name", 403)
        for catalogue in {one.source.key: one for one in found}.values():
            await catalogue.change(change)
        states = (state for one in models for state in one.catalogue_states())
        return [state for state in states if state.name == change.name]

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
