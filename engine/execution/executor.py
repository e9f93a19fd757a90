"""The executor for one device, in the engine's own process."""

from contextlib import AbstractContextManager
from typing import Self

import torch

from engine.config import EngineConfig
from engine.execution.runner import Runner
from engine.execution.startup.runner import start_runner
from engine.messages import VisionSpec
from engine.sharding.ranks import ALONE, Ranks
from engine.step.executor import PendingForward, PendingStep
from engine.step.limits import Capacity
from engine.step.plan import StepPlan


class LocalExecutor:
    def __init__(self, runner: Runner, capacity: Capacity, fallbacks: tuple[str, ...] = ()) -> None:
        self.runner = runner
        self.capacity = capacity
        self.fallbacks = fallbacks

    @classmethod
    @torch.inference_mode()
    def start(cls, config: EngineConfig, vision: VisionSpec | None, ranks: Ranks = ALONE) -> Self:
        started = start_runner(config, vision, ranks)
        return cls(started.runner, started.capacity, started.fallbacks)

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> PendingStep:
        return self.runner.launch(plan)

    @torch.inference_mode()
    def submit_forward(self, plan: StepPlan) -> PendingForward:
        return self.runner.launch_forward(plan)

    def graphs_off(self) -> AbstractContextManager[None]:
        return self.runner.graphs_off()
