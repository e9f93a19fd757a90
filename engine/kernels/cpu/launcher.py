"""Launches kernels, at once or into a recorded program that runs later in one call."""

import ctypes
import struct
import threading
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.cpu import threads
from engine.kernels.cpu.compiler.machine_code import load_function
from engine.kernels.cpu.compiler.target import Target
from engine.kernels.cpu.compiler.values import Value
from engine.kernels.cpu.threads import CpuTask, pointer_to

Argument = Tensor | int | float | None

# Fewer would take about as long as it takes to claim the task.
_ELEMENTS_PER_TASK = 4096


class Kernel(NamedTuple):
    """A function of a `CpuTask`, then of arguments, and then of constants as keywords.

    A tensor reaches it as a `Pointer` and a number as a `Value`. It is compiled once for each
    combination of dtypes and constants.
    """

    function: Callable[..., None]
    # It calls `task.begin_writing` itself, and until then may be run by two threads at once.
    restartable: bool = False


class Grid(NamedTuple):
    """How a launch is cut into tasks: its rows into groups, and each group into columns."""

    rows: int
    rows_per_task: int = 1
    columns: int = 1

    @classmethod
    def by_rows(cls, rows: int, width: int) -> "Grid":
        """The grid for light work on rows of this width."""
        return cls(rows, max(_ELEMENTS_PER_TASK // width, 1))


class Launches:
    """Launches in order, which one native call runs. A run may give them fewer rows, never more."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self.words = array("q")
        self.grids: list[Grid] = []
        self._tasks_by_rows: dict[int, tuple[int, int]] = {}
        # All that they point to, since a displaced thread may read it after the run is over.
        self.kept: list[object] = []

    def add(self, kernel: Kernel, grid: Grid, words: list[int]) -> None:
        self.kernels.append(kernel)
        self.grids.append(grid)
        self.words.extend(words + [0] * (threads.LAUNCH_WORDS - len(words)))

    def count_tasks(self, rows: int) -> tuple[int, int]:
        """Those of all launches, and those of the one that has the most."""
        if rows not in self._tasks_by_rows:
            each = [-(-min(most, rows) // size) * columns for most, size, columns in self.grids]
            self._tasks_by_rows[rows] = sum(each), max(each, default=0)
        return self._tasks_by_rows[rows]


class Program:
    """A record of launches, and of the Python code between them."""

    def __init__(self) -> None:
        self.parts = [Launches()]
        # One follows each part but the last. It is a function, and what that is given.
        self.calls: list[tuple[Callable[[Tensor], None], Tensor]] = []
        self._buffers: dict[int, Tensor] = {}
        self._free_buffers: dict[int, list[Tensor]] = defaultdict(list)
        self._kept = self.parts[0].kept
        self._kept.append(self._buffers)

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for part in self.parts for kernel in part.kernels]

    def keep(self, arguments: tuple[Argument, ...]) -> None:
        self._kept += [
            one
            for one in arguments
            if isinstance(one, Tensor) and one.untyped_storage().data_ptr() not in self._buffers
        ]

    def add_call(self, function: Callable[[Tensor], None], x: Tensor) -> None:
        # Keeping `x` itself would stop every later launch from reusing its memory.
        memory = self._buffers[x.data_ptr()].view(x.dtype).view(x.shape)
        self.calls.append((function, memory))
        self.parts.append(Launches())
        self.parts[-1].kept = self._kept

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Once nothing refers to it, a later launch reuses its memory, which is then in cache."""
        size = rows * width * dtype.itemsize
        free = self._free_buffers[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self._buffers[buffer.data_ptr()] = buffer
        # Every view of the tensor keeps this array alive.
        loan = (ctypes.c_uint8 * size).from_address(buffer.data_ptr())
        weakref.finalize(loan, free.append, buffer)
        return torch.frombuffer(loan, dtype=dtype).view(rows, width)


class Launcher:
    """One thread calls it. That thread works too, beside `num_threads` - 1 helpers."""

    def __init__(self, target: Target, num_threads: int) -> None:
        self.target = target
        self._num_threads = num_threads
        self._recording: Program | None = None
        # ctypes lets go of Python's lock during the call.
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * threads.WORK_ARGUMENTS)
        self._work = signature(load_function("work", threads.WORK_ARGUMENTS, threads.work, target))
        self._for_helpers: SimpleQueue[_Share | None] = SimpleQueue()
        for _ in range(num_threads - 1):
            arguments = self._work, self._for_helpers
            threading.Thread(target=_help, args=arguments, name="kernels", daemon=True).start()
            weakref.finalize(self, self._for_helpers.put, None)

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Memory for a kernel's output."""
        if self._recording:
            return self._recording.empty(rows, width, dtype)
        return torch.empty(rows, width, dtype=dtype)

    def launch(self, kernel: Kernel, grid: Grid, *arguments: Argument, **constants: Any) -> None:
        kinds: Any = tuple(one.dtype if isinstance(one, Tensor) else type(one) for one in arguments)
        address = _compiled(kernel, kinds, tuple(constants.items()), self.target)
        words = [address, grid.rows_per_task, grid.columns, grid.rows, *map(_as_word, arguments)]
        if self._recording:
            self._recording.parts[-1].add(kernel, grid, words)
            self._recording.keep(arguments)
        else:
            launches = Launches()
            launches.add(kernel, grid, words)
            launches.kept.append(arguments)
            self.run_launches(launches, grid.rows)

    def call(self, function: Callable[[Tensor], None], x: Tensor) -> None:
        """Like a launch, but of Python code. It gets the rows in use of a tensor from `empty`."""
        if self._recording:
            self._recording.add_call(function, x)
        else:
            function(x)

    @contextmanager
    def recording(self) -> Iterator[Program]:
        """Launches and calls inside it do not run, and nothing else is recorded."""
        self._recording = Program()
        try:
            yield self._recording
        finally:
            self._recording = None

    def run(self, program: Program, rows: int) -> None:
        for launches, (function, x) in zip(program.parts, program.calls, strict=False):
            self.run_launches(launches, rows)
            function(x[:rows])
        self.run_launches(program.parts[-1], rows)

    def run_launches(self, launches: Launches, rows: int) -> None:
        total, most = launches.count_tasks(rows)
        # These are new for each run, so that a helper that comes too late finds its run finished.
        states, done = array("b", bytes(total)), array("q", bytes(8 * len(launches.kernels)))
        addresses = states.buffer_info()[0], done.buffer_info()[0]
        shared = launches.words.buffer_info()[0], len(done), *addresses, rows
        count = min(self._num_threads, most)
        for thread in range(1, count):
            self._for_helpers.put(_Share((*shared, thread, count), (launches, states, done)))
        if count:
            self._work(*shared, 0, count)


class _Share(NamedTuple):
    """A helper's arguments for `threads.work`, and the memory that they point to."""

    arguments: tuple[int, ...]
    kept: object


def _help(work: Callable[..., int], shares: "SimpleQueue[_Share | None]") -> None:
    while share := shares.get():
        work(*share.arguments)
        del share  # It may have a step's logits.


def write_task(
    kernel: Kernel, kinds: tuple[Any, ...], constants: dict[str, Any], task_arguments: list[Value]
) -> None:
    """The body of a compiled kernel: it reads its launch's words, and does one task."""
    launch, first_row, end_row, column, state = task_arguments
    task = CpuTask(
        first_row=first_row, end_row=end_row, column=column, state=pointer_to(state, torch.int8)
    )
    if not kernel.restartable:
        task.begin_writing()
    words = pointer_to(launch, torch.int64) + threads.FIRST_ARGUMENT
    arguments = [_from_word(words[index], kind) for index, kind in enumerate(kinds)]
    kernel.function(task, *arguments, **constants)


@cache
def _compiled(
    kernel: Kernel,
    kinds: tuple[Any, ...],
    constants: tuple[tuple[str, Hashable], ...],
    target: Target,
) -> int:
    source = Path(kernel.function.__code__.co_filename).read_bytes()
    identity = source, kernel.function.__qualname__, kernel.restartable, kinds, constants
    body = partial(write_task, kernel, kinds, dict(constants))
    return load_function(identity, threads.TASK_ARGUMENTS, body, target)


def _as_word(argument: Argument) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return argument or 0


def _from_word(word: Value, kind: Any) -> Any:
    if isinstance(kind, torch.dtype):
        return pointer_to(word, kind)
    return {float: word.from_bits(), int: word, type(None): None}[kind]
