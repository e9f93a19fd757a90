"""A reader: a process that does one `ReadTask` at a time, and that may crash or be killed.

An ingress replica starts this module once, as the template. The template loads the tokenizer, and
then forks a reader for each socket that it is sent. So a new reader is ready in milliseconds. The
replica cannot fork them itself, because it has Ray's threads.

Being outside the replica and always there, the template also ends a replica that has frozen.
"""

import contextlib
import gc
import math
import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import threading
import traceback
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import psutil

from deployments.api.reading.tasks import (
    ModelSetup,
    PreparedJob,
    ReadResult,
    ReadTask,
    ReadTaskRunner,
)
from deployments.garbage import collection_paused
from deployments.liveness import ThreadWatch
from deployments.log import log
from engine.constraints.lanes import TRIAL_STACK_BYTES, stacks_of
from engine.constraints.matchers import Compiler
from preprocess.errors import RequestError
from preprocess.job import Job

# Each message is a pickle, behind its length.
LENGTH = struct.Struct("<Q")
# A reader that has grown by more than this ends after its task, which gives the memory back.
_MOST_GROWTH_BYTES = 2**27
_FROZEN_S, _WATCH_PERIOD_S = 20.0, 2.0


class WorkingOn(NamedTuple):
    """Names the field to blame, should the reader not survive what it does next."""

    field: str


class ReaderAnswer(NamedTuple):
    outcome: ReadResult | Exception
    is_last: bool


def framed(message: object) -> list[bytes]:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return [LENGTH.pack(len(data)), data]


class _Reader:
    def __init__(self, models: Sequence[ModelSetup]) -> None:
        self._config = models[0].config
        self._runner = ReadTaskRunner(models, lambda field: self._send(WorkingOn(field)))
        self._compilers: dict[int, Compiler] = {}
        for number, model in enumerate(models):
            has_chats = not model.card.embedding or model.card.chat_template
            if has_chats and not model.config.special_tokens_in_messages:
                model.encoder.special_text.warm_up()
            if model.card.embedding:
                continue
            self._compilers[number] = Compiler(pickle.loads(zlib.decompress(model.packed_tokens)))

    def serve(self, connection: socket.socket) -> None:
        self._connection, process = connection, psutil.Process()
        at_rest = process.memory_info()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self._send(process.pid)
        incoming, is_last = connection.makefile("rb"), False
        while not is_last and (task := _receive(incoming)):
            # The ingress replica enforces the time limit. This is for when it has died meanwhile.
            signal.alarm(math.ceil(self._config.max_reading_s) + 5)
            with collection_paused():
                outcome = self._outcome(task)
            del task
            is_last = process.memory_info().rss > at_rest.rss + _MOST_GROWTH_BYTES
            self._send(ReaderAnswer(outcome, is_last))
            signal.alarm(0)

    def _outcome(self, task: ReadTask) -> ReadResult | Exception:
        try:
            result = self._runner.run(task)
            if isinstance(made := result.outcome, PreparedJob) and isinstance(made.job, Job):
                _try_grammar(made.job, self._compilers[result.model])
        except RequestError as error:
            return error
        except Exception:
            # A mistake of ours goes as text, since a pickle would lose its traceback.
            return RuntimeError(f"a reader has failed:\n{traceback.format_exc()}")
        return result

    def _send(self, message: object) -> None:
        for part in framed(message):
            self._connection.sendall(part)


def _try_grammar(job: Job, compiler: Compiler) -> None:
    """Do what an engine will do, so that a grammar that would crash one crashes this."""
    sampling = job.prompts[0].sampling
    if sampling.constraint and sampling.constraint.grammar:
        for matcher in compiler.matchers(sampling):
            matcher.mask()


def _receive(file: BinaryIO) -> Any:
    """Gives None once the other end has closed."""
    header = file.read(LENGTH.size)
    return pickle.loads(file.read(*LENGTH.unpack(header))) if header else None


def run_template() -> None:
    """Standard input has each `ModelSetup`. The arguments are the socket for sockets and, in a
    replica, the thread of its event loop.
    """
    requests = socket.socket(fileno=int(sys.argv[1]))
    with collection_paused():
        reader = _Reader(_receive(sys.stdin.buffer))
        gc.freeze()
    # Nobody waits for a reader, so this keeps them from becoming zombies.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    watch = ThreadWatch(int(sys.argv[2])) if sys.argv[2:] else None
    while descriptors := _next_descriptors(requests, watch):
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                requests.close()
                _run_reader(reader, connection)


def _next_descriptors(requests: socket.socket, watch: ThreadWatch | None) -> list[int]:
    replica = os.getppid()
    while watch and not select.select([requests], [], [], _WATCH_PERIOD_S)[0]:
        if watch.still_for_s() > _FROZEN_S and os.getppid() == replica:
            log.error("Ending an ingress replica, as it has been frozen for %g s.", _FROZEN_S)
            os.kill(replica, signal.SIGKILL)
            return []
    return socket.recv_fds(requests, 1, 1)[1]


def _run_reader(reader: _Reader, connection: socket.socket) -> None:
    def serve() -> None:
        with contextlib.suppress(ConnectionError):
            reader.serve(connection)

    try:
        # It runs on a thread, since the main one's stack has whatever size the machine says.
        with stacks_of(TRIAL_STACK_BYTES):
            (thread := threading.Thread(target=serve)).start()
        thread.join()
    finally:
        os._exit(0)
