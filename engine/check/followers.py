"""The other ranks of a check, as plain child processes."""

import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path

import torch

from engine.check.report import Report
from engine.config import EngineConfig, StartupError
from engine.execution.executor import Follower
from engine.kernels.reference.verification import Verdict
from engine.messages import VisionSpec
from engine.sharding.ranks import ALONE, Ranks, join_group
from engine.sharding.shard import Shard


@contextmanager
def with_followers(
    config: EngineConfig, vision: VisionSpec | None, report: Report
) -> Iterator[Ranks]:
    """Gives rank 0. They end with the block, and the process ends if one of them fails."""
    if (size := config.tensor_parallel_size) == 1:
        yield ALONE
        return
    if config.device == "cuda" and size > (found := torch.cuda.device_count()):
        raise StartupError(f"tensor_parallel_size needs {size} GPUs; {found} found")
    torch.set_num_threads(threads := max(torch.get_num_threads() // size, 1))
    with tempfile.TemporaryDirectory() as folder:
        meeting_file, is_over = Path(folder) / "ranks", threading.Event()
        followers = [
            multiprocessing.get_context("spawn").Process(
                target=_follow, args=(config, vision, Shard(rank, size), meeting_file, threads)
            )
            for rank in range(1, size)
        ]

        def end_followers() -> None:
            is_over.set()
            for follower in followers:
                follower.kill()

        def watch() -> None:
            wait([follower.sentinel for follower in followers])
            if not is_over.is_set():
                end_followers()
                report.add("ranks", Verdict(False, "one of them has ended"))
                report.finish()
                os._exit(1)  # The main thread may be in a collective that never ends.

        for follower in followers:
            follower.start()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield join_group(Shard(0, size), meeting_file, torch.device(config.device))
        finally:
            end_followers()


def _follow(
    config: EngineConfig, vision: VisionSpec | None, shard: Shard, meeting_file: Path, threads: int
) -> None:
    torch.set_num_threads(threads)
    try:
        group = join_group(shard, meeting_file, torch.device(config.device))
        Follower(config, vision, group).follow()
    except StartupError as error:
        sys.exit(f"rank {shard.rank}: {error}")
