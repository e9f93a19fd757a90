"""The running sequences, one row of preallocated arrays each, and the KV blocks they hold."""

import time
from dataclasses import dataclass
from itertools import count

import numpy as np

from engine.scheduling.blocks import BlockPool, extend_hashes
from engine.scheduling.plan import Indices, Sequence

VACANT = -1


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_sequences: int
    max_step_tokens: int
    block_size: int
    max_beams: int = 0

    @property
    def spare_slot(self) -> int:
        """It takes a step's padding rows. Sequences have the slots before it, beams those after."""
        return self.max_sequences

    @property
    def slots(self) -> int:
        return self.max_sequences + 1 + self.max_beams

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    @property
    def blocks_per_sequence(self) -> int:
        return self.blocks_for(self.max_model_len)


class SlotTable:
    def __init__(self, limits: Limits, pool: BlockPool, prefix_caching: bool) -> None:
        self._limits = limits
        self._pool = pool
        self._prefix_caching = prefix_caching
        size = limits.max_sequences
        self._vacant = list(reversed(range(size)))
        self._tickets = count()
        self.sequences: dict[int, Sequence] = {}

        # Rises with each admission: it orders sequences by age, and tells tenants of a slot apart.
        self.ticket = np.full(size, VACANT)
        self.sequence_id = np.zeros(size, np.int64)
        self.destination = np.zeros(size, np.int64)
        self.decoding = np.zeros(size, bool)
        # Tokens whose KV is written or planned. This runs ahead of `known` while a step is out.
        self.computed = np.zeros(size, np.int64)
        self.known = np.zeros(size, np.int64)
        self.max_length = np.zeros(size, np.int64)
        self.tokens = np.zeros((size, limits.max_model_len), np.int32)
        self.stop_tokens = np.full((size, 1), -1, np.int32)
        self.guided = np.zeros(size, bool)
        # The alternatives to give with each scored token. -1 where none is scored.
        self.logprobs = np.zeros(size, np.int64)
        self.prompt_logprobs = np.zeros(size, np.int64)
        self.block_count = np.zeros(size, np.int64)
        self.block_table = np.zeros((size, limits.blocks_per_sequence), np.int32)

        self._changed_cells: list[Indices] = []
        self._copies: list[tuple[int, int]] = []

    @property
    def has_vacancy(self) -> bool:
        return bool(self._vacant)

    def blocks_of(self, slot: int) -> list[int]:
        return self.block_table[slot, : self.block_count[slot]].tolist()

    def cached_blocks(self, sequence: Sequence) -> list[int]:
        """The cached start of a sequence, short of its last token, whose logits are needed."""
        # A cached block has no logits to score a prompt with.
        if not self._prefix_caching or sequence.prompt_logprobs is not None:
            return []
        block_size = self._limits.block_size
        extend_hashes(sequence.block_hashes, sequence.tokens, block_size, sequence.request)
        usable = (len(sequence.tokens) - 1) // block_size
        return self._pool.longest_prefix(sequence.block_hashes[:usable])

    def occupy(self, sequence: Sequence, shared: list[int], computed: int) -> int:
        """Seat a sequence with blocks for all its tokens, `shared` being the first of them."""
        slot = sequence.slot = self._vacant.pop()
        request, length = sequence.request, len(sequence.tokens)
        self.sequences[slot] = sequence
        sequence.seated_at = sequence.seated_at or time.monotonic()
        self.ticket[slot] = next(self._tickets)
        self.sequence_id[slot] = sequence.id
        self.destination[slot] = request.destination
        self.computed[slot] = computed
        self.known[slot] = length
        self.max_length[slot] = len(request.prompt) + request.sampling.max_tokens
        self.tokens[slot, :length] = sequence.tokens
        self._set_stop_tokens(slot, request.sampling.stop_token_ids)
        self.guided[slot] = sequence.guide is not None
        self.logprobs[slot], self.prompt_logprobs[slot] = (
            -1 if count is None else count
            for count in (request.sampling.logprobs, sequence.prompt_logprobs)
        )

        self._pool.share(shared)
        blocks = shared + self._pool.allocate(self._limits.blocks_for(length) - len(shared))
        self.block_count[slot] = len(blocks)
        self._set_blocks(slot, np.arange(len(blocks)), blocks)
        return slot

    def vacate(self, slot: int) -> Sequence:
        """Free a slot and its blocks, leaving their contents for later requests to find."""
        sequence = self.sequences[slot]
        sequence.tokens = self.tokens[slot, : self.known[slot]].copy()
        self.publish(slot, since=0)
        self._pool.release(self.block_table[slot, : self.block_count[slot]])
        del self.sequences[slot]
        sequence.slot = None
        self.ticket[slot] = VACANT
        self.decoding[slot] = False
        self._vacant.append(slot)
        return sequence

    def publish(self, slot: int, since: int) -> None:
        """Offer the full blocks computed from token `since` on to the prefix cache.

        Planned counts as computed: steps run in order, and within a layer every KV write
        precedes every read, so even a chunk of the same step may use these blocks.
        """
        if not self._prefix_caching:
            return
        sequence, block_size = self.sequences[slot], self._limits.block_size
        tokens = sequence.tokens[: self.computed[slot]]
        extend_hashes(sequence.block_hashes, tokens, block_size, sequence.request)
        full = slice(since // block_size, len(tokens) // block_size)
        self._pool.publish(sequence.block_hashes[full], self.block_table[slot, full].tolist())

    def needing_blocks(self, slots: Indices) -> tuple[Indices, Indices]:
        """Of these slots, those whose next token starts a block, and those that share its block."""
        columns = self.computed[slots] // self._limits.block_size
        starts_block = columns == self.block_count[slots]
        shared = self._pool.references[self.block_table[slots, columns]] > 1
        return slots[starts_block], slots[shared & ~starts_block]

    def append_blocks(self, slots: Indices) -> None:
        self._set_blocks(slots, self.block_count[slots], self._pool.allocate(len(slots)))
        self.block_count[slots] += 1

    def copy_on_write(self, slot: int) -> None:
        """Give a slot its own last block. The last of the sharers keeps the original."""
        column = self.block_count[slot : slot + 1] - 1
        source = self.block_table[slot, column]
        if self._pool.references[source] > 1:
            target = self._pool.allocate(1)
            self._pool.release(source)
            self._set_blocks(slot, column, target)
            self._copies.append((source[0], target[0]))

    def take_table_changes(self) -> tuple[Indices, Indices]:
        cells = np.concatenate([np.empty(0, np.int64), *self._changed_cells])
        self._changed_cells.clear()
        return cells, self.block_table.ravel()[cells].astype(np.int64)

    def take_copies(self) -> tuple[Indices, Indices]:
        sources, targets = np.array(self._copies, np.int64).reshape(-1, 2).T
        self._copies.clear()
        return sources, targets

    def _set_blocks(self, slots: int | Indices, columns: Indices, blocks: list[int]) -> None:
        self.block_table[slots, columns] = blocks
        self._changed_cells.append(slots * self._limits.blocks_per_sequence + columns)

    def _set_stop_tokens(self, slot: int, token_ids: tuple[int, ...]) -> None:
        if (missing := len(token_ids) - self.stop_tokens.shape[1]) > 0:
            self.stop_tokens = np.pad(self.stop_tokens, ((0, 0), (0, missing)), constant_values=-1)
        self.stop_tokens[slot] = -1
        self.stop_tokens[slot, : len(token_ids)] = token_ids
