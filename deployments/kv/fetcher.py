"""Brings the pages that an engine's sequences wait for from other engines and from the store.

Each source has one round of calls in flight, and the fetches that pile up meanwhile share the next.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError

from deployments.kv.parcels import Packer
from deployments.metrics.catalogue import MetricValues
from deployments.transport import link
from engine.messages import Abort
from engine.scheduling.fetches import Fetch, Offer
from engine.snapshot import Tier

# So many parcels are on their way from one source at most.
_PARCELS_AT_ONCE = 4
# A prefill engine that had nothing new is asked again after this.
_PAUSE_S = 0.02


class Fetcher:
    """It is the engine's `Cluster`."""

    def __init__(
        self,
        address: int,
        format: bytes,
        packer: Packer,
        metrics: MetricValues,
        on_over: Callable[[Fetch], None],
    ) -> None:
        # The `StoreClient` keeps these two up to date.
        self.store: Any = None
        self.stored: set[bytes] = set()
        self._address, self._format, self._packer = address, format, packer
        self._metrics, self._on_over = metrics, on_over
        self._loop = asyncio.get_running_loop()
        # By source: each fetch, and the block that it has got to, or None before its first round.
        self._fetches: dict[int | None, dict[Fetch, int | None]] = {}
        self._tasks: dict[int | None, asyncio.Task[None]] = {}
        self._deadlines: dict[Fetch, asyncio.TimerHandle] = {}

    def fetch(self, fetch: Fetch) -> None:
        self._loop.call_soon_threadsafe(self._begin, fetch)

    async def pull(
        self, source: Any, tier: Tier, keys: list[bytes], is_late: Callable[[], bool] = bool
    ) -> None:
        """Bring these pages into host memory. Any that are lost on the way are left out."""
        runs, wanted = iter(self._packer.runs(keys)), set(keys)

        async def take_runs() -> None:
            for run in runs:
                with contextlib.suppress(RayError):
                    for parcel in () if is_late() else await source.read.remote(self._format, run):
                        taken = await self._packer.unpack(parcel, wanted)
                        self._metrics.add("rayloom:kv_read_bytes", taken, tier)

        await asyncio.gather(*(take_runs() for _ in range(_PARCELS_AT_ONCE)))

    def _begin(self, fetch: Fetch) -> None:
        if fetch.source not in self._fetches:
            self._fetches[fetch.source] = {}
            self._tasks[fetch.source] = asyncio.create_task(self._fetch_all(fetch.source))
        self._fetches[fetch.source][fetch] = None
        # Serve ends a prefill engine that freezes or hangs, and so the wait for it.
        if not fetch.prompt:
            self._deadlines[fetch] = self._loop.call_later(fetch.patience_s, self._end, fetch)

    def _end(self, fetch: Fetch) -> None:
        if deadline := self._deadlines.pop(fetch, None):
            deadline.cancel()
        if not fetch.is_over:
            fetch.is_over = True
            self._on_over(fetch)

    async def _fetch_all(self, address: int | None) -> None:
        fetches = self._fetches[address]
        try:
            # An actor that is gone has no name, which is a ValueError.
            with contextlib.suppress(RayError, ValueError, ConnectionError):
                source = self.store if address is None else await link.find_actor(address)
                while fetches and source:
                    await (self._read_store if address is None else self._ask)(source, fetches)
        finally:
            del self._fetches[address], self._tasks[address]
            for fetch in fetches:
                self._end(fetch)

    def _read_store(self, store: Any, fetches: dict[Fetch, int | None]) -> Awaitable[None]:
        offers = {fetch: Offer(fetch.keys, 0, has_more=False) for fetch in fetches}
        return self._take(store, "store", fetches, offers)

    async def _ask(self, engine: Any, fetches: dict[Fetch, int | None]) -> None:
        messages: list[Any] = []
        asks = {}
        for fetch, progress in fetches.items():
            ask = fetch.ask
            if fetch.is_over:
                messages += [Abort([ask.sequence_id])] if fetch.prompt else []
                ask = ask._replace(prefix_hashes=[])
            elif progress is not None:
                ask = ask._replace(start=progress)
            elif fetch.prompt:
                # What this engine has of the prompt need not be computed there either.
                source = self._address if ask.start else None
                messages.append(replace(fetch.prompt, kv_source=source))
            asks[fetch] = ask
        offers = await engine.offer.remote(messages, list(asks.values()))
        tier: Tier = "prefill" if any(fetch.prompt for fetch in asks) else "engine"
        await self._take(engine, tier, fetches, dict(zip(asks, offers, strict=True)))
        if all(offer.has_more and not offer.keys for offer in offers):
            await asyncio.sleep(_PAUSE_S)

    async def _take(
        self, source: Any, tier: Tier, fetches: dict[Fetch, int | None], offers: dict[Fetch, Offer]
    ) -> None:
        keys = dict.fromkeys(key for offer in offers.values() for key in offer.keys)
        await self.pull(source, tier, list(keys), lambda: all(one.is_over for one in offers))
        for fetch, offer in offers.items():
            fetches[fetch] = offer.end
            if not offer.has_more:
                del fetches[fetch]
                self._end(fetch)
