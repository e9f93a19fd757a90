"""How many threads a step takes on a CPU that it shares with the text work."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from statistics import median
from time import perf_counter

import torch

from engine.models.interface import Shape
from engine.scheduling.plan import StepPlan

# Multiply-adds of a step that one core does in a few tens of milliseconds.
_LIGHT_STEP = 3e8
# In light steps. A trial takes each choice in turn for a run, so that a drift in speed hits both.
_RUN, _TRIAL, _PERIOD = 4, 32, 1024
# The free core also speeds the text work, which a step's time does not show.
_WORTH_THE_CORE = 0.9


class SharedCores:
    """A light step leaves one core free, unless timing shows that it gains from that core.

    Its tokens' way to the client takes a good part of a core, and whenever that work displaces
    one of torch's threads, the others wait for it. But such a step is bound by memory, and CPUs
    differ in how much of their bandwidth one core can draw. A heavy step takes every core.
    """

    def __init__(self, threads: int, shape: Shape, parameters: int) -> None:
        self._all, self._fewer = threads, max(threads - 1, 1)
        self._work_per_row = parameters
        self._work_per_key = 2 * shape.num_layers * shape.num_heads * shape.head_dim
        self._turns = cycle(range(_PERIOD))
        self._times = {
            choice: deque[float](maxlen=_TRIAL // 2) for choice in (self._all, self._fewer)
        }

    @contextmanager
    def fitted(self, plan: StepPlan) -> Iterator[None]:
        work = len(plan.slots) * self._work_per_row + plan.positions.sum() * self._work_per_key
        if work >= _LIGHT_STEP or plan.tiles.pixels:
            _use(self._all)
            yield
        elif (turn := next(self._turns)) < _TRIAL:
            threads = (self._fewer, self._all)[turn // _RUN % 2]
            _use(threads)
            began = perf_counter()
            yield
            self._times[threads].append(perf_counter() - began)
        else:
            with_all, with_fewer = median(self._times[self._all]), median(self._times[self._fewer])
            _use(self._all if with_all < _WORTH_THE_CORE * with_fewer else self._fewer)
            yield


def _use(threads: int) -> None:
    # Only on a change, since torch then throws away its compiled kernels.
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
