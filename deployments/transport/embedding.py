"""A request for embeddings, in flight. Its vectors come straight from the engine."""

from dataclasses import replace

import numpy as np

from deployments.metrics.tally import Tally
from deployments.transport.flight import Flight, Placement
from deployments.transport.job import EmbeddingJob
from engine.messages import Abort, Embed, VectorBatch

# In queue limits and in routing, so many tokens of input count as one sequence.
TOKENS_PER_SEQUENCE = 512


class Embedding(Flight[VectorBatch]):
    def __init__(self, request_id: str, job: EmbeddingJob, arrived_at: float, tally: Tally) -> None:
        super().__init__(request_id, len(job.token_ids), arrived_at, tally)
        self._job = job
        self._is_unfinished = np.ones(len(job.lengths), bool)
        self._tokens_left = len(job.token_ids)

    @property
    def load(self) -> int:
        return -(-self._tokens_left // TOKENS_PER_SEQUENCE)

    @property
    def num_ids(self) -> int:
        return 1

    def start(self, placement: Placement) -> list[int]:
        self.placement = placement
        job, left = self._job, self._is_unfinished
        placement.engine.send(
            Embed(
                id=placement.first_id,
                indices=np.flatnonzero(left),
                lengths=job.lengths[left],
                token_ids=job.token_ids[left.repeat(job.lengths)],
                destination=placement.engine.reply_to,
                priority=job.priority,
            )
        )
        self._book(placement, 0, self.load)
        return [placement.first_id]

    def withdraw(self) -> list[int]:
        placement, self.placement = self.placement, None
        if placement is None:
            return []
        if self.load:
            placement.engine.send(Abort([placement.first_id]))
            self._book(placement, self.load, 0)
        return [placement.first_id]

    def receive(self, batch: VectorBatch, now: float) -> None:
        """`batch` has this request's rows alone."""
        assert self.placement is not None
        lengths, before = self._job.lengths[batch.indices].tolist(), self.load
        if (attempt := self.attempts[-1]).queue_s is None:
            attempt.queue_s = float(batch.queue_seconds.min())
        self._is_unfinished[batch.indices] = False
        self._tokens_left -= sum(lengths)
        self._book(self.placement, before, self.load)
        vectors = batch.vectors[:, : self._job.dimensions]
        if self._job.normalizes and vectors.shape != batch.vectors.shape:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        self._inbox.put(replace(batch, vectors=vectors))
        self._tally.add("vllm:request_success", len(lengths), "stop")
        for length in lengths:
            self._tally.observe("vllm:e2e_request_latency_seconds", now - self.arrived_at)
            self._tally.observe("vllm:request_prompt_tokens", length)
