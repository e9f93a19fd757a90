"""Kernels for what lies between a layer's matrix products. Their inputs are float32."""

from engine.kernels.cpu.compiler.control import loop, spans
from engine.kernels.cpu.compiler.functions import multiply_add, sigmoid, sqrt, sum_of, vector
from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import Value, Variable
from engine.kernels.cpu.launcher import Kernel
from engine.kernels.cpu.threads import Task


def rms_norm(x: Pointer, weight: Pointer, output: Pointer, eps: Value, width: int) -> None:
    squares = Variable(vector(0.0))
    for span in spans(width):
        squares.set(multiply_add(x[span], x[span], squares))
    scale = 1 / sqrt(sum_of(squares) / width + eps)
    for span in spans(width):
        output[span] = x[span] * scale * weight[span]


def _add_rms_norm(
    task: Task,
    residual: Pointer,
    update: Pointer | None,
    weight: Pointer,
    output: Pointer,
    eps: Value,
    *,
    width: int,
) -> None:
    for row in loop(task.first_row, task.end_row):
        total = residual + row * width
        if update:
            for span in spans(width):
                total[span] += (update + row * width)[span]
        rms_norm(total, weight, output + row * width, eps, width)


def _silu_multiply(task: Task, gate_up: Pointer, output: Pointer, *, width: int) -> None:
    for row in loop(task.first_row, task.end_row):
        gates = gate_up + row * 2 * width
        for span in spans(width):
            gate, up = gates[span], (gates + width)[span]
            (output + row * width)[span] = gate * sigmoid(gate) * up


ADD_RMS_NORM, SILU_MULTIPLY = Kernel(_add_rms_norm), Kernel(_silu_multiply)
