"""An engine's cache as the cluster sees it: what it holds, and its ways in and out."""

import asyncio
import contextlib
from collections.abc import Callable
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from deployments.config.replicas import EngineReplicaConfig, StoreConfig
from deployments.kv.fetcher import Fetcher
from deployments.kv.parcels import Packer
from deployments.kv.store import Parcel, find_store
from deployments.kv.store_client import OnEngine, StoreClient
from deployments.metrics.catalogue import MetricValues
from deployments.transport.contents import Contents
from engine.scheduling.fetches import Fetch

if TYPE_CHECKING:
    from engine.core import Engine

_STORE_PATIENCE_S = 3.0


class Membership(NamedTuple):
    """What a replica tells its engine of its place in the app."""

    app_name: str
    model_id: str
    store: StoreConfig
    # The actors of its other ranks.
    followers: list[Any]


async def start_store(config: EngineReplicaConfig, member: Membership) -> None:
    """The app's first engine has the store's process start while it loads its own weights."""
    if config.has_host_tier and member.store.kv_store_size != 0:
        with contextlib.suppress(ValueError):  # Its actor has just died.
            await asyncio.to_thread(find_store, member.app_name, member.store)


class EngineCache:
    def __init__(
        self,
        address: int,
        member: Membership,
        engine: "Engine",
        on_engine: OnEngine,
        on_fetched: Callable[[Fetch], None],
        metrics: MetricValues,
    ) -> None:
        """The engine must have had no request yet."""
        self._engine: Any = engine
        self._life, self._metrics = engine.scheduler.lifecycle, metrics
        self._kv = kv = self._life.kv
        self._journal, self._contents = kv.keep_journal(), Contents()
        self._adapters: set[bytes] = set()
        self._format: bytes | None = None
        self._store: StoreClient | None = None
        if kv.has_host_tier:
            executor: Any = engine.executor
            pages = member.model_id + executor.describe_pages()
            self._format = format = blake2b(pages.encode()).digest()
            arrays, page_bytes = executor.runner.host_pages.arrays, executor.capacity.page_bytes
            self._packer = packer = Packer(kv.moves.host, arrays, member.followers, page_bytes)
            fetcher = self._life.fetches.cluster = Fetcher(
                address, format, packer, metrics, on_fetched
            )
            if member.store.kv_store_size != 0:
                self._store = StoreClient(
                    *(member.app_name, member.store, format, kv, on_engine),
                    *(packer, fetcher, metrics, self.holds_up_a_gpu),
                )
        self.has_pages_to_give = self._store is not None

    def holds_up_a_gpu(self) -> bool:
        """Whether its work would now, by keeping Python's lock from the thread of the steps."""
        engine = self._engine
        return (
            self._format is not None
            and engine.barely_waits
            and (engine.executor.runner.device.type != "cpu")
        )

    async def wait_for_store(self) -> None:
        """So that even its first request finds a prefix that an earlier engine has left there."""
        if self._store:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._store.has_answered.wait(), _STORE_PATIENCE_S)

    def contents(self) -> Contents:
        """The prefix hashes on the device and in host memory, and the digests of the adapters."""
        for _ in range(len(self._journal)):
            self._contents.change(*self._journal.popleft())
        before, self._adapters = self._adapters, self._life.adapters.digests
        for digest in before ^ self._adapters:
            self._contents.change(digest, -1 if digest in before else 1)
        return self._contents

    async def read(self, format: bytes, run: list[bytes]) -> list[Parcel]:
        return await self._packer.pack(run) if format == self._format else []

    async def hand_over(self) -> None:
        try:
            if self._store:
                await self._store.hand_over()
        finally:
            self.has_pages_to_give = False

    def set_metrics(self, with_hits: bool) -> None:
        life, metrics, moves = self._life, self._metrics, self._kv.moves
        if not self._kv.capacity:
            return
        loads = [life.loads.popleft() for _ in range(len(life.loads))]
        if with_hits:
            for tier, _, seconds in loads:
                metrics.observe("rayloom:kv_load_seconds", seconds, tier)
            for name, tokens in life.hits_by_tier.copy().items():
                metrics.set("rayloom:kv_hits", tokens, name)
        for _ in range(len(life.recomputed)):
            cause, tokens = life.recomputed.popleft()
            metrics.observe("rayloom:recomputed_tokens", tokens, cause)
        metrics.set("rayloom:kv_read_bytes", moves.loaded_bytes, "host")
        metrics.set("rayloom:kv_written_bytes", moves.saved_bytes, "host")
        for name, allocators in (("device", self._kv.allocators), ("host", moves.host.allocators)):
            page_bytes = life.capacity.page_bytes[: len(allocators)]
            used, whole = np.dot(page_bytes, [(one.num_cached, one.capacity) for one in allocators])
            metrics.set("rayloom:kv_tier_bytes", int(used), name)
            metrics.set("rayloom:kv_tier_capacity_bytes", int(whole), name)
