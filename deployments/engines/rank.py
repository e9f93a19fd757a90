"""The process of one rank: what every rank does first, and the actor of those that follow rank 0.

An engine without tensor parallelism has only rank 0. Nothing here loads torch on import, since the
replica shares this module.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from deployments.config.replicas import RANK_TIMEOUT_S, EngineReplicaConfig
from deployments.garbage import collect_rarely, collection_paused
from deployments.kv.parcels import PageArray, write_pages
from deployments.log import log
from deployments.preload import LIBRARY_SETTINGS
from engine.container import usable_cores
from engine.messages import VisionSpec
from engine.scheduling.kv.pages import Pages

if TYPE_CHECKING:
    from engine.execution.executor import Follower
    from engine.sharding.ranks import Ranks

Started = TypeVar("Started")

_FEW_CORES = 4


class RankPlacement(NamedTuple):
    """What the replica tells each of its ranks."""

    # This becomes CUDA_VISIBLE_DEVICES, in rank order. NCCL is fastest if it sees them all.
    gpus: str | None
    meeting_file: Path | None


def reserved_gpus() -> str | None:
    """Lists the GPUs that Ray has given to this process."""
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def start_rank(
    config: EngineReplicaConfig,
    rank: int,
    placement: RankPlacement,
    start: "Callable[[Ranks], Started]",
) -> Started:
    """Load torch, meet the other ranks, and `start`."""
    os.environ.update(LIBRARY_SETTINGS | os.environ)
    if placement.gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = placement.gpus
    with collection_paused():
        import torch

        from engine.execution.startup.device import choose_device
        from engine.sharding.ranks import ALONE, join_group
        from engine.sharding.shard import Shard

    # Ray sets OMP_NUM_THREADS from the actor's own CPUs, which are none.
    torch.set_num_threads(_cpu_threads(config) if config.device == "cpu" else 1)
    if placement.meeting_file is None:
        return start(ALONE)
    shard = Shard(rank, config.tensor_parallel_size)
    group = join_group(shard, placement.meeting_file, choose_device(config))
    started = start(group)
    group.timeout = timedelta(seconds=RANK_TIMEOUT_S)
    return started


def _cpu_threads(config: EngineReplicaConfig) -> int:
    cores = usable_cores()
    # A machine that can afford it leaves two cores to the text work.
    usable = cores - 2 if cores > _FEW_CORES else cores
    ranks = config.most_engines * config.tensor_parallel_size
    return config.engine_threads or max(usable // ranks, 1)


class FollowerActor:
    """Its plans come through `torch.distributed`. Ray starts, checks and ends it, and carries
    the pages that leave or join its host memory.
    """

    _failure: BaseException | None = None

    async def gpus(self) -> str | None:
        return reserved_gpus()

    async def start(
        self,
        config: EngineReplicaConfig,
        vision: VisionSpec | None,
        rank: int,
        placement: RankPlacement,
    ) -> None:
        """Returns once it is ready for plans."""
        warm: Future[None] = Future()

        def start(group: Any) -> "Follower":
            with collection_paused():
                from engine.execution.executor import Follower
            return Follower(config, vision, group)

        def run() -> None:
            # Rank 0 logs the same progress and warnings.
            log.setLevel(logging.ERROR)
            try:
                follower = start_rank(config, rank, placement, start)
            except BaseException as error:
                warm.set_exception(error)
                return
            self._pages = follower.runner.host_pages.arrays
            warm.set_result(None)
            try:
                follower.follow()
            except BaseException as error:
                log.error("Rank %d has failed: %r", rank, error)
                self._failure = error

        threading.Thread(target=run, name="steps", daemon=True).start()
        await asyncio.wrap_future(warm)
        collect_rarely()

    async def read_pages(self, of_states: bool, pages: Pages) -> PageArray:
        return await asyncio.to_thread(self._pages[of_states].__getitem__, pages)

    async def write_pages(
        self, of_states: bool, pages: Pages, part: PageArray, rows: list[int]
    ) -> None:
        await asyncio.to_thread(write_pages, self._pages[of_states], pages, part, rows)

    async def check_health(self) -> None:
        if self._failure is not None:
            raise RuntimeError(f"a rank has failed: {self._failure!r}")
