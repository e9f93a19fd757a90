"""Which waiting sequence starts next: the first in line, unless a much shorter one may pass it.

A long prompt can hold up the line in two ways. Its prefill can take many steps, or it can wait for
KV blocks. Short prompts pass it in both cases, and it still gets through.
"""

from typing import NamedTuple

from engine.scheduling.kv.manager import KVManager
from engine.scheduling.searches import SearchTable
from engine.scheduling.sequence import Sequence, Status
from engine.scheduling.shares import MOST_PARTS, Shares
from engine.scheduling.slots import VACANT, SlotTable
from engine.step.limits import Capacity

# A prefill can be passed while it has more than this many steps to go.
_LONG_PREFILL_STEPS = 2
# A prompt is much shorter than another if it has at most this part of its size.
_MUCH_SHORTER = 1 / 4
# Asking the prefix cache takes time. Past so many in line, a prompt must be short without it.
_MOST_LOOKUPS = 8


class Admitted(NamedTuple):
    sequence: Sequence
    cached_blocks: list[int]


class Admission:
    def __init__(
        self,
        capacity: Capacity,
        kv: KVManager,
        running: SlotTable,
        searches: SearchTable,
        shares: Shares,
    ) -> None:
        self._limits = capacity.limits
        self._tiles_per_step = capacity.image_tiles.per_step if capacity.image_tiles else 1
        self._kv = kv
        self._running = running
        self._searches = searches
        self._shares = shares

    def next(self, prefilling: list[Sequence]) -> Admitted | None:
        """`prefilling` has the sequences whose prefills have begun and are unfinished."""
        if not self._running.num_vacant:
            return None
        most_steps = self._most_steps_to_pass(prefilling)
        blocked: Sequence | None = None
        most_tokens: float = self._limits.max_model_len
        for place, sequence in enumerate(self._shares.line()):
            must_pass = any(one.priority <= sequence.priority for one in prefilling)
            if (must_pass and not most_steps) or (blocked and sequence.priority > blocked.priority):
                return None
            if blocked and (
                sequence.status is Status.PREEMPTED or len(sequence.tokens) > most_tokens
            ):
                continue
            if must_pass and place >= _MOST_LOOKUPS and self._steps(sequence, 0) > most_steps:
                continue
            cached = self._kv.find_prefix(sequence)
            if must_pass and self._steps(sequence, self._tokens_in(cached)) > most_steps:
                continue
            if self.fits(sequence, cached):
                return Admitted(sequence, cached)
            # One whose owner has others running can wait for their blocks, and holds up nobody.
            if place < _MOST_LOOKUPS and self._running.count_with_owner_of(sequence):
                continue
            if blocked or (most_tokens := self._most_tokens_to_pass(sequence)) < 1:
                return None
            blocked = sequence
        return None

    def fits(self, sequence: Sequence, cached_blocks: list[int]) -> bool:
        blocks = self._limits.blocks_for(len(sequence.tokens))
        if sequence.request.search:
            blocks = self._searches.blocks_to_start(sequence)
        return self.can_spare(blocks - self._kv.count_in_use(cached_blocks))

    def can_spare(self, blocks: int) -> bool:
        # One block stays free per sequence and beam, or a newcomer would be preempted at once.
        headroom = len(self._running.sequences) + self._searches.num_running_beams
        return blocks + headroom <= self._kv.num_free

    def _tokens_in(self, blocks: list[int]) -> int:
        return len(blocks) * self._limits.block_size

    def _steps(self, sequence: Sequence, start: int) -> float:
        """About how many steps its prefill takes from this position on."""
        tiles = sum(at >= start for image in sequence.request.images for at in image.starts)
        for_tokens = (len(sequence.tokens) - start) / self._limits.longest_chunk(start)
        return max(for_tokens, tiles / self._tiles_per_step)

    def _most_steps_to_pass(self, prefilling: list[Sequence]) -> float:
        computed = self._running.num_computed
        left = min((self._steps(one, int(computed[one.slot])) for one in prefilling), default=0)
        return left * _MUCH_SHORTER if left > _LONG_PREFILL_STEPS else 0

    def _most_tokens_to_pass(self, blocked: Sequence) -> float:
        """Those that pass leave it room enough to start, once all that came before it are over."""
        running, length = self._running, len(blocked.tokens)
        cache_tokens = self._kv.capacity * self._limits.block_size
        if length <= cache_tokens / MOST_PARTS:
            return 0
        passed = (running.admission_id != VACANT) & (running.arrived_at > blocked.arrived_at)
        # Each also takes a block of headroom, and part of one more.
        held = (running.num_tokens[passed] + 2 * self._limits.block_size).sum()
        allowance = (
            min(cache_tokens / MOST_PARTS, cache_tokens - length) - 3 * self._limits.block_size
        )
        return min(allowance - int(held), length * _MUCH_SHORTER)
