"""The engine: a scheduler that plans one step ahead of an executor."""

from collections import deque
from collections.abc import Sequence
from typing import Self

from engine.config import EngineConfig
from engine.constraints.states import Grammars
from engine.execution.executor import LocalExecutor
from engine.execution.sharded import ShardedExecutor
from engine.messages import Abort, Generate, Survivors, VisionSpec
from engine.scheduling.outbox import BatchesByDestination
from engine.scheduling.planning.builder import ScheduledStep
from engine.scheduling.scheduler import Scheduler
from engine.sharding.ranks import ALONE, Ranks
from engine.snapshot import EngineSummary
from engine.step.executor import Executor, PendingForward, PendingStep


class Engine:
    """One thread makes an engine and calls it. Other threads may only read `snapshot`."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self.scheduler = scheduler
        self.executor = executor
        # Replaced by a new one at the end of each `receive` and `step`.
        self.snapshot = scheduler.take_snapshot()
        self._in_flight: deque[tuple[ScheduledStep, PendingStep]] = deque()
        # A step that comes after those in flight, and that cannot sample until it has its masks.
        self._unmasked: tuple[ScheduledStep, PendingForward] | None = None
        # Whether the last step found nothing to do, and no message has come since.
        self._stalled = False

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
        kind = LocalExecutor if ranks is ALONE else ShardedExecutor
        executor = kind.start(config, vision, ranks)
        grammars, caching = Grammars(token_bytes), config.enable_prefix_caching
        policy = config.scheduling_policy
        return cls(Scheduler(executor.capacity, caching, grammars, executor, policy), executor)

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
        stalled = self._stalled and not self._awaits_threads
        return stalled or not (scheduler.sequences or self._in_flight or self._unmasked)

    def receive(self, message: Generate | Abort | Survivors) -> BatchesByDestination:
        self._stalled = False
        batches: BatchesByDestination = {}
        if isinstance(message, Abort):
            batches = self.scheduler.abort(message.sequence_ids)
        elif isinstance(message, Survivors):
            self.scheduler.searches.keep(message)
        else:
            batches = self.scheduler.add(message)
        self._publish()
        return batches

    def abort_destination(self, destination: int) -> BatchesByDestination:
        """End every sequence whose tokens go to this postprocess actor."""
        sequences = self.scheduler.sequences.values()
        orphans = [one.id for one in sequences if one.request.destination == destination]
        return self.receive(Abort(orphans))

    def step(self) -> BatchesByDestination:
        """Submit the next step, and only then wait for the one before it.

        The device thus has work queued while the host delivers tokens and plans again. A step
        that is already over, as every step is on the CPU, is committed without that delay. So is
        one with a search, whose beams could not join the next step otherwise, and one that has
        guesses or that guesses are to follow.
        """
        if self._unmasked:
            batches = self._submit_masks()
        else:
            batches = self._take_from_threads() or self._advance()
        self._publish()
        return batches

    @property
    def _awaits_threads(self) -> bool:
        return bool(self.scheduler.grammars.outstanding or self.scheduler.adapters.has_work)

    def _take_from_threads(self) -> BatchesByDestination:
        """The masks and adapters that are ready. This ends the sequences for which they failed."""
        if not self._awaits_threads:
            return {}
        scheduler, stalled, self._stalled = self.scheduler, self._stalled, False
        stuck = scheduler.take_masks(idle=stalled) if scheduler.grammars.outstanding else {}
        return stuck or scheduler.take_adapters(idle=stalled)

    def _submit_masks(self) -> BatchesByDestination:
        assert self._unmasked is not None
        (step, forward), self._unmasked = self._unmasked, None
        masks, batches = self.scheduler.plan_masks(step, forward.ready)
        self._in_flight.append((step, forward.finish(masks)))
        return batches

    def _advance(self) -> BatchesByDestination:
        in_flight = self._in_flight
        commits_first = any(
            step.decides_the_next or pending.ready() or self.scheduler.would_guess()
            for step, pending in in_flight
        )
        if not commits_first and (step := self.scheduler.schedule()):
            # On the CPU, `submit` lasts as long as the step. Readers should see what it runs.
            self._publish()
            is_first = not in_flight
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
        return self.scheduler.commit(step, pending.result())

    def _publish(self) -> None:
        self.snapshot = self.scheduler.take_snapshot()
