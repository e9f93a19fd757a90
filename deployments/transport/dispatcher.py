"""Gives each request an engine and a pool actor, and others when it loses one of them.

A request waits in the line until an engine has room for it.

A request that has lost two engines may be what kills them. Such suspects go on trial one at a
time, each until its next token, and one whose engine dies during its trial gets an error.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Literal, NamedTuple

import numpy as np

from deployments.config import Config
from deployments.log import log
from deployments.metrics.demand import Demand
from deployments.metrics.ledger import Answer, Loss
from deployments.metrics.reporter import Reporter
from deployments.transport.directory import Directory
from deployments.transport.embedding import InFlightEmbedding
from deployments.transport.endpoint import ActorStatus, Identity, new_address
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
from deployments.transport.line import Line
from deployments.transport.replica_set import ReplicaLink, ReplicaSet
from deployments.transport.waiters import Waiters
from engine.messages import Team, VectorBatch
from engine.snapshot import EngineCapacity
from postprocess.messages import Delta, FinishReason
from preprocess.job import EmbeddingJob, Job

_NOT_FINITE = (
    "The model's output for this input is not finite. Its weights may be damaged, or they overflow "
    "in this dtype."
)
_REPLACED = "A redeploy has replaced this version of the model. Send the request again."

# A request that is sent again gets the adapter's new files, so clients may retry that one.
_FAILURES: dict[FinishReason | None, type[Failure]] = {
    "stuck": Stuck,
    "broken": RetriesExhausted,
    "no adapter": NoAdapter,
}


class Deployments(NamedTuple):
    """Those that work for one model. A model that gives embeddings needs no pool."""

    engines: Identity
    pool: Identity | None
    prefills: Identity | None = None


class Dispatcher:
    """Each model has its own, so that they share no queue and no failure."""

    def __init__(
        self, config: Config, deployments: Deployments, directory: Directory, reporter: Reporter
    ) -> None:
        self.config = config
        self._reporter = reporter
        self._metrics = reporter.metrics_of(config.label)
        engines, pool, prefills = deployments
        self._engines = ReplicaSet(engines, directory, self, None if pool else self._take_vectors)
        self._pool = pool and ReplicaSet(pool, directory, self, self._take_deltas)
        self._prefills = prefills and ReplicaSet(prefills, directory, self)
        self._line: Line[InFlightRequest[Any]] = Line(config.scheduling_policy)
        # These engines may have room that they did not have when the line was last looked at.
        self._freed: set[ReplicaLink] = set()
        self._has_had_no_line = False
        # Of the requests that have an engine.
        self._priorities: Counter[int] = Counter()
        self._request_of: dict[int, Any] = {}
        # These requests have had no actors since these times.
        self._stranded: dict[InFlightRequest[Any], float] = {}
        self._on_trial: InFlightRequest[Any] | None = None
        self._waiters = Waiters()
        # The requests that are open. Then, since the last report: those that have ended, and the
        # sequences that have come and that have had their first output.
        self._num_open = self._ended = self._arrived = self._started = 0
        self._reported_at = time.monotonic()
        self._last_ready_at = time.monotonic()
        # The smallest of the engines' caches, when they were last ready. None until then.
        self.capacity: EngineCapacity | None = None
        # Whether an engine has failed to start since one was last ready.
        self.has_failed = False
        # A random start keeps the ids of different ingress replicas apart.
        self._next_id = new_address()
        self._timekeeper = asyncio.create_task(self._expire_forever())
        reporter.demand_sources.append(self._demands)
        reporter.listeners.append(self._hear_of_trouble)

    @property
    def ready(self) -> bool:
        return bool(self._engines.accepting() and (not self._pool or self._pool.accepting()))

    @property
    def can_answer(self) -> bool:
        """A model whose engines scale to zero is as healthy without one."""
        has_pool = not self._pool or bool(self._pool.accepting())
        return self.ready or (has_pool and not self.config.engine_replicas)

    @property
    def has_suspects(self) -> bool:
        return self._on_trial is not None or any(map(_is_suspect, self._stranded))

    @property
    def has_choice(self) -> bool:
        return self._engines.count > 1 or self._prefills is not None

    @property
    def actors(self) -> dict[str, list[int]]:
        """The addresses of those that take work, by their deployment."""
        sets = filter(None, (self._engines, self._pool, self._prefills))
        return {one.name: [replica.address for replica in one.accepting()] for one in sets}

    @property
    def engine_actors(self) -> list[Any]:
        return [engine.actor for engine in self._engines.accepting()]

    @property
    def needs(self) -> list[str]:
        """The deployments that it cannot answer without. Engines that may sleep are not."""
        sets = (self._pool, self._engines if self.config.engine_replicas else None)
        return [one.name for one in sets if one]

    def wake(self) -> None:
        """A request has gone to another version, and counts as demand for this one too."""
        self._ended += 1
        if self._reporter.is_idle:
            self._reporter.report_now()

    @property
    def trouble(self) -> str:
        """A sentence on why it has no engine."""
        return self._waiters.unavailable().cause

    async def wait_until_ready(self) -> None:
        """If the model has no engine, this wakes one."""
        while not self.ready:
            if not self._waiters:
                self._reporter.report_now()
            await self._waiters.wait(self.config.recovery_timeout_s)

    def has_capacity(self, team: Team | None = None, sequences: int = 1) -> bool:
        """A team finds room for its share even in a queue that others have filled."""
        if self._has_room_in_queue(sequences):
            return True
        engines, config, by_team = self._engines.accepting(), self.config, self._line.open
        places = sum((one.num_slots + config.max_queue_length) / one.num_holders for one in engines)
        return by_team.is_owed(team, sequences, min(by_team.total, config.max_open_choices, places))

    def _has_room_in_queue(self, sequences: int) -> bool:
        """For a request of this size, as `Backlog.ahead_of` counts."""
        in_line = self._line.backlog.ahead_of(sequences)
        most = self.config.max_open_choices - len(self._waiters)
        # The first test spares it a sum over all the engines.
        if self._num_open * sequences >= most and (
            self._engines.own_load_ahead_of(sequences) + in_line + len(self._stranded) >= most
        ):
            return False
        engines = self._engines.accepting()
        if not engines or (not in_line and any(one.load < one.num_slots for one in engines)):
            return True
        # The other ingress replicas are taken to have lines as long as this one's.
        ahead = in_line * engines[0].num_holders + sum(
            one.load_ahead_of(sequences) for one in engines
        )
        return ahead < sum(one.num_slots + self.config.max_queue_length for one in engines)

    @asynccontextmanager
    async def run(
        self, request_id: str, job: Job | EmbeddingJob, arrived_at: float, team: Team | None = None
    ) -> AsyncIterator[InFlightRequest[Any]]:
        """Start a job. However the block is left, whatever remains of it is aborted."""
        await self.wait_until_ready()
        kind: Any = InFlightGeneration if isinstance(job, Job) else InFlightEmbedding
        request = kind(request_id, job, arrived_at, self._metrics)
        request.team, size = team if self.config.scheduling_policy == "fair" else None, request.load
        if not self.has_capacity(request.team, size):
            raise QueueFull
        self._metrics.add("vllm:prompt_tokens", request.prompt_tokens)
        if self._reporter.is_idle:
            self._reporter.report_now()
        self._num_open += 1
        self._arrived += size
        self._line.open.add(request.team, size)
        self._line.add(request)
        try:
            self._serve_line(self._engines.accepting())
            yield request
        finally:
            self._num_open -= 1
            self._line.open.add(request.team, -size)
            self._ended += 1
            self._withdraw(request)

    def on_death(self, loss: Loss) -> None:
        self._reporter.note_loss(loss)

    def on_lost(self, replica: ReplicaLink) -> None:
        for request in self._placed_on(replica):
            if request.assignment and replica is request.assignment.engine:
                self._strand(request, "engine", "Its engine was lost.")
            else:
                self._strand(request, "postprocess", "Its postprocess actor was lost.")

    def on_report(self, replica: ReplicaLink, report: ActorStatus) -> None:
        model = None if self._pool and replica in self._pool else self.config.label
        self._reporter.relay(replica.address, report.snapshot, model)
        if not self.ready:
            return
        self._last_ready_at, self.has_failed = time.monotonic(), False
        if capacities := [
            engine.capacity for engine in self._engines.accepting() if engine.capacity
        ]:
            self.capacity = EngineCapacity(*map(min, zip(*capacities, strict=True)))
        self._waiters.release()
        if report.draining and self._last_ready_at - replica.open_until > self.config.drain_s:
            for request in self._placed_on(replica):
                self._strand(request, "drain", "Its replica is being removed.")
        self._place_stranded()
        engines = self._engines.accepting()
        if len(engines) > 1 and self._has_had_no_line:
            self._take_back()
        self._serve_line([replica] if replica in engines else engines)

    async def close(self) -> None:
        self._timekeeper.cancel()
        await asyncio.gather(
            *(
                replicas.close()
                for replicas in (self._engines, self._prefills, self._pool)
                if replicas
            )
        )

    def _demands(self) -> dict[str, Demand]:
        config, model, now = self.config, self.config.label, time.monotonic()
        # A report that is sent early would make a high rate of a single request.
        seconds = max(now - self._reported_at, 1)
        waiting = self._line.backlog.sequences + len(self._waiters)
        self._metrics.set("vllm:num_requests_waiting", waiting)
        demands = {
            self._engines.name: Demand(
                model=model,
                loads=self._engines.take_loads(),
                target_load=config.engine_target_load,
                target_ttft_s=config.target_ttft_s,
                requests=self._num_open + self._ended + len(self._waiters),
                waiting=waiting,
                can_sleep=not config.engine_replicas,
                arrival_rate=self._arrived / seconds,
                start_rate=self._started / seconds,
            )
        }
        self._reported_at, self._ended, self._arrived, self._started = now, 0, 0, 0
        if pool := self._pool:
            demands[pool.name] = Demand(
                loads=pool.take_loads(), target_load=config.postprocess_target_busy
            )
        if prefills := self._prefills:
            target = config.prefill_target_tokens
            loads = {one.address: one.queued_tokens / target for one in prefills.accepting()}
            demands[prefills.name] = Demand(model=model, loads=loads)
        return demands

    def _hear_of_trouble(self, answer: Answer) -> None:
        is_waking = not (self.config.engine_replicas or self._engines.accepting())
        trouble = answer.troubles.get(self._engines.name)
        self.has_failed |= bool(trouble and trouble.failed_at and not self.ready)
        self._waiters.hear(trouble, is_waking)
        needed = {one.name for one in (self._engines, self._pool) if one and not one.accepting()}
        if needed.intersection(answer.replaced):
            self.has_failed = True
            self._waiters.refuse(_REPLACED)
            for request in (*self._stranded, *self._line):
                self._fail(request, Unavailable(_REPLACED))

    def _note_output(self, request: InFlightRequest[Any]) -> None:
        if not request.has_started:
            request.has_started = True
            self._started += request.load
        self._note_room(request)

    def _note_room(self, request: InFlightRequest[Any]) -> None:
        """Call before its output or its end. The line is served after the whole batch."""
        if self._line and request.assignment:
            if not self._freed:
                asyncio.get_running_loop().call_soon(self._serve_freed)
            self._freed.add(request.assignment.engine)

    def _serve_freed(self) -> None:
        freed, self._freed = self._freed, set()
        self._serve_line([one for one in freed if one.accepting and one in self._engines])

    def _serve_line(self, may_have_room: list[ReplicaLink]) -> None:
        """The router may still choose an engine without room, if its cache is worth the wait."""
        if not (self._line and may_have_room and self.ready):
            return
        config, engines, pool = self.config, self._engines.accepting(), self._pool_actors()
        # The only engine that there can be may as well order the requests itself.
        is_alone = len(engines) == 1 and (config.engine_max_replicas or config.engine_replicas) == 1
        self._has_had_no_line |= is_alone

        def has_room(request: InFlightRequest[Any]) -> bool:
            preempts = config.scheduling_policy == "priority" and any(
                priority > request.priority for priority in self._priorities
            )
            claim = request.claim
            return is_alone or preempts or any(one.has_room(claim) for one in may_have_room)

        slots = sum(one.num_slots / one.num_holders for one in engines)
        while request := self._line.take(has_room, slots):
            self._place(request, engines, pool)

    def _take_back(self) -> None:
        """An operator has added a second engine, so what waits at the first goes into the line."""
        self._has_had_no_line, taken = False, list(self._line)
        for request in sorted(set(self._request_of.values()), key=lambda one: -one.arrived_at):
            engine = request.assignment.engine if request.assignment else None
            is_unstarted = len(request.attempts) == 1 and not request.has_started
            if engine and is_unstarted and engine.load - request.load > engine.num_slots:
                self._withdraw(request)
                request.waiting_since = request.attempts.pop().began_at
                taken.append(request)
        for request in sorted(taken, key=lambda one: one.arrived_at):
            self._line.discard(request)
            self._line.add(request)

    def _pool_actors(self, heard_since: float = 0.0) -> list[ReplicaLink]:
        return self._pool.accepting(heard_since) if self._pool else []

    def _place(
        self, request: InFlightRequest[Any], engines: list[ReplicaLink], pool: list[ReplicaLink]
    ) -> None:
        engine, source, prefill = self._route(request, engines)
        actor = self._pool.pick(pool).engine if self._pool else None
        assignment = Assignment(self._next_id, engine, actor, source, prefill)
        self._next_id += request.num_ids
        self._priorities[request.priority] += 1
        self._request_of |= dict.fromkeys(request.start(assignment), request)

    def _route(
        self, request: InFlightRequest[Any], engines: list[ReplicaLink]
    ) -> tuple[ReplicaLink, ReplicaLink | None, ReplicaLink | None]:
        """Its engine, one that has more of its prefix, and one that is to compute the rest."""
        config, prefills, prefill = self.config, self._prefills, None
        short_context = engines[0].short_context
        needs = request.needs(config.block_size, short_context) if self.has_choice else None
        engine, source, cached = self._engines.pick(engines, needs, config.has_host_tier)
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
        self._line.discard(request)
        self._note_room(request)
        if request.assignment:
            self._priorities -= Counter([request.priority])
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
            self._note_output(generation)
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
            self._note_output(embedding)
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
            for request in (*self._stranded, *self._line) if self._last_ready_at < deadline else ():
                if request.waiting_since < deadline:
                    self._fail(request, self._waiters.unavailable())


def _is_suspect(request: InFlightRequest[Any]) -> bool:
    return request.engine_losses >= 2
