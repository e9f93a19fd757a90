"""Sorts what a step has produced into one batch for each postprocess actor."""

import time
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from engine.messages import (
    TOKEN_SCORE,
    BeamStep,
    BeamSteps,
    Finish,
    ScoreKind,
    TokenBatch,
    TokenIds,
    TokenScores,
)
from engine.scheduling.sequence import Sequence
from engine.step.plan import Indices

# A destination is the address of a postprocess actor.
BatchesByDestination = dict[int, TokenBatch]


class Outbox:
    def __init__(self) -> None:
        self.beam_steps: dict[int, list[BeamStep]] = defaultdict(list)
        self.scores: dict[int, list[TokenScores]] = defaultdict(list)
        # The ids of the sequences that end because their logits are not finite.
        self.not_finite: dict[int, list[int]] = defaultdict(list)

    def note_first_token(self, sequence: Sequence) -> None:
        """Stop the prefill's clock, and tell the pool what was cached and how long it all took."""
        if sequence.has_first_token:
            return
        sequence.has_first_token, sequence.first_token_at = True, time.monotonic()
        request = sequence.request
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
        self.scores[sequence.request.destination].append(note)

    def batches(
        self,
        *,
        destinations: Indices,
        sequence_ids: Indices,
        token_ids: TokenIds,
        finishes: NDArray[np.uint8],
    ) -> BatchesByDestination:
        """The arguments have an entry for each sampled token."""
        batches = {}
        for destination in {*np.unique(destinations).tolist(), *self.beam_steps, *self.scores}:
            rows, scores = destinations == destination, self.scores.get(destination)
            batches[destination] = TokenBatch(
                sequence_ids=sequence_ids[rows],
                token_ids=token_ids[rows],
                finishes=finishes[rows],
                beams=BeamSteps.pack(self.beam_steps.get(destination, ())),
                scores=np.concatenate(scores) if scores else None,
            )
        for destination, ids in self.not_finite.items():
            others = [batches[destination]] if destination in batches else []
            failures = TokenBatch.aborted(ids, Finish.NOT_FINITE)
            batches[destination] = TokenBatch.concatenate([*others, failures])
        return batches
