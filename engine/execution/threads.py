"""How many threads a step takes on a CPU that it shares with the text work."""

import torch

from engine.models.interface import Shape
from engine.scheduling.plan import StepPlan

# Multiply-adds of a step that one core does in a few tens of milliseconds.
_LIGHT_STEP = 3e8


class SharedCores:
    """A light step leaves one core free.

    Its tokens' way to the client takes a good part of a core, and whenever that work displaces
    one of torch's threads, the others wait for it. A heavy step gains more from the core.
    """

    def __init__(self, threads: int, shape: Shape, parameters: int) -> None:
        self._threads = threads
        self._work_per_row = parameters
        self._work_per_key = 2 * shape.num_layers * shape.num_heads * shape.head_dim

    def fit(self, plan: StepPlan) -> None:
        work = len(plan.slots) * self._work_per_row + plan.positions.sum() * self._work_per_key
        is_light = work < _LIGHT_STEP and not plan.tiles.pixels
        threads = max(self._threads - 1, 1) if is_light else self._threads
        # Only on a change, since torch then throws away its compiled kernels.
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
