"""The host's account of pages, and what it asks of every kind of cache that is kept in them."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.prefix_hashes import HASH_BYTES
from engine.step.plan import BlockCopies, Indices, no_indices

# The rows that pad a step write here, so this page is never handed out.
SCRATCH_PAGE = 0


Pages = NDArray[np.int32]
# Gives the page that has a key, or else something false.
Lookup = Callable[[bytes], int | None]
# Each prefix hash of which a page was gained (1) or lost (-1), in order.
Journal = deque[tuple[bytes, int]]


def is_state(key: bytes) -> bool:
    """A state's key is a prefix hash, and a block's has the number of its group after that."""
    return len(key) <= HASH_BYTES


def by_kind(keys: Iterable[bytes]) -> list[list[bytes]]:
    """The keys of blocks, and those of states, without a kind that has none."""
    kinds: tuple[list[bytes], list[bytes]] = [], []
    for key in keys:
        kinds[is_state(key)].append(key)
    return list(filter(None, kinds))


class Sighting(NamedTuple):
    """Where some keys were at one moment. What is read there counts only if they still are."""

    allocator: "PageAllocator"
    keys: list[bytes]
    pages: Pages
    generations: Indices

    def are_unchanged(self) -> list[bool]:
        same = (self.allocator.generations[self.pages] == self.generations).tolist()
        pairs = zip(self.keys, same, strict=True)
        return [is_same and self.allocator.find(key) is not None for key, is_same in pairs]


class PageAllocator:
    """A page with no references is free. If it holds a prefix, it is reused as late as can be."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.references = np.zeros(capacity + 1, np.int64)
        # How often each page has been handed out, and how much its prefix has been used of late.
        self.generations = np.zeros(capacity + 1, np.int64)
        self.uses = np.zeros(capacity + 1, np.float32)
        self.journal: Journal | None = None
        self._blank = list(range(capacity, SCRATCH_PAGE, -1))
        # Free pages that still hold a prefix, least recently used first. The oldest of all are
        # kept apart once `take_aging` has named them.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._aged: OrderedDict[int, None] = OrderedDict()
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._copy_sources = self._copy_targets = no_indices()

    @property
    def num_free(self) -> int:
        return self.num_spare + len(self._evictable)

    @property
    def num_spare(self) -> int:
        return len(self._blank) + len(self._aged)

    @property
    def num_cached(self) -> int:
        return len(self._page_by_key)

    def allocate(self, count: int) -> Pages:
        taken = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        pages = np.array(taken, np.int32)
        if count:
            self.references[pages], self.uses[pages] = 1, 0
            self.generations[pages] += 1
        return pages

    def claim_cached(self, pages: list[int]) -> None:
        """Take a reference to pages that hold a prefix. They may be free."""
        for page in pages:
            self._evictable.pop(page, None)
            self._aged.pop(page, None)
        self.references[pages] += 1

    def take_aging(self, spare: int, run: int) -> list[bytes]:
        """The keys that the next `spare` allocations would evict, newest first, each only once.

        It waits until they make a run of this length, if there is room for two.
        """
        if (missing := spare - self.num_spare) < min(run, spare / 2):
            return []
        count = min(missing, len(self._evictable))
        pages = [self._evictable.popitem(last=False)[0] for _ in range(count)]
        self._aged.update(dict.fromkeys(pages))
        return self._prefix_keys(reversed(pages))

    def evict_last(self, pages: Iterable[int]) -> None:
        """Among the aged pages, if they are there."""
        for page in filter(self._aged.__contains__, pages):
            self._aged.move_to_end(page)

    def take_most_used(self, least: float, decay: float) -> dict[bytes, float]:
        """Of the pages with so many uses. The uses so far then count for less."""
        pages = np.flatnonzero(self.uses >= least).tolist()
        found = {key: float(self.uses[self._page_by_key[key]]) for key in self._prefix_keys(pages)}
        self.uses *= decay
        return found

    def keys_by_age(self) -> list[bytes]:
        in_use = np.flatnonzero(self.references).tolist()
        return self._prefix_keys([*self._aged, *self._evictable, *in_use])

    def sight(self, keys: Iterable[bytes]) -> Sighting:
        found = [key for key in keys if key in self._page_by_key]
        pages = np.array([self._page_by_key[key] for key in found], np.int32)
        return Sighting(self, found, pages, self.generations[pages])

    def retain(self, pages: Pages, times: int = 1) -> None:
        """Add references to pages that are in use. A page may be listed more than once."""
        np.add.at(self.references, pages, times)

    def release(self, pages: Pages) -> None:
        """Drop references. A page may be listed more than once."""
        np.subtract.at(self.references, pages, 1)
        # Backwards, so that the end of a prefix is evicted before the start that it depends on.
        for page in dict.fromkeys(pages[self.references[pages] == 0][::-1].tolist()):
            if page in self._key_by_page:
                self._evictable[page] = None
            else:
                self._blank.append(page)

    def remember(self, keys: list[bytes], pages: list[int]) -> None:
        for key, page in zip(keys, pages, strict=True):
            if key not in self._page_by_key:
                self._page_by_key[key] = page
                self._key_by_page[page] = key
                self._note(key, 1)

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def forget(self, key: bytes) -> None:
        """Take a page out of the prefix cache, whether it is in use or not."""
        if (page := self._page_by_key.pop(key, None)) is None:
            return
        del self._key_by_page[page]
        self._note(key, -1)
        if not self.references[page]:
            del (self._aged if page in self._aged else self._evictable)[page]
            self._blank.append(page)

    def must_copy(self, pages: Pages, sharers: Indices) -> Indices:
        """Of these indices of shared `pages`, those whose writer needs a copy.

        That is all of them, except that if every user of a page writes now, one keeps it.
        """
        if not len(sharers):
            return sharers
        shared, first, count = np.unique(pages[sharers], return_index=True, return_counts=True)
        return np.delete(sharers, first[count == self.references[shared]])

    def plan_copies(self, sources: Pages, targets: Pages) -> None:
        self._copy_sources = np.append(self._copy_sources, sources)
        self._copy_targets = np.append(self._copy_targets, targets)

    def take_copies(self) -> BlockCopies:
        copies = BlockCopies(sources=self._copy_sources, targets=self._copy_targets)
        self._copy_sources = self._copy_targets = no_indices()
        return copies

    def _evict(self) -> int:
        page, _ = (self._aged or self._evictable).popitem(last=False)
        del self._page_by_key[key := self._key_by_page.pop(page)]
        self._note(key, -1)
        return page

    def _prefix_keys(self, pages: Iterable[int]) -> list[bytes]:
        """A key that is shorter than a hash names no prefix, and means nothing elsewhere."""
        keys = (self._key_by_page.get(page, b"") for page in pages)
        return [key for key in keys if len(key) >= HASH_BYTES]

    def _note(self, key: bytes, change: int) -> None:
        if self.journal is not None and len(key) >= HASH_BYTES:
            self.journal.append((key[:HASH_BYTES], change))


