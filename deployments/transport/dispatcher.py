"""Gives each request an engine and a pool actor, and others when it loses one of them.

A request that has lost two engines may be what kills them. Such suspects go on trial one at a
time, each until its next token, and one whose engine dies during its trial gets an error.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Literal

from ray.serve.handle import DeploymentHandle

from deployments.config import Config
from deployments.log import log
from deployments.metrics.reporter import Reporter
from deployments.transport.endpoint import Report, new_address
from deployments.transport.fleet import Fleet, Member
from deployments.transport.generation import (
    Generation,
    GenerationFailed,
    Placement,
    Stuck,
    Unavailable,
)
from deployments.transport.job import Job
from engine.snapshot import Room
from postprocess.messages import Delta


class QueueFull(Exception):
    pass


class RetriesExhausted(GenerationFailed):
    """Sending the request again is likely to do more harm."""


class Dispatcher:
    def __init__(
        self,
        config: Config,
        model_id: str,
        engines: DeploymentHandle,
        pool: DeploymentHandle,
        reporter: Reporter,
    ) -> None:
        self._config = config
        self._reporter = reporter
        self._engines = Fleet(engines, model_id, self)
        self._pool = Fleet(pool, model_id, self, self._take)
        self._generation_of: dict[int, Generation] = {}
        # Those without actors, and since when.
        self._stranded: dict[Generation, float] = {}
        self._on_trial: Generation | None = None
        self._became_ready = asyncio.Event()
        self._last_ready_at = time.monotonic()
        # The smallest of the engines' caches, when they were last ready. None until then.
        self.room: Room | None = None
        # A random start keeps the ids of different ingress replicas apart.
        self._next_id = new_address()
        self._timekeeper = asyncio.create_task(self._expire_forever())

    @property
    def ready(self) -> bool:
        return bool(self._engines.accepting() and self._pool.accepting())

    @property
    def has_suspects(self) -> bool:
        return self._on_trial is not None or any(map(_is_suspect, self._stranded))

    async def wait_until_ready(self, patience_s: float) -> None:
        try:
            async with asyncio.timeout(patience_s):
                while not self.ready:
                    self._became_ready.clear()
                    await self._became_ready.wait()
        except TimeoutError:
            raise Unavailable from None

    def check_capacity(self, sequences: int = 1) -> None:
        """Whether there is room for a request of this size, as `Backlog.ahead_of` counts."""
        engines = self._engines.accepting()
        if self._engines.own_load_ahead_of(sequences) >= self._config.max_open_choices or (
            engines and not self._with_room(engines, sequences)
        ):
            raise QueueFull

    @asynccontextmanager
    async def run(self, request_id: str, job: Job, arrived_at: float) -> AsyncIterator[Generation]:
        """Start a job. However the block is left, whatever remains of it is aborted."""
        if not self.ready:
            await self.wait_until_ready(self._config.recovery_timeout_s)
        self.check_capacity(job.sequences)
        generation = Generation(request_id, job, arrived_at, self._reporter.tally)
        self._place(generation, self._engines.accepting(), self._pool.accepting())
        try:
            yield generation
        finally:
            self._withdraw(generation)

    def on_lost(self, member: Member) -> None:
        for generation in self._placed_on(member):
            if generation.placement and member is generation.placement.engine:
                self._strand(generation, "engine", "Its engine was lost.")
            else:
                self._strand(generation, "postprocess", "Its postprocess actor was lost.")

    def on_report(self, member: Member, report: Report) -> None:
        self._reporter.relay(member.address, report.snapshot)
        if not self.ready:
            return
        self._last_ready_at = time.monotonic()
        if rooms := [engine.room for engine in self._engines.accepting() if engine.room]:
            self.room = Room(*map(min, zip(*rooms, strict=True)))
        self._became_ready.set()
        if report.draining and self._last_ready_at - member.open_until > self._config.drain_s:
            for generation in self._placed_on(member):
                self._strand(generation, "drain", "Its replica is being removed.")
        self._place_stranded()

    async def close(self) -> None:
        self._timekeeper.cancel()
        await asyncio.gather(self._engines.close(), self._pool.close())

    def _with_room(self, engines: list[Member], sequences: int) -> list[Member]:
        queue = self._config.max_queue_length
        return [one for one in engines if one.load_ahead_of(sequences) < one.num_slots + queue]

    def _place(self, generation: Generation, engines: list[Member], pool: list[Member]) -> None:
        prompt = generation.job.prompts[0].fingerprint()
        with_room = self._with_room(engines, generation.job.sequences)
        engine = self._engines.pick(with_room or engines, prompt)
        placement = Placement(self._next_id, engine, self._pool.pick(pool))
        self._next_id += generation.job.sequences
        self._generation_of |= dict.fromkeys(generation.start(placement), generation)

    def _withdraw(self, generation: Generation) -> None:
        for sequence_id in generation.withdraw():
            del self._generation_of[sequence_id]
        self._stranded.pop(generation, None)
        if generation is self._on_trial:
            self._on_trial = None

    def _fail(self, generation: Generation, error: GenerationFailed) -> None:
        self._withdraw(generation)
        generation.fail(error)

    async def _take(self, rows: list[tuple[Any, ...]]) -> None:
        self._route(list(map(Delta._make, rows)))
        # uvloop accepts one connection a turn. After a long turn, let in those that have come.
        for _ in range(len(rows) // 2):
            await asyncio.sleep(0)

    def _route(self, deltas: list[Delta]) -> None:
        now, buffer_limit = time.monotonic(), self._config.max_stream_buffer_bytes
        for delta in deltas:
            if (generation := self._generation_of.get(delta.sequence_id)) is None:
                continue
            if delta.finish_reason == "error":
                self._strand(generation, "engine", str(delta.stop_reason))
                continue
            if delta.finish_reason in ("stuck", "broken"):
                kind = Stuck if delta.finish_reason == "stuck" else RetriesExhausted
                self._fail(generation, kind(str(delta.stop_reason)))
                continue
            generation.receive(delta, now)
            if delta.finish_reason:
                del self._generation_of[delta.sequence_id]
            elif generation.buffered_bytes > buffer_limit:
                self._fail(generation, GenerationFailed("The client read the stream too slowly."))
            if generation is self._on_trial:
                self._on_trial = None
                self._place_stranded()

    def _placed_on(self, member: Member) -> list[Generation]:
        return [
            generation
            for generation in set(self._generation_of.values())
            if (at := generation.placement) and member in (at.engine, at.pool)
        ]

    def _strand(
        self, generation: Generation, cause: Literal["engine", "postprocess", "drain"], detail: str
    ) -> None:
        convicted = cause == "engine" and generation is self._on_trial
        generation.losses += cause != "drain"
        generation.engine_losses += cause == "engine"
        if convicted or generation.losses > self._config.max_retries:
            message = f"The request was given up after {generation.losses} attempts. {detail}"
            self._fail(generation, RetriesExhausted(message))
            return
        self._withdraw(generation)
        self._stranded[generation] = time.monotonic()
        self._reporter.tally.add("rayloom:recoveries", label=cause)
        log.warning("Request %s will go on elsewhere. %s", generation.request_id, detail)

    def _place_stranded(self) -> None:
        # Youngest first, because an engine puts each at the head of its queue.
        for generation in sorted(self._stranded, key=lambda one: -one.arrived_at):
            suspect = _is_suspect(generation)
            if suspect and self._on_trial is not None:
                continue
            # A node takes several actors with it. One that has answered since is not among them.
            since = self._stranded[generation]
            engines, pool = self._engines.accepting(since), self._pool.accepting(since)
            engines = [one for one in engines if one.may_try_suspects or not suspect]
            if engines and pool:
                del self._stranded[generation]
                self._place(generation, engines, pool)
                if suspect:
                    self._on_trial = generation

    async def _expire_forever(self) -> None:
        while True:
            await asyncio.sleep(1)
            deadline = time.monotonic() - self._config.recovery_timeout_s
            for generation, since in list(self._stranded.items()):
                if max(since, self._last_ready_at) < deadline:
                    self._fail(generation, Unavailable())


def _is_suspect(generation: Generation) -> bool:
    return generation.engine_losses >= 2
