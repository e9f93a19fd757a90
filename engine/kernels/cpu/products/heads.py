"""Multiplies each head of a row by a float matrix of its own."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import Operand, Value, Variable, loop, spans, target
from engine.kernels.cpu.launcher import Grid, Kernel, Launcher
from engine.kernels.cpu.products.blocks import TASK_ROWS, strip_width
from engine.kernels.cpu.products.endings import Store, Strips
from engine.kernels.cpu.products.floats import FloatProduct
from engine.kernels.cpu.threads import CpuTask


def _multiply_heads(
    task: CpuTask,
    x: Pointer,
    weight: Pointer,
    output: Pointer,
    num_heads: Value,
    head_dim: Value,
    width: Value,
    *,
    depth: int,
    operands: torch.dtype,
) -> None:
    """A task has one strip of one head, for some rows."""
    size, rows = strip_width(target()), task.end_row - task.first_row
    strips, inputs = (width + (size - 1)) // size, Pointer.on_stack(TASK_ROWS * depth, operands)
    head = task.column // strips

    def head_of(row: Value) -> Value:
        return (task.first_row + row) * num_heads + head

    def compute(first_column: Operand, results: Pointer) -> None:
        weights = weight + (head * strips * size + first_column) * depth
        FloatProduct(results, inputs, weights, Variable(depth)).compute(rows)

    def output_of(row: Value) -> Pointer:
        return output + head_of(row) * width

    for row in loop(0, rows):
        for span in spans(depth):
            (inputs + row * depth)[span] = (x + head_of(row) * head_dim)[span]
    Store()(Strips(task, task.column % strips, rows, width, compute, None, output_of))


MULTIPLY_HEADS = Kernel(_multiply_heads, restartable=True)


class HeadMatrices(NamedTuple):
    launcher: Launcher
    # As a `PackedMatrix` lays out a stack, which had so many outputs and inputs.
    packed: Tensor
    width: int
    depth: int
    # Of its outputs too, as they go on to other products.
    operands: torch.dtype

    def multiply(self, x: Tensor) -> Tensor:
        rows, heads, head_dim = x.shape
        output = self.launcher.empty(rows, heads * self.width, self.operands)
        strips = -(-self.width // strip_width(self.launcher.target))
        grid, sizes = Grid(rows, TASK_ROWS, heads * strips), (heads, head_dim, self.width)
        constants = {"depth": self.depth, "operands": self.operands}
        self.launcher.launch(MULTIPLY_HEADS, grid, x, self.packed, output, *sizes, **constants)
        return output.view(rows, heads, self.width)
