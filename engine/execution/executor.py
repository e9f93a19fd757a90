"""Runs each plan on the device of every rank.

Rank 0 has the scheduler. It broadcasts each call of its executor, and any other ranks repeat it.
All ranks end a step with the same tokens on their devices, so nothing has to come back.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import fields, replace
from enum import Enum, auto
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from engine.config import EngineConfig
from engine.execution.outputs.pending import PendingResult
from engine.execution.startup.device import describe_device, name_of
from engine.execution.startup.runner import Started, start_runner
from engine.messages import Adapter, Trie, VisionSpec
from engine.sharding.ranks import GlooGroup
from engine.snapshot import EngineSummary
from engine.step.executor import PendingForward, PendingStep
from engine.step.plan import BlockCopies, BlockTableChanges, Indices, MaskPlan, StepPlan

# The buffer, the length of each array in it, and the plan's other fields.
PackedPlan = tuple[bytearray, list[int], tuple[Any, ...]]

_RECORDS = {"table_changes": BlockTableChanges, "block_copies": BlockCopies}
_ARRAYS = [one.name for one in fields(StepPlan) if one.type == Indices]
_OTHERS = [one.name for one in fields(StepPlan) if one.name not in (*_ARRAYS, *_RECORDS)]
_ARRAYS_IN_RECORDS = [f"{name}.{one.name}" for name in _RECORDS for one in fields(_RECORDS[name])]
_arrays_of, _others_of = attrgetter(*_ARRAYS, *_ARRAYS_IN_RECORDS), attrgetter(*_OTHERS)


def _pack(plan: StepPlan) -> PackedPlan:
    """Pickle takes microseconds for each array, so those that every plan has go as one buffer."""
    if plan.searches:  # Only rank 0 walks catalogues.
        plan = replace(plan, searches=[replace(one, items=None) for one in plan.searches])
    arrays = _arrays_of(plan)
    joined = np.concatenate(arrays, dtype=np.int64)
    return bytearray(joined.data), list(map(len, arrays)), _others_of(plan)


def _unpack(packed: PackedPlan) -> StepPlan:
    buffer, lengths, others = packed
    joined = np.frombuffer(buffer, np.int64)
    arrays = (joined[start:end] for start, end in pairwise(accumulate(lengths, initial=0)))
    values: dict[str, Any] = {name: next(arrays) for name in _ARRAYS}
    for name, record in _RECORDS.items():
        values[name] = record(**{one.name: next(arrays) for one in fields(record)})
    return StepPlan(**values, **dict(zip(_OTHERS, others, strict=True)))


class _RankCommand(Enum):
    SUBMIT = auto()
    SUBMIT_FORWARD = auto()
    # It always comes next, with the step's masks.
    FINISH = auto()
    LOAD_ADAPTER = auto()
    GRAPHS_OFF = auto()
    # Ends a `GRAPHS_OFF`, or else all of `follow`.
    RETURN = auto()


class DeviceExecutor:
    def __init__(self, started: Started) -> None:
        self.runner = started.runner
        self.capacity = started.capacity
        self.fallbacks = started.fallbacks
        self._weight_bytes = started.weight_bytes

    def summarize(self) -> EngineSummary:
        runner, capacity, limits = self.runner, self.capacity, self.capacity.limits
        blocks_of_one = limits.blocks_in_all_groups(limits.max_model_len)
        return EngineSummary(
            device=describe_device(runner.device, runner.ranks.shard.size),
            dtype=name_of(runner.kernels.dtype),
            weight_bytes=self._weight_bytes,
            max_model_len=limits.max_model_len,
            kv_tokens=capacity.num_whole_blocks * limits.block_size,
            full_length_requests=capacity.num_blocks // blocks_of_one,
            host_tier_bytes=int(np.dot(capacity.host_pages, capacity.page_bytes)),
        )

    def describe_pages(self) -> str:
        """Two engines of one model can use each other's pages if this is the same."""
        runner, layout = self.runner, self.runner.cache_layout
        computed_by = type(runner.model).__name__, runner.device.type, runner.kernels.dtype
        return repr((*computed_by, runner.ranks.shard.size, layout.format, layout.specs))

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> PendingStep:
        self._lead(_RankCommand.SUBMIT, plan)
        return self.runner.launch(plan)

    @torch.inference_mode()
    def submit_forward(self, plan: StepPlan) -> PendingForward:
        self._lead(_RankCommand.SUBMIT_FORWARD, plan)
        forward = self.runner.launch_forward(plan)

        @torch.inference_mode()
        def finish(masks: MaskPlan | None) -> PendingResult:
            self._lead(_RankCommand.FINISH, masks)
            return forward.finish(masks)

        return forward._replace(finish=finish)

    def load_adapter(self, slot: int, adapter: Adapter) -> Future[None]:
        self._lead(_RankCommand.LOAD_ADAPTER, (slot, adapter))
        return self.runner.load_adapter(slot, adapter)

    def load_catalogue(self, trie: Trie) -> None:
        self.runner.load_catalogue(trie)

    @contextmanager
    def graphs_off(self) -> Iterator[None]:
        self._lead(_RankCommand.GRAPHS_OFF)
        with self.runner.graphs_off():
            yield
        self.dismiss_followers()

    def dismiss_followers(self) -> None:
        self._lead(_RankCommand.RETURN)

    def _lead(self, call: _RankCommand, argument: Any = None) -> None:
        if isinstance(group := self.runner.ranks, GlooGroup):
            packed = _pack(argument) if isinstance(argument, StepPlan) else argument
            group.broadcast_object((call, packed))


class Follower:
    """Any other rank. On a GPU it only queues its work, and so runs ahead as far as rank 0 does."""

    def __init__(self, config: EngineConfig, vision: VisionSpec | None, group: GlooGroup) -> None:
        self.runner = start_runner(config, vision, group).runner
        self._group = group

    @torch.inference_mode()
    def follow(self) -> None:
        """Until rank 0 dismisses it."""
        while self._repeat(*self._group.receive_object()):
            pass

    def _repeat(self, call: _RankCommand, argument: Any) -> bool:
        match call:
            case _RankCommand.SUBMIT:
                self.runner.launch(_unpack(argument))
            case _RankCommand.SUBMIT_FORWARD:
                self.runner.launch_forward(_unpack(argument)).finish(
                    self._group.receive_object()[1]
                )
            case _RankCommand.LOAD_ADAPTER:
                self.runner.load_adapter(*argument)
            case _RankCommand.GRAPHS_OFF:
                with self.runner.graphs_off():
                    self.follow()
        return call is not _RankCommand.RETURN
