"""What an engine gives the store, and what it takes from it unasked.

It gives the pages that are about to leave host memory, those that are used most, and all that it
has when it is removed. It takes the most used as it starts.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import accumulate
from typing import Any

import ray
from ray.exceptions import RayError

from deployments.config.replicas import StoreConfig
from deployments.kv.fetcher import Fetcher
from deployments.kv.parcels import PARCEL_BYTES, Packer
from deployments.kv.store import find_store
from deployments.log import log
from deployments.metrics.catalogue import MetricValues
from deployments.transport.endpoint import PEER_TIMEOUT_S
from engine.scheduling.kv.manager import KVManager

# Runs a function on the engine's thread, and gives its result once the moves so far are over.
OnEngine = Callable[[Callable[[], Any]], Awaitable[Any]]

# A page is popular at this many uses. They count for less after each period.
_POPULAR_USES, _DECAY, _PERIOD_S = 3, 0.8, 5.0
# Of host memory and of the store, no more than this part goes to one purpose.
_PART = 1 / 4
# An engine that is being removed spends no longer than this on its cache, before its requests have
# left and again after.
_HAND_OVER_S = 30.0
_RETRY_S = 1.0
# Between parcels of aging pages, while each would hold up a GPU.
_REST_S = 0.1


class StoreClient:
    def __init__(
        self,
        app_name: str,
        config: StoreConfig,
        format: bytes,
        kv: KVManager,
        on_engine: OnEngine,
        packer: Packer,
        fetcher: Fetcher,
        metrics: MetricValues,
        holds_up_a_gpu: Callable[[], bool],
    ) -> None:
        self._holds_up_a_gpu = holds_up_a_gpu
        self._app_name, self._config, self._format = app_name, config, format
        self._kv, self._host, self._on_engine = kv, kv.moves.host, on_engine
        self._packer, self._fetcher, self._metrics = packer, fetcher, metrics
        self._capacity = 0
        # If the store cannot keep up, the oldest of these are evicted before their turn.
        self._aging: deque[bytes] = deque(maxlen=sum(self._host.sizes))
        self._has_aging = asyncio.Event()
        self.has_answered = asyncio.Event()
        self._handed_over: set[bytes] = set()
        loop = asyncio.get_running_loop()
        self._host.on_aging = lambda keys: loop.call_soon_threadsafe(self._age, keys)
        self._follower = asyncio.create_task(self._follow_forever())
        givers = self._give_aging_forever, self._give_popular_forever
        self._givers = [asyncio.create_task(give()) for give in givers]

    async def hand_over(self) -> None:
        """As much as the store holds, of what was used last. A second call gives what is new."""
        for giver in self._givers:
            giver.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HAND_OVER_S):
                keys = self._last(await self._on_engine(self._kv.keys_by_age), self._capacity)
                await self._save_and_give([key for key in keys if key not in self._handed_over])
                self._handed_over.update(keys)

    async def _follow_forever(self) -> None:
        fetcher = self._fetcher
        while True:
            try:
                store = await asyncio.to_thread(find_store, self._app_name, self._config)
                await self._follow(store)
            except TimeoutError:
                log.warning("The KV store has frozen, or no node has kv_store_resource.")
                ray.kill(store)
            # Ray raises a ValueError for a name whose actor has just died.
            except (RayError, ValueError) as error:
                log.warning("Lost the KV store, and its pages (%s).", type(error).__name__)
            fetcher.store, self._capacity = None, 0
            fetcher.stored.clear()
            await asyncio.sleep(_RETRY_S)

    async def _follow(self, store: Any) -> None:
        version = None
        while True:
            async with asyncio.timeout(PEER_TIMEOUT_S):
                call = store.follow.remote(self._config, self._format, version)
                self._capacity, changes = await call
            changes.apply_to(self._fetcher.stored)
            if version is None:
                self._fetcher.store = store
                self.has_answered.set()
                self._kv.moves.tier_bytes = self._host.capacity_bytes + self._capacity
                self._host.announce_aging(self._part_bytes, PARCEL_BYTES)
                self._warming = asyncio.create_task(self._take_popular(store))
            version = changes.version

    @property
    def _part_bytes(self) -> int:
        return int(min(self._capacity, self._host.capacity_bytes) * _PART)

    async def _take_popular(self, store: Any) -> None:
        with contextlib.suppress(RayError):
            keys = await store.most_used.remote(self._format, self._part_bytes)
            await self._fetcher.pull(store, "store", keys)

    def _age(self, keys: list[bytes]) -> None:
        self._aging += reversed(keys)
        self._has_aging.set()

    async def _give_aging_forever(self) -> None:
        while await self._has_aging.wait():
            self._has_aging.clear()
            keys = list(self._aging)
            self._aging.clear()
            # The store's copies of these are older than their last use here.
            self._note_uses({key: 0 for key in keys if key in self._fetcher.stored})
            await self._give(keys, can_wait=True)

    async def _give_popular_forever(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_S)
            uses = await self._on_engine(partial(self._kv.take_most_used, _POPULAR_USES, _DECAY))
            keys = self._last(sorted(uses, key=uses.__getitem__), self._part_bytes)
            await self._save_and_give(keys)
            self._note_uses({key: uses[key] for key in keys})

    def _note_uses(self, uses: dict[bytes, float]) -> None:
        if uses and (store := self._fetcher.store):
            store.note_uses.remote(self._format, uses)

    async def _save_and_give(self, keys: list[bytes]) -> None:
        """Host memory may be smaller than the device's, so they pass through it in parts."""
        new = (key for key in keys if key not in self._fetcher.stored)
        for part in self._packer.runs(new, self._part_bytes):
            await self._on_engine(partial(self._kv.moves.save, part))
            await self._give(part)

    async def _give(self, keys: list[bytes], can_wait: bool = False) -> None:
        """The store evicts the first of them first."""
        new = dict.fromkeys(key for key in keys if key not in self._fetcher.stored)
        with contextlib.suppress(RayError):
            for run in self._packer.runs(new, min(PARCEL_BYTES, self._capacity * _PART)):
                if not (store := self._fetcher.store):
                    return
                for parcel in await self._packer.pack(run):
                    await store.keep.remote(self._format, parcel)
                    size = self._packer.count_bytes(filter(None, parcel.keys))
                    self._metrics.add("rayloom:kv_written_bytes", size, "store")
                    if can_wait and self._holds_up_a_gpu():
                        await asyncio.sleep(_REST_S)

    def _last(self, keys: list[bytes], most_bytes: int) -> list[bytes]:
        totals = accumulate(self._packer.count_bytes([key]) for key in reversed(keys))
        return keys[len(keys) - sum(total <= most_bytes for total in totals) :]
