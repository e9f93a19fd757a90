"""Plans the copies of pages between the device and host memory. No step waits for one.

A free page is saved shortly before its turn to be evicted. It stays free meanwhile, and if it is
needed before the copy is over, the copy is thrown away. A prefix is loaded when its sequence is
next in line, and then joins the prefix cache, where the sequence finds it like any other.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count

import numpy as np

from engine.scheduling.kv.host import HostTier
from engine.scheduling.kv.pages import PageAllocator, Pages, Sighting, by_kind, is_state
from engine.step.limits import Capacity
from engine.step.plan import PageMoves

# This part of the device's pages is kept saved, for what the next steps will take.
_MARGIN = 1 / 8
# Aging pages wait until they make a run of this size.
_RUN_BYTES = 32 * 2**20
# Once the tiers have been written over with no hit, only one in so many stretches of the aging
# pages is saved. That spares traffic with no reuse the copies, and still shows when reuse begins.
_SAMPLED = 8
# Several schedulers may use one executor in turn, and it names moves by their numbers.
_numbers = count(1)


@dataclass(slots=True)
class _Unfinished:
    number: int
    then: list[Callable[[], None]] = field(default_factory=list)


class Moves:
    def __init__(self, capacity: Capacity, allocators: list[PageAllocator]) -> None:
        """`allocators` are the device's, of blocks and of any states."""
        self.host = HostTier(capacity.host_pages, capacity.page_bytes)
        self._allocators, self._page_bytes = allocators, capacity.page_bytes
        sizes = zip((capacity.num_blocks, capacity.num_states), capacity.host_pages, strict=True)
        self._margins = [int(np.ceil(min(device, 2 * host) * _MARGIN)) for device, host in sizes]
        # Loads may hold so many states, and every slot is still sure of its own.
        limits = capacity.limits
        taken = limits.max_sequences + limits.max_beams + limits.max_draft_states
        self._spare_states = capacity.num_states - taken
        self._unplanned: list[PageMoves] = []
        self._unfinished: deque[_Unfinished] = deque()
        # The pages that each unfinished save reads, by kind.
        self._saving: tuple[deque[list[int]], ...] = deque(), deque()
        self._loading: set[bytes] = set()
        # The device's pages that each unfinished load holds, by kind.
        self.held: tuple[deque[Pages], deque[Pages]] = deque(), deque()
        self.saved_bytes = self.loaded_bytes = 0
        # The size of host memory and of any tier behind it, and what has aged since their last use.
        self.tier_bytes = self.host.capacity_bytes
        self._unused_bytes = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

    def has(self, key: bytes) -> bool:
        """Whether a page is on the device or in host memory."""
        return self._allocators[is_state(key)].find(key) is not None or key in self.host

    def save_aging(self) -> None:
        for kind, allocator in enumerate(self._allocators):
            margin = self._margins[kind]
            if margin and (
                aging := allocator.take_aging(margin, _RUN_BYTES // self._page_bytes[kind])
            ):
                self._save_if_worthwhile(aging)

    def note_reuse(self) -> None:
        self._unused_bytes = 0

    def has_room(self, blocks: int) -> bool:
        """Whether so many can be taken with nothing lost."""
        spare = self._allocators[0].num_spare - sum(map(len, self._saving[False]))
        return not self._margins[0] or blocks <= spare

    def make_room(self, blocks: int) -> bool:
        """Returns whether that is done, as far as it can be."""
        if not self.has_room(blocks):
            self._save_if_worthwhile(self._allocators[0].take_aging(blocks + self._margins[0], 1))
        return self.has_room(blocks) or not self._saving[False]

    def save(self, keys: Iterable[bytes]) -> None:
        """Copy those that only the device has. Their KV must be of steps that are planned."""
        for of_a_kind in by_kind(keys):
            self.host.release(self.host.hold(of_a_kind))
            kind = is_state(of_a_kind[0])
            found = self._allocators[kind].sight(key for key in of_a_kind if key not in self.host)
            if found.keys and len(targets := self.host.reserve(found.keys)):
                self._saving[kind].append(found.pages[: len(targets)].tolist())
                self.saved_bytes += len(targets) * self._page_bytes[kind]
                finish = partial(self._finish_save, found, targets)
                self._plan(False, kind, found.pages[: len(targets)], targets, finish)

    def load(self, keys: list[bytes]) -> bool:
        """Bring to the device those that it lacks. Returns whether any are on their way.

        It must have free blocks for all. Those that it has are held too, or a load could evict the
        start of its own prefix.
        """
        self.note_reuse()
        if not self._loading.isdisjoint(keys):
            return True
        if sum(map(is_state, keys)) + len(self.held[True]) > max(self._spare_states, 0):
            return False
        for of_a_kind in by_kind(keys):
            allocator = self._allocators[kind := is_state(of_a_kind[0])]
            if not (missing := [key for key in of_a_kind if allocator.find(key) is None]):
                continue
            allocator.claim_cached((present := allocator.sight(of_a_kind).pages).tolist())
            sources = self.host.hold(missing)
            targets = allocator.allocate(len(sources.keys))
            self.held[kind].append(np.concatenate([present, targets]))
            self._loading.update(sources.keys)
            self.loaded_bytes += len(targets) * self._page_bytes[kind]
            finish = partial(self._finish_load, kind, sources, targets)
            self._plan(True, kind, targets, sources.pages, finish)
        return not self._loading.isdisjoint(keys)

    def when_finished(self, callback: Callable[[], None]) -> None:
        """It is called once all the moves so far are over."""
        if self._unfinished:
            self._unfinished[-1].then.append(callback)
        else:
            callback()

    def take_runs(self) -> list[PageMoves] | None:
        runs, self._unplanned = self._unplanned, []
        return runs if self._unfinished else None

    def finish(self, last_number: int) -> None:
        while self._unfinished and self._unfinished[0].number <= last_number:
            for callback in self._unfinished.popleft().then:
                callback()

    def _save_if_worthwhile(self, keys: list[bytes]) -> None:
        if not keys:
            return
        kind, stretch = is_state(keys[0]), self._unused_bytes * _SAMPLED // self.tier_bytes
        self._unused_bytes += len(keys) * self._page_bytes[kind]
        if stretch <= _SAMPLED or not stretch % _SAMPLED:
            self.save(keys)
        self._allocators[kind].evict_last(chain(*self._saving[kind]))

    def _plan(
        self, loads: bool, states: bool, pages: Pages, host_pages: Pages, finish: Callable[[], None]
    ) -> None:
        self._unfinished.append(_Unfinished(number := next(_numbers), [finish]))
        self._unplanned.append(
            PageMoves(
                number=number,
                are_loads=loads,
                are_states=states,
                pages=pages.astype(np.int64),
                host_pages=host_pages.astype(np.int64),
            )
        )

    def _finish_save(self, sources: Sighting, targets: Pages) -> None:
        self._saving[is_state(sources.keys[0])].popleft()
        self.host.fill(sources.keys, targets, sources.are_unchanged())

    def _finish_load(self, kind: bool, sources: Sighting, targets: Pages) -> None:
        self._loading.difference_update(sources.keys)
        self.host.release(sources)
        self._allocators[kind].remember(sources.keys, targets.tolist())
        self._allocators[kind].release(self.held[kind].popleft())
