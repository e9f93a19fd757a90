"""Kernels for what lies between the matrix products. They compute in float32."""

from engine.kernels.cpu.compiler.functions import (
    maximum,
    minimum,
    multiply_add,
    sigmoid,
    sqrt,
    sum_of,
    vector,
)
from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import ADDRESS, Value, Variable, call, loop, spans
from engine.kernels.cpu.launcher import Kernel
from engine.kernels.cpu.threads import CpuTask
from engine.kernels.interface import Activation


def sum_of_squares(x: Pointer, width: int) -> Value:
    squares = Variable(vector(0.0))
    for span in spans(width):
        squares.set(multiply_add(x[span], x[span], squares))
    return sum_of(squares)


def rms_norm(x: Pointer, weight: Pointer, output: Pointer, eps: Value, width: int) -> None:
    scale = 1 / sqrt(sum_of_squares(x, width) / width + eps)
    for span in spans(width):
        output[span] = x[span] * scale * weight[span]


def _add_rms_norm(
    task: CpuTask,
    residual: Pointer,
    update: Pointer | None,
    weight: Pointer | None,
    output: Pointer,
    eps: Value,
    update_scale: Value,
    *,
    width: int,
) -> None:
    for row in loop(task.first_row, task.end_row):
        total = residual + row * width
        if update:
            for span in spans(width):
                total[span] += (update + row * width)[span] * update_scale
        if weight:
            rms_norm(total, weight, output + row * width, eps, width)
        else:
            for span in spans(width):
                (output + row * width)[span] = total[span]


def activate(gate: Value, up: Value, rule: Activation) -> Value:
    if rule.limit:
        gate, up = minimum(gate, rule.limit), maximum(minimum(up, rule.limit), -rule.limit)
    steepness = gate * gate * rule.cubic + rule.slope if rule.cubic else rule.slope
    return gate * sigmoid(gate * steepness) * (up + rule.offset)


def _gated_activation(
    task: CpuTask,
    gate_up: Pointer,
    ups: Pointer,
    gate_stride: Value,
    up_stride: Value,
    output: Pointer,
    parts: Value,
    *,
    width: int,
    rule: Activation,
) -> None:
    for part in loop(task.first_row * parts, task.end_row * parts):
        gates = gate_up + part * gate_stride
        for span in spans(width):
            up = (ups + part * up_stride)[span]
            result = activate(gates[span], up, rule) if rule.has_gates else maximum(up, 0.0) * up
            (output + part * width)[span] = result


def _sigmoid_multiply(
    task: CpuTask, x: Pointer, gates: Pointer, output: Pointer, *, width: int
) -> None:
    for at in loop(task.first_row * width, task.end_row * width, width):
        for span in spans(width):
            (output + at)[span] = (x + at)[span] * sigmoid((gates + at)[span])


def _gated_rms_norm(
    task: CpuTask,
    heads: Pointer,
    gates: Pointer | None,
    weight: Pointer,
    output: Pointer,
    eps: Value,
    num_heads: Value,
    num_weights: Value,
    *,
    width: int,
) -> None:
    normed = Pointer.on_stack(width)
    for head in loop(task.first_row * num_heads, task.end_row * num_heads):
        own_weight, result = weight + head % num_weights * width, output + head * width
        rms_norm(heads + head * width, own_weight, normed if gates else result, eps, width)
        if gates:
            for span in spans(width):
                gate = (gates + head * width)[span]
                result[span] = normed[span] * gate * sigmoid(gate)


def _copy_pages(
    task: CpuTask, pool: Pointer, sources: Pointer, targets: Pointer, stride: Value, words: Value
) -> None:
    """A task copies one plane of one page."""
    plane, page = pool + task.column * stride, task.first_row
    source, copy = ((plane + pages[page] * words).address for pages in (sources, targets))
    call("memcpy", ADDRESS, copy, source, (words * pool.dtype.itemsize).code)


COPY_PAGES = Kernel(_copy_pages)
ADD_RMS_NORM, GATED_RMS_NORM = Kernel(_add_rms_norm), Kernel(_gated_rms_norm)
GATED_ACTIVATION, SIGMOID_MULTIPLY = Kernel(_gated_activation), Kernel(_sigmoid_multiply)