class Writers(NamedTuple):
    """The slots that need a new page for their next token. The first get copies of `shared`."""

    slots: Indices
    shared: Pages
    # Which of its pages that is, for a slot that has several.
    columns: Indices


class CacheTable(Protocol):
    """Which pages each slot holds of one cache: full attention's, a window's, or the states.

    `prefix_hashes` always has a hash for each of a sequence's first blocks.
    """

    allocator: PageAllocator

    def keys(self, prefix_hashes: list[bytes]) -> list[bytes]:
        """Of the pages that it takes to go on after these blocks."""

    def find(self, prefix_hashes: list[bytes], page_of: Lookup) -> tuple[int, list[int]]:
        """The most of these blocks that it can go on after, and the pages for that."""

    def adopt(self, slot: int, end: int, pages: list[int]) -> None:
        """Start an empty slot with what `find` gave."""

    def prepare(
        self, slot: int, num_tokens: int, prefix_hashes: list[bytes], num_shared_blocks: int
    ) -> None:
        """For a prefill of so many tokens, whose first blocks an earlier prompt has had too."""

    def remember(self, slot: int, prefix_hashes: list[bytes], start: int, end: int) -> None:
        """Let others find what the slot has computed of the blocks from `start` to `end`."""

    def every_key(self, prefix_hashes: list[bytes]) -> list[bytes]:
        """Of all the pages that it may have of these blocks."""

    def find_writers(self, slots: Indices, positions: Indices) -> Writers:
        """These slots are about to compute a token each, at these positions."""

    def give_pages(self, writers: Writers) -> None: ...

    def fork(self, parent: int, children: Indices) -> None:
        """Let these empty slots share the parent's pages."""

    def free(self, slot: int, prefix_hashes: list[bytes]) -> None:
        """Empty a slot that has computed these blocks."""
