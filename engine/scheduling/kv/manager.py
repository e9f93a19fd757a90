"""The one owner of the KV cache on the host, for sequences and beams alike."""

import time
from typing import NamedTuple

import numpy as np

from engine.prefix_hashes import FEW_BLOCKS, extend_prefix_hashes, root_hash
from engine.scheduling.kv.beams import BeamPages
from engine.scheduling.kv.blocks import BlockTable
from engine.scheduling.kv.moves import Moves
from engine.scheduling.kv.pages import CacheTable, Journal, Lookup, PageAllocator
from engine.scheduling.kv.states import StateTable
from engine.scheduling.sequence import Sequence
from engine.step.limits import Capacity
from engine.step.plan import BlockCopies, BlockTableChanges, Indices, no_indices


class Prefix(NamedTuple):
    """The start of a sequence that need not be computed."""

    num_tokens: int
    # For each table, the pages that it takes to go on from there.
    pages: list[list[int]]
    # How many of the sequence's blocks an earlier one has had, as far as any table knows.
    num_shared_blocks: int = 0


class KVManager:
    """Keeps a `CacheTable` for each group of layers, and one for the states if there are any.

    Slots that start with the same tokens share blocks. A slot gets its own copy of a shared block
    only when it must write to it.

    The device has a copy of the tables, side by side, which `take_changes` keeps up to date.
    """

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.capacity = capacity.num_blocks
        self._limits = limits = capacity.limits
        self._prefix_caching = prefix_caching and bool(limits.windows)
        self._allocator = allocator = PageAllocator(capacity.num_blocks)
        self.groups = [BlockTable(limits, index, allocator) for index in range(len(limits.windows))]
        self._windowed = [group for group in self.groups if group.window]
        self._tables: list[CacheTable] = [*self.groups]
        self.states, self.allocators = None, [allocator]
        if capacity.num_states:
            self.states = StateTable(limits, capacity.num_states, prefix_caching)
            self._tables.append(self.states)
            self.allocators.append(self.states.allocator)
        self.moves = Moves(capacity, self.allocators)
        self.has_host_tier = self._prefix_caching and any(capacity.host_pages)

    @property
    def num_free(self) -> int:
        return self._allocator.num_free

    @property
    def num_used(self) -> int:
        return self.capacity - self._allocator.num_free

    def count_in_use(self, prefix: Prefix) -> int:
        references, of_groups = self._allocator.references, prefix.pages[: len(self.groups)]
        return sum(int(np.count_nonzero(references[blocks])) for blocks in of_groups)

    def prefix_hashes(self, sequence: Sequence, num_tokens: int) -> list[bytes]:
        """Of the full blocks among its first tokens, or none if there is no prefix cache."""
        if not self._prefix_caching:
            return []
        _extend_prefix_hashes(sequence, num_tokens, self._limits.block_size)
        return sequence.prefix_hashes[: num_tokens // self._limits.block_size]

    def usable_hashes(self, sequence: Sequence) -> list[bytes]:
        """Of the blocks that it may take from a cache.

        They stop short of the last token, which must go through the model to give logits. For the
        same reason, a sequence whose prompt is scored has none.
        """
        is_barred = sequence.prompt_logprobs is not None or sequence.distrusts_cache
        tokens = sequence.tokens if sequence.has_output else sequence.request.prompt
        return [] if is_barred else self.prefix_hashes(sequence, len(tokens) - 1)

    def keys(self, hashes: list[bytes]) -> list[bytes]:
        """Of the pages that it takes to go on after these blocks."""
        return [key for table in self._tables for key in table.keys(hashes)]

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """The longest that is on the device."""
        return self._find(self.usable_hashes(sequence), None)

    def reach(self, hashes: list[bytes], has: Lookup | None = None) -> int:
        """How many of these blocks it can go on after, by default with what is in host memory."""
        return self._find(hashes, has or self.moves.has).num_tokens // self._limits.block_size

    def load(self, sequence: Sequence, on_device: Prefix) -> bool:
        """Start to load more of its prefix from host memory. Returns whether it should wait."""
        if not self.has_host_tier:
            return False
        end = self.reach(hashes := self.usable_hashes(sequence))
        gain = end - on_device.num_tokens // self._limits.block_size
        if gain < (1 if sequence.has_output else FEW_BLOCKS):
            return False
        if not self.moves.load(self.keys(hashes[:end])):
            return False
        sequence.is_loading, began_at = True, time.monotonic()

        def finish() -> None:
            sequence.is_loading = False
            sequence.note_load("host", gain * self._limits.block_size, began_at)

        self.moves.when_finished(finish)
        return True

    def make_room(self, blocks: int, prefix: Prefix) -> bool:
        """Save what a sequence of so many blocks would evict. Returns whether that is done."""
        if self.moves.has_room(blocks):
            return True
        # Its own prefix must not count among the pages that it may evict.
        own = [page for pages in prefix.pages[: len(self.groups)] for page in pages]
        self._allocator.claim_cached(own)
        is_ready = self.moves.make_room(blocks - len(own))
        self._allocator.release(np.array(own, np.int32))
        return is_ready

    def keys_by_age(self) -> list[bytes]:
        """Of all its pages, with the most recently used last."""
        on_device = [key for allocator in self.allocators for key in allocator.keys_by_age()]
        return list(dict.fromkeys((self.moves.host.keys_by_age() + on_device)[::-1]))[::-1]

    def take_most_used(self, least: float, decay: float) -> dict[bytes, float]:
        each = (allocator.take_most_used(least, decay) for allocator in self.allocators)
        return {key: uses for found in each for key, uses in found.items()}

    def keep_journal(self) -> Journal:
        """Of the device and host memory. Any thread may take entries from it."""
        journal = Journal()
        for allocator in (*self.allocators, *self.moves.host.allocators):
            allocator.journal = journal
        return journal

    def cache_prefix(self, sequence: Sequence, start: int, end: int) -> None:
        """Let later sequences find the blocks that the tokens from `start` to `end` complete.

        It is enough that their KV is planned. Steps run in order, and within a layer every write
        precedes every read, so even another chunk of the same step may use these blocks.
        """
        if not self._prefix_caching:
            return
        size = self._limits.block_size
        _extend_prefix_hashes(sequence, end, size)
        for table in self._tables:
            table.remember(sequence.slot, sequence.prefix_hashes, start // size, end // size)

    def uncache(self, sequence: Sequence) -> None:
        for table in self._tables:
            self.moves.host.forget(keys := table.every_key(sequence.prefix_hashes))
            for key in keys:
                table.allocator.forget(key)

    def allocate(self, sequence: Sequence, prefix: Prefix) -> None:
        """Give a sequence's empty slot the prefix, and blocks for the rest of its tokens.

        A group with a window gets those of the first chunk, and `slide` brings the others.
        """
        slot, num_tokens = sequence.slot, len(sequence.tokens)
        end = prefix.num_tokens // self._limits.block_size
        # All adopt first, or one could evict what another has found.
        for table, pages in zip(self._tables, prefix.pages, strict=True):
            table.adopt(slot, end, pages)
            if end >= FEW_BLOCKS:
                table.allocator.uses[pages] += 1
        hashes = self.prefix_hashes(sequence, num_tokens)
        for table in self._tables:
            table.prepare(slot, num_tokens, hashes, prefix.num_shared_blocks)

    def slide(self, sequence: Sequence, position: int) -> int:
        """Move the windows on to where a prefill is. Returns how many tokens have their blocks.

        A block that another sequence shares does not come free, so there may be too few to go on.
        """
        slot, num_tokens = sequence.slot, len(sequence.tokens)
        for group in self._windowed:
            group.slide(np.array([slot]), np.array([position]))
        share = self.num_free // max(len(self._windowed), 1)
        return min([num_tokens, *(group.grow(slot, num_tokens, share) for group in self._windowed)])

    def free(self, sequence: Sequence, num_computed: int) -> None:
        """Empty its slot. What it has computed stays in the prefix cache for a while."""
        slot, hashes = sequence.slot, self.prefix_hashes(sequence, num_computed)
        for table in self._tables:
            table.free(slot, hashes)

    def fork(self, parent: int, children: Indices) -> None:
        """Let these empty slots share the parent's pages, as the samples of one prompt do."""
        for table in self._tables:
            table.fork(parent, children)

    def pages_for_beams(self, sequence: Sequence) -> BeamPages:
        """Of a search that is prefilled. Its beams first fill the rest of its last block."""
        slot, rest = sequence.slot, len(sequence.tokens) % self._limits.block_size
        last = np.stack([group.blocks_of(slot)[-1:] for group in self.groups])[:, :rest]
        return BeamPages(self._allocator, self._limits, last, rest, self.states, slot)

    def reserve(self, slots: Indices, positions: Indices) -> bool:
        """Give each slot a page of its own for the token at its next position, in each table.

        If too few blocks are free, this gives none and returns False.
        """
        writers = [table.find_writers(slots, positions) for table in self._tables]
        if sum(len(some.slots) for some in writers[: len(self.groups)]) > self.num_free:
            return False
        for table, some in zip(self._tables, writers, strict=True):
            table.give_pages(some)
        return True

    def extend(self, slot: int, num_tokens: int) -> bool:
        """Add blocks until the slot has room for so many tokens, unless too few are free."""
        if sum(group.count_missing(slot, num_tokens) for group in self.groups) > self.num_free:
            return False
        for group in self.groups:
            group.extend(slot, num_tokens)
        return True

    def truncate(self, slot: int, num_tokens: int) -> None:
        """Free the blocks that only later tokens would need."""
        for group in self.groups:
            group.truncate(slot, num_tokens)

    def take_changes(self) -> tuple[BlockTableChanges, BlockCopies]:
        """What the device must do before its next step, to catch up with the calls so far."""
        changed = [group.take_changes() for group in self.groups]
        changes = BlockTableChanges(
            cells=np.concatenate([no_indices(), *(cells for cells, _ in changed)]),
            blocks=np.concatenate([no_indices(), *(blocks for _, blocks in changed)]),
        )
        return changes, self._allocator.take_copies()

    def _find(self, hashes: list[bytes], page_of: Lookup | None) -> Prefix:
        """The longest prefix that every table can go on from."""
        num_shared = 0
        while hashes:
            found = (one.find(hashes, page_of or one.allocator.find) for one in self._tables)
            ends, pages = zip(*found, strict=True)
            num_shared = num_shared or max(ends)
            if min(ends) == max(ends):
                return Prefix(ends[0] * self._limits.block_size, list(pages), num_shared)
            # A shorter prefix needs other pages of a window or a state, so all are asked again.
            hashes = hashes[: min(ends)]
        return Prefix(0, [[] for _ in self._tables], num_shared)


def _extend_prefix_hashes(sequence: Sequence, num_tokens: int, block_size: int) -> None:
    if len(hashes := sequence.prefix_hashes) < num_tokens // block_size:
        request, tokens = sequence.request, sequence.tokens[:num_tokens]
        root = root_hash(request.salt, request.adapter, sequence.is_long)
        extend_prefix_hashes(hashes, root, tokens, request.images, block_size)
