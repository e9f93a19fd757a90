"""The batching policy: running sequences decode first, and the rest of a step goes to prefill.

`shares.py` says whose turn it is and who must make room, and `admission.py` when a short prompt may
pass a long one. A sequence or search that is preempted gives up its slot and its blocks, and waits
to be computed again.

`schedule` needs no token values, so it can plan a step while the one before is still running.
`commit` records a step's result. Some things do depend on the last result. A search needs it before
it can be scheduled, and so does a sequence that is to have guesses. A constrained sequence needs it
only for its mask, which `plan_masks` adds to a step whose forward pass is under way.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from engine.config import SchedulingPolicy
from engine.constraints.states import Grammars, GrammarState, Move
from engine.messages import NO_TOKEN, Finish, Generate, TokenBatch, TokenIds
from engine.scheduling.adapters import AdapterTable
from engine.scheduling.admission import Admission, Admitted
from engine.scheduling.kv.manager import KVManager
from engine.scheduling.outbox import BatchesByDestination, Outbox
from engine.scheduling.planning.builder import ScheduledStep, StepBuilder
from engine.scheduling.planning.image_tiles import ImageTileCache
from engine.scheduling.planning.masks import plan_masks
from engine.scheduling.queue import Queue
from engine.scheduling.searches import Phase, SearchTable
from engine.scheduling.sequence import Sequence, Status
from engine.scheduling.shares import Shares
from engine.scheduling.slots import VACANT, SlotTable
from engine.scheduling.speculation.policy import Load
from engine.scheduling.speculation.speculator import Speculator, make_proposer
from engine.snapshot import EngineSnapshot, Room, Timing
from engine.step.executor import Executor
from engine.step.limits import Capacity
from engine.step.plan import Indices, MaskPlan
from engine.step.result import StepResult


@dataclass(kw_only=True)
class Counters:
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    prefilled_tokens: int = 0
    encoded_image_tiles: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        prefix_caching: bool,
        grammars: Grammars | None = None,
        executor: Executor | None = None,
        policy: SchedulingPolicy = "fair",
    ) -> None:
        """The executor is for work outside the plans, which is to load adapters and to draft."""
        self.limits = limits = capacity.limits
        self.kv = KVManager(capacity, prefix_caching)
        self.grammars = grammars or Grammars([])
        # Every sequence that has not finished, by id. Its status says where else it is.
        self.sequences: dict[int, Sequence] = {}
        self.waiting = Queue(policy)
        self.running = SlotTable(limits)
        self.searches = SearchTable(limits, self.kv, self.grammars, policy)
        self.adapters = AdapterTable(limits.max_adapters, executor)
        self._image_tiles = ImageTileCache(capacity.image_tiles) if capacity.image_tiles else None
        self._room = Room(limits.max_model_len, limits.max_beams, capacity.num_whole_blocks)
        kv_tokens = capacity.num_whole_blocks * limits.block_size
        self._shares = Shares(self.waiting, self.running, self.searches, kv_tokens)
        self._admission = Admission(
            capacity, self.kv, self.waiting, self.running, self.searches, self._shares
        )
        self.speculator = None
        if speculation := capacity.speculation:
            proposer = make_proposer(speculation, self.running, executor, prefix_caching)
            self.speculator = Speculator(speculation, self.running, self.kv, proposer)
        # The prefills that have begun and are unfinished. Each has passed those before it.
        self._prefilling: list[Sequence] = []
        self._oldest_prefill_goes_first = False
        self._counters = Counters()
        self._num_requested_beams = 0
        self._timings: list[Timing] = []

    def add(self, request: Generate) -> BatchesByDestination:
        # It would stay at the head of the queue for ever, and hold up all behind it.
        if not self._can_ever_run(request):
            ids = [request.first_id + sample for sample in request.samples()]
            return {request.destination: TokenBatch.aborted(ids)}
        grammars = self.grammars.begin(request) if request.sampling.constraint else {}
        for sample, output in request.samples().items():
            tokens = request.prompt
            if output:
                tokens = np.append(tokens, np.array(output, np.int32))
            sequence = Sequence(id=request.first_id + sample, request=request, tokens=tokens)
            sequence.priority = request.priority if self.waiting.policy == "priority" else 0
            sequence.is_long = self.limits.is_long(len(tokens))
            self.sequences[sequence.id] = sequence
            self._shares.add(sequence)
            self._num_requested_beams += request.width
            if grammars:
                sequence.grammar = grammars[sequence.id]
                sequence.status = Status.WAITING_FOR_GRAMMAR
            else:
                self._enqueue(sequence)
        return {}

    def abort(
        self, sequence_ids: Iterable[int], why: Finish = Finish.ABORTED
    ) -> BatchesByDestination:
        aborted = defaultdict(list)
        for sequence_id in sequence_ids:
            if sequence := self.sequences.get(sequence_id):
                self._finish(sequence)
                aborted[sequence.request.destination].append(sequence_id)
        return {destination: TokenBatch.aborted(ids, why) for destination, ids in aborted.items()}

    def take_masks(self, idle: bool) -> BatchesByDestination:
        """Take in the masks that are ready, between steps."""
        return self._act_on_masks(self.grammars.collect(idle))

    def take_adapters(self, idle: bool) -> BatchesByDestination:
        """Let the sequences go on whose adapters are on the device now, between steps."""
        granted, failed = self.adapters.take_turn(idle)
        for sequence in granted:
            self._enqueue(sequence)
        return self.abort([sequence.id for sequence in failed], Finish.NO_ADAPTER)

    def plan_masks(
        self, step: ScheduledStep, forward_is_over: Callable[[], bool]
    ) -> tuple[MaskPlan, BatchesByDestination]:
        """Wait for a step's masks, but not for long. Every earlier step must be committed."""
        batches = self._act_on_masks(self.grammars.wait_for(step.all_grammars, forward_is_over))
        masks = plan_masks(step, self.running, self.searches, self.grammars, forward_is_over)
        return masks, batches

    def would_guess(self) -> bool:
        """Whether the next step is likely to have guesses, if it waits for the one before."""
        if self.speculator is None:
            return False
        return self.speculator.would_guess(self._load(len(self.running.decodable())))

    def schedule(self) -> ScheduledStep | None:
        """Plan the next step, or return None if nothing can run."""
        self._grant_beam_slots()
        for victim in self._admission.victims(self._prefilling) if self.waiting else ():
            self._displace(victim)
        preemptions = self._counters.preemptions
        while True:
            builder = self._schedule_decodes()
            # A step that had to preempt has no blocks to spare for a newcomer.
            self._schedule_prefills(builder, may_admit=self._counters.preemptions == preemptions)
            if builder.num_rows or not self._prefilling:
                return self._close(builder) if builder.num_rows else None
            # Only prefills could run, and none has blocks to move its windows on.
            self._preempt(self._shares.first_to_preempt())

    def commit(self, step: ScheduledStep, result: StepResult) -> BatchesByDestination:
        """Record a step's result. Steps must be committed in the order they were scheduled."""
        running, outbox, plan = self.running, Outbox(), step.plan
        if self.speculator and step.guessed:
            self.speculator.judge(step, result.token_ids)
        for sequence in self._with_unusable_logits(step, result):
            self._recompute_or_fail(sequence, outbox)
        still_running = running.admission_id[plan.sample_slots] == step.admission_ids
        slots, tokens = plan.sample_slots[still_running], result.token_ids[still_running]
        positions = plan.positions[plan.sample_rows[still_running]] + 1
        self._commit_scores(step, result, outbox)
        for sequence in step.starting:
            if sequence.status is Status.DECODING:
                outbox.note_first_token(sequence)
        finishes = self._commit_tokens(slots, positions, tokens)
        self._commit_searches(step, result, outbox)
        return outbox.batches(
            destinations=running.destination[slots],
            sequence_ids=running.sequence_id[slots],
            token_ids=tokens,
            finishes=finishes,
        )

    def take_snapshot(self) -> EngineSnapshot:
        """Reads only running totals, so its cost does not grow with the number of sequences."""
        limits, kv = self.limits, self.kv
        num_running = len(self.running.sequences) + len(self.searches.running)
        num_groups = len(limits.windows)
        blocks_wanted = kv.num_used + num_groups * limits.blocks_for(self.waiting.num_tokens)
        timings, self._timings = tuple(self._timings), []
        of_speculation = vars(self.speculator.counters) if self.speculator else {}
        return EngineSnapshot(
            num_running=num_running,
            num_waiting=len(self.sequences) - num_running,
            max_sequences=limits.max_sequences,
            room=self._room,
            kv_blocks_used=-(-kv.num_used // num_groups),
            demand=max(
                len(self.sequences) / limits.max_sequences,
                self._num_requested_beams / max(limits.max_beams, 1),
                blocks_wanted / kv.capacity,
            ),
            counters=MappingProxyType(vars(self._counters) | of_speculation),
            timings=timings,
        )

    # Waiting

    def _can_ever_run(self, request: Generate) -> bool:
        """The ingress checks this too, but an engine with a smaller cache may have joined since."""
        length = len(request.prompt) + request.sampling.max_tokens
        # The last token is never fed to the model, so it needs no KV.
        fits_the_cache = self.limits.blocks_in_all_groups(length - 1) <= self.kv.capacity
        if length > self.limits.max_model_len or not fits_the_cache:
            return False
        if request.adapter and not self.limits.max_adapters:
            return False
        return not request.search or self.searches.can_ever_run(request)

    def _act_on_masks(self, grammars: list[GrammarState]) -> BatchesByDestination:
        """Let these sequences go on, and end those that no token can follow."""
        stuck = []
        for grammar in grammars:
            if (sequence := self.sequences.get(grammar.sequence_id)) is None:
                continue
            # A search with no way forward ends by itself, and may have finished beams to show.
            if grammar.failed or not (sequence.request.search or grammar.allows_a_token):
                stuck.append(sequence.id)
            elif sequence.status is Status.DECODING:
                self.running.can_decode[sequence.slot] = True
            elif sequence.status is Status.WAITING_FOR_GRAMMAR:
                self._enqueue(sequence)
        return self.abort(stuck, Finish.STUCK)

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.request.adapter and sequence.adapter_slot is None:
            sequence.status = Status.WAITING_FOR_ADAPTER
            self.adapters.add(sequence)
        elif sequence.request.search:
            sequence.status = Status.WAITING_FOR_BEAM_SLOTS
            self.searches.queued.add(sequence, first=sequence.request.resumed)
        else:
            self._await_admission(sequence)

    def _await_admission(self, sequence: Sequence) -> None:
        sequence.status = Status.WAITING
        # One that began on another engine has waited its turn, and its client is mid-stream.
        self.waiting.add(sequence, first=sequence.request.resumed)

    # Making room

    def _grant_beam_slots(self) -> None:
        for victim in self.searches.outranked():
            if victim.status in (Status.PREFILLING, Status.SEARCHING):
                self._preempt(victim)
            self.waiting.remove(victim)
            self.searches.take_back_slots(victim)
            victim.status = Status.WAITING_FOR_BEAM_SLOTS
            self.searches.queued.add(victim, first=True)
        for sequence in self.searches.grant_slots():
            self._await_admission(sequence)

    def _displace(self, victim: Sequence) -> None:
        self._preempt(victim)
        if self.running.count_with_owner_of(victim):
            self.waiting.send_to_back(victim)

    def _preempt(self, sequence: Sequence) -> None:
        if sequence.status is Status.SEARCHING:
            self.searches.preempt(self.searches.running[sequence.id])
        else:
            self._vacate(sequence)
        sequence.status = Status.PREEMPTED
        self.waiting.add(sequence, first=True)
        self._counters.preemptions += 1

    # Decoding

    def _schedule_decodes(self) -> StepBuilder:
        """Give a row to every sequence and beam that can go on, preempting until they all fit."""
        running = self.running
        while True:
            decoding, searches = running.decodable(), self.searches.ready()
            slots = np.concatenate([decoding, *(search.live_slots for search in searches)])
            positions = np.concatenate(
                [running.num_computed[decoding], *(search.positions for search in searches)]
            )
            if self.kv.reserve(slots, positions):
                break
            self._preempt(self._shares.first_to_preempt())
        guessed = (
            self.speculator.guess(decoding, self._load(len(decoding))) if self.speculator else {}
        )
        running.num_computed[decoding] += 1
        if guessed:
            is_plain = ~np.isin(slots, list(guessed))
            slots, positions = slots[is_plain], positions[is_plain]
        builder = StepBuilder(slots, positions, searches, self.limits)
        for slot, count in guessed.items():
            builder.add_guesses(running, slot, count)
        return builder

    def _load(self, num_decoding: int) -> Load:
        """Of the next step, whose prefills are not chosen yet."""
        running, spare_rows = self.running, self.limits.max_step_tokens - num_decoding
        begun = (len(one.tokens) - running.num_computed[one.slot] for one in self._prefilling)
        prefill_rows = int(sum(begun)) + (self.waiting.num_tokens if running.num_vacant else 0)
        # Prompts can always have half of the spare rows.
        room = spare_rows - min(prefill_rows, (spare_rows + 1) // 2)
        return Load(
            decode_rows=num_decoding + self.searches.num_running_beams,
            prefill_rows=min(prefill_rows, spare_rows),
            room=min(room, self.limits.max_guesses),
        )

    # Prefill

    def _schedule_prefills(self, builder: StepBuilder, may_admit: bool) -> None:
        """Fill the rest of the step with prompts. One that is cut short goes on next time.

        The oldest prefill and those that pass it take turns to go first, so neither can starve.
        """
        self._oldest_prefill_goes_first = not self._oldest_prefill_goes_first
        begun = self._prefilling.copy()
        # Newcomers are admitted after each turn.
        turns = [begun]
        if begun and not self._oldest_prefill_goes_first:
            oldest, *passers = begun
            turns = [passers[::-1], [oldest]]
        for sequences in turns:
            for sequence in sequences:
                self._prefill(sequence, builder)
            while may_admit and builder.rows_left > 0 and self.waiting:
                if (admitted := self._admission.next(self._prefilling)) is None:
                    break
                self._admit(admitted)
                self._prefill(admitted.sequence, builder)

    def _admit(self, admitted: Admitted) -> None:
        """Give a sequence a slot, and blocks for all its tokens."""
        sequence, num_cached = admitted.sequence, admitted.prefix.num_tokens
        if sequence.status is Status.WAITING:
            sequence.num_cached_tokens = min(num_cached, len(sequence.request.prompt))
        self._counters.prefix_cache_queries += len(sequence.tokens)
        self._counters.prefix_cache_hits += num_cached
        self._occupy(sequence, num_computed=num_cached)
        self.kv.allocate(sequence, admitted.prefix)
        self._prefilling.append(sequence)

    def _prefill(self, sequence: Sequence, builder: StepBuilder) -> None:
        if builder.rows_left <= 0 or not self._schedule_chunk(sequence, builder):
            return
        self._prefilling.remove(sequence)
        if sequence.request.search:
            admission_id = int(self.running.admission_id[sequence.slot])
            builder.start_search(self.searches.begin(sequence, admission_id))
        else:
            self._start_decoding(sequence, builder)

    def _schedule_chunk(self, sequence: Sequence, builder: StepBuilder) -> bool:
        """Add as many of a sequence's tokens as fit. Returns whether that was all of them."""
        start = int(self.running.num_computed[sequence.slot])
        covered = self.kv.slide(sequence, start)
        if covered < min(len(sequence.tokens), start + self.limits.shortest_chunk):
            return False
        end = min(covered, start + min(builder.rows_left, self.limits.longest_chunk(start)))
        if self._image_tiles and (images := sequence.request.images):
            end = self._image_tiles.fit_chunk(
                images, start, end, builder.num_rows, builder.image_tiles
            )
        if end > start:
            builder.add_chunk(sequence.slot, start, end)
            self.running.num_computed[sequence.slot] = end
            self.kv.cache_prefix(sequence, start, end)
            self._counters.prefilled_tokens += end - start
        return end == len(sequence.tokens)

    def _start_decoding(self, prefilled: Sequence, builder: StepBuilder) -> None:
        for sequence in (prefilled, *self._fork_other_samples(prefilled)):
            sequence.status = Status.DECODING
            self.running.can_decode[sequence.slot] = True
            builder.start_sampling(sequence)

    def _fork_other_samples(self, parent: Sequence) -> list[Sequence]:
        """Admit a prompt's other samples on its blocks. Any that do not fit wait their turn."""
        forks = []
        while (
            self.running.num_vacant
            and (sibling := self._next_sibling(parent)) is not None
            and not (parent.has_output or sibling.has_output)
            and self._admission.can_spare(len(self.limits.windows))
        ):
            self._occupy(sibling, num_computed=len(parent.tokens))
            sibling.prefix_hashes = parent.prefix_hashes.copy()
            forks.append(sibling)
        if forks:
            slots = np.array([sequence.slot for sequence in (parent, *forks)])
            self.kv.fork(slots, np.zeros_like(slots), len(parent.tokens))
        return forks

    def _next_sibling(self, parent: Sequence) -> Sequence | None:
        if parent.request.n == 1:
            return None
        head = self.waiting.head_with_owner_of(parent)
        if head is None or head.request is not parent.request or head.awaits_mask:
            return None
        # Past its share, an owner gets only the slots that nobody else waits for.
        return head if self._shares.slots_due(head) or head is next(self._shares.line()) else None

    def _close(self, builder: StepBuilder) -> ScheduledStep:
        accepted = self.speculator.take_accepted() if self.speculator else None
        step = builder.finish(self.running, self.kv, accepted)
        self._counters.encoded_image_tiles += len(builder.image_tiles.pixels)
        # Only now, because this step's rows still use the slots that the prompts were prefilled in.
        for search in builder.new_searches:
            self._vacate(search.sequence)
        return step

    # Results

    def _with_unusable_logits(self, step: ScheduledStep, result: StepResult) -> list[Sequence]:
        samples = np.flatnonzero(result.token_ids == NO_TOKEN).tolist()
        slots, running = step.plan.sample_slots, self.running
        sequences = [
            running.sequences[int(slots[sample])]
            for sample in samples
            if running.admission_id[slots[sample]] == step.admission_ids[sample]
        ]
        searches = zip(step.searches, result.searches, strict=True)
        return sequences + [
            search.sequence
            for search, found in searches
            if not found.is_finite and self.searches.is_running(search)
        ]

    def _recompute_or_fail(self, sequence: Sequence, outbox: Outbox) -> None:
        """A NaN spreads through the KV of a whole chunk, so it may have come from a cached prefix.

        The sequence is therefore computed once more by itself, and fails only if that does too.
        """
        if sequence.distrusts_cache:
            self._finish(sequence)
            outbox.not_finite[sequence.request.destination].append(sequence.id)
        else:
            sequence.distrusts_cache, sequence.num_cached_tokens = True, 0
            self._preempt(sequence)
        self.kv.uncache(sequence)

    def _commit_scores(self, step: ScheduledStep, result: StepResult, outbox: Outbox) -> None:
        if step.scored and result.logprobs:
            found = step.scored.by_destination(result.logprobs, self.running)
            for destination, scores in found.items():
                outbox.scores[destination].append(scores)

    def _commit_tokens(
        self, slots: Indices, positions: Indices, tokens: TokenIds
    ) -> NDArray[np.uint8]:
        """Returns a `Finish` for each token."""
        running = self.running
        finishes = running.append(slots, positions, tokens)
        self._counters.generated_tokens += len(slots)
        if (constrained := running.constrained[slots]).any():
            self._advance_grammars(np.flatnonzero(constrained), slots, tokens, finishes)
        # Guesses stop short of a stop token, so only a slot's last token can finish it.
        for slot in slots[finishes != Finish.RUNNING].tolist():
            self._finish(running.sequences[slot])
        if running.short_context:
            going_on = running.admission_id[slots] != VACANT
            grown = going_on & (positions >= running.max_computed[slots])
            for slot in slots[grown].tolist():
                self._start_again_as_long(running.sequences[slot])
        return finishes

    def _advance_grammars(
        self, rows: Indices, slots: Indices, tokens: TokenIds, finishes: NDArray[np.uint8]
    ) -> None:
        """Also marks in `finishes` the rows that end an item of a catalogue."""
        gained, last_rows, moves = defaultdict(list), {}, []
        for row, slot, token in np.column_stack([rows, slots[rows], tokens[rows]]).tolist():
            gained[slot].append(token)
            last_rows[slot] = row
        for slot, new in gained.items():
            grammar, row = self.running.sequences[slot].grammar, last_rows[slot]
            assert grammar is not None
            if grammar.ends_with(new) and finishes[row] != Finish.STOP_TOKEN:
                finishes[row] = Finish.WHOLE_ITEM
            elif not finishes[row]:
                moves.append(Move(grammar, (0,), new[-1:], new[:-1]))
        self.grammars.advance(moves)

    def _start_again_as_long(self, sequence: Sequence) -> None:
        """Past longrope's short context every token has other frequencies, and so other KV."""
        self._preempt(sequence)
        sequence.is_long, sequence.prefix_hashes = True, []

    def _commit_searches(self, step: ScheduledStep, result: StepResult, outbox: Outbox) -> None:
        for search, found in zip(step.searches, result.searches, strict=True):
            if not self.searches.is_running(search) or search.phase is Phase.MASK_LATE:
                continue
            sequence = search.sequence
            outbox.note_first_token(sequence)
            beam_step = self.searches.commit(search, found)
            outbox.beam_steps[sequence.request.destination].append(beam_step)
            if not self.searches.is_running(search):
                self._finish(sequence)
            elif not sequence.is_long and self.limits.is_long(search.num_tokens):
                self._start_again_as_long(sequence)

    # Entering and leaving a slot

    def _occupy(self, sequence: Sequence, num_computed: int) -> None:
        self.waiting.remove(sequence)
        if sequence.status is Status.WAITING:
            sequence.admitted_at = time.monotonic()
        sequence.status = Status.PREFILLING
        self.running.occupy(sequence, num_computed)

    def _vacate(self, sequence: Sequence) -> None:
        """Free a sequence's slot and blocks."""
        if sequence.status is Status.PREFILLING:
            self._prefilling.remove(sequence)
        num_computed = int(self.running.num_computed[sequence.slot])
        self.running.vacate(sequence)
        self.kv.free(sequence, min(num_computed, len(sequence.tokens)))
        if self.speculator:
            self.speculator.forget(sequence)

    def _finish(self, sequence: Sequence) -> None:
        """The one way out, which frees all that a sequence holds."""
        if sequence.status in (Status.WAITING, Status.PREEMPTED):
            self.waiting.remove(sequence)
        elif sequence.status in (Status.PREFILLING, Status.DECODING):
            self._vacate(sequence)
        if sequence.request.search:
            self.searches.remove(sequence)
        if sequence.request.adapter:
            self.adapters.remove(sequence)
        if sequence.grammar:
            sequence.grammar.abandoned = True
        sequence.status = Status.FINISHED
        del self.sequences[sequence.id]
        self._shares.remove(sequence)
        self._num_requested_beams -= sequence.request.width
        if sequence.has_first_token:
            self._timings.append(sequence.timing())
