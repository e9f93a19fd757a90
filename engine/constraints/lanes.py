"""Threads for llguidance's work, shared fairly among requests."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

_Job = TypeVar("_Job")

# llguidance recurses along a grammar's rules, and a stack overflow ends the whole process. So a
# grammar is first tried in a process that may die, on the smaller of these stacks. An engine then
# makes the same calls with 16 times the room. Only the pages that are used take up memory.
TRIAL_STACK_BYTES = 8 * 2**20
ENGINE_STACK_BYTES = 16 * TRIAL_STACK_BYTES
# The size is one setting for the whole process, and lanes start threads from several threads.
_stack_size_lock = threading.Lock()


@contextlib.contextmanager
def stacks_of(size: int) -> Iterator[None]:
    """For the threads that are started in this block."""
    with _stack_size_lock:
        usual = threading.stack_size(size)
        try:
            yield
        finally:
            threading.stack_size(usual)


class Lane(Generic[_Job]):
    """Owners take turns, and each has at most one thread, however many jobs it has."""

    def __init__(
        self, threads: int, do: Callable[[_Job], None], on_idle: Callable[[], None]
    ) -> None:
        self._threads = ThreadPoolExecutor(threads)
        self._do = do
        self._on_idle = on_idle
        self._lock = threading.Lock()
        # An owner is here while it has jobs, or while a thread does its last one.
        self._jobs: dict[Hashable, deque[_Job]] = {}
        # The owners that have jobs and no thread.
        self._turns: deque[Hashable] = deque()

    def add(self, jobs: Iterable[tuple[Hashable, _Job]]) -> None:
        """Each with its owner."""
        with self._lock:
            for owner, job in jobs:
                if owner in self._jobs:
                    self._jobs[owner].append(job)
                else:
                    self._jobs[owner] = deque([job])
                    self._turns.append(owner)
        self.add_thread()

    def add_thread(self) -> None:
        """Put one more thread to work, if any owner waits for one."""
        if self._turns:
            with stacks_of(ENGINE_STACK_BYTES):
                self._threads.submit(self._work)

    def _work(self) -> None:
        served = None
        while True:
            with self._lock:
                if served is not None:
                    if self._jobs[served]:
                        self._turns.append(served)
                    else:
                        del self._jobs[served]
                if not self._turns:
                    break
                served = self._turns.popleft()
                job = self._jobs[served].popleft()
            self._do(job)
        self._on_idle()
