"""Decides where a request body is read: on the event loop, on a thread, or in a reader process.

Parsing, templates, tokenizers and grammar compilers all take a client's input. They can hold
Python's lock for seconds, take gigabytes, hang or crash. In a reader process, any of that costs one
request. An ordinary body is too small to do harm unless it has a grammar, so it is read in place.
A trip to a reader would halve the rate of such requests.
"""

import asyncio
import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, Self

import psutil

from deployments import own_imports
from deployments.api.reading.process import LENGTH, ReaderAnswer, WorkingOn, framed
from deployments.api.reading.tasks import ModelSetup, ReadResult, ReadTask, ReadTaskRunner
from preprocess.errors import RequestError, invalid

# Up to here, tokenizing takes about a millisecond.
_INLINE_BODY_BYTES = 4096
# Up to here, parsing takes a few. Tokenizing takes longer, but lets go of Python's lock.
_THREAD_BODY_BYTES = 2**17
# Larger bodies have a line of their own, so that ordinary long prompts do not wait behind them.
_LARGE_BODY_BYTES = 2**20
# A task that takes longer than this is slow, and must let the next in its line begin.
_QUICK_S = 1.0
# A reader's memory is watched from outside. Under a limit of the system's, libraries in Rust can
# hang when they are refused more.
_MEMORY_CHECK_PERIOD_S = 0.02
_RUN_TEMPLATE = (
    f"import runpy; runpy.run_path({own_imports.__file__!r})['claim'](); "
    "from deployments.api.reading.process import run_template; run_template()"
)


class _NeedsReader(Exception):
    pass


def _refuse_slow_work(field: str) -> NoReturn:
    raise _NeedsReader


class _Template:
    """The process that readers are forked from. It ends when its socket is closed."""

    def __init__(self, models: Sequence[ModelSetup], watched_thread: int | None) -> None:
        watched = [str(watched_thread)] if watched_thread else []
        self._requests, theirs = socket.socketpair()
        # Threads do not survive a fork, and the template must import what this process does.
        settings = {"TOKENIZERS_PARALLELISM": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
        # A pipe would keep this process waiting until the template had made its imports.
        with theirs, tempfile.TemporaryFile() as setups:
            setups.writelines(framed(models))
            setups.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _RUN_TEMPLATE, str(theirs.fileno()), *watched],
                stdin=setups,
                pass_fds=[theirs.fileno()],
                env=os.environ | settings,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._requests, [b"\0"], [theirs.fileno()])
        return ours

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()


class _ReaderHandle:
    """The calling side of one reader process."""

    def __init__(
        self, template: _Template, incoming: asyncio.StreamReader, outgoing: asyncio.StreamWriter
    ) -> None:
        self.template = template
        self._incoming, self._outgoing = incoming, outgoing
        self._process: psutil.Process | None = None
        self._bytes_at_rest = 0
        self.field: str | None = None
        self.outgrew_its_memory = False

    @classmethod
    async def start(cls, template: _Template) -> Self:
        streams = await asyncio.open_unix_connection(sock=template.fork(), limit=2**22)
        reader = cls(template, *streams)
        try:
            reader._process = psutil.Process(await reader._receive())
            reader._bytes_at_rest = reader._process.memory_info().rss
        except BaseException:
            reader.kill()
            raise
        return reader

    @property
    def is_alive(self) -> bool:
        return not self._incoming.at_eof()

    async def run(self, task: ReadTask, most_bytes: int) -> ReaderAnswer:
        self.field = None
        self._outgoing.writelines(framed(task))
        watch = asyncio.create_task(self._kill_past(most_bytes))
        try:
            while isinstance(message := await self._receive(), WorkingOn):
                self.field = message.field
        finally:
            watch.cancel()
        return message

    def kill(self) -> None:
        self._outgoing.transport.abort()
        if self._process is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()

    async def _kill_past(self, most_bytes: int) -> None:
        assert self._process is not None
        with contextlib.suppress(psutil.NoSuchProcess):
            while not self.outgrew_its_memory:
                await asyncio.sleep(_MEMORY_CHECK_PERIOD_S)
                growth = self._process.memory_info().rss - self._bytes_at_rest
                self.outgrew_its_memory = growth > most_bytes
            self.kill()

    async def _receive(self) -> Any:
        header = await self._incoming.readexactly(LENGTH.size)
        return pickle.loads(await self._incoming.readexactly(*LENGTH.unpack(header)))


