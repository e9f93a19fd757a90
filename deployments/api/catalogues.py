"""A named catalogue, as an ingress replica follows it and gives it to requests.

A request takes the version that is there when it has been read, and keeps that to its end.
"""

import asyncio
import contextlib
import secrets
from typing import Any, cast

from ray.exceptions import RayError

from deployments.api.protocols.catalogues import CatalogueState
from deployments.catalogue_keeper import SWITCH_S, Edition, find_keeper
from deployments.transport.dispatcher import Dispatcher
from engine.config import StartupError
from engine.messages import Trie
from preprocess.card import NamedCatalogue
from preprocess.catalogues.catalogue import Catalogue
from preprocess.catalogues.changes import CatalogueChange
from preprocess.catalogues.rows import Speller
from preprocess.errors import RequestError
from preprocess.job import Job
from preprocess.jobs.catalogues import is_quick, with_catalogue

_RETRY_S, _BRIEFLY_S = 0.2, 1.0


class FollowedCatalogue:
    def __init__(self, source: NamedCatalogue, speller: Speller, dispatcher: Dispatcher) -> None:
        self.source, self._speller, self._dispatcher = source, speller, dispatcher
        self._address = secrets.randbits(62)
        self._keeper: Any = None
        self._edition = Edition(0, "", None)
        self._catalogue: Catalogue | None = None
        self._following: asyncio.Task[None] | None = None

    async def start(self, app_name: str) -> None:
        self._app_name = app_name
        await self._connect()
        self._following = asyncio.create_task(self._follow_forever())

    async def close(self) -> None:
        if self._following:
            self._following.cancel()
            with contextlib.suppress(RayError, TimeoutError):
                leaving = self._keeper.leave.remote(self.source.key, self._address)
                await asyncio.wait_for(leaving, _BRIEFLY_S)

    def state(self, model: str, model_version: str) -> CatalogueState:
        assert self._catalogue is not None
        return CatalogueState(
            name=self.source.name,
            model=model,
            model_version=model_version,
            version=self._edition.version,
            items=len(self._catalogue),
            subsets={name: one.stop - one.start for name, one in self._catalogue.subsets.items()},
        )

    async def give_to(self, job: Job) -> tuple[Job, str]:
        """Also returns the version."""
        catalogue, edition = self._catalogue, self._edition
        assert catalogue is not None
        # An engine reads the trie from the object store.
        arguments = job, catalogue, self._speller, cast(Trie, edition)
        if is_quick(job, catalogue):
            return with_catalogue(*arguments), edition.version
        return await asyncio.to_thread(with_catalogue, *arguments), edition.version

    async def change(self, change: CatalogueChange) -> None:
        try:
            outcome = await self._keeper.change.remote(self.source.key, change)
        except RayError:
            problem = "The catalogue cannot be changed now. Try again shortly."
            raise RequestError(problem, status=503) from None
        if isinstance(outcome, str):
            raise RequestError(f"Nothing has changed, as the catalogue {outcome}.")

    async def _connect(self) -> None:
        keeper = await asyncio.to_thread(find_keeper, self._app_name)
        own = self._address, self._edition.number, self._catalogue
        if isinstance(outcome := await keeper.open.remote(self.source, self._speller, *own), str):
            name, path = self.source.name, self.source.file.path
            raise StartupError(f"catalogues: {name!r}, in {path}: {outcome}")
        self._keeper = keeper
        await self._adopt(outcome)

    async def _follow_forever(self) -> None:
        while True:
            try:
                asking = self.source.key, self._address, self._edition.number
                await self._adopt(await self._keeper.follow.remote(*asking))
            except RayError:
                await asyncio.sleep(_RETRY_S)
                with contextlib.suppress(RayError, ValueError):
                    await self._connect()

    async def _adopt(self, edition: Edition) -> None:
        """The engines get it first, so that no request waits. They drop what nobody names."""
        is_new = edition != self._edition
        catalogue = await edition.stored if is_new else self._catalogue
        calls = [engine.hold_catalogue.remote(edition) for engine in self._dispatcher.engine_actors]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SWITCH_S / 2 if is_new else _BRIEFLY_S):
                await asyncio.gather(*calls, return_exceptions=True)
        self._edition, self._catalogue = edition, catalogue
