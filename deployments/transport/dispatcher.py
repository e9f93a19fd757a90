"""Gives each request an engine and a pool actor, and others when it loses one of them.

A request that has lost two engines may be what kills them. Such suspects go on trial one at a
time, each until its next token, and one whose engine dies during its trial gets an error.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Literal

import numpy as np

from deployments.config import Config
from deployments.log import log
from deployments.metrics.reporter import MetricsReporter
from deployments.transport.embedding import InFlightEmbedding
from deployments.transport.endpoint import ActorStatus, new_address
from deployments.transport.failures import (
    Failure,
    NoAdapter,
    QueueFull,
    RetriesExhausted,
    Stuck,
    Unavailable,
)
from deployments.transport.generation import InFlightGeneration
from deployments.transport.in_flight import Assignment, InFlightRequest
from deployments.transport.replica_set import DeploymentRef, ReplicaLink, ReplicaSet
from engine.messages import VectorBatch
from engine.snapshot import EngineCapacity
from postprocess.messages import Delta, FinishReason
from preprocess.job import EmbeddingJob, Job

_NOT_FINITE = (
    "The model's output for this input is not finite. Its weights may be damaged, or they overflow "
    "in this dtype."
)

# A request that is sent again gets the adapter's new files, so clients may retry that one.
_FAILURES: dict[FinishReason | None, type[Failure]] = {
    "stuck": Stuck,
    "broken": RetriesExhausted,
    "no adapter": NoAdapter,
}


class Dispatcher:
    """Each model has its own, so that they share no queue and no failure."""

    def __init__(
        self,
        config: Config,
        engines: DeploymentRef,
        pool: DeploymentRef | None,
        reporter: MetricsReporter,
        prefills: DeploymentRef | None = None,
    ) -> None:
        """A model that gives embeddings needs no pool."""
        self.config = config
        self._reporter = reporter
        self._metrics = reporter.metrics_of(config.model_names[0])
        self._engines = ReplicaSet(engines, self, None if pool else self._take_vectors)
        self._pool = pool and ReplicaSet(pool, self, self._take_deltas)
        self._prefills = prefills and ReplicaSet(prefills, self)
        self._request_of: dict[int, Any] = {}
        # These requests have had no actors since these times.
        self._stranded: dict[InFlightRequest[Any], float] = {}
        self._on_trial: InFlightRequest[Any] | None = None
        self._became_ready = asyncio.Event()
        self._num_awaiting_readiness = 0
        self._last_ready_at = time.monotonic()
        # The smallest of the engines' caches, when they were last ready. None until then.
        self.capacity: EngineCapacity | None = None
        # A random start keeps the ids of different ingress replicas apart.
        self._next_id = new_address()
        self._timekeeper = asyncio.create_task(self._expire_forever())

    @property
    def ready(self) -> bool:
        return bool(self._engines.accepting() and (not self._pool or self._pool.accepting()))

    @property
    def has_suspects(self) -> bool:
        return self._on_trial is not None or any(map(_is_suspect, self._stranded))

    @property
    def has_choice(self) -> bool:
        return self._engines.count > 1 or self._prefills is not None

    async def wait_until_ready(self, patience_s: float) -> None:
        self._num_awaiting_readiness += 1
        try:
            async with asyncio.timeout(patience_s):
                while not self.ready:
                    self._became_ready.clear()
                    await self._became_ready.wait()
        except TimeoutError:
            raise Unavailable from None
        finally:
            self._num_awaiting_readiness -= 1

    def has_capacity(self, sequences: int = 1) -> bool:
        """Whether there is room for a request of this size, as `Backlog.ahead_of` counts."""
        unplaced = self._num_awaiting_readiness + len(self._stranded)
        if self._engines.own_load_ahead_of(sequences) + unplaced >= self.config.max_open_choices:
            return False
        engines = self._engines.accepting()
        return not engines or any(self._with_room(engines, sequences))

    @asynccontextmanager
    async def run(
        self, request_id: str, job: Job | EmbeddingJob, arrived_at: float
    ) -> AsyncIterator[InFlightRequest[Any]]:
        """Start a job. However the block is left, whatever remains of it is aborted."""
        if not self.ready:
            await self.wait_until_ready(self.config.recovery_timeout_s)
        kind: Any = InFlightGeneration if isinstance(job, Job) else InFlightEmbedding
        request = kind(request_id, job, arrived_at, self._metrics)
        if not self.has_capacity(request.load):
            raise QueueFull
        self._metrics.add("vllm:prompt_tokens", request.prompt_tokens)
        self._place(request, self._engines.accepting(), self._pool_actors())
        try:
            yield request
        finally:
            self._withdraw(request)

    def on_lost(self, replica: ReplicaLink) -> None:
        for request in self._placed_on(replica):
            if request.assignment and replica is request.assignment.engine:
                self._strand(request, "engine", "Its engine was lost.")
            else:
                self._strand(request, "postprocess", "Its postprocess actor was lost.")

    def on_report(self, replica: ReplicaLink, report: ActorStatus) -> None:
        model = None if self._pool and replica in self._pool else self.config.model_names[0]
        self._reporter.relay(replica.address, report.snapshot, model)
        if not self.ready:
            return
        self._last_ready_at = time.monotonic()
        if capacities := [
            engine.capacity for engine in self._engines.accepting() if engine.capacity
        ]:
            self.capacity = EngineCapacity(*map(min, zip(*capacities, strict=True)))
        self._became_ready.set()
        if report.draining and self._last_ready_at - replica.open_until > self.config.drain_s:
            for request in self._placed_on(replica):
                self._strand(request, "drain", "Its replica is being removed.")
        self._place_stranded()

    async def close(self) -> None:
        self._timekeeper.cancel()
        await asyncio.gather(
            *(
                replicas.close()
                for replicas in (self._engines, self._prefills, self._pool)
                if replicas
            )
        )

    def _with_room(self, engines: list[ReplicaLink], sequences: int) -> list[ReplicaLink]:
        queue = self.config.max_queue_length
        return [one for one in engines if one.load_ahead_of(sequences) < one.num_slots + queue]

    def _pool_actors(self, heard_since: float = 0.0) -> list[ReplicaLink]:
        return self._pool.accepting(heard_since) if self._pool else []

    def _place(
        self, request: InFlightRequest[Any], engines: list[ReplicaLink], pool: list[ReplicaLink]
    ) -> None:
        engine, source, prefill = self._route(request, engines)
        actor = self._pool.pick(pool).engine if self._pool else None
        assignment = Assignment(self._next_id, engine, actor, source, prefill)
        self._next_id += request.num_ids
        self._request_of |= dict.fromkeys(request.start(assignment), request)

    def _route(
        self, request: InFlightRequest[Any], engines: list[ReplicaLink]
    ) -> tuple[ReplicaLink, ReplicaLink | None, ReplicaLink | None]:
        """Its engine, one that has more of its prefix, and one that is to compute the rest."""
        config, prefills, prefill = self.config, self._prefills, None
        short_context = engines[0].short_context
        needs = request.needs(config.block_size, short_context) if self.has_choice else None
        candidates = self._with_room(engines, request.load) or engines
        engine, source, cached = self._engines.pick(candidates, needs, config.has_host_tier)
        uncached = request.prompt_tokens - cached
        is_long = uncached >= config.prefill_min_tokens * request.num_prompts
        if request.moved_from:
            source, uncached = None if request.moved_from is engine else request.moved_from, 0
        # One that may be what kills engines should not take two with it each time.
        elif is_long and prefills and not request.engine_losses and (ready := prefills.accepting()):
            prefill = prefills.pick(ready, needs).engine
        for lender in filter(None, (source, prefill)):
            request.borrow_from(lender)
        request.queue_at(prefill or engine, uncached)
        return engine, source, prefill

    def _withdraw(self, request: InFlightRequest[Any]) -> None:
        request.stop_waiting()
        for sequence_id in request.withdraw():
            del self._request_of[sequence_id]
        self._stranded.pop(request, None)
        if request is self._on_trial:
            self._on_trial = None

    def _fail(self, request: InFlightRequest[Any], error: Failure) -> None:
        self._withdraw(request)
        request.fail(error)

    def _take_deltas(self, rows: list[tuple[Any, ...]]) -> None:
        """Each row is a `FormedEvent`, or has the fields of a `Delta`."""
        now, buffer_limit = time.monotonic(), self.config.max_stream_buffer_bytes
        with_events: set[InFlightGeneration] = set()
        for row in rows:
            if (generation := self._request_of.get(row[0])) is None:
                continue
            if len(row) < len(Delta._fields):
                generation.receive_event(*row, now)
                with_events.add(generation)
            elif not self._take_delta(generation, Delta._make(row), now):
                continue
            if generation.buffered_bytes > buffer_limit and row[0] in self._request_of:
                self._fail(generation, Failure("The client read the stream too slowly."))
            if generation is self._on_trial:
                self._acquit()
        for generation in with_events:
            generation.send_events()

    def _take_delta(self, generation: InFlightGeneration, delta: Delta, now: float) -> bool:
        """Returns whether it was output, and not a failure."""
        if delta.finish_reason == "error":
            self._strand(generation, "engine", str(delta.stop_reason))
            return False
        if kind := _FAILURES.get(delta.finish_reason):
            self._fail(generation, kind(str(delta.stop_reason)))
            return False
        generation.receive(delta, now)
        if delta.finish_reason:
            del self._request_of[delta.sequence_id]
        return True

    def _take_vectors(self, batch: VectorBatch) -> None:
        now = time.monotonic()
        for request_id in np.unique(batch.request_ids).tolist():
            if (embedding := self._request_of.get(request_id)) is None:
                continue
            own = batch.take(batch.request_ids == request_id)
            if not np.isfinite(own.vectors).all():
                self._fail(embedding, RetriesExhausted(_NOT_FINITE))
                continue
            embedding.receive(own, now)
            if embedding is self._on_trial:
                self._acquit()

    def _acquit(self) -> None:
        self._on_trial = None
        self._place_stranded()

    def _placed_on(self, replica: ReplicaLink) -> list[InFlightRequest[Any]]:
        return [
            request
            for request in set(self._request_of.values())
            if (at := request.assignment) and replica in (at.engine, at.pool) and request.load
        ]

    def _strand(
        self,
        request: InFlightRequest[Any],
        cause: Literal["engine", "postprocess", "drain"],
        detail: str,
    ) -> None:
        convicted = cause == "engine" and request is self._on_trial
        request.losses += cause != "drain"
        request.engine_losses += cause == "engine"
        if convicted or request.losses > self.config.max_retries:
            message = f"The request was given up after {request.losses} attempts. {detail}"
            self._fail(request, RetriesExhausted(message))
            return
        assignment = request.assignment
        self._withdraw(request)
        if assignment and cause != "engine" and self.config.has_host_tier:
            request.borrow_from(assignment.engine)
            request.moved_from = assignment.engine
        self._stranded[request] = time.monotonic()
        self._metrics.add("rayloom:recoveries", label=cause)
        log.warning("Request %s will go on elsewhere. %s", request.request_id, detail)

    def _place_stranded(self) -> None:
        # The youngest goes first, because an engine puts each at the head of its queue.
        for request in sorted(self._stranded, key=lambda one: -one.arrived_at):
            suspect = _is_suspect(request)
            if suspect and self._on_trial is not None:
                continue
            # A node takes several actors with it. One that has answered since is not among them.
            since = self._stranded[request]
            engines, pool = self._engines.accepting(since), self._pool_actors(since)
            engines = [one for one in engines if one.may_try_suspects or not suspect]
            if engines and (pool or not self._pool):
                del self._stranded[request]
                self._place(request, engines, pool)
                if suspect:
                    self._on_trial = request

    async def _expire_forever(self) -> None:
        while True:
            await asyncio.sleep(1)
            deadline = time.monotonic() - self.config.recovery_timeout_s
            for request, since in list(self._stranded.items()):
                if max(since, self._last_ready_at) < deadline:
                    self._fail(request, Unavailable())


def _is_suspect(request: InFlightRequest[Any]) -> bool:
    return request.engine_losses >= 2
