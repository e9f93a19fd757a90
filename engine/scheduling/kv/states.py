"""Who holds which state of linear attention.

A state is handled like a block that every token writes to: forks share one until they write. Unlike
KV, it cannot be cut back to a prefix. So a step may copy a state where a block ends, and that
checkpoint goes into the prefix cache. Checkpoints take only the states that no slot needs.
"""

import numpy as np

from engine.scheduling.kv.blocks import BlockAllocator
from engine.step.limits import Limits
from engine.step.plan import Indices, StatePlan

NO_STATE = 0
# A chat's next turn repeats this prompt but for its last few tokens, which open the answer.
_UNREPEATED_TOKENS = 8


class StateTable:
    def __init__(self, limits: Limits, capacity: int, prefix_caching: bool) -> None:
        self._limits, self._prefix_caching = limits, prefix_caching
        self._allocator = BlockAllocator(capacity)
        self._states = np.zeros(limits.num_slots, np.int32)
        # The checkpoints that the step in the making reads or writes.
        self._held: list[int] = []
        # For each slot in prefill: the prefix hash of each length that is to have a checkpoint.
        self._wanted: dict[int, dict[int, bytes]] = {}
        # A decoding sequence has one checkpoint, which moves along. Its tokens have not all reached
        # the host, so it gets its hash only when the sequence leaves. This is its length.
        self._latest_length = np.zeros(limits.num_slots, np.int64)

    def longest_prefix(self, prefix_hashes: list[bytes]) -> int:
        """How many of these blocks lie before the last checkpoint among them."""
        # A checkpoint is held while it is copied, and every vacant slot must still find a state.
        vacant = np.count_nonzero(self._states[: self._limits.max_sequences] == NO_STATE)
        ends = range(len(prefix_hashes), 0, -1) if self._allocator.num_free > vacant else ()
        return next((end for end in ends if self._allocator.find(prefix_hashes[end - 1])), 0)

    def allocate(self, slot: int, resumed_from: bytes | None) -> None:
        checkpoint = self._allocator.find(resumed_from) if resumed_from else None
        if checkpoint:
            self._allocator.claim_cached([checkpoint])
            self._held.append(checkpoint)
        fresh = self._allocator.allocate(1)
        self._states[slot] = fresh[0]
        if checkpoint:
            self._allocator.plan_copies(np.array([checkpoint], np.int32), fresh)

    def want_checkpoints(
        self, slot: int, prefix_hashes: list[bytes], num_tokens: int, shared_blocks: int
    ) -> None:
        """One near the prompt's end, and one where it parts from the prompts before it."""
        size = self._limits.block_size
        ends = shared_blocks, (num_tokens - _UNREPEATED_TOKENS) // size
        self._wanted[slot] = {end * size: prefix_hashes[end - 1] for end in ends if end > 0}

    def name_latest(self, slot: int, prefix_hashes: list[bytes]) -> None:
        """Give the slot's moving checkpoint its hash, if that is among these."""
        end = self._latest_length[slot] // self._limits.block_size
        if (checkpoint := self._allocator.find(_latest_key(slot))) and end <= len(prefix_hashes):
            self._allocator.claim_cached([checkpoint])
            self._allocator.forget(_latest_key(slot))
            self._allocator.remember([prefix_hashes[end - 1]], [checkpoint])
            self._allocator.release(np.array([checkpoint], np.int32))

    def forget(self, prefix_hashes: list[bytes]) -> None:
        for prefix_hash in prefix_hashes:
            self._allocator.forget(prefix_hash)

    def free(self, slot: int) -> None:
        self._allocator.release(self._states[slot : slot + 1])
        self._allocator.forget(_latest_key(slot))
        self._states[slot] = NO_STATE
        self._wanted.pop(slot, None)

    def fork(self, before: Indices, after: Indices, parents: Indices) -> None:
        states = self._states[before]
        self._states[before] = NO_STATE
        self._states[after] = states[parents]
        self._allocator.retain(states[parents])
        self._allocator.release(states)

    def unshare(self, slots: Indices) -> None:
        """Give each of these a state of its own. There are enough for all slots."""
        states = self._states[slots]
        shared = np.flatnonzero(self._allocator.references[states] > 1)
        if len(copying := self._allocator.must_copy(states, shared)):
            self._states[slots[copying]] = fresh = self._allocator.allocate(len(copying))
            self._allocator.release(states[copying])
            self._allocator.plan_copies(states[copying], fresh)

    def plan(self, slots: Indices, positions: Indices, num_decodes: int) -> StatePlan:
        """For the rows of a step. Its checkpoints can be found from the next step on."""
        checkpoints = np.zeros_like(slots)
        ends_block = (positions + 1) % self._limits.block_size == 0
        rows = np.flatnonzero(ends_block & (slots < self._limits.max_sequences))
        # Backwards, so that prompts come first if states are short.
        for row in rows[::-1].tolist() if self._prefix_caching else ():
            slot, length = int(slots[row]), int(positions[row]) + 1
            if row < num_decodes:
                self._allocator.forget(_latest_key(slot))
                self._latest_length[slot] = length
                checkpoints[row] = self._add_checkpoint(_latest_key(slot))
            elif prefix_hash := self._wanted.get(slot, {}).get(length):
                checkpoints[row] = self._add_checkpoint(prefix_hash)
        self._allocator.release(np.array(self._held, np.int32))
        self._held = []
        states = self._states[slots].astype(np.int64)
        return StatePlan(
            copies=self._allocator.take_copies(), states=states, checkpoints=checkpoints
        )

    def _add_checkpoint(self, key: bytes) -> int:
        if self._allocator.find(key) or not self._allocator.num_free:
            return NO_STATE
        [state] = self._allocator.allocate(1).tolist()
        self._allocator.remember([key], [state])
        self._held.append(state)
        return state


def _latest_key(slot: int) -> bytes:
    """Shorter than any hash."""
    return b"%d" % slot
