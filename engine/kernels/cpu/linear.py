"""Matrix products, on weights that are packed once in the order in which they are read.

The packed weight is [panels, depth steps, panel width, depth per step]. A panel is the columns of
the narrowest register block. One depth step is two adjacent bfloat16 values, or else one value.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.compiler.control import loop, spans, when
from engine.kernels.cpu.compiler.functions import dot_pairs, minimum, split_pairs, vector
from engine.kernels.cpu.compiler.memory import CACHE_LINE_BYTES, Pointer, forget_loads
from engine.kernels.cpu.compiler.target import Target
from engine.kernels.cpu.compiler.values import Operand, Value, Variable, target
from engine.kernels.cpu.launcher import Grid, Kernel, Launcher
from engine.kernels.cpu.register_blocks import BLOCK_ROWS, accumulate, block_vectors
from engine.kernels.cpu.threads import Task

_TASK_ROWS, _TASK_COLUMNS = 16 * BLOCK_ROWS, 64
_LINES_AHEAD = 12
# Weights in a slab. As float32 they fill half of the smallest first-level cache.
_SLAB_WEIGHTS = 4096
# From this many rows on, widening a slab once for all blocks costs less than in each block.
_WIDEN_ONCE_ROWS = 4 * BLOCK_ROWS

Sums = list[list[Variable]]


def _panel_width(target: Target) -> int:
    return target.lanes * block_vectors(target, BLOCK_ROWS, _TASK_COLUMNS // target.lanes)


def _multiply(
    task: Task,
    x: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    output: Pointer,
    depth: Value,
    width: Value,
) -> None:
    rows, first_column = task.end_row - task.first_row, task.column * _TASK_COLUMNS
    product = _Product(x + task.first_row * depth, weight + first_column * depth, depth)
    left_over = rows % BLOCK_ROWS
    with when(rows >= BLOCK_ROWS):
        product.compute_whole_blocks(rows - left_over)
    for height in range(1, BLOCK_ROWS):
        with when(left_over == height):
            product.compute_low_block(rows - height, height)

    task.begin_writing()
    columns = minimum(width - first_column, _TASK_COLUMNS)
    for row in loop(0, rows):
        sources = product.results + row * _TASK_COLUMNS
        targets = output + (task.first_row + row) * width + first_column
        biases = bias + first_column if bias else None
        with when(columns == _TASK_COLUMNS):
            for span in spans(_TASK_COLUMNS):
                targets[span] = sources[span] + biases[span] if biases else sources[span]
        with when(columns < _TASK_COLUMNS):
            for at in loop(0, columns):
                targets[at] = sources[at] + biases[at] if biases else sources[at]


class _Product:
    """One task's rows times its columns."""

    def __init__(self, x: Pointer, weights: Pointer, depth: Value) -> None:
        self.results = Pointer.on_stack(_TASK_ROWS * _TASK_COLUMNS)
        self._x, self._depth = x, depth
        self._per_step = 2 if weights.dtype == torch.bfloat16 else 1
        self._weights = weights.view(torch.int32) if self._per_step == 2 else weights
        self._steps = depth // self._per_step
        self._uses_dot = x.dtype == weights.dtype == torch.bfloat16
        self._widens = weights.dtype != torch.float32 and not self._uses_dot
        self._panel_width = _panel_width(target())
        self._line = CACHE_LINE_BYTES // self._weights.dtype.itemsize

    def compute_whole_blocks(self, rows: Value) -> None:
        if not self._widens:
            self._compute_by_slabs(rows, widened_once=False)
            return
        with when(rows < _WIDEN_ONCE_ROWS):
            self._compute_by_slabs(rows, widened_once=False)
        with when(rows >= _WIDEN_ONCE_ROWS):
            self._compute_by_slabs(rows, widened_once=True)

    def compute_low_block(self, row: Value, height: int) -> None:
        """It is bound by memory, so it is as wide as it can be and fetches its own weights."""
        lanes = target().lanes
        vectors = block_vectors(target(), height, _TASK_COLUMNS // lanes)
        self._clear(row, row + height)
        for column in loop(0, _TASK_COLUMNS, vectors * lanes):
            with self._block(row, height, column, vectors) as sums:
                for step in loop(0, self._steps):
                    for at in range(0, vectors * lanes, max(self._line, lanes)):
                        self._packed(step, column, at).prefetch(_LINES_AHEAD * self._line)
                    self._add_packed(sums, row, step, column)

    def _compute_by_slabs(self, rows: Value, *, widened_once: bool) -> None:
        """Whole blocks are bound by arithmetic, so all use one slab while it is in the cache.

        A slab is some steps of one panel.
        """
        slab_steps = _SLAB_WEIGHTS // (self._panel_width * self._per_step)
        vectors, blocks = self._panel_width // target().lanes, rows // BLOCK_ROWS
        # The next task's weights follow these. Each block fetches a share of them, so that memory
        # is read while the arithmetic goes on.
        fetched = Variable(self._steps * _TASK_COLUMNS)
        share = (self._panel_width + blocks - 1) // blocks
        self._clear(0, rows)
        for first in loop(0, self._steps, slab_steps):
            end = minimum(first + slab_steps, self._steps)
            for column in loop(0, _TASK_COLUMNS, self._panel_width):
                slab = self._widen_slab(first, end, column) if widened_once else None
                for row in loop(0, rows, BLOCK_ROWS):
                    with self._block(row, BLOCK_ROWS, column, vectors) as sums:
                        for step in loop(first, end):
                            for at in range(0, self._panel_width, self._line):
                                self._weights.prefetch(fetched + at)
                            fetched += share
                            if slab:
                                self._add_from_slab(sums, row, step, slab)
                            else:
                                self._add_packed(sums, row, step, column)

    def _clear(self, first_row: Operand, end_row: Value) -> None:
        for at in loop(first_row * _TASK_COLUMNS, end_row * _TASK_COLUMNS, target().lanes):
            self.results[at] = vector(0.0)

    @contextmanager
    def _block(self, row: Value, height: int, column: Value, vectors: int) -> Iterator[Sums]:
        """Holds some of the results in registers."""
        offsets = range(0, vectors * target().lanes, target().lanes)
        starts = [self.results + (row + index) * _TASK_COLUMNS + column for index in range(height)]
        sums = [[Variable(start.vector(at)) for at in offsets] for start in starts]
        yield sums
        for start, row_sums in zip(starts, sums, strict=True):
            for at, total in zip(offsets, row_sums, strict=True):
                start[at] = total

    def _packed(self, step: Value, column: Value, offset: int) -> Pointer:
        """The weights at an offset from a column that starts a panel."""
        in_panel = offset % self._panel_width
        panel = self._weights + (column + (offset - in_panel)) * self._steps
        return panel + step * self._panel_width + in_panel

    def _inputs(self, row: Value, height: int, step: Value) -> list[Pointer]:
        rows = [self._x + (row + index) * self._depth for index in range(height)]
        return [one + step * self._per_step for one in rows]

    def _widened(self, step: Value, half: int, column: Value, vectors: int) -> list[Value]:
        offsets = range(0, vectors * target().lanes, target().lanes)
        stored = [self._packed(step, column, at).vector(0) for at in offsets]
        return [split_pairs(pairs, half) for pairs in stored] if self._per_step == 2 else stored

    def _widen_slab(self, first: Value, end: Value, column: Value) -> Pointer:
        """Returns where step 0 would be, so that the slab is indexed by depth like the inputs."""
        lanes, width = target().lanes, self._panel_width
        slab = Pointer.on_stack(_SLAB_WEIGHTS) + first * (-self._per_step * width)
        for step in loop(first, end):
            for half in range(self._per_step):
                for index, values in enumerate(self._widened(step, half, column, width // lanes)):
                    slab[(step * self._per_step + half) * width + index * lanes] = values
        return slab

    def _add_from_slab(self, sums: Sums, row: Value, step: Value, slab: Pointer) -> None:
        inputs, width = self._inputs(row, len(sums), step), self._panel_width
        for half in range(self._per_step):
            start = slab + (step * self._per_step + half) * width
            weights = [start.vector(at) for at in range(0, width, target().lanes)]
            accumulate(sums, [x[half] for x in inputs], weights)

    def _add_packed(self, sums: Sums, row: Value, step: Value, column: Value) -> None:
        inputs, vectors = self._inputs(row, len(sums), step), len(sums[0])
        if self._uses_dot:
            for row_sums, x in zip(sums, inputs, strict=True):
                pair = x.view(torch.int32)[0]
                for index, total in enumerate(row_sums):
                    pairs = self._packed(step, column, index * target().lanes).vector(0)
                    total.set(dot_pairs(pair, pairs, total))
            return
        for half in range(self._per_step):
            # Or LLVM keeps the pairs for the second half, in registers that the sums need.
            forget_loads()
            accumulate(sums, [x[half] for x in inputs], self._widened(step, half, column, vectors))


MULTIPLY = Kernel(_multiply, restartable=True)


class PackedMatrix:
    def __init__(
        self, launcher: Launcher, weight: Tensor, bias: Tensor | None, input_dtype: torch.dtype
    ) -> None:
        """`input_dtype` is what the other kernels give it. Sums and results are float32."""
        self._launcher = launcher
        self._width, self._depth = weight.shape
        if weight.dtype == torch.bfloat16 and self._depth % 2:
            weight = weight.float()  # Its values do not pair up.
        self._input_dtype = input_dtype
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self._packed = _pack(weight, _panel_width(launcher.target))

    def multiply(self, x: Tensor) -> Tensor:
        output = self._launcher.empty(len(x), self._width, torch.float32)
        grid = Grid(len(x), _TASK_ROWS, -(-self._width // _TASK_COLUMNS))
        tensors = x.to(self._input_dtype).contiguous(), self._packed, self._bias, output
        self._launcher.launch(MULTIPLY, grid, *tensors, self._depth, self._width)
        return output

    def rows(self, indices: Tensor) -> Tensor:
        panel_width = self._packed.shape[2]
        return self._packed[indices // panel_width, :, indices % panel_width].flatten(1).float()


def _pack(weight: Tensor, panel_width: int) -> Tensor:
    if padding := -len(weight) % _TASK_COLUMNS:
        weight = functional.pad(weight, (0, 0, 0, padding))
    steps = weight.contiguous().view(torch.int32) if weight.dtype == torch.bfloat16 else weight
    panels = steps.unflatten(0, (-1, panel_width)).transpose(1, 2)
    return panels.contiguous().unsqueeze(3).view(weight.dtype)
