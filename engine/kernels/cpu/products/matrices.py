"""The CPU's `Matrix` and `Experts`, and the one kernel of all their products, by floats or codes.

For experts, a task takes an extent, which is up to TASK_ROWS adjacent pairs of one expert. The
routing lists them, one to a word, so that a displaced thread never reads half of a newer one.
"""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.cpu.compiler.memory import CACHE_LINE_BYTES, Pointer
from engine.kernels.cpu.compiler.values import Operand, Value, Variable, loop, spans, target, when
from engine.kernels.cpu.launcher import Grid, Kernel, Launcher
from engine.kernels.cpu.products.blocks import TASK_ROWS, panel_width, strip_width
from engine.kernels.cpu.products.codes import (
    SLAB_WEIGHTS,
    CodeProduct,
    GroupScales,
    codes_per_step,
    piece_size,
)
from engine.kernels.cpu.products.endings import Argmax, Ending, Gate, Store, Strips
from engine.kernels.cpu.products.floats import FloatProduct
from engine.kernels.cpu.products.integers import (
    ROUND_INPUTS,
    SLAB_DEPTH,
    IntegerProduct,
    Rounding,
    rounding_for,
)
from engine.kernels.cpu.threads import CpuTask
from engine.kernels.experts import Routing
from engine.kernels.interface import Activation
from engine.kernels.quantized import INT4_ZERO, Kind, Weight

# What packing adds to an int8 code, to make it unsigned.
INT8_OFFSET = 128

_NO_EXTENTS = torch.zeros(1, dtype=torch.int64)
_STORE = Store()


def extent_word(expert: Value, first_pair: Value, pairs: Value) -> Value:
    return expert << 48 | first_pair << 16 | pairs


