"""The one actor that makes each version of an app's catalogues, and owns it in the object store.

No request passes through it. Ingress replicas follow it, and each keeps the present version. If the
keeper dies, they give theirs to the next one, so a change is lost only with all of them at once.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ray

from deployments.garbage import collection_paused
from deployments.log import log
from deployments.metrics.ledger import ABANDONED_S, Abandonment, find_on_head
from engine.container import return_arrays_when_freed
from preprocess.card import NamedCatalogue
from preprocess.catalogues.catalogue import Catalogue
from preprocess.catalogues.changes import CatalogueChange, changed, load
from preprocess.catalogues.rows import CatalogueError, Speller

# A follower that hears of no change asks again after so long.
_FOLLOW_S = 5.0
# A change waits so long at most for a follower, which may have died.
SWITCH_S = 30.0
# After a keeper's death, its other followers get so long to find the new one.
_RETURN_S = 2.0
_NICENESS = 10


class Edition(NamedTuple):
    """One version of a catalogue, where the keeper has stored it."""

    # How many changes it has had since it was first read.
    number: int
    version: str
    # A reference to the `Catalogue`.
    stored: Any


def find_keeper(app_name: str) -> Any:
    # It outlives an upgrade, so a change to what it is sent needs a new namespace.
    return find_on_head(CatalogueKeeper, app_name, "rayloom-catalogues-1", True)


class _Kept:
    edition: Edition | None = None

    def __init__(self, source: NamedCatalogue, speller: Speller) -> None:
        self.source, self.speller = source, speller
        self.turn, self.has_changed = asyncio.Lock(), asyncio.Event()
        # For each ingress replica: when it last asked, and the number that it has.
        self.followers: dict[int, tuple[float, int]] = {}
        self.needed_at = self.changeable_at = time.monotonic()

    def hear(self, follower: int, number: int) -> None:
        self.needed_at = time.monotonic()
        self.followers[follower] = self.needed_at, number

    async def publish(self, number: int, make: Callable[[], Catalogue]) -> None:
        def store() -> Edition:
            with collection_paused():
                catalogue = make()
            ids = "without" if catalogue.ids is None else "with"
            log.info(
                "The catalogue %r has the version %s: %d items %s ids, in %d subsets.",
                *(self.source.name, catalogue.trie.version, len(catalogue), ids),
                len(catalogue.subsets),
            )
            return Edition(number, catalogue.trie.version, ray.put(catalogue))

        self.edition, has_changed = await asyncio.to_thread(store), self.has_changed
        self.has_changed = asyncio.Event()
        has_changed.set()


class CatalogueKeeper:
    """A call that finds a catalogue at fault gives the cause as a string."""

    def __init__(self, has_own_process: bool = False) -> None:
        if has_own_process:
            # Sorting millions of items must not take an engine's cores, nor keep memory.
            os.nice(_NICENESS)
            return_arrays_when_freed()
        self._kept: dict[str, _Kept] = {}
        self._abandonment = Abandonment()
        self._abandonment.put_off()

    async def open(
        self,
        source: NamedCatalogue,
        speller: Speller,
        follower: int,
        number: int,
        own: Catalogue | None,
    ) -> Edition | str:
        """`own` is what the caller has from an earlier keeper, after so many changes."""
        kept = self._kept.setdefault(source.key, _Kept(source, speller))
        async with kept.turn:
            if own and kept.edition is None:
                kept.changeable_at = time.monotonic() + _RETURN_S
            try:
                if kept.edition is None or kept.edition.number < number:
                    await kept.publish(number, lambda: own or load(source.file, speller))
            except CatalogueError as error:
                return str(error)
            kept.hear(follower, number)
        assert kept.edition is not None
        return kept.edition

    async def follow(self, key: str, follower: int, number: int) -> Edition | None:
        """Waits a while for a later edition than the follower has, and gives the present one."""
        self._abandonment.put_off()
        kept, now = self._kept[key], time.monotonic()
        kept.hear(follower, number)
        # A redeploy has left these behind.
        self._kept = {
            key: one for key, one in self._kept.items() if now - one.needed_at < ABANDONED_S
        }
        if kept.edition and kept.edition.number == number:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(kept.has_changed.wait(), _FOLLOW_S)
        return kept.edition

    async def change(self, key: str, change: CatalogueChange) -> Edition | str:
        """Returns once every ingress replica gives the new version to its requests."""
        kept = self._kept[key]
        await asyncio.sleep(kept.changeable_at - time.monotonic())
        async with kept.turn:
            assert kept.edition is not None
            number, present = kept.edition.number + 1, await kept.edition.stored
            try:
                make = partial(changed, present, change, kept.source.file, kept.speller)
                await kept.publish(number, make)
            except CatalogueError as error:
                return str(error)
            edition, since = kept.edition, time.monotonic() - 2 * _FOLLOW_S
        kept.followers = {who: last for who, last in kept.followers.items() if last[0] > since}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SWITCH_S):
                while any(has < number for _, has in kept.followers.values()):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
        return edition

    async def leave(self, key: str, follower: int) -> None:
        """So that no change waits for it."""
        self._kept[key].followers.pop(follower, None)
