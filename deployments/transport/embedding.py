"""A request for embeddings, in flight. Its vectors come straight from the engine."""

import time
from dataclasses import replace

import numpy as np

from deployments.metrics.catalogue import MetricValues
from deployments.transport.in_flight import Assignment, InFlightRequest
from engine.messages import Abort, Embed, VectorBatch
from preprocess.job import EmbeddingJob

# In queue limits and in routing, so many tokens of input count as one sequence.
TOKENS_PER_SEQUENCE = 512


class InFlightEmbedding(InFlightRequest[VectorBatch]):
    def __init__(
        self, request_id: str, job: EmbeddingJob, arrived_at: float, metrics: MetricValues
    ) -> None:
        super().__init__(request_id, job.prompt_tokens, arrived_at, metrics)
        self._job, self.num_ids = job, len(job.lengths)
        self.priority = job.priority
        self._is_unfinished = np.ones(len(job.lengths), bool)
        self._tokens_left = len(job.token_ids)

    @property
    def load(self) -> int:
        return -(-self._tokens_left // TOKENS_PER_SEQUENCE)

    def start(self, assignment: Assignment) -> list[int]:
        self.assignment = assignment
        job, left = self._job, self._is_unfinished
        assignment.engine.send(
            Embed(
                id=assignment.first_id,
                indices=np.flatnonzero(left),
                lengths=job.lengths[left],
                token_ids=job.token_ids[left.repeat(job.lengths)],
                destination=assignment.engine.reply_to,
                priority=job.priority,
                team=self.team,
                waited_s=time.monotonic() - self.waiting_since,
            )
        )
        self._count_load(assignment, 0, self.load)
        return [assignment.first_id]

    def withdraw(self) -> list[int]:
        assignment, self.assignment = self.assignment, None
        if assignment is None:
            return []
        if self.load:
            unfinished = assignment.first_id + np.flatnonzero(self._is_unfinished)
            assignment.engine.send(Abort(unfinished.tolist()))
            self._count_load(assignment, self.load, 0)
        return [assignment.first_id]

    def receive(self, batch: VectorBatch, now: float) -> None:
        """`batch` has this request's rows alone."""
        assert self.assignment is not None
        self.stop_waiting()
        lengths, before = self._job.lengths[batch.indices].tolist(), self.load
        if (attempt := self.attempts[-1]).queue_s is None:
            attempt.queue_s = float(batch.queue_seconds.min())
        self._is_unfinished[batch.indices] = False
        self._tokens_left -= sum(lengths)
        self._count_load(self.assignment, before, self.load)
        vectors = batch.vectors[:, : self._job.dimensions]
        if self._job.normalizes and vectors.shape != batch.vectors.shape:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        self._inbox.put(replace(batch, vectors=vectors))
        self._metrics.add("vllm:request_success", len(lengths), "stop")
        for length in lengths:
            self._metrics.observe("vllm:e2e_request_latency_seconds", now - self.arrived_at)
            self._metrics.observe("vllm:request_prompt_tokens", length)
