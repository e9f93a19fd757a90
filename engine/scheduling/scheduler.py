"""The batching policy: running sequences decode first, and the rest of a step goes to prefill.

Prompts are admitted in order of arrival. When blocks run out, the youngest sequence gives its
own up and waits at the head of the queue to be computed again.

`schedule` needs no token values, so it can plan a step while the one before is still running.
"""

import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from engine.messages import Finish, Generate, TokenBatch, TokenIds
from engine.scheduling.blocks import BlockPool
from engine.scheduling.plan import Indices, Sequence, StepPlan
from engine.scheduling.slots import Limits, SlotTable

BatchesByDestination = dict[int, TokenBatch]


@dataclass
class Counters:
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, limits: Limits, num_blocks: int, prefix_caching: bool) -> None:
        self.limits = limits
        self.pool = BlockPool(num_blocks)
        self.running = SlotTable(limits, self.pool, prefix_caching)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.sequences: dict[int, Sequence] = {}
        self.counters = Counters()
        # Seconds queued, in prefill and decoding, for each sequence that has ended.
        self.timings: deque[tuple[float, float, float]] = deque(maxlen=2**16)
        # Only the last chunk of a step can be cut short, so at most one prefill is unfinished.
        self._prefilling: int | None = None

    def add(self, request: Generate) -> None:
        if request.outputs is None:
            for sequence_id in range(request.first_id, request.first_id + request.n):
                sequence = Sequence(sequence_id, request, request.prompt)
                self.sequences[sequence_id] = self.waiting[sequence_id] = sequence
            return
        # It has waited its turn elsewhere, and its client may be in the middle of a stream.
        for sample, output in sorted(request.outputs.items(), reverse=True):
            tokens = (
                np.append(request.prompt, np.array(output, np.int32)) if output else request.prompt
            )
            sequence = Sequence(request.first_id + sample, request, tokens)
            self.sequences[sequence.id] = sequence
            self._put_first(sequence)

    def abort(self, sequence_ids: Iterable[int]) -> BatchesByDestination:
        aborted = defaultdict(list)
        for sequence_id in sequence_ids:
            if (sequence := self.sequences.get(sequence_id)) is None:
                continue
            self._forget(sequence)
            if sequence.slot is None:
                del self.waiting[sequence_id]
            else:
                self._vacate(sequence.slot)
            aborted[sequence.request.destination].append(sequence_id)
        return {destination: TokenBatch.aborted(ids) for destination, ids in aborted.items()}

    def schedule(self) -> StepPlan | None:
        running = self.running
        preemptions = self.counters.preemptions
        decodes = self._make_room_to_decode()
        slots, positions = [decodes], [running.computed[decodes]]
        running.computed[decodes] += 1

        rows = len(decodes)
        first_rows: list[int] = []
        first_slots: list[int] = []
        while rows < self.limits.max_step_tokens:
            if self._prefilling is None and self.counters.preemptions == preemptions:
                self._prefilling = self._admit()
            if (slot := self._prefilling) is None:
                break
            chunk = self._next_chunk(slot, self.limits.max_step_tokens - rows)
            slots.append(np.full(len(chunk), slot))
            positions.append(chunk)
            rows += len(chunk)
            if running.computed[slot] == running.known[slot]:
                self._prefilling = None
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
        )
        chunks = slice(len(decodes), None)
        chunk_tokens = running.tokens[plan.slots[chunks], plan.positions[chunks]]
        plan.chunk_token_ids = chunk_tokens.astype(np.int64)
        plan.table_cells, plan.table_blocks = running.take_table_changes()
        plan.copy_sources, plan.copy_targets = running.take_copies()
        return plan

    def commit(self, plan: StepPlan, sampled: TokenIds) -> BatchesByDestination:
        """Record a finished step's tokens. Plans must be committed in the order they were made."""
        running = self.running
        still_here = running.ticket[plan.sample_slots] == plan.sample_tickets
        slots, tokens = plan.sample_slots[still_here], sampled[still_here]
        running.tokens[slots, running.known[slots]] = tokens
        running.known[slots] += 1
        self.counters.generated_tokens += len(slots)

        for sequence in plan.starting:
            sequence.first_token_at = sequence.first_token_at or time.monotonic()

        finishes = np.zeros(len(slots), np.uint8)
        finishes[running.known[slots] == running.max_length[slots]] = Finish.LENGTH
        finishes[(running.stop_tokens[slots] == tokens[:, None]).any(axis=1)] = Finish.STOP_TOKEN
        for slot in slots[finishes != Finish.RUNNING].tolist():
            self._forget(self._vacate(slot))

        ids, destinations = running.sequence_id[slots], running.destination[slots]
        batches = {}
        for destination in np.unique(destinations).tolist():
            rows = destinations == destination
            batches[destination] = TokenBatch(ids[rows], tokens[rows], finishes[rows])
        return batches

    def _make_room_to_decode(self) -> Indices:
        running = self.running
        while True:
            # A sequence whose last token is already being sampled needs no further step.
            slots = np.flatnonzero(running.decoding & (running.computed + 1 < running.max_length))
            growing, sharing = running.needing_blocks(slots)
            if len(growing) + len(sharing) <= self.pool.available:
                break
            self._put_first(self._vacate(int(running.ticket.argmax())))
            self.counters.preemptions += 1
        running.append_blocks(growing)
        for slot in sharing.tolist():
            running.copy_on_write(slot)
        return slots

    def _admit(self) -> int | None:
        if (sequence := self._next_in_line()) is None:
            return None
        cached = self.running.cached_blocks(sequence)
        held_by_others = int(np.count_nonzero(self.pool.references[cached]))
        if not self._can_spare(self.limits.blocks_for(len(sequence.tokens)) - held_by_others):
            return None
        del self.waiting[sequence.id]
        cached_tokens = len(cached) * self.limits.block_size
        self.counters.prefix_cache_queries += len(sequence.tokens)
        self.counters.prefix_cache_hits += cached_tokens
        return self.running.occupy(sequence, cached, cached_tokens)

    def _next_chunk(self, slot: int, budget: int) -> Indices:
        start = int(self.running.computed[slot])
        end = min(int(self.running.known[slot]), start + budget)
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
            del self.waiting[sibling.id]
            sibling.block_hashes = parent.block_hashes.copy()
            blocks = self.running.blocks_of(slot)
            forks.append(self.running.occupy(sibling, blocks, len(parent.tokens)))
        return forks

    def _next_in_line(self) -> Sequence | None:
        return next(iter(self.waiting.values()), None) if self.running.has_vacancy else None

    def _can_spare(self, blocks: int) -> bool:
        # One block stays free per running sequence, or a newcomer would be preempted at once.
        return blocks + len(self.running.sequences) <= self.pool.available

    def _put_first(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence
        self.waiting.move_to_end(sequence.id, last=False)

    def _forget(self, sequence: Sequence) -> None:
        del self.sequences[sequence.id]
        if first := sequence.first_token_at:
            queued = sequence.seated_at - sequence.arrived_at
            self.timings.append((queued, first - sequence.seated_at, time.monotonic() - first))

    def _vacate(self, slot: int) -> Sequence:
        if slot == self._prefilling:
            self._prefilling = None
        return self.running.vacate(slot)