class Readers:
    def __init__(self, models: Sequence[ModelSetup], watched_thread: int | None = None) -> None:
        """This process is killed if the thread with that native id freezes."""
        self._models, self._watched_thread = models, watched_thread
        self._in_place = ReadTaskRunner(models, _refuse_slow_work)
        self._threads = ThreadPoolExecutor(2)
        self._template: _Template | None = None
        self._starting = asyncio.Lock()
        # The last one used goes first, since its caches are the warmest.
        self._idle: list[_ReaderHandle] = []
        self._ordinary, self._large = asyncio.Semaphore(2), asyncio.Semaphore(1)
        self._slow = asyncio.Semaphore(2)

    async def start(self) -> None:
        """Starts the template, which loads meanwhile. Readers are forked only when needed."""
        async with self._starting:
            await self._living_template()

    async def reconfigure(self, models: Sequence[ModelSetup]) -> None:
        """A task that is being read keeps the limits that it began with."""
        self._in_place = await asyncio.to_thread(ReadTaskRunner, models, _refuse_slow_work)
        async with self._starting:
            self.close()
            self._models, self._template = models, None
        await self.start()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()
        if self._template is not None:
            self._template.close()

    async def run(self, task: ReadTask) -> ReadResult:
        with contextlib.suppress(_NeedsReader):
            if task.image_sizes:
                raise _NeedsReader  # Writing images into a prompt is slow work.
            if len(task.body) <= _INLINE_BODY_BYTES:
                return self._in_place.run(task)
            if len(task.body) <= _THREAD_BODY_BYTES:
                return await asyncio.wrap_future(self._threads.submit(self._in_place.run, task))
        async with self._large if len(task.body) > _LARGE_BODY_BYTES else self._ordinary:
            attempt = asyncio.create_task(self._run_in_reader(task))
            try:
                await asyncio.wait([attempt], timeout=_QUICK_S)
            except asyncio.CancelledError:
                attempt.cancel()
                raise
        if attempt.done():
            return attempt.result()
        # Few slow tasks run at once. One that finds no place gives up, and starts again later.
        if must_wait := self._slow.locked():
            attempt.cancel()
        async with self._slow:
            return await (self._run_in_reader(task) if must_wait else attempt)

    async def _take_reader(self) -> _ReaderHandle:
        while self._idle:
            if (reader := self._idle.pop()).is_alive:
                return reader
            reader.kill()
        async with self._starting:
            return await _ReaderHandle.start(await self._living_template())

    async def _living_template(self) -> _Template:
        if self._template is None or not self._template.is_alive:
            self._template = await asyncio.to_thread(_Template, self._models, self._watched_thread)
        return self._template

    async def _run_in_reader(self, task: ReadTask) -> ReadResult:
        config, reader, answer = self._models[0].config, await self._take_reader(), None
        try:
            async with asyncio.timeout(config.max_reading_s):
                answer = await reader.run(task, config.max_reading_bytes)
        except TimeoutError:
            problem = f"takes more than the limit of {config.max_reading_s:g} s to read"
            raise _refusal(reader.field, problem) from None
        except (EOFError, ConnectionError):
            problem = "nests too deeply, and the process that read it has crashed"
            if reader.outgrew_its_memory:
                limit = config.max_reading_bytes
                problem = f"takes more than the limit of {limit} bytes of memory to read"
            raise _refusal(reader.field, problem) from None
        finally:
            if answer is None or answer.is_last or reader.template is not self._template:
                reader.kill()
            else:
                self._idle.append(reader)
        if isinstance(answer.outcome, Exception):
            raise answer.outcome
        return answer.outcome


def _refusal(field: str | None, problem: str) -> RequestError:
    return invalid(field, problem) if field else RequestError(f"The request body {problem}.")
