"""Which waiting sequence starts next, and which running ones must make room for it.

The first in line starts next, unless a much shorter one may pass it. A long prompt can hold up the
line in two ways. Its prefill can take many steps, or it can wait for KV blocks. Short prompts pass
it in both cases, and it still gets through.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from engine.scheduling.kv.manager import Prefix
from engine.scheduling.lifecycle import Lifecycle
from engine.scheduling.sequence import Sequence, Status
from engine.scheduling.shares import MOST_PARTS, Shares
from engine.scheduling.slots import VACANT

# A prefill can be passed while it has more than this many steps to go.
_LONG_PREFILL_STEPS = 2
# A prompt is much shorter than another if it has at most this part of its size.
_MUCH_SHORTER = 1 / 4
# Asking the prefix cache takes time. Past so many in line, a prompt must be short without it.
_MOST_LOOKUPS = 8
# Room is made for at most so many waiting requests in one step.
_NEWCOMERS_PER_STEP = 8


class Admitted(NamedTuple):
    sequence: Sequence
    prefix: Prefix


class Admission:
    def __init__(self, lifecycle: Lifecycle, shares: Shares) -> None:
        capacity, self._shares = lifecycle.capacity, shares
        self._limits, self._kv, self._searches = lifecycle.limits, lifecycle.kv, lifecycle.searches
        self._waiting, self._running = lifecycle.waiting, lifecycle.running
        self._prefilling = lifecycle.prefilling
        self._tiles_per_step = capacity.image_tiles.per_step if capacity.image_tiles else 1
        self._cache_tokens = capacity.num_whole_blocks * capacity.limits.block_size

    def victims(self) -> Iterator[Sequence]:
        """Those who hold slots or blocks that the first in line have a better claim to.

        The caller must preempt each before it asks for the next.
        """
        shares, running, wanted = self._shares, self._running, 0
        yield from iter(shares.holder_of_beams, None)
        most_steps = self._most_steps_to_pass()
        newcomers = [
            head
            for head in islice(shares.line(), _NEWCOMERS_PER_STEP)
            if not self._must_pass(head) or self._may_pass(head, most_steps)
        ]
        for head in newcomers:
            for_all_its_sequences = wanted + self._waiting.count_ready(head.owner)
            wanted += shares.slots_due(head)
            while running.num_vacant < for_all_its_sequences and (one := shares.outranked_by(head)):
                yield one
            while running.num_vacant < wanted and (one := shares.over_slot_share(head)):
                yield one
        for head in newcomers:
            while one := shares.holder_of_blocks_for(head):
                if head.is_loading or self._fits(head, self._kv.find_prefix(head)):
                    break
                yield one
            if not running.count_with_owner_of(head):
                break

    def next(self) -> Admitted | None:
        while first := self._first_that_fits():
            if not self._kv.make_room(self._blocks_to_start(first.sequence), first.prefix):
                return None
            if not self._kv.load(*first):
                return first
        return None

    def _first_that_fits(self) -> Admitted | None:
        if not (vacant := self._running.num_vacant):
            return None
        most_steps = self._most_steps_to_pass()
        # The last that found too few blocks. Once one blocks the line, only short ones go on.
        misfit: Sequence | None = None
        most_tokens: float | None = None
        for place, sequence in enumerate(self._shares.line()):
            # Others pass one whose prefix is being loaded, but leave it a slot.
            if sequence.is_loading:
                if not (vacant := vacant - 1):
                    return None
                continue
            must_pass = self._must_pass(sequence)
            if (must_pass and not most_steps) or (misfit and sequence.priority > misfit.priority):
                return None
            if must_pass and not self._may_pass(sequence, most_steps, place < _MOST_LOOKUPS):
                continue
            is_blocked = most_tokens is not None
            if most_tokens is not None and (
                sequence.status is Status.PREEMPTED or len(sequence.tokens) > most_tokens
            ):
                continue
            if self._fits(sequence, cached := self._kv.find_prefix(sequence)):
                return Admitted(sequence, cached)
            misfit = sequence
            # One whose owner has others running can wait for their blocks, and blocks nobody.
            if place < _MOST_LOOKUPS and self._running.count_with_owner_of(sequence):
                continue
            if is_blocked or (most_tokens := self._most_tokens_to_pass(sequence)) < 1:
                return None
        return None

    def next_fork_of(self, parent: Sequence) -> Sequence | None:
        """Another sample of a prompt that has just been prefilled, if it can start on its KV."""
        if parent.request.n == 1 or parent.has_output or not self._running.num_vacant:
            return None
        head = self._waiting.head_of(parent.owner)
        if head is None or head.request is not parent.request or head.has_output:
            return None
        # Past its share, an owner gets only the slots that nobody else waits for.
        has_turn = self._shares.slots_due(head) or head is next(self._shares.line())
        return head if has_turn and self._can_spare(len(self._limits.windows)) else None

    def _fits(self, sequence: Sequence, prefix: Prefix) -> bool:
        return self._can_spare(self._blocks_to_start(sequence) - self._kv.count_in_use(prefix))

    def _blocks_to_start(self, sequence: Sequence) -> int:
        if sequence.request.search:
            return self._searches.blocks_to_start(sequence)
        return self._limits.blocks_in_all_groups(len(sequence.tokens))

    def _can_spare(self, blocks: int) -> bool:
        # Each sequence keeps room for its next step, or a newcomer would be preempted at once.
        for_beams = self._limits.blocks_for(self._searches.num_running_beams)
        headroom = len(self._running.sequences) + for_beams
        return blocks + headroom * len(self._limits.windows) <= self._kv.num_free

    def _must_pass(self, waiting: Sequence) -> bool:
        """Whether it has to be short to start now. A better priority passes at any length."""
        return any(one.priority <= waiting.priority for one in self._prefilling)

    def _may_pass(self, waiting: Sequence, steps: float, asks_cache: bool = True) -> bool:
        # A prompt's first sample brings the prompt's scores, which the others must not come before.
        if any(one.request is waiting.request for one in self._prefilling):
            return False
        blocks = self._kv.reach(self._kv.usable_hashes(waiting)) if steps and asks_cache else 0
        return self._steps(waiting, blocks * self._limits.block_size) <= steps

    def _steps(self, sequence: Sequence, start: int) -> float:
        """About how many steps its prefill takes from this position on."""
        tiles = sum(at >= start for image in sequence.request.images for at in image.starts)
        for_tokens = (len(sequence.tokens) - start) / self._limits.longest_chunk(start)
        return max(for_tokens, tiles / self._tiles_per_step)

    def _most_steps_to_pass(self) -> float:
        if self._waiting.policy == "fcfs":
            return 0
        computed, prefilling = self._running.num_computed, self._prefilling
        left = min((self._steps(one, int(computed[one.slot])) for one in prefilling), default=0)
        return left * _MUCH_SHORTER if left > _LONG_PREFILL_STEPS else 0

    def _most_tokens_to_pass(self, blocked: Sequence) -> float:
        """Those that pass leave it room enough to start, once all that came before it are over."""
        running, length, cache_tokens = self._running, len(blocked.tokens), self._cache_tokens
        if length <= cache_tokens / MOST_PARTS:
            return 0
        passed = (running.admission_id != VACANT) & (running.arrived_at > blocked.arrived_at)
        # Each also takes a block of headroom, and part of one more.
        held = (running.num_tokens[passed] + 2 * self._limits.block_size).sum()
        allowance = (
            min(cache_tokens / MOST_PARTS, cache_tokens - length) - 3 * self._limits.block_size
        )
        return min(allowance - int(held), length * _MUCH_SHORTER)
