"""Who holds which state of linear attention.

A state is handled like a block that every token writes to: forks share one until they write. Unlike
KV, it cannot be cut back to a prefix. So a step may copy a state where a block ends, and that
checkpoint goes into the prefix cache. Checkpoints take only the states that no slot needs.

A draft saves the state after each of its rows, and the device goes back to the last right one.
"""

import numpy as np

from engine.scheduling.kv.pages import CacheTable, Lookup, PageAllocator, Pages, Writers
from engine.step.limits import Limits
from engine.step.plan import Indices, StatePlan, no_indices

NO_STATE = 0
# A chat's next turn repeats this prompt but for its last few tokens, which open the answer.
_UNREPEATED_TOKENS = 8


class StateTable(CacheTable):
    def __init__(self, limits: Limits, capacity: int, prefix_caching: bool) -> None:
        self._limits, self._prefix_caching = limits, prefix_caching
        self.allocator = PageAllocator(capacity)
        self._states = np.zeros(limits.num_slots, np.int32)
        # The checkpoints that the step in the making reads or writes.
        self._held: list[int] = []
        # For each slot in prefill: the prefix hash of each length that is to have a checkpoint.
        self._wanted: dict[int, dict[int, bytes]] = {}
        # A decoding sequence has two checkpoints, which move along: a request that moves goes on
        # from its last delivered token, which may be before the newer. Its tokens have not all
        # reached the host, so they get their hashes only when it leaves. This is the newer's end.
        self._latest_end = np.zeros(limits.num_slots, np.int64)
        # For each slot that has a draft in the step in the making, a state for each of its rows.
        self._for_drafts: dict[int, Pages] = {}
        self.num_left_for_drafts = limits.max_draft_states

    def keys(self, prefix_hashes: list[bytes]) -> list[bytes]:
        return prefix_hashes[-1:]

    def every_key(self, prefix_hashes: list[bytes]) -> list[bytes]:
        return prefix_hashes

    def find(self, prefix_hashes: list[bytes], page_of: Lookup) -> tuple[int, list[int]]:
        # A checkpoint is held while it is copied, and every vacant slot must still find a state.
        vacant = np.count_nonzero(self._states[: self._limits.max_sequences] == NO_STATE)
        for end in range(len(prefix_hashes), 0, -1) if self.allocator.num_free > vacant else ():
            if checkpoint := page_of(prefix_hashes[end - 1]):
                return end, [checkpoint]
        return 0, []

    def adopt(self, slot: int, end: int, pages: list[int]) -> None:
        self.allocator.claim_cached(pages)
        self._held += pages
        self._states[slot : slot + 1] = fresh = self.allocator.allocate(1)
        self.allocator.plan_copies(np.array(pages, np.int32), fresh[: len(pages)])

    def prepare(
        self, slot: int, num_tokens: int, prefix_hashes: list[bytes], num_shared_blocks: int
    ) -> None:
        """It gets a checkpoint near its end, and one where it parts from the prompts before it."""
        size = self._limits.block_size
        ends = num_shared_blocks, (num_tokens - _UNREPEATED_TOKENS) // size
        self._wanted[slot] = {
            end * size: prefix_hashes[end - 1] for end in ends if 0 < end <= len(prefix_hashes)
        }

    def remember(self, slot: int, prefix_hashes: list[bytes], start: int, end: int) -> None:
        """A state has only its latest tokens, so `plan` makes checkpoints as the rows go by."""

    def find_writers(self, slots: Indices, positions: Indices) -> Writers:
        states = self._states[slots]
        shared = np.flatnonzero(self.allocator.references[states] > 1)
        copying = self.allocator.must_copy(states, shared)
        return Writers(slots[copying], states[copying], no_indices())

    def give_pages(self, writers: Writers) -> None:
        """There are always enough, as there are more states than slots."""
        if len(writers.slots):
            self._states[writers.slots] = fresh = self.allocator.allocate(len(writers.slots))
            self.allocator.release(writers.shared)
            self.allocator.plan_copies(writers.shared, fresh)

    def fork(self, parent: int, children: Indices) -> None:
        self._states[children] = self._states[parent]
        self.allocator.retain(self._states[children])

    def lend(self, slot: int) -> Pages:
        """One more reference to the slot's state, for a search's first beam."""
        self.allocator.retain(state := self._states[[slot]])
        return state

    def fork_beams(self, states: Pages, parents: Indices) -> Pages:
        """Trade the states of some beams for one of its own for each of their children."""
        self.allocator.retain(inherited := states[parents])
        self.allocator.release(states)
        copying = self.allocator.must_copy(inherited, np.arange(len(inherited)))
        shared = inherited[copying]
        inherited[copying] = fresh = self.allocator.allocate(len(copying))
        self.allocator.release(shared)
        self.allocator.plan_copies(shared, fresh)
        return inherited

    def lend_to_draft(self, slot: int, rows: int) -> None:
        self._for_drafts[slot] = self.allocator.allocate(rows)
        self.num_left_for_drafts -= rows

    def keep_from_draft(self, slot: int, first_position: int, states: Indices) -> None:
        """Of a draft's rows that were right, the last that ends a block leaves a checkpoint."""
        end, past_end = divmod(first_position + len(states), self._limits.block_size)
        if self._prefix_caching and past_end < len(states):
            key = self._move_checkpoint(slot, end)
            self.allocator.remember([key], [int(states[-1 - past_end])])

    def take_back_from_draft(self, states: Indices) -> None:
        self.allocator.release(states.astype(np.int32))
        self.num_left_for_drafts += len(states)

    def free(self, slot: int, prefix_hashes: list[bytes]) -> None:
        """The slot's moving checkpoints get their hashes, if those are among these."""
        for end in (self._latest_end[slot] - 1, self._latest_end[slot]):
            key = _moving_key(slot, end)
            if (checkpoint := self.allocator.find(key)) and end <= len(prefix_hashes):
                self.allocator.claim_cached([checkpoint])
                self.allocator.forget(key)
                self.allocator.remember([prefix_hashes[end - 1]], [checkpoint])
                self.allocator.release(np.array([checkpoint], np.int32))
            self.allocator.forget(key)
        self.allocator.release(self._states[slot : slot + 1])
        self._states[slot] = NO_STATE
        self._wanted.pop(slot, None)

    def plan(
        self, slots: Indices, positions: Indices, num_decodes: int, of_beams: Indices
    ) -> StatePlan:
        """For the rows of a step. Its checkpoints can be found from the next step on.

        `of_beams` has the states of the last decode rows.
        """
        beams = slice(num_decodes - len(of_beams), num_decodes)
        checkpoints = np.zeros_like(slots)
        ends_block = (positions + 1) % self._limits.block_size == 0
        ends_block[beams] = False
        rows = np.flatnonzero(ends_block)
        # Backwards, so that prompts come first if states are short.
        for row in rows[::-1].tolist() if self._prefix_caching else ():
            slot, length = int(slots[row]), int(positions[row]) + 1
            if row < num_decodes:
                key = self._move_checkpoint(slot, length // self._limits.block_size)
                checkpoints[row] = self._add_checkpoint(key)
            elif prefix_hash := self._wanted.get(slot, {}).get(length):
                checkpoints[row] = self._add_checkpoint(prefix_hash)
        self.allocator.release(np.array(self._held, np.int32))
        for slot, lent in self._for_drafts.items():
            checkpoints[slots == slot] = lent
        self._held, self._for_drafts = [], {}
        states = self._states[slots].astype(np.int64)
        states[beams] = of_beams
        return StatePlan(
            copies=self.allocator.take_copies(), states=states, checkpoints=checkpoints
        )

    def _move_checkpoint(self, slot: int, end: int) -> bytes:
        """Makes way for the checkpoint after so many blocks, and returns its key."""
        self.allocator.forget(_moving_key(slot, end))
        # A draft may pass the end of a block and leave none, so the other one may be older.
        if self._latest_end[slot] not in (end - 1, end):
            self.allocator.forget(_moving_key(slot, end - 1))
        self._latest_end[slot] = end
        return _moving_key(slot, end)

    def _add_checkpoint(self, key: bytes) -> int:
        if self.allocator.find(key) or not self.allocator.num_free:
            return NO_STATE
        [state] = self.allocator.allocate(1).tolist()
        self.allocator.remember([key], [state])
        self._held.append(state)
        return state


def _moving_key(slot: int, end: int) -> bytes:
    """Shorter than any hash. The checkpoints of even and of odd blocks each replace their own."""
    return b"%d %d" % (slot, end % 2)
