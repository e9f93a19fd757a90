"""The one owner of the KV cache on the host, for sequences and beams alike."""

from typing import NamedTuple

import numpy as np

from engine.scheduling.kv.blocks import BlockAllocator, Blocks
from engine.scheduling.kv.group import GroupTable
from engine.scheduling.kv.hashes import extend_prefix_hashes
from engine.scheduling.kv.states import StateTable
from engine.scheduling.sequence import Sequence
from engine.step.limits import Capacity
from engine.step.plan import BlockCopies, BlockTableChanges, Indices, no_indices


class Prefix(NamedTuple):
    """The start of a sequence that need not be computed."""

    num_tokens: int
    # For each group: the last of the prefix's blocks, as many as its window needs.
    blocks: list[list[int]]
    # With linear attention: how many blocks have their KV cached, with or without a state.
    num_shared_blocks: int = 0


class KVManager:
    """Keeps a `GroupTable` for each group of layers, and the states of linear attention.

    Slots that start with the same tokens share blocks. A slot gets its own copy of a shared block
    only when it must write to it.

    The device has a copy of the tables, side by side, which `take_changes` keeps up to date.
    """

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.capacity = capacity.num_blocks
        self._limits = limits = capacity.limits
        self._prefix_caching = prefix_caching
        self._allocator = allocator = BlockAllocator(capacity.num_blocks)
        self.groups = [GroupTable(limits, index, allocator) for index in range(len(limits.windows))]
        self._windowed = [group for group in self.groups if group.window]
        self.states = None
        if capacity.num_states:
            self.states = StateTable(limits, capacity.num_states, prefix_caching)
        # What the device has of a slot is in this row of its table. That is another slot's row
        # after a fork.
        self._all_slots = np.arange(limits.num_slots)
        self._device_row = self._all_slots.copy()

    @property
    def num_free(self) -> int:
        return self._allocator.num_free

    @property
    def num_used(self) -> int:
        return self.capacity - self._allocator.num_free

    def blocks_of(self, slot: int) -> Blocks:
        return np.concatenate([group.blocks_of(slot) for group in self.groups])

    def count_distinct(self, slots: Indices) -> int:
        """How many blocks these forks of one sequence hold between them."""
        return sum(group.count_distinct(slots) for group in self.groups)

    def count_in_use(self, prefix: Prefix) -> int:
        references = self._allocator.references
        return sum(int(np.count_nonzero(references[blocks])) for blocks in prefix.blocks)

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """The longest that every group can go on from, and that has a state if the model does.

        It stops short of the last token, which must go through the model to give logits. For the
        same reason, a sequence whose prompt is scored finds none.
        """
        scored = sequence.prompt_logprobs is not None
        if not self._prefix_caching or scored or sequence.distrusts_cache:
            return Prefix(0, [[] for _ in self.groups])
        num_tokens, block_size = len(sequence.tokens), self._limits.block_size
        extend_prefix_hashes(sequence, num_tokens, block_size)
        end, blocks = self._find_blocks(sequence.prefix_hashes[: (num_tokens - 1) // block_size])
        num_shared = end
        while self.states:
            hashes = sequence.prefix_hashes[:end]
            if (with_state := self.states.longest_prefix(hashes)) == end:
                break
            end, blocks = self._find_blocks(hashes[:with_state])
        return Prefix(end * block_size, blocks, num_shared)

    def cache_prefix(self, sequence: Sequence, start: int, end: int) -> None:
        """Let later sequences find the blocks that the tokens from `start` to `end` complete.

        It is enough that their KV is planned. Steps run in order, and within a layer every write
        precedes every read, so even another chunk of the same step may use these blocks.
        """
        if not self._prefix_caching:
            return
        size = self._limits.block_size
        extend_prefix_hashes(sequence, end, size)
        for group in self.groups:
            group.remember(sequence.slot, sequence.prefix_hashes, start // size, end // size)

    def uncache(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.forget(sequence.prefix_hashes)
        if self.states:
            self.states.forget(sequence.prefix_hashes)

    def allocate(self, sequence: Sequence, prefix: Prefix) -> None:
        """Give a sequence's empty slot the prefix, and blocks for the rest of its tokens.

        A group with a window gets those of the first chunk, and `slide` brings the others.
        """
        slot, num_tokens = sequence.slot, len(sequence.tokens)
        end = prefix.num_tokens // self._limits.block_size
        for group, blocks in zip(self.groups, prefix.blocks, strict=True):
            group.adopt(slot, end, blocks)
        for group in self.groups:
            group.grow(slot, num_tokens, self.capacity)
        if self.states:
            hashes = sequence.prefix_hashes
            self.states.allocate(slot, resumed_from=hashes[end - 1] if end else None)
            if self._prefix_caching:
                extend_prefix_hashes(sequence, num_tokens, self._limits.block_size)
                self.states.want_checkpoints(slot, hashes, num_tokens, prefix.num_shared_blocks)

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
        slot = sequence.slot
        self.cache_prefix(sequence, 0, num_computed)
        for group in self.groups:
            group.free(slot)
        if self.states:
            full_blocks = num_computed // self._limits.block_size
            self.states.name_latest(slot, sequence.prefix_hashes[:full_blocks])
            self.states.free(slot)
        self._device_row[slot] = slot

    def fork(self, slots: Indices, parents: Indices, num_prompt_tokens: int) -> None:
        """Make each `slots[i]` share the blocks that `slots[parents[i]]` has, all at once.

        The first of `slots` hold continuations of one prompt, all of one length. The others are
        empty. Slots past the end of `parents` are emptied. For example, parents [0, 0, 0] makes
        three samples of a prompt, and then [2, 0, 2] drops the second for a twin of the third.

        The prompt's full blocks are the same in every slot, so they are not touched unless the
        number of slots in use changes. The work thus does not grow with the prompt.
        """
        before, after = slots[: self.groups[0].count_in_use(slots)], slots[: len(parents)]
        for group in self.groups:
            group.fork(before, after, parents, num_prompt_tokens // self._limits.block_size)
        if self.states:
            self.states.fork(before, after, parents)
        self._device_row[after] = self._device_row[slots[parents]]
        emptied = before[len(after) :]
        self._device_row[emptied] = emptied

    def free_forks(self, slots: Indices, num_prompt_tokens: int) -> None:
        self.fork(slots, no_indices(), num_prompt_tokens)

    def reserve(self, slots: Indices, positions: Indices) -> bool:
        """Give each slot a block of its own for the token at its next position, in each group.

        If too few blocks are free, this gives none and returns False.
        """
        for group in self._windowed:
            group.slide(slots, positions)
        writers = [group.find_writers(slots, positions) for group in self.groups]
        if sum(len(some.slots) for some in writers) > self.num_free:
            return False
        for group, some in zip(self.groups, writers, strict=True):
            group.give_blocks(some)
        if self.states:
            self.states.unshare(slots)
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
        forked = np.flatnonzero(self._device_row != self._all_slots)
        cells, blocks = zip(*(group.take_changes() for group in self.groups), strict=True)
        changes = BlockTableChanges(
            source_rows=self._device_row[forked],
            target_rows=forked,
            cells=np.concatenate(cells),
            blocks=np.concatenate(blocks, dtype=np.int64),
        )
        self._device_row[forked] = forked
        return changes, self._allocator.take_copies()

    def _find_blocks(self, prefix_hashes: list[bytes]) -> tuple[int, list[list[int]]]:
        """A shorter prefix needs earlier blocks of a window, so the groups are asked again."""
        while True:
            ends, blocks = zip(*(group.find(prefix_hashes) for group in self.groups), strict=True)
            if min(ends) == max(ends):
                return ends[0], list(blocks)
            prefix_hashes = prefix_hashes[: min(ends)]
