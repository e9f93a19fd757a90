"""The engine: a scheduler that plans one step ahead of an executor."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Self

from engine.config import EngineConfig
from engine.constraints.states import Grammars
from engine.embedding.executor import EmbeddingExecutor
from engine.execution.executor import DeviceExecutor
from engine.execution.startup.runner import start_runner
from engine.messages import Abort, Batches, Embed, Generate, Survivors, VisionSpec
from engine.scheduling.fetches import Fetch
from engine.scheduling.planning.builder import ScheduledStep
from engine.scheduling.scheduler import Scheduler
from engine.sharding.ranks import ALONE, Ranks
from engine.snapshot import EngineSummary
from engine.step.executor import Executor, PendingForward, PendingStep

_LEAST_WAITING_SHARE, _RECENT_STEPS = 0.4, 32


class Engine:
    """One thread makes an engine and calls it. Other threads may only read `snapshot`."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self.scheduler = scheduler
        self.executor = executor
        # Replaced by a new one at the end of each `receive` and `step`.
        self.snapshot = scheduler.lifecycle.take_snapshot()
        self._in_flight: deque[tuple[ScheduledStep, PendingStep]] = deque()
        # A step that comes after those in flight, and that cannot sample until it has its masks.
        self._unmasked: tuple[ScheduledStep, PendingForward] | None = None
        # Whether the last step found nothing to do, and no message has come since.
        self._stalled = False
        # The time that prompts have added to its steps. Other threads may read this too.
        self.prompt_s = 0.0
        self._step_began = self._decode_step_s = 0.0
        # The part of its recent steps that it has spent waiting for their results.
        self._waiting_share = 1.0

    @classmethod
    def start(
        cls,
        config: EngineConfig,
        vision: VisionSpec | None = None,
        token_bytes: Sequence[bytes] = (),
        ranks: Ranks = ALONE,
    ) -> Self:
        """Load the model and warm it up. Constraints need `token_bytes`, each token's text.

        Of several `ranks`, this is the first. Each of the others runs a `Follower`.
        """
        executor: Executor
        if config.runner == "pooling":
            executor = EmbeddingExecutor(config)
        else:
            executor = DeviceExecutor(start_runner(config, vision, ranks))
        scheduler = Scheduler(
            executor.capacity,
            config.enable_prefix_caching,
            Grammars(token_bytes),
            executor.load_adapter,
            config.scheduling_policy,
        )
        return cls(scheduler, executor)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return self.executor.fallbacks

    @property
    def summary(self) -> EngineSummary:
        return self.executor.summarize()

    @property
    def idle(self) -> bool:
        """Whether a step would do nothing before the next message.

        An idle engine may still hold searches that wait for the pool to name their survivors.
        """
        scheduler = self.scheduler
        stalled = self._stalled and not any(wait.is_busy for wait in scheduler.lifecycle.waits)
        has_work = scheduler.sequences or self._in_flight or self._unmasked
        return (stalled or not has_work) and not scheduler.kv.moves.is_busy

    @property
    def barely_waits(self) -> bool:
        """If so, and it has a GPU, any other work in Python leaves that idle."""
        return self._waiting_share < _LEAST_WAITING_SHARE and not self.idle

    def receive(self, message: Generate | Embed | Abort | Survivors | Fetch) -> Batches:
        self._stalled = False
        batches: Batches = {}
        if isinstance(message, Abort):
            batches = self.scheduler.abort(message.sequence_ids)
        elif isinstance(message, Survivors):
            self.scheduler.searches.keep(message)
        elif isinstance(message, Fetch):
            self.scheduler.lifecycle.fetches.finish(message)
        elif isinstance(message, Embed):
            for one in message.inputs():
                self.scheduler.add(one)
        else:
            batches = self.scheduler.add(message)
        self._publish()
        return batches

    def abort_destination(self, destination: int) -> Batches:
        """End every sequence whose output goes to this actor."""
        sequences = self.scheduler.sequences.values()
        orphans = [one.id for one in sequences if one.request.destination == destination]
        return self.receive(Abort(orphans))

    def step(self) -> Batches:
        """Submit the next step, and only then wait for the one before it.

        The device thus has work queued while the host delivers tokens and plans again. A step
        that is already over, as every step is on the CPU, is committed without that delay. So is
        one with a search whose beams the host must choose, and one that has draft tokens or that
        some are to follow, unless a draft head makes them.
        """
        if self._unmasked:
            batches = self._submit_masks()
        else:
            stalled, self._stalled = self._stalled, False
            batches = self.scheduler.poll(idle=stalled) or self._advance()
        self._publish()
        return batches

    def _submit_masks(self) -> Batches:
        assert self._unmasked is not None
        (step, forward), self._unmasked = self._unmasked, None
        masks, batches = self.scheduler.plan_masks(step, forward)
        self._in_flight.append((step, forward.finish(masks)))
        return batches

    def _advance(self) -> Batches:
        in_flight = self._in_flight
        commits_first = any(
            step.decides_the_next or pending.ready() or self.scheduler.would_draft()
            for step, pending in in_flight
        )
        if not commits_first and (step := self.scheduler.schedule()):
            # On the CPU, `submit` lasts as long as the step. Readers should see what it runs.
            self._publish()
            if is_first := not in_flight:
                self._step_began = time.monotonic()
            if step.needs_masks:
                self._unmasked = step, self.executor.submit_forward(step.plan)
            else:
                in_flight.append((step, self.executor.submit(step.plan)))
            if is_first:
                return {}
        if not in_flight:
            self._stalled = True
            return {}
        step, pending = in_flight.popleft()
        asked_at, result = time.monotonic(), pending.result()
        waited_s, batches = time.monotonic() - asked_at, self.scheduler.commit(step, result)
        self._time_step(waited_s, step.has_prompts)
        return batches

    def _time_step(self, waited_s: float, has_prompts: bool) -> None:
        began, self._step_began = self._step_began, time.monotonic()
        share = waited_s / max(self._step_began - began, 1e-6)
        self._waiting_share += (share - self._waiting_share) / _RECENT_STEPS
        if has_prompts:
            self.prompt_s += max(self._step_began - began - self._decode_step_s, 0)
        else:
            self._decode_step_s = self._step_began - began

    def _publish(self) -> None:
        self.snapshot = self.scheduler.lifecycle.take_snapshot()