def _multiply(
    task: CpuTask,
    x: Pointer,
    weight: Pointer,
    scales: Pointer | None,
    output_scales: Pointer | None,
    zeros: Pointer | None,
    bias: Pointer | None,
    output: Pointer,
    extents: Pointer,
    top_k: Value,  # 0 for a single matrix
    depth: Value,
    width: Value,
    output_stride: Value,
    group_size: Value,
    piece_size: Value,
    *,
    kind: Kind | None,
    rounding: Rounding | None,
    ending: Ending,
) -> None:
    size = strip_width(target())
    strips = (width + (size - 1)) // size
    tasks = (strips + (ending.strips_per_task - 1)) // ending.strips_per_task
    expert, first_row = Variable(0), Variable(task.first_row)
    rows = Variable(task.end_row - task.first_row)
    with when(top_k > 0):
        word = (extents + task.first_row * top_k + task.column // tasks).atomic_load()
        expert.set(word >> 48)
        first_row.set(word >> 16 & 0xFFFFFFFF)
        rows.set(word & 0xFFFF)
    x += first_row * (depth // rounding.chunk * rounding.chunk_words if rounding else depth)

    def compute(first_column: Operand, results: Pointer) -> None:
        skipped = expert * strips * size + first_column
        if not (kind and scales):
            FloatProduct(results, x, weight + skipped * depth, depth).compute(rows)
            return
        by_group = skipped * ((depth + group_size - 1) // group_size)
        offset = {"int8": INT8_OFFSET, "int4": 0 if zeros else INT4_ZERO}.get(kind, 0)
        groups = GroupScales(
            scales + by_group, zeros and zeros + by_group, offset, group_size, piece_size
        )
        codes = weight + skipped * (depth // codes_per_step(kind))
        parts = results, x, codes, depth, kind, groups
        (IntegerProduct(*parts, rounding) if rounding else CodeProduct(*parts)).compute(rows)
        if output_scales:
            for row in loop(0, rows):
                for span in spans(size):
                    (results + row * size)[span] *= (output_scales + skipped)[span]

    def output_of(row: Value) -> Pointer:
        return output + (first_row + row) * output_stride

    biases = bias and bias + expert * width
    # An extent with no pairs stands for those that a step does not need.
    with when(rows == 0):
        task.begin_writing()
    with when(rows > 0):
        ending(Strips(task, task.column % tasks, rows, width, compute, biases, output_of))


def _reorder(
    task: CpuTask,
    x: Pointer,
    orders: Pointer,
    experts: Pointer | None,
    output: Pointer,
    parts: Value,
    depth: Value,
) -> None:
    for part in loop(task.first_row * parts, task.end_row * parts):
        order = orders + experts[part] * depth if experts else orders
        for at in loop(0, depth):
            output[part * depth + at] = x[part * depth + order[at]]


MULTIPLY, REORDER = Kernel(_multiply, restartable=True), Kernel(_reorder)


class PackedMatrix:
    def __init__(
        self,
        launcher: Launcher,
        weight: Weight,
        bias: Tensor | None,
        input_dtype: torch.dtype,
        may_round_inputs: bool,
    ) -> None:
        """`input_dtype` is what the other kernels give it. Sums and results are float32."""
        self._rounding = rounding_for(weight, launcher.target) if may_round_inputs else None
        self._launcher, self._input_dtype = launcher, input_dtype
        self.width, self._depth = weight.shape[-2:]
        self._bias = None if bias is None else bias.to(torch.float32, copy=True).contiguous()
        self._kind = self._scales = self._output_scales = self._zeros = self._order = None
        self._group_sizes, panel = (0, 0), panel_width(launcher.target)
        self._strip_width = strip = strip_width(launcher.target)
        if isinstance(weight, Tensor):
            if weight.dtype == torch.bfloat16 and self._depth % 2:
                weight = weight.float()  # Its values do not pair up.
            steps = _as_words(weight) if weight.dtype == torch.bfloat16 else weight
            self._steps = _in_panels(steps, panel, strip)
            self.packed = self._steps.unsqueeze(-1).view(weight.dtype)
            return
        codes = weight.codes if weight.kind == "fp8" else _as_words(weight.codes)
        self._kind, self.packed = weight.kind, _in_panels(codes, panel, strip)
        if weight.kind == "int8":
            self.packed.view(torch.uint8).add_(INT8_OFFSET)
        self._scales = _in_panels(weight.scales, strip, strip)
        if weight.output_scales is not None:
            self._output_scales = _in_panels(weight.output_scales, strip, strip)
        self._zeros = None if weight.zeros is None else _in_panels(weight.zeros, strip, strip)
        self._order = None if weight.order is None else weight.order.contiguous()
        slab = SLAB_DEPTH if self._rounding else SLAB_WEIGHTS // panel
        self._group_sizes = weight.group_size, piece_size(weight.group_size, self._depth, slab)

    def multiply(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        output = self._empty(x, self.width, torch.float32)
        self.multiply_into(output, x, routing)
        return output

    def multiply_gated(
        self, x: Tensor, activation: Activation, routing: Routing | None = None
    ) -> Tensor | None:
        if routing or self.width % (2 * self._strip_width):
            return None
        output = self._empty(x, self.width // 2, self._input_dtype)
        self.multiply_into(output, x, None, Gate(activation))
        return output

    def argmax(self, x: Tensor) -> NDArray[np.int64]:
        assert self._bias is None
        found = np.empty((len(x), 2, self._count_tasks(ending := Argmax())), np.float32)
        self.multiply_into(torch.from_numpy(found.reshape(len(x), -1)), x, None, ending)
        return found[np.arange(len(x)), 1, found[:, 0].argmax(1)].astype(np.int64)

    def multiply_into(
        self, output: Tensor, x: Tensor, routing: Routing | None = None, ending: Ending = _STORE
    ) -> None:
        x = self._in_order(x.to(self._input_dtype).contiguous(), routing)
        if self._rounding:
            x = self._rounded(x, self._rounding)
        tasks = self._count_tasks(ending)
        grid, extents, top_k = Grid(len(x), TASK_ROWS, tasks), _NO_EXTENTS, 0
        if routing:
            extents, top_k = routing.extents, x.shape[1]
            grid = Grid(len(extents), 1, top_k * tasks)
        scales = self._scales, self._output_scales
        tensors = x, self.packed, *scales, self._zeros, self._bias, output, extents
        sizes = top_k, self._depth, self.width, output.stride(-2), *self._group_sizes
        constants = {"kind": self._kind, "rounding": self._rounding, "ending": ending}
        self._launcher.launch(MULTIPLY, grid, *tensors, *sizes, **constants)

    def rows(self, indices: Tensor) -> Tensor:
        panels, columns = np.divmod(indices.numpy(), self._steps.shape[2])
        rows = np.ascontiguousarray(self._steps.numpy()[panels, :, columns])
        return torch.from_numpy(rows).view(self.packed.dtype).float()

    def _count_tasks(self, ending: Ending) -> int:
        return -(-self.width // (self._strip_width * ending.strips_per_task))

    def _in_order(self, x: Tensor, routing: Routing | None) -> Tensor:
        if self._order is None:
            return x
        output, experts = self._empty(x, self._depth, x.dtype), routing.experts if routing else None
        sizes = x[0].numel() // self._depth, self._depth
        grid = Grid.by_rows(len(x), x[0].numel())
        self._launcher.launch(REORDER, grid, x, self._order, experts, output, *sizes)
        return output

    def _rounded(self, x: Tensor, rounding: Rounding) -> Tensor:
        output = self._empty(x, self._depth // rounding.chunk * rounding.chunk_words, torch.int32)
        grid, chunks = Grid.by_rows(len(x), x[0].numel()), x[0].numel() // rounding.chunk
        self._launcher.launch(ROUND_INPUTS, grid, x, output, chunks, rounding=rounding)
        return output

    def _empty(self, x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        return self._launcher.empty(x.shape[:-1].numel(), width, dtype).view(*x.shape[:-1], width)


class SideBySide:
    def __init__(self, launcher: Launcher, matrices: Sequence[PackedMatrix]) -> None:
        self._launcher, self._matrices = launcher, matrices

    def multiply(self, x: Tensor) -> Tensor:
        widths = [matrix.width for matrix in self._matrices]
        output = self._launcher.empty(len(x), sum(widths), torch.float32)
        for matrix, part in zip(self._matrices, output.split(widths, dim=1), strict=True):
            matrix.multiply_into(part, x)
        return output


def _as_words(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.int32)


def _zeros_on_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A decode step reads every weight once, which is a little faster with fewer pages."""
    size = math.prod(shape) * dtype.itemsize
    # A product may read a little past the last weight.
    memory = mmap.mmap(-1, size + CACHE_LINE_BYTES, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every build of it.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8, count=size).view(dtype).view(shape)


def _in_panels(steps: Tensor, width: int, strip: int) -> Tensor:
    """A copy of [columns, steps] as [panels, steps, width], padded to whole strips."""
    *stack, columns, depth = steps.shape
    shape = *stack, (columns + -columns % strip) // width, depth, width
    panels = _zeros_on_huge_pages(shape, steps.dtype)
    by_column, (whole, rest) = panels.mT, divmod(columns, width)
    by_column[..., :whole, :, :] = steps[..., : whole * width, :].unflatten(-2, (whole, width))
    if rest:
        by_column[..., whole, :rest, :] = steps[..., whole * width :, :]
    return panels
