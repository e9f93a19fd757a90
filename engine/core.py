"""The engine: a scheduler that runs one step ahead of a runner."""

from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Self

import torch

from engine.config import EngineConfig
from engine.constraints.guides import Guides
from engine.execution.runner import PendingTokens, Runner
from engine.execution.startup import start_runner
from engine.messages import Abort, Generate, Survivors, VisionSpec
from engine.scheduling.plan import StepPlan
from engine.scheduling.scheduler import BatchesByDestination, Scheduler
from engine.scheduling.tiles import TileCache


class Engine:
    """Not thread-safe: one thread makes it and calls it, save for `demand` and `stats`."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._in_flight: deque[tuple[StepPlan, PendingTokens]] = deque()
        self._stalled = False

    @classmethod
    @torch.inference_mode()
    def start(
        cls,
        config: EngineConfig,
        vision: VisionSpec | None = None,
        token_bytes: Sequence[bytes] = (),
        shares_cores: bool = False,
    ) -> Self:
        """`token_bytes` are for constraints, as `Compiler` takes them.

        `shares_cores` says that torch's threads leave no core for other processes.
        """
        runner, num_blocks = start_runner(config, vision, shares_cores)
        tower, caching = runner.tower, config.enable_prefix_caching
        tiles = TileCache(tower.spec, len(tower.cache), tower.tiles_per_step) if tower else None
        return cls(
            Scheduler(runner.limits, num_blocks, caching, tiles, Guides(token_bytes)), runner
        )

    @property
    def idle(self) -> bool:
        """Whether a step would do nothing before the next message. Searches may await one."""
        scheduler = self.scheduler
        stalled = self._stalled and not scheduler.guides.outstanding
        return stalled or not (scheduler.sequences or self._in_flight)

    def receive(self, message: Generate | Abort | Survivors) -> BatchesByDestination:
        self._stalled = False
        if isinstance(message, Abort):
            return self.scheduler.abort(message.sequence_ids)
        if isinstance(message, Survivors):
            self.scheduler.searches.keep(message)
            return {}
        return self.scheduler.add(message)

    def abort_destination(self, destination: int) -> BatchesByDestination:
        sequences = self.scheduler.sequences.values()
        orphans = [one.id for one in sequences if one.request.destination == destination]
        return self.receive(Abort(orphans))

    @torch.inference_mode()
    def step(self) -> BatchesByDestination:
        """Launch the next step, and only then wait for the one before it.

        The device thus has work queued while the host delivers tokens and plans again. A step
        that is already over, as every step is on the CPU, is committed without that delay.
        """
        in_flight = self._in_flight
        if self.scheduler.guides.outstanding:
            stalled, self._stalled = self._stalled, False
            if stuck := self.scheduler.take_masks(stalled):
                return stuck
        over = in_flight and in_flight[0][1].ready()
        if not over and (plan := self.scheduler.schedule()):
            in_flight.append((plan, self.runner.launch(plan)))
            if len(in_flight) == 1:
                return {}
        if not in_flight:
            self._stalled = True
            return {}
        plan, pending = in_flight.popleft()
        tokens = pending.wait()
        ranked = self.runner.selector.rank(pending.shortlists)
        return self.scheduler.commit(plan, tokens, ranked, pending.scores())

    def demand(self) -> float:
        """How many engines the running and queued work would fill, by seats, beams or blocks."""
        scheduler, limits = self.scheduler, self.scheduler.limits
        # Copied in one step, since another thread may change it. Forks share one array.
        queued = {id(one.tokens): len(one.tokens) for one in list(scheduler.waiting.by_id.values())}
        blocks = scheduler.pool.used + limits.blocks_for(sum(queued.values()))
        beams = sum(one.request.width for one in list(scheduler.sequences.values()))
        return max(
            len(scheduler.sequences) / limits.max_sequences,
            beams / limits.max_beams,
            blocks / scheduler.pool.capacity,
        )

    def stats(self) -> dict[str, int]:
        scheduler = self.scheduler
        running = len(scheduler.running.sequences) + len(scheduler.searches.running)
        return asdict(scheduler.counters) | {
            "running": running,
            "waiting": max(len(scheduler.sequences) - running, 0),
            "kv_blocks": scheduler.pool.capacity,
            "kv_blocks_used": scheduler.pool.used,
        }
