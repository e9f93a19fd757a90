"""The blocks of one group of layers. `engine/kv_cache.py` says why there are groups."""

from itertools import takewhile

import numpy as np

from engine.scheduling.kv.pages import CacheTable, Lookup, PageAllocator, Pages, Writers
from engine.step.limits import Limits
from engine.step.plan import Indices


class BlockTable(CacheTable):
    """For each slot, the blocks that hold its tokens' KV, in order.

    A slot holds the columns from `_first` to `_end`, and each of those cells is one reference to
    its block. `_first` stays 0 unless the group has a window.
    """

    def __init__(self, limits: Limits, index: int, allocator: PageAllocator) -> None:
        self.window = limits.windows[index]
        self._limits, self._index, self.allocator = limits, index, allocator
        # Added to a prefix hash, since each group has its own block for the same tokens.
        self._tag = b"%d" % index
        self._table = np.zeros((limits.num_slots, limits.blocks_per_sequence), np.int32)
        self._first = np.zeros(limits.num_slots, np.int64)
        self._end = np.zeros(limits.num_slots, np.int64)
        # The device has a slot's columns up to this one already.
        self._num_synced = np.zeros(limits.num_slots, np.int64)

    def blocks_of(self, slot: int) -> Pages:
        return self._table[slot, self._first[slot] : self._end[slot]]

    # The prefix cache

    def keys(self, prefix_hashes: list[bytes]) -> list[bytes]:
        num_tokens = len(prefix_hashes) * self._limits.block_size
        first = int(self._first_needed(num_tokens)) if self.window else 0
        return self.every_key(prefix_hashes[first:])

    def every_key(self, prefix_hashes: list[bytes]) -> list[bytes]:
        return [one + self._tag for one in prefix_hashes]

    def find(self, prefix_hashes: list[bytes], page_of: Lookup) -> tuple[int, list[int]]:
        if not self.window:
            blocks = list(takewhile(bool, (page_of(one + self._tag) or 0 for one in prefix_hashes)))
            return len(blocks), blocks
        end, backwards = len(prefix_hashes), list[int]()
        while end - len(backwards) > self._first_needed(end * self._limits.block_size):
            column = end - len(backwards) - 1
            if not (block := page_of(prefix_hashes[column] + self._tag)):
                end, backwards = column, []
            else:
                backwards.append(block)
        return end, backwards[::-1]

    def remember(self, slot: int, prefix_hashes: list[bytes], start: int, end: int) -> None:
        columns = slice(max(start, int(self._first[slot])), end)
        keys = self.every_key(prefix_hashes[columns])
        self.allocator.remember(keys, self._table[slot, columns].tolist())

    def adopt(self, slot: int, end: int, pages: list[int]) -> None:
        self.allocator.claim_cached(pages)
        self._first[slot], self._end[slot] = end - len(pages), end
        self._table[slot, end - len(pages) : end] = pages

    # Growing and shrinking

    def prepare(
        self, slot: int, num_tokens: int, prefix_hashes: list[bytes], num_shared_blocks: int
    ) -> None:
        self.grow(slot, num_tokens, self._limits.blocks_per_sequence)

    def grow(self, slot: int, num_tokens: int, most_blocks: int) -> int:
        """Add blocks for a prefill, as far ahead as a window allows. Returns the tokens covered."""
        limits, first, end = self._limits, int(self._first[slot]), int(self._end[slot])
        in_reach = first + limits.blocks_in_group(num_tokens, self.window)
        new_end = min(limits.blocks_for(num_tokens), in_reach, end + most_blocks)
        self.extend(slot, covered := new_end * limits.block_size)
        return covered

    def count_missing(self, slot: int, num_tokens: int) -> int:
        return max(self._limits.blocks_for(num_tokens) - int(self._end[slot]), 0)

    def extend(self, slot: int, num_tokens: int) -> None:
        if missing := self.count_missing(slot, num_tokens):
            end = self._end[slot]
            self._table[slot, end : end + missing] = self.allocator.allocate(missing)
            self._end[slot] += missing

    def truncate(self, slot: int, num_tokens: int) -> None:
        if (end := self._limits.blocks_for(num_tokens)) < self._end[slot]:
            self.allocator.release(self._table[slot, end : self._end[slot]])
            self._end[slot], self._num_synced[slot] = end, min(self._num_synced[slot], end)

    def slide(self, slots: Indices, positions: Indices) -> None:
        """Give up the blocks that no token from these positions on will read."""
        # Counted from the start of a block, where a later request may want to go on from.
        needed = self._first_needed(positions - positions % self._limits.block_size)
        if len(moved := np.flatnonzero(needed > self._first[slots])):
            slots, needed = slots[moved], needed[moved]
            rows, columns = _cells(slots, self._first[slots], needed)
            self.allocator.release(self._table[rows, columns])
            self._first[slots] = needed

    def find_writers(self, slots: Indices, positions: Indices) -> Writers:
        if self.window:
            # A request that moves goes on from its last delivered token, which may be a block back.
            self.slide(slots, positions - self._limits.block_size - self._limits.max_tokens_ahead)
        columns = positions // self._limits.block_size
        starts_block = columns == self._end[slots]
        current = self._table[slots, columns]
        shared = (self.allocator.references[current] > 1) & ~starts_block
        copying = self.allocator.must_copy(current, np.flatnonzero(shared))
        needy = np.concatenate([copying, np.flatnonzero(starts_block)])
        return Writers(slots[needy], current[copying], columns[needy])

    def give_pages(self, writers: Writers) -> None:
        slots, shared, columns = writers
        self._table[slots, columns] = fresh = self.allocator.allocate(len(slots))
        self._end[slots] = columns + 1
        if len(shared):
            self._num_synced[slots] = np.minimum(self._num_synced[slots], columns)
            self.allocator.release(shared)
            self.allocator.plan_copies(shared, fresh[: len(shared)])

    def free(self, slot: int, prefix_hashes: list[bytes]) -> None:
        self.remember(slot, prefix_hashes, 0, len(prefix_hashes))
        self.allocator.release(self.blocks_of(slot))
        self._first[slot] = self._end[slot] = self._num_synced[slot] = 0

    def fork(self, parent: int, children: Indices) -> None:
        first, end = self._first[parent], self._end[parent]
        self._table[children, first:end] = blocks = self.blocks_of(parent)
        self.allocator.retain(blocks, times=len(children))
        self._first[children], self._end[children] = first, end

    def take_changes(self) -> tuple[Indices, Pages]:
        """The cells of the device's table that are out of date, and their blocks."""
        behind = np.flatnonzero(self._num_synced < self._end)
        rows, columns = _cells(behind, self._num_synced[behind], self._end[behind])
        self._num_synced[behind] = self._end[behind]
        limits = self._limits
        first_cells = (rows * len(limits.windows) + self._index) * limits.group_columns
        return first_cells + columns, self._table[rows, columns]

    def _first_needed(self, positions: Indices | int) -> Indices:
        """The column of the oldest key that a token at each position sees."""
        return np.maximum(positions - self.window + 1, 0) // self._limits.block_size


def _cells(slots: Indices, starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """The row and the column of each cell in these runs of columns."""
    lengths = ends - starts
    offsets = (ends - lengths.cumsum()).repeat(lengths)
    return slots.repeat(lengths), offsets + np.arange(len(offsets))
