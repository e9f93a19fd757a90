"""Which pages are in host memory. The bytes themselves are with each rank, in `HostPages`."""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

import numpy as np

from engine.scheduling.kv.pages import PageAllocator, Pages, Sighting, is_state


class HostTier:
    """Two threads use it: the engine's for the device's pages, and another for the cluster's.

    All the keys of one call are of blocks, or all of states, unless it says otherwise.
    """

    def __init__(self, sizes: Sequence[int], page_bytes: Sequence[int]) -> None:
        """Both are of blocks and of states."""
        self.sizes, self._page_bytes = sizes, page_bytes
        self.capacity_bytes = int(np.dot(sizes, page_bytes))
        self.allocators = [PageAllocator(size) for size in sizes]
        self._margins_and_runs = [(0, 0), (0, 0)]
        self.on_aging: Callable[[list[bytes]], object] = lambda keys: None
        self._lock = threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return self.allocators[is_state(key)].find(key) is not None

    def announce_aging(self, margin_bytes: int, run_bytes: int) -> None:
        """From now on `on_aging` gets the keys that are next to be evicted, in time for a copy."""
        self._margins_and_runs = [
            (-(-size * margin_bytes // self.capacity_bytes), run_bytes // max(each, 1))
            for size, each in zip(self.sizes, self._page_bytes, strict=True)
        ]

    def reserve(self, keys: list[bytes]) -> Pages:
        """Pages to write the first of these to, as many as there is room for. `fill` ends it."""
        allocator = self.allocators[is_state(keys[0])]
        with self._lock:
            return allocator.allocate(min(len(keys), allocator.num_free))

    def fill(self, keys: list[bytes], pages: Pages, are_whole: list[bool]) -> None:
        kind = is_state(keys[0])
        allocator = self.allocators[kind]
        with self._lock:
            whole_keys = list(compress(keys[: len(pages)], are_whole))
            allocator.remember(whole_keys, list(compress(pages.tolist(), are_whole)))
            allocator.release(pages)
            aging = allocator.take_aging(*self._margins_and_runs[kind])
        if aging:
            self.on_aging(aging)

    def hold(self, keys: list[bytes]) -> Sighting:
        """Those that it has are not evicted until their `release`, which counts as a use."""
        allocator = self.allocators[is_state(keys[0])]
        with self._lock:
            found = allocator.sight(keys)
            allocator.claim_cached(found.pages.tolist())
        return found

    def release(self, held: Sighting) -> None:
        with self._lock:
            held.allocator.release(held.pages)

    def sight(self, keys: list[bytes]) -> Sighting:
        with self._lock:
            return self.allocators[is_state(keys[0])].sight(keys)

    def are_unchanged(self, sighting: Sighting) -> list[bool]:
        with self._lock:
            return sighting.are_unchanged()

    def forget(self, keys: Iterable[bytes]) -> None:
        """Of either kind."""
        with self._lock:
            for key in keys:
                self.allocators[is_state(key)].forget(key)

    def keys_by_age(self) -> list[bytes]:
        with self._lock:
            return [key for allocator in self.allocators for key in allocator.keys_by_age()]
