"""The one owner of the KV cache on the host, for sequences and beams alike."""

import numpy as np

from engine.scheduling.kv.blocks import BlockAllocator, Blocks
from engine.scheduling.kv.hashes import extend_prefix_hashes
from engine.scheduling.sequence import Sequence
from engine.step.limits import Limits
from engine.step.plan import BlockCopies, BlockTableChanges, Indices, no_indices


class KVManager:
    """Keeps the block table: for each slot, the blocks that hold its tokens' KV, in order.

    Each cell of the table is one reference to its block. Slots that start with the same tokens
    share blocks. A slot gets its own copy of a shared block only when it must write to it.

    The device has a copy of the table, which `take_changes` keeps up to date.
    """

    def __init__(self, limits: Limits, capacity: int, prefix_caching: bool) -> None:
        self.capacity = capacity
        self._limits = limits
        self._prefix_caching = prefix_caching
        self._allocator = BlockAllocator(capacity)
        self._table = np.zeros((limits.num_slots, limits.blocks_per_sequence), np.int32)
        self._num_blocks = np.zeros(limits.num_slots, np.int64)
        # What the device has already: the first `_num_synced[slot]` blocks of a slot are in the
        # row `_device_row[slot]` of its table. That is another slot's row after a fork.
        self._all_slots = np.arange(limits.num_slots)
        self._device_row = self._all_slots.copy()
        self._num_synced = np.zeros(limits.num_slots, np.int64)
        self._copy_sources = self._copy_targets = no_indices()

    @property
    def num_free(self) -> int:
        return self._allocator.num_free

    @property
    def num_used(self) -> int:
        return self.capacity - self._allocator.num_free

    def blocks_of(self, slot: int) -> Blocks:
        return self._table[slot, : self._num_blocks[slot]]

    def count_distinct(self, slots: Indices) -> int:
        """How many blocks these forks of one sequence hold between them."""
        return len(np.unique(self._table[slots, : self._num_blocks[slots[0]]]))

    def count_in_use(self, blocks: list[int]) -> int:
        return int(np.count_nonzero(self._allocator.references[blocks]))

    def find_prefix(self, sequence: Sequence) -> list[int]:
        """The cached blocks that a sequence starts with.

        They stop short of its last token, which must go through the model to give logits. For the
        same reason, a sequence whose prompt is scored finds none.
        """
        scored = sequence.prompt_logprobs is not None
        if not self._prefix_caching or scored or sequence.distrusts_cache:
            return []
        num_tokens, block_size = len(sequence.tokens), self._limits.block_size
        extend_prefix_hashes(sequence, num_tokens, block_size)
        usable = (num_tokens - 1) // block_size
        return self._allocator.longest_prefix(sequence.prefix_hashes[:usable])

    def cache_prefix(self, sequence: Sequence, start: int, end: int) -> None:
        """Let later sequences find the blocks that the tokens from `start` to `end` complete.

        It is enough that their KV is planned. Steps run in order, and within a layer every write
        precedes every read, so even another chunk of the same step may use these blocks.
        """
        if not self._prefix_caching:
            return
        block_size = self._limits.block_size
        extend_prefix_hashes(sequence, end, block_size)
        full = slice(start // block_size, end // block_size)
        blocks = self._table[sequence.slot, full].tolist()
        self._allocator.remember(sequence.prefix_hashes[full], blocks)

    def uncache(self, blocks: list[int]) -> None:
        self._allocator.forget(blocks)

    def allocate(self, slot: int, num_tokens: int, prefix: list[int]) -> None:
        """Give an empty slot blocks for its tokens, starting with those from `find_prefix`."""
        count = self._limits.blocks_for(num_tokens)
        self._allocator.claim_cached(prefix)
        self._table[slot, : len(prefix)] = prefix
        self._table[slot, len(prefix) : count] = self._allocator.allocate(count - len(prefix))
        self._num_blocks[slot] = count

    def free(self, slot: int) -> None:
        self._allocator.release(self.blocks_of(slot))
        self._clear(slot)

    def fork(self, slots: Indices, parents: Indices, num_prompt_tokens: int) -> None:
        """Make each `slots[i]` share the blocks that `slots[parents[i]]` has, all at once.

        The first of `slots` hold continuations of one prompt, all of one length. The others are
        empty. Slots past the end of `parents` are emptied. For example, parents [0, 0, 0] makes
        three samples of a prompt, and then [2, 0, 2] drops the second for a twin of the third.

        The prompt's full blocks are the same in every slot, so they are not touched unless the
        number of slots in use changes. The work thus does not grow with the prompt.
        """
        before = slots[: np.count_nonzero(self._num_blocks[slots])]
        after = slots[: len(parents)]
        length = self._num_blocks[slots[0]]
        common = num_prompt_tokens // self._limits.block_size

        tails = self._table[before, common:length]
        self._table[after, common:length] = inherited = tails[parents]
        self._allocator.retain(inherited.ravel())
        self._allocator.release(tails.ravel())

        sources = slots[parents]
        self._num_blocks[after] = length
        self._device_row[after] = self._device_row[sources]
        self._num_synced[after] = self._num_synced[sources]

        prompt, gained = self._table[slots[0], :common], len(after) - len(before)
        if gained > 0:
            self._allocator.retain(prompt, times=gained)
            self._table[after[len(before) :], :common] = prompt
        elif gained < 0:
            self._allocator.release(prompt, times=-gained)
            self._clear(before[len(after) :])

    def free_forks(self, slots: Indices, num_prompt_tokens: int) -> None:
        self.fork(slots, no_indices(), num_prompt_tokens)

    def reserve(self, slots: Indices, positions: Indices) -> bool:
        """Give each slot a block of its own for the token at its next position.

        If too few blocks are free, this changes nothing and returns False.
        """
        columns = positions // self._limits.block_size
        starts_block = columns == self._num_blocks[slots]
        current = self._table[slots, columns]
        shared = (self._allocator.references[current] > 1) & ~starts_block
        copying = self._must_copy(current, np.flatnonzero(shared))
        needy = np.concatenate([copying, np.flatnonzero(starts_block)])
        if len(needy) > self.num_free:
            return False

        fresh = self._allocator.allocate(len(needy))
        slots, columns = slots[needy], columns[needy]
        self._table[slots, columns] = fresh
        self._num_blocks[slots] = columns + 1
        if len(copying):
            self._num_synced[slots] = np.minimum(self._num_synced[slots], columns)
            self._allocator.release(current[copying])
            self._copy_sources = np.append(self._copy_sources, current[copying])
            self._copy_targets = np.append(self._copy_targets, fresh[: len(copying)])
        return True

    def take_changes(self) -> tuple[BlockTableChanges, BlockCopies]:
        """What the device must do before its next step, to catch up with the calls so far."""
        forked = np.flatnonzero(self._device_row != self._all_slots)
        behind = np.flatnonzero(self._num_synced < self._num_blocks)
        first_cells = behind * self._limits.blocks_per_sequence + self._num_synced[behind]
        cells = _ranges(first_cells, self._num_blocks[behind] - self._num_synced[behind])
        changes = BlockTableChanges(
            source_rows=self._device_row[forked],
            target_rows=forked,
            cells=cells,
            blocks=self._table.ravel()[cells].astype(np.int64),
        )
        copies = BlockCopies(sources=self._copy_sources, targets=self._copy_targets)
        self._device_row[forked] = forked
        self._num_synced[behind] = self._num_blocks[behind]
        self._copy_sources = self._copy_targets = no_indices()
        return changes, copies

    def _must_copy(self, blocks: Blocks, sharers: Indices) -> Indices:
        """Of these indices of shared `blocks`, those whose writer needs a copy.

        That is all of them, except that if every user of a block writes now, one keeps it.
        """
        if not len(sharers):
            return sharers
        shared, first, count = np.unique(blocks[sharers], return_index=True, return_counts=True)
        return np.delete(sharers, first[count == self._allocator.references[shared]])

    def _clear(self, slots: int | Indices) -> None:
        self._num_blocks[slots] = self._num_synced[slots] = 0
        self._device_row[slots] = slots


def _ranges(starts: Indices, lengths: Indices) -> Indices:
    """Runs of consecutive numbers, joined. Starts [10, 50] and lengths [2, 1] give [10, 11, 50]."""
    offsets = (starts - (lengths.cumsum() - lengths)).repeat(lengths)
    return offsets + np.arange(len(offsets))
