"""The batching policy: running sequences decode first, and the rest of a step goes to prefill.

`shares.py` says whose turn it is and who must make room, and `admission.py` when a short prompt may
pass a long one. A sequence or search that is preempted gives up its slot and its blocks, and waits
to be computed again.

`schedule` needs no token values, so it can plan a step while the one before is still running.
`commit` records a step's result. Some things do depend on the last result. N-grams and a draft
model need it before they can draft, and some searches before they can go on. A constrained sequence
needs it only for its mask, which `plan_masks` adds to a step whose forward pass is under way.
"""

from collections.abc import Iterable

import numpy as np

from engine.config import SchedulingPolicy
from engine.constraints.states import Grammars
from engine.messages import Batches, Finish, Generate
from engine.scheduling.adapters import LoadAdapter
from engine.scheduling.admission import Admission
from engine.scheduling.lifecycle import Lifecycle
from engine.scheduling.planning.builder import ScheduledStep, StepBuilder
from engine.scheduling.planning.image_tiles import ImageTileCache
from engine.scheduling.results import StepCommit
from engine.scheduling.sequence import Sequence
from engine.scheduling.shares import Shares
from engine.scheduling.speculation.policy import Load
from engine.step.executor import PendingForward
from engine.step.limits import Capacity
from engine.step.plan import MaskPlan
from engine.step.result import StepResult


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        prefix_caching: bool,
        grammars: Grammars | None = None,
        load_adapter: LoadAdapter | None = None,
        policy: SchedulingPolicy = "fair",
    ) -> None:
        grammars = grammars or Grammars([])
        self.lifecycle = life = Lifecycle(capacity, prefix_caching, grammars, load_adapter, policy)
        self.limits, self.kv, self.speculator = life.limits, life.kv, life.speculator
        self.sequences, self.waiting, self.running = life.sequences, life.waiting, life.running
        self.searches = life.searches
        self._shares = Shares(life)
        self._admission = Admission(life, self._shares)
        tiles = capacity.image_tiles
        self._image_tiles = ImageTileCache(tiles, life.running, life.prefilling) if tiles else None
        self._oldest_prefill_goes_first = False

    def add(self, request: Generate) -> Batches:
        return self.lifecycle.add(request)

    def abort(self, sequence_ids: Iterable[int]) -> Batches:
        found = filter(None, map(self.sequences.get, sequence_ids))
        return self.lifecycle.settle([(sequence, Finish.ABORTED) for sequence in found])

    def poll(self, idle: bool = False) -> Batches:
        """Let those go on whose waits are over. It stops at a wait that has ended a sequence."""
        for wait in self.lifecycle.waits:
            if wait.is_busy and (batches := self.lifecycle.settle(wait.poll(idle))):
                return batches
        return {}

    def schedule(self) -> ScheduledStep | None:
        """Plan the next step, or return None if it would have nothing to do."""
        life = self.lifecycle
        self.kv.moves.save_aging()
        for victim in self._admission.victims() if self.waiting else ():
            life.preempt(victim)
            if self.running.count_with_owner_of(victim):
                self.waiting.send_to_back(victim, had_its_share=True)
        preemptions = life.counters.preemptions
        while True:
            builder = self._schedule_decodes()
            # A step that had to preempt has no blocks to spare for a newcomer.
            self._schedule_prefills(builder, may_admit=life.counters.preemptions == preemptions)
            if builder.num_rows or self.kv.moves.is_busy:
                return self._close(builder)
            if not life.prefilling:
                return None
            # Only prefills could run, and none has blocks to move its windows on.
            life.preempt(self._shares.first_to_preempt())

    def plan_masks(self, step: ScheduledStep, forward: PendingForward) -> tuple[MaskPlan, Batches]:
        """Wait for a step's masks, but not for long. Every earlier step must be committed."""
        constraints = self.lifecycle.constraints
        batches = self.lifecycle.settle(constraints.wait_for(step, forward))
        return constraints.plan_masks(step, forward), batches

    def commit(self, step: ScheduledStep, result: StepResult) -> Batches:
        """Record a step's result. Steps must be committed in the order they were scheduled."""
        return StepCommit(self.lifecycle, step, result).run()

    def would_draft(self) -> bool:
        """Whether the next step is likely to have drafts that it needs the one before for."""
        if self.speculator is None or not self.speculator.proposer.needs_tokens:
            return False
        return self.speculator.would_draft(self._load(len(self.running.decodable())))

    def _schedule_decodes(self) -> StepBuilder:
        """Give a row to every sequence and beam that can go on, preempting until they all fit."""
        running = self.running
        while True:
            decoding, searches = running.decodable(), self.searches.ready()
            positions = running.num_computed[decoding]
            have_cells = all(search.reserve(levels) for search, levels in searches.items())
            if have_cells and self.kv.reserve(decoding, positions):
                break
            self.lifecycle.preempt(self._shares.first_to_preempt())
        proposal = None
        if self.speculator:
            proposal = self.speculator.propose(decoding, self._load(len(decoding)))
        running.advance(decoding, 1)
        return StepBuilder(running, self.limits, decoding, positions, searches, proposal)

    def _load(self, num_decoding: int) -> Load:
        """Of the next step, whose prefills are not chosen yet."""
        running, spare_rows = self.running, self.limits.max_step_tokens - num_decoding
        begun = sum(map(running.count_uncomputed, self.lifecycle.prefilling))
        prefill_rows = begun + (self.waiting.num_tokens if running.num_vacant else 0)
        # Prompts can always have half of the spare rows.
        room = spare_rows - min(prefill_rows, (spare_rows + 1) // 2)
        joining = len(self.lifecycle.prefilling) + min(len(self.waiting), running.num_vacant)
        return Load(
            decode_rows=num_decoding + self.searches.num_running_beams,
            joining_rows=joining,
            room=min(room, self.limits.max_draft_tokens),
        )

    def _schedule_prefills(self, builder: StepBuilder, may_admit: bool) -> None:
        """Fill the rest of the step with prompts. One that is cut short goes on next time.

        The oldest prefill and those that pass it take turns to go first, so neither can starve.
        """
        self._oldest_prefill_goes_first = not self._oldest_prefill_goes_first
        begun = self.lifecycle.prefilling.copy()
        # Newcomers are admitted after each turn.
        turns = [begun]
        if begun and not self._oldest_prefill_goes_first:
            oldest, *passers = begun
            turns = [passers[::-1], [oldest]]
        for sequences in turns:
            for sequence in sequences:
                self._prefill(sequence, builder)
            while may_admit and builder.rows_left > 0 and self.waiting:
                if (admitted := self._admission.next()) is None:
                    break
                self.lifecycle.admit(*admitted)
                # A share of the slots does not hold back those that need little of them.
                if not admitted.sequence.decodes:
                    self.waiting.send_to_back(admitted.sequence, had_its_share=False)
                self._prefill(admitted.sequence, builder)

    def _prefill(self, sequence: Sequence, builder: StepBuilder) -> None:
        if builder.rows_left <= 0 or not self._schedule_chunk(sequence, builder):
            return
        life = self.lifecycle
        life.end_prefill(sequence)
        if sequence.request.is_embedding:
            builder.embed(sequence)
        elif sequence.decodes:
            for sample in (sequence, *self._fork_other_samples(sequence)):
                builder.start_sampling(sample)

    def _schedule_chunk(self, sequence: Sequence, builder: StepBuilder) -> bool:
        """Add as many of a sequence's tokens as fit. Returns whether that was all of them."""
        start, length = int(self.running.num_computed[sequence.slot]), len(sequence.tokens)
        covered = self.kv.slide(sequence, start)
        if covered < min(length, start + self.limits.shortest_chunk):
            return False
        end = min(covered, start + min(builder.rows_left, self.limits.longest_chunk(start)))
        if not self.kv.capacity and end < length:
            # Without a cache a prompt cannot be cut, so one that is too long has a step to itself.
            end = start if builder.num_rows else length
        if self._image_tiles and sequence.request.images:
            end = self._image_tiles.fit_chunk(
                sequence, start, end, builder.num_rows, builder.image_tiles
            )
        if end > start:
            builder.add_chunk(sequence.slot, start, end)
            if sequence.request.search:
                for position in range(max(start, len(sequence.request.prompt) - 1), end):
                    builder.add_level(self.searches.of(sequence), builder.num_rows - end + position)
            self.running.advance(sequence.slot, end - start)
            self.kv.cache_prefix(sequence, start, end)
            self.lifecycle.counters.prefilled_tokens += end - start
        return end == length

    def _fork_other_samples(self, parent: Sequence) -> list[Sequence]:
        """Admit a prompt's other samples on its blocks. Any that do not fit wait their turn."""
        forks = []
        while sibling := self._admission.next_fork_of(parent):
            self.lifecycle.admit_fork(sibling, parent)
            self.lifecycle.end_prefill(sibling)
            forks.append(sibling)
        if forks:
            self.kv.fork(parent.slot, np.array([sequence.slot for sequence in forks]))
        return forks

    def _close(self, builder: StepBuilder) -> ScheduledStep:
        step = builder.finish(self.kv, self.searches.take_ended())
        self.lifecycle.counters.steps += bool(builder.num_rows)
        self.lifecycle.counters.encoded_image_tiles += len(builder.image_tiles.pixels)
        # Only now, because this step's rows still use the slots that the inputs were prefilled in.
        for sequence in step.embedded:
            self.lifecycle.vacate(sequence)
        return step
