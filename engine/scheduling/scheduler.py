"""The batching policy: running sequences decode first, and the rest of a step goes to prefill.

Prompts are admitted by priority and arrival. When blocks run out, the youngest sequence or search
gives its own up and waits at the head of the queue to be computed again.

`schedule` needs no token values, so it can plan a step while the one before is still running.
Only a constrained sequence sits out, from one token until the mask for its next is ready.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from engine.constraints.guides import Guides
from engine.messages import FACT, BeamStep, BeamSteps, Fact, Finish, Generate, TokenBatch, TokenIds
from engine.scheduling.blocks import BlockPool
from engine.scheduling.plan import Indices, Ranked, Sequence, StepPlan, TilePlan
from engine.scheduling.queue import Queue
from engine.scheduling.scoring import FactsByDestination, Scores, plan_scores, score_facts
from engine.scheduling.searches import SearchTable
from engine.scheduling.slots import Limits, SlotTable
from engine.scheduling.tiles import TileCache

BatchesByDestination = dict[int, TokenBatch]


@dataclass
class Counters:
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    prefilled_tokens: int = 0
    encoded_tiles: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        num_blocks: int,
        prefix_caching: bool,
        tiles: TileCache | None = None,
        guides: Guides | None = None,
    ) -> None:
        self.limits = limits
        self._tiles = tiles
        self.pool = BlockPool(num_blocks)
        self.running = SlotTable(limits, self.pool, prefix_caching)
        self.guides = guides or Guides([])
        self.searches = SearchTable(limits, self.pool, self.guides)
        self.waiting = Queue()
        self.sequences: dict[int, Sequence] = {}
        self.counters = Counters()
        # Seconds queued, in prefill and decoding, for each sequence that has ended.
        self.timings: deque[tuple[float, float, float]] = deque(maxlen=2**16)
        # Only the last chunk of a step can be cut short, so at most one prefill is unfinished.
        self._prefilling: int | None = None

    def add(self, request: Generate) -> BatchesByDestination:
        if request.search and not self.searches.can_ever_run(request):
            return {request.destination: TokenBatch.aborted([request.first_id])}
        guides = self.guides.begin(request) if request.sampling.constraint else {}
        for sample, output in request.samples().items():
            tokens = (
                np.append(request.prompt, np.array(output, np.int32)) if output else request.prompt
            )
            sequence = Sequence(request.first_id + sample, request, tokens)
            sequence.guide = guides.get(sequence.id)
            self.sequences[sequence.id] = sequence
            if not guides:
                self._enqueue(sequence)
        return {}

    def abort(
        self, sequence_ids: Iterable[int], why: Finish = Finish.ABORTED
    ) -> BatchesByDestination:
        aborted = defaultdict(list)
        for sequence_id in sequence_ids:
            if (sequence := self.sequences.get(sequence_id)) is None:
                continue
            self._forget(sequence)
            self.waiting.discard(sequence_id)
            self.searches.remove(sequence_id)
            if sequence.slot is not None:
                self._vacate(sequence.slot)
            aborted[sequence.request.destination].append(sequence_id)
        return {destination: TokenBatch.aborted(ids, why) for destination, ids in aborted.items()}

    def take_masks(self, idle: bool) -> BatchesByDestination:
        """Let the sequences whose masks are ready go on. Ends those that no token can follow."""
        stuck = []
        for guide in self.guides.collect(idle):
            if (sequence := self.sequences.get(guide.sequence_id)) is None:
                continue
            # A search is over when all its beams are, and may have finished ones to show.
            if not guide.masks.size or not (sequence.request.search or guide.masks.any()):
                stuck.append(sequence.id)
            elif not sequence.seated_at:
                self._enqueue(sequence)
            elif sequence.slot is not None:
                self.running.decoding[sequence.slot] = True
        return self.abort(stuck, Finish.STUCK)

    def schedule(self) -> StepPlan | None:
        running = self.running
        preemptions = self.counters.preemptions
        for sequence in self.searches.grant_slots():
            self.waiting.add(sequence, first=sequence.request.outputs is not None)
        decodes = self._make_room_to_decode()
        beams = self.searches.plan(first_row=len(decodes))
        slots = [np.concatenate([decodes, *beams.slots])]
        positions = [np.concatenate([running.computed[decodes], *beams.positions])]
        running.computed[decodes] += 1

        rows = len(slots[0])
        # Beams have a budget of their own, so that a wide search starves no prompt.
        most_rows = self.limits.max_step_tokens + rows - len(decodes)
        first_rows: list[int] = []
        first_slots: list[int] = []
        handed_over: list[int] = []
        tiles = TilePlan()
        while rows < most_rows:
            if self._prefilling is None and self.counters.preemptions == preemptions:
                self._prefilling = self._admit()
            if (slot := self._prefilling) is None:
                break
            if not len(chunk := self._next_chunk(slot, rows, most_rows, tiles)):
                break
            slots.append(np.full(len(chunk), slot))
            positions.append(chunk)
            rows += len(chunk)
            if running.computed[slot] < running.known[slot]:
                break
            self._prefilling = None
            if (sequence := running.sequences[slot]).request.search:
                ticket = int(running.ticket[slot])
                self.searches.begin(sequence, ticket, running.blocks_of(slot), rows - 1, beams)
                handed_over.append(slot)
            else:
                family = [slot, *self._fork(slot)]
                running.decoding[family] = True
                first_rows += [rows - 1] * len(family)
                first_slots += family
        if rows == 0:
            return None

        sample_slots = np.append(decodes, np.array(first_slots, np.int64))
        plan = StepPlan(
            slots=np.concatenate(slots),
            positions=np.concatenate(positions),
            sample_rows=np.append(np.arange(len(decodes)), np.array(first_rows, np.int64)),
            sample_slots=sample_slots,
            sample_tickets=running.ticket[sample_slots],
            chunk_lengths=np.array([len(chunk) for chunk in positions[1:]], np.int64),
            starting=[running.sequences[slot] for slot in first_slots],
            beams=beams,
            tiles=tiles,
        )
        self.counters.encoded_tiles += len(tiles.pixels)
        chunks = slice(len(slots[0]), None)
        chunk_tokens = running.tokens[plan.slots[chunks], plan.positions[chunks]]
        plan.chunk_token_ids = chunk_tokens.astype(np.int64)
        plan.table_cells, plan.table_blocks = running.take_table_changes()
        plan.copy_sources, plan.copy_targets = running.take_copies()
        plan.scores = plan_scores(plan, running)
        guided = sample_slots[running.guided[sample_slots]]
        running.decoding[guided] = False
        plan.guided = [running.sequences[slot] for slot in guided.tolist()]
        for slot in handed_over:
            self._vacate(slot)
        return plan

    def commit(
        self,
        plan: StepPlan,
        sampled: TokenIds,
        ranked: Iterable[Ranked] = (),
        scores: Scores | None = None,
    ) -> BatchesByDestination:
        """Record a finished step's tokens. Plans must be committed in the order they were made."""
        running = self.running
        still_here = running.ticket[plan.sample_slots] == plan.sample_tickets
        slots, tokens = plan.sample_slots[still_here], sampled[still_here]
        running.tokens[slots, running.known[slots]] = tokens
        running.known[slots] += 1
        self.counters.generated_tokens += len(slots)

        facts: FactsByDestination = defaultdict(list)
        if plan.scores and scores:
            facts |= score_facts(plan.scores, scores, running)
        for sequence in plan.starting:
            if sequence.slot is not None:
                _note_first_token(sequence, facts)

        finishes = np.zeros(len(slots), np.uint8)
        finishes[running.known[slots] == running.max_length[slots]] = Finish.LENGTH
        finishes[(running.stop_tokens[slots] == tokens[:, None]).any(axis=1)] = Finish.STOP_TOKEN
        for slot in slots[finishes != Finish.RUNNING].tolist():
            self._forget(self._vacate(slot))

        going_on = running.guided[slots] & (finishes == Finish.RUNNING)
        for slot, token in zip(slots[going_on].tolist(), tokens[going_on].tolist(), strict=True):
            if guide := running.sequences[slot].guide:
                self.guides.advance(guide, [0], [token])

        ids, destinations = running.sequence_id[slots], running.destination[slots]
        steps = self._commit_searches(ranked, facts)
        batches = {}
        for destination in {*np.unique(destinations).tolist(), *steps, *facts}:
            rows, beams = destinations == destination, BeamSteps.pack(steps.get(destination, ()))
            known = np.concatenate(facts[destination]) if destination in facts else None
            batches[destination] = TokenBatch(ids[rows], tokens[rows], finishes[rows], beams, known)
        return batches

    def _commit_searches(
        self, ranked: Iterable[Ranked], facts: FactsByDestination
    ) -> dict[int, list[BeamStep]]:
        steps = defaultdict(list)
        for result in ranked:
            if step := self.searches.commit(result):
                sequence = result.selection.sequence
                _note_first_token(sequence, facts)
                steps[sequence.request.destination].append(step)
                if sequence.id not in self.searches.running:
                    self._forget(sequence)
        return steps

    def _enqueue(self, sequence: Sequence) -> None:
        queue = self.searches.queued if sequence.request.search else self.waiting
        # One that began elsewhere has waited its turn, and may be in the middle of a stream.
        queue.add(sequence, first=sequence.request.outputs is not None)

    def _make_room_to_decode(self) -> Indices:
        running = self.running
        while True:
            # A sequence whose last token is already being sampled needs no further step.
            slots = np.flatnonzero(running.decoding & (running.computed + 1 < running.max_length))
            growing, sharing = running.needing_blocks(slots)
            if len(growing) + len(sharing) + self.searches.blocks_needed() <= self.pool.available:
                break
            self._preempt_youngest()
        running.append_blocks(growing)
        for slot in sharing.tolist():
            running.copy_on_write(slot)
        return slots

    def _preempt_youngest(self) -> None:
        slot = int(self.running.ticket.argmax())
        search = max(self.searches.running.values(), key=lambda one: one.ticket, default=None)
        if search and search.ticket > self.running.ticket[slot]:
            self.waiting.add(self.searches.preempt(search), first=True)
        else:
            self.waiting.add(self._vacate(slot), first=True)
        self.counters.preemptions += 1

    def _admit(self) -> int | None:
        if (sequence := self._next_in_line()) is None:
            return None
        cached = self.running.cached_blocks(sequence)
        held_by_others = int(np.count_nonzero(self.pool.references[cached]))
        blocks = self.limits.blocks_for(len(sequence.tokens))
        if sequence.request.search:
            blocks = self.searches.blocks_to_start(sequence)
        if not self._can_spare(blocks - held_by_others):
            return None
        self.waiting.discard(sequence.id)
        cached_tokens = len(cached) * self.limits.block_size
        if not sequence.seated_at:
            sequence.cached_tokens = min(cached_tokens, len(sequence.request.prompt))
        self.counters.prefix_cache_queries += len(sequence.tokens)
        self.counters.prefix_cache_hits += cached_tokens
        return self.running.occupy(sequence, cached, cached_tokens)

    def _next_chunk(self, slot: int, row: int, most_rows: int, plan: TilePlan) -> Indices:
        start = int(self.running.computed[slot])
        end = min(int(self.running.known[slot]), start + most_rows - row)
        if self._tiles and (images := self.running.sequences[slot].request.images):
            end = self._tiles.fit_chunk(images, start, end, row, plan)
        self.running.computed[slot] = end
        self.running.publish(slot, since=start)
        self.counters.prefilled_tokens += end - start
        return np.arange(start, end)

    def _fork(self, slot: int) -> list[int]:
        """Seat a prefilled prompt's other samples on its blocks. Any left over wait their turn."""
        parent, forks = self.running.sequences[slot], []
        while (
            (sibling := self._next_in_line()) is not None
            and sibling.request is parent.request
            and not (parent.has_output or sibling.has_output)
            and self._can_spare(1)
        ):
            self.waiting.discard(sibling.id)
            sibling.block_hashes = parent.block_hashes.copy()
            blocks = self.running.blocks_of(slot)
            forks.append(self.running.occupy(sibling, blocks, len(parent.tokens)))
        return forks

    def _next_in_line(self) -> Sequence | None:
        head = self.waiting.head
        return head if head and self.running.has_vacancy and not head.awaits_mask else None

    def _can_spare(self, blocks: int) -> bool:
        # One block stays free per sequence and beam, or a newcomer would be preempted at once.
        reserve = len(self.running.sequences) + self.searches.running_beams
        return blocks + reserve <= self.pool.available

    def _forget(self, sequence: Sequence) -> None:
        del self.sequences[sequence.id]
        if first := sequence.first_token_at:
            queued = sequence.seated_at - sequence.arrived_at
            self.timings.append((queued, first - sequence.seated_at, time.monotonic() - first))

    def _vacate(self, slot: int) -> Sequence:
        if slot == self._prefilling:
            self._prefilling = None
        return self.running.vacate(slot)


def _note_first_token(sequence: Sequence, facts: FactsByDestination) -> None:
    if not sequence.first_token_at:
        sequence.first_token_at = time.monotonic()
        if sequence.cached_tokens and sequence.id == sequence.request.first_id:
            fact = sequence.id, Fact.CACHED, sequence.cached_tokens, 0, 0, 0
            facts[sequence.request.destination].append(np.array([fact], FACT))
