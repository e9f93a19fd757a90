"""Takes in a step's result, and sorts what it has produced into one batch for each destination."""

import time
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from engine.messages import (
    NO_TOKEN,
    TOKEN_SCORE,
    Batches,
    BeamStep,
    BeamSteps,
    Finish,
    ScoreKind,
    TokenBatch,
    TokenIds,
    TokenScores,
    VectorBatch,
)
from engine.scheduling.lifecycle import Lifecycle
from engine.scheduling.planning.builder import ScheduledStep
from engine.scheduling.searches import Phase
from engine.scheduling.sequence import Sequence, Status
from engine.scheduling.slots import VACANT
from engine.step.plan import Indices
from engine.step.result import StepResult


class StepCommit:
    def __init__(self, lifecycle: Lifecycle, step: ScheduledStep, result: StepResult) -> None:
        self._life, self._running = lifecycle, lifecycle.running
        self._step, self._result = step, result
        # These three are by destination.
        self._beam_steps: dict[int, list[BeamStep]] = defaultdict(list)
        self._scores: dict[int, list[TokenScores]] = defaultdict(list)
        self._not_finite: dict[int, list[int]] = defaultdict(list)

    def run(self) -> Batches:
        step, result, running, plan = self._step, self._result, self._running, self._step.plan
        if result.vectors is not None:
            return self._commit_vectors(result.vectors)
        self._life.kv.moves.finish(result.last_finished_move)
        positions = plan.positions[plan.sample_rows] + 1
        if speculator := self._life.speculator:
            positions = speculator.settle(step, result, positions)
        for sequence in self._with_unusable_logits():
            self._recompute_or_fail(sequence)
        still_running = running.admission_id[plan.sample_slots] == step.admission_ids
        slots, tokens = plan.sample_slots[still_running], result.token_ids[still_running]
        positions = positions[still_running]
        if step.scored and result.logprobs:
            for destination, scores in step.scored.by_destination(result.logprobs, running).items():
                self._scores[destination].append(scores)
        for sequence in step.starting:
            if sequence.status is Status.DECODING:
                self._note_first_token(sequence)
        finishes = self._commit_tokens(slots, positions, tokens)
        self._commit_searches()
        return self._token_batches(slots, tokens, finishes)

    def _with_unusable_logits(self) -> list[Sequence]:
        step, running, slots = self._step, self._running, self._step.plan.sample_slots
        sequences = [
            running.sequences[int(slots[sample])]
            for sample in np.flatnonzero(self._result.token_ids == NO_TOKEN).tolist()
            if running.admission_id[slots[sample]] == step.admission_ids[sample]
        ]
        of_searches = (
            search.sequence
            for search, found in zip(step.searches, self._result.searches, strict=True)
            if found and not found.is_finite and search.phase is not Phase.OVER
        )
        return [*sequences, *dict.fromkeys(of_searches)]

    def _recompute_or_fail(self, sequence: Sequence) -> None:
        """A NaN spreads through the KV of a whole chunk, so it may have come from a cached prefix.

        The sequence is therefore computed once more by itself, and fails only if that does too.
        """
        if sequence.distrusts_cache:
            self._life.finish(sequence)
            self._not_finite[sequence.request.destination].append(sequence.id)
        else:
            sequence.distrusts_cache, sequence.num_cached_tokens = True, 0
            self._life.preempt(sequence)
        self._life.kv.uncache(sequence)

    def _commit_tokens(
        self, slots: Indices, positions: Indices, tokens: TokenIds
    ) -> NDArray[np.uint8]:
        """Returns a `Finish` for each token."""
        life, running = self._life, self._running
        finishes = running.append(slots, positions, tokens)
        life.counters.generated_tokens += len(slots)
        life.constraints.advance(slots, tokens, finishes)
        # No draft token is accepted past a stop token, so only a slot's last token can finish it.
        for slot in slots[finishes != Finish.RUNNING].tolist():
            life.finish(running.sequences[slot])
        if running.short_context:
            going_on = running.admission_id[slots] != VACANT
            grown = going_on & (positions >= running.max_computed[slots])
            for slot in slots[grown].tolist():
                self._start_again_as_long(running.sequences[slot])
        return finishes

    def _commit_searches(self) -> None:
        life = self._life
        for search, found in zip(self._step.searches, self._result.searches, strict=True):
            if found is None or search.phase is Phase.OVER:
                continue
            sequence = search.sequence
            self._note_first_token(sequence)
            beam_step = life.searches.commit(search, found)
            self._beam_steps[sequence.request.destination].append(beam_step)
            if beam_step.candidates["finish"].all():
                life.finish(sequence)
            elif not sequence.is_long and life.limits.is_long(search.num_tokens):
                self._start_again_as_long(sequence)

    def _commit_vectors(self, vectors: NDArray[np.float32]) -> Batches:
        rows_by_destination, inputs = defaultdict(list), self._step.embedded
        for row, sequence in enumerate(inputs):
            if sequence.status is Status.PREFILLED:
                self._note_first_token(sequence)
                self._life.finish(sequence)
                self._life.counters.embedded_inputs += 1
                rows_by_destination[sequence.request.destination].append(row)
        batch = VectorBatch(
            request_ids=np.array([one.owner for one in inputs]),
            indices=np.array([one.id - one.owner for one in inputs]),
            queue_seconds=np.array([one.admitted_at - one.arrived_at for one in inputs]),
            vectors=vectors,
        )
        return {to: batch.take(np.array(rows)) for to, rows in rows_by_destination.items()}

    def _start_again_as_long(self, sequence: Sequence) -> None:
        """Past longrope's short context every token has other frequencies, and so other KV."""
        self._life.preempt(sequence)
        sequence.is_long, sequence.prefix_hashes = True, []

    def _note_first_token(self, sequence: Sequence) -> None:
        """Stop the prefill's clock, and tell the pool what was cached and how long it all took."""
        if sequence.has_first_token:
            return
        sequence.has_first_token, sequence.first_token_at = True, time.monotonic()
        request = sequence.request
        if sequence.id == request.first_id and not request.resumed:
            computed = len(request.prompt) - sequence.num_cached_tokens
            self._life.fetches.note_prefill(computed, sequence.timing().prefill)
        if sequence.num_cached_tokens and sequence.id == request.first_id:
            self._note(sequence, ScoreKind.CACHED, position=sequence.num_cached_tokens)
        if request.is_timed:
            timing = sequence.timing()
            self._note(sequence, ScoreKind.QUEUE_TIME, seconds=timing.queue)
            self._note(sequence, ScoreKind.PREFILL_TIME, seconds=timing.prefill)

    def _note(self, sequence: Sequence, kind: int, position: int = 0, seconds: float = 0) -> None:
        note = np.zeros(1, TOKEN_SCORE)
        note["sequence"], note["kind"] = sequence.id, kind
        note["position"], note["logprob"] = position, seconds
        self._scores[sequence.request.destination].append(note)

    def _token_batches(
        self, slots: Indices, tokens: TokenIds, finishes: NDArray[np.uint8]
    ) -> Batches:
        destinations, ids = self._running.destination[slots], self._running.sequence_id[slots]
        batches = {}
        for destination in {*destinations.tolist(), *self._beam_steps, *self._scores}:
            rows, scores = destinations == destination, self._scores.get(destination)
            batches[destination] = TokenBatch(
                sequence_ids=ids[rows],
                token_ids=tokens[rows],
                finishes=finishes[rows],
                beams=BeamSteps.pack(self._beam_steps.get(destination, ())),
                scores=np.concatenate(scores) if scores else None,
            )
        for destination, failed in self._not_finite.items():
            others = [batches[destination]] if destination in batches else []
            failures = TokenBatch.aborted(failed, Finish.NOT_FINITE)
            batches[destination] = TokenBatch.concatenate([*others, failures])
        return batches
