"""The `Engine` deployment, and the actor that runs the step loop for each of its replicas."""

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import ray

from deployments.config import Config
from deployments.transport.endpoint import Endpoint
from deployments.transport.host import ActorHost
from engine.messages import Abort, Generate, TokenBatch

if TYPE_CHECKING:
    from engine import core

_log = logging.getLogger("rayloom")

_Command = Callable[[], dict[int, TokenBatch]]


class Engine(ActorHost):
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        await self._launch(EngineActor, config, os.environ.get("CUDA_VISIBLE_DEVICES"))


class EngineActor(Endpoint[TokenBatch]):
    """The engine lives on a thread of its own, so calls are answered during a step."""

    _engine: "core.Engine"

    def __init__(self, address: int, config: Config, replica_gpus: str | None) -> None:
        super().__init__()
        self._config = config
        self._commands: SimpleQueue[list[_Command]] = SimpleQueue()
        self._failure: BaseException | None = None
        self._step_began: float | None = None
        self._stored_batches = self._inline_batches = 0
        if replica_gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = replica_gpus

    async def start(self) -> None:
        warm: Future[None] = Future()
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._run, args=(loop, warm), name="steps", daemon=True).start()
        await asyncio.wrap_future(warm)
        await super().start()

    async def check_health(self) -> None:
        await super().check_health()
        if self._failure is not None:
            raise RuntimeError(f"the engine has failed: {self._failure!r}")
        began, limit = self._step_began, self._config.engine_step_timeout_s
        if began is not None and time.monotonic() - began > limit:
            raise TimeoutError(f"a step has run for more than {limit} s")

    async def deliver(self, messages: list[Generate | Abort]) -> None:
        self._commands.put([partial(self._engine.receive, message) for message in messages])

    async def fetch(self, receiver: int) -> "TokenBatch | ray.ObjectRef | None":
        if not (batches := await self._take(receiver)):
            return None
        batch = TokenBatch.concatenate(batches)
        if batch.nbytes < self._config.inline_batch_bytes:
            self._inline_batches += 1
            return batch
        self._stored_batches += 1
        return ray.put(batch)

    async def stats(self) -> dict[str, Any]:
        if not hasattr(self, "_engine"):
            return await super().stats()
        batches = {"stored_batches": self._stored_batches, "inline_batches": self._inline_batches}
        return await super().stats() | self._engine.stats() | batches

    def _forget(self, receiver: int) -> None:
        self._commands.put([partial(self._engine.abort_destination, receiver)])

    def _post(self, batches: dict[int, TokenBatch]) -> None:
        for destination, batch in batches.items():
            self._mailboxes[destination].put(batch)

    def _run(self, loop: asyncio.AbstractEventLoop, warm: Future[None]) -> None:
        try:
            self._engine = engine = _start_engine(self._config)
        except BaseException as error:
            warm.set_exception(error)
            return
        warm.set_result(None)
        try:
            while True:
                commands = self._commands.get() if engine.idle else []
                for _ in range(self._commands.qsize()):
                    commands += self._commands.get()
                self._step_began = time.monotonic()
                for command in (*commands, engine.step):
                    if batches := command():
                        loop.call_soon_threadsafe(self._post, batches)
                self._step_began = None
        except BaseException as error:
            _log.exception("The engine has failed")
            self._failure = error


def _start_engine(config: Config) -> "core.Engine":
    # Imported here, so that the replica, which shares this module, never loads torch.
    import torch

    from engine import core

    # Ray sets OMP_NUM_THREADS from the actor's own CPUs, which are none.
    torch.set_num_threads(_cpu_threads(config) if config.device == "cpu" else 1)
    return core.Engine.start(config)


def _cpu_threads(config: Config) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Every thread waits for the slowest, so a larger machine leaves room for the text work.
    usable = cores - 2 if cores > 4 else cores
    return config.engine_threads or max(usable // config.engine_replicas, 1)
