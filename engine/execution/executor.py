"""The executor for one device, in the engine's own process."""

from typing import Self

import torch

from engine.config import EngineConfig
from engine.execution.runner import Runner
from engine.execution.startup.runner import start_runner
from engine.messages import VisionSpec
from engine.step.executor import PendingForward, PendingStep
from engine.step.limits import Capacity, ImageTileLimits
from engine.step.plan import StepPlan


class LocalExecutor:
    def __init__(self, runner: Runner, num_blocks: int, fallbacks: tuple[str, ...] = ()) -> None:
        self.runner = runner
        self.fallbacks = fallbacks
        image_tiles = None
        if tower := runner.tower:
            image_tiles = ImageTileLimits(
                spec=tower.spec, cache_size=len(tower.cache), per_step=tower.tiles_per_step
            )
        self.capacity = Capacity(
            limits=runner.limits, num_blocks=num_blocks, image_tiles=image_tiles
        )

    @classmethod
    @torch.inference_mode()
    def start(cls, config: EngineConfig, vision: VisionSpec | None) -> Self:
        started = start_runner(config, vision)
        return cls(started.runner, started.num_blocks, started.fallbacks)

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> PendingStep:
        return self.runner.launch(plan)

    @torch.inference_mode()
    def submit_forward(self, plan: StepPlan) -> PendingForward:
        return self.runner.launch_forward(plan)
