"""The actor that keeps KV pages for a whole app, in the object store of its node.

An object dies with its owner and its node, so the store makes its own copy of each. It is detached,
and outlives every engine. No request depends on it: if it dies, an empty one takes its place.
"""

import asyncio
import contextlib
import os
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import ray

from deployments import preload
from deployments.config.replicas import StoreConfig
from deployments.log import log
from deployments.metrics.ledger import Abandonment, Answer
from deployments.metrics.reporter import Reporter
from deployments.transport.contents import Changes, Contents
from engine.progress import gib

# It outlives an upgrade, so a change to its calls or to the bytes of a page needs a new namespace.
NAMESPACE = "rayloom-kv-1"
# The shares of its node's object store that it takes by default, and at most. The rest is for token
# batches, pixels, and pages on their way.
_DEFAULT_SHARE, _LARGEST_SHARE = 1 / 4, 1 / 2
# Every engine keeps a list of its keys.
_MOST_PAGES = 2**18
_POLL_S = 5.0


class Parcel(NamedTuple):
    """A run of blocks, or of states."""

    # An empty key stands for a page that was evicted while it was being read.
    keys: list[bytes]
    # For each rank: a reference to an array with its part of each page.
    parts: list[Any]


@dataclass(eq=False)
class _Stored:
    format: bytes
    parcel: Parcel
    size: int
    # Ray spills no object that a process is reading.
    in_use: list[Any]
    uses: float = 0.0


def find_store(app_name: str, config: StoreConfig) -> Any:
    remote_class: Any = ray.remote(KVStore)
    return remote_class.options(
        name=f"{app_name} on {config.kv_store_resource}",
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources={config.kv_store_resource: 0.001},
        enable_task_events=False,
        runtime_env=preload.runtime_env("ray"),
    ).remote(app_name)


class KVStore:
    """A `format` tells the pages of one model from those of any other."""

    def __init__(self, app_name: str) -> None:
        self._reporter = Reporter(app_name)
        self._reporter.listeners.append(self._stay_while_served)
        self._metrics = self._reporter.metrics_of(None)
        self._abandonment = Abandonment()
        self._abandonment.put_off()
        self._config: StoreConfig | None = None
        self._capacity = self._size = 0
        # The least recently used comes first.
        self._parcels: OrderedDict[_Stored, None] = OrderedDict()
        self._by_key: dict[tuple[bytes, bytes], _Stored] = {}
        self._contents: dict[bytes, Contents] = defaultdict(Contents)
        self._has_changed = asyncio.Event()
        # One parcel is copied at a time, which bounds the memory of those on their way.
        self._turn = asyncio.Lock()

    async def follow(
        self, config: StoreConfig, format: bytes, version: int | None
    ) -> tuple[int, Changes]:
        """Its size in bytes, and its changes once there are any. A first call has no version."""
        if version is None and config != self._config:
            self._config, self._capacity = config, _capacity(config)
            self._make_room(0, 0)
        if version == self._contents[format].version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_changed.wait(), _POLL_S)
        return self._capacity, self._contents[format].since(version or 0)

    async def keep(self, format: bytes, parcel: Parcel) -> None:
        async with self._turn:
            arrays = await asyncio.gather(*parcel.parts)
            size = sum(array.nbytes for array in arrays)
            keys = [b"" if (format, key) in self._by_key else key for key in parcel.keys]
            if size > self._capacity or not any(keys):
                return
            self._make_room(size, len(keys))
            parts = [await asyncio.to_thread(ray.put, array) for array in arrays]
            may_spill = self._config and self._config.kv_store_spills
            in_use = [] if may_spill else list(await asyncio.gather(*parts))
            stored = _Stored(format, Parcel(keys, parts), size, in_use)
            self._parcels[stored] = None
            self._by_key |= {(format, key): stored for key in keys if key}
            self._count(stored, 1)

    async def read(self, format: bytes, keys: list[bytes]) -> list[Parcel]:
        """Those that have any of these keys."""
        return [stored.parcel for stored in dict.fromkeys(self._use(format, keys).values())]

    async def note_uses(self, format: bytes, uses: dict[bytes, float]) -> None:
        """The last becomes the most recently used. A page with 0 uses keeps its count."""
        for key, stored in self._use(format, list(uses)[::-1]).items():
            stored.uses = uses[key] or stored.uses

    async def most_used(self, format: bytes, most_bytes: int) -> list[bytes]:
        """Their keys, the most used first."""
        used = [one for one in reversed(self._parcels) if one.uses and one.format == format]
        used.sort(key=lambda one: -one.uses)
        totals = accumulate(one.size for one in used)
        fitting = (one for one, total in zip(used, totals, strict=True) if total <= most_bytes)
        return [key for one in fitting for key in one.parcel.keys if key]

    async def stats(self) -> dict[str, int]:
        sizes = {"bytes": self._size, "capacity": self._capacity, "pages": len(self._by_key)}
        return {"pid": os.getpid()} | sizes

    def _stay_while_served(self, answer: Answer) -> None:
        """An app may have no engine for days, and the next one is to find these pages."""
        if answer.has_ingress:
            self._abandonment.put_off()

    def _use(self, format: bytes, keys: list[bytes]) -> dict[bytes, _Stored]:
        """Backwards, so that the end of a prefix is evicted before the start that it depends on."""
        found = {key: one for key in keys[::-1] if (one := self._by_key.get((format, key)))}
        for stored in found.values():
            self._parcels.move_to_end(stored)
        return found

    def _make_room(self, size: int, pages: int) -> None:
        while self._size + size > self._capacity or len(self._by_key) + pages > _MOST_PAGES:
            stored, _ = self._parcels.popitem(last=False)
            for key in filter(None, stored.parcel.keys):
                del self._by_key[stored.format, key]
            self._count(stored, -1)
        self._metrics.set("rayloom:kv_tier_capacity_bytes", self._capacity, "store")

    def _count(self, stored: _Stored, change: int) -> None:
        self._size += change * stored.size
        self._metrics.set("rayloom:kv_tier_bytes", self._size, "store")
        for key in filter(None, stored.parcel.keys):
            self._contents[stored.format].change(key, change)
        self._has_changed.set()
        self._has_changed.clear()


def _capacity(config: StoreConfig) -> int:
    own = ray.get_runtime_context().get_node_id()
    [whole] = (
        one["Resources"]["object_store_memory"] for one in ray.nodes() if one["NodeID"] == own
    )
    size = whole * _DEFAULT_SHARE if config.kv_store_size is None else config.kv_store_size * 2**30
    if size > whole * _LARGEST_SHARE and not config.kv_store_spills:
        size = whole * _LARGEST_SHARE
        log.warning(
            "The KV store takes %s, which is half of its node's object store. For all of "
            "kv_store_size, give Ray more object_store_memory or set kv_store_spills.",
            gib(size),
        )
    return int(size)
