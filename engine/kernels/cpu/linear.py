"""Matrix products, on weights that are packed once in the order in which they are read.

The packed weight is [panels, depth steps, panel width, depth per step]. A panel is the columns of
the narrowest register block. One depth step is two adjacent bfloat16 values, or else one value.
"""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.compiler.control import loop, spans, when
from engine.kernels.cpu.compiler.functions import dot_pairs, maximum, minimum, split_pairs, vector
from engine.kernels.cpu.compiler.memory import CACHE_LINE_BYTES, Pointer, forget_loads
from engine.kernels.cpu.compiler.target import Target
from engine.kernels.cpu.compiler.values import Value, Variable, target
from engine.kernels.cpu.launcher import Grid, Kernel, Launcher
from engine.kernels.cpu.register_blocks import BLOCK_ROWS, accumulate, block_vectors, row_blocks
from engine.kernels.cpu.threads import Task

_TASK_ROWS, _TASK_COLUMNS = 16 * BLOCK_ROWS, 64
_LINES_AHEAD = 12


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
    lanes = target().lanes
    products = Pointer.on_stack(_TASK_ROWS * _TASK_COLUMNS)
    rows, first_column = task.end_row - task.first_row, task.column * _TASK_COLUMNS
    weights = _TaskWeights(weight + first_column * depth, depth, rows)
    for row, height in row_blocks(0, rows):
        inputs = [x + (task.first_row + row + offset) * depth for offset in range(height)]
        vectors = block_vectors(target(), height, _TASK_COLUMNS // lanes)
        for column in loop(0, _TASK_COLUMNS, vectors * lanes):
            for offset, sums in enumerate(weights.multiply(inputs, column, vectors)):
                for index, total in enumerate(sums):
                    products[(row + offset) * _TASK_COLUMNS + column + index * lanes] = total

    task.begin_writing()
    columns = minimum(width - first_column, _TASK_COLUMNS)
    for row in loop(0, rows):
        sources = products + row * _TASK_COLUMNS
        targets = output + (task.first_row + row) * width + first_column
        biases = bias + first_column if bias else None
        with when(columns == _TASK_COLUMNS):
            for span in spans(_TASK_COLUMNS):
                targets[span] = sources[span] + biases[span] if biases else sources[span]
        with when(columns < _TASK_COLUMNS):
            for at in loop(0, columns):
                targets[at] = sources[at] + biases[at] if biases else sources[at]


class _TaskWeights:
    """The packed weights of one task's columns."""

    def __init__(self, weights: Pointer, depth: Value, rows: Value) -> None:
        self._in_pairs = weights.dtype == torch.bfloat16
        self._weights = weights.view(torch.int32) if self._in_pairs else weights
        self._steps = depth // 2 if self._in_pairs else depth
        # The next task's weights follow these. Each pass over these fetches a share of them, so
        # that memory is read while the arithmetic goes on.
        self._fetched = Variable(self._steps * _TASK_COLUMNS)
        self._passes = maximum(rows // BLOCK_ROWS, 1)

    def multiply(self, inputs: list[Pointer], column: Value, vectors: int) -> list[list[Variable]]:
        lanes, panel_width = target().lanes, _panel_width(target())
        sums = [[Variable(vector(0.0)) for _ in range(vectors)] for _ in inputs]
        starts = [
            self._weights + (column + at - at % panel_width) * self._steps + at % panel_width
            for at in range(0, vectors * lanes, lanes)
        ]
        line = CACHE_LINE_BYTES // self._weights.dtype.itemsize
        share = (self._passes + (vectors * lanes - 1)) // self._passes
        for step in loop(0, self._steps):
            if len(inputs) == BLOCK_ROWS:
                for at in range(0, vectors * lanes, line):
                    self._weights.prefetch(self._fetched + at)
                self._fetched += share
            else:
                # A low block is bound by memory, and needs its own weights sooner.
                for start in starts[:: max(line // lanes, 1)]:
                    start.prefetch(step * panel_width + _LINES_AHEAD * line)
            self._add_step(sums, inputs, step, [one + step * panel_width for one in starts])
        return sums

    def _add_step(
        self, sums: list[list[Variable]], inputs: list[Pointer], step: Value, weights: list[Pointer]
    ) -> None:
        if self._in_pairs and inputs[0].dtype == torch.bfloat16:
            for row, x in zip(sums, inputs, strict=True):
                pair = x.view(torch.int32)[step]
                for total, pairs in zip(row, weights, strict=True):
                    total.set(dot_pairs(pair, pairs.vector(0), total))
        elif self._in_pairs:
            for half in (0, 1):
                # Or LLVM keeps the pairs for the second half, in registers that the sums need.
                forget_loads()
                widened = [split_pairs(pairs.vector(0), half) for pairs in weights]
                accumulate(sums, [x[2 * step + half] for x in inputs], widened)
        else:
            accumulate(sums, [x[step] for x in inputs], [one.vector(0) for one in weights])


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
