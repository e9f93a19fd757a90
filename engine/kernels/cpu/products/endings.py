"""What a task of a product makes of its strips, while they are still in the cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from engine.kernels.cpu.compiler.functions import (
    any_of,
    lane_numbers,
    max_of,
    minimum,
    reduce,
    vector,
    where,
)
from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import Operand, Value, Variable, loop, spans, target, when
from engine.kernels.cpu.layers import activate
from engine.kernels.cpu.products.blocks import TASK_ROWS, strip_width
from engine.kernels.cpu.threads import CpuTask
from engine.kernels.interface import Activation
from engine.messages import NO_TOKEN


class Strips(NamedTuple):
    """What an ending is given."""

    task: CpuTask
    # The task's place among those of its rows.
    column: Value
    rows: Value
    width: Value
    # It writes the results of the strip that starts at a column, as [rows, strip width].
    compute: Callable[[Operand, Pointer], None]
    bias: Pointer | None
    # It gives the output of one of the task's rows.
    output: Callable[[Value], Pointer]


@dataclass(frozen=True)
class Store:
    strips_per_task = 1

    def __call__(self, strips: Strips) -> None:
        size = strip_width(target())
        results, first = Pointer.on_stack(TASK_ROWS * size), strips.column * size
        strips.compute(first, results)
        strips.task.begin_writing()
        columns, bias = minimum(strips.width - first, size), strips.bias and strips.bias + first
        for row in loop(0, strips.rows):
            sources, targets = results + row * size, strips.output(row) + first
            with when(columns == size):
                for span in spans(size):
                    targets[span] = sources[span] + bias[span] if bias else sources[span]
            with when(columns < size):
                for at in loop(0, columns):
                    targets[at] = sources[at] + bias[at] if bias else sources[at]


@dataclass(frozen=True)
class Gate:
    """A strip of gates and its strip of ups give one of outputs. There must be whole strips."""

    activation: Activation
    strips_per_task = 2

    def __call__(self, strips: Strips) -> None:
        size, half = strip_width(target()), strips.width // 2
        results, first = Pointer.on_stack(2 * TASK_ROWS * size), strips.column * size
        for part in loop(0, 2):
            strips.compute(first + part * half, results + part * TASK_ROWS * size)
        strips.task.begin_writing()
        for row in loop(0, strips.rows):
            for span in spans(size):
                gate, up = ((results + (row + at) * size)[span] for at in (0, TASK_ROWS))
                if bias := strips.bias:
                    gate, up = gate + (bias + first)[span], up + (bias + first + half)[span]
                (strips.output(row) + first)[span] = activate(gate, up, self.activation)


@dataclass(frozen=True)
class Argmax:
    """Of a product without a bias. A task gives each row's largest result, and its first column.

    A row's output has the results of all tasks, and then their columns. A NaN or a positive
    infinity gives infinity and NO_TOKEN.
    """

    strips_per_task = 8

    def __call__(self, strips: Strips) -> None:
        lanes, size = target().lanes, strip_width(target())
        span = self.strips_per_task * size
        results, first = Pointer.on_stack(TASK_ROWS * span), strips.column * span
        columns = minimum(strips.width - first, span)
        for at in loop(0, columns, size):
            strips.compute(first + at, results + at * TASK_ROWS)
        strips.task.begin_writing()
        for row in loop(0, strips.rows):
            peaks, places = Variable(vector(-math.inf)), Variable(vector(0))
            is_faulty = Variable(vector(0) != 0)
            for at in loop(0, columns, size):
                values = results + at * TASK_ROWS + row * size
                with when(at + size > columns):
                    for padding in loop(columns - at, size):
                        values[padding] = -math.inf
                for offset in range(0, size, lanes):
                    some = values.vector(offset)
                    is_faulty.set(is_faulty | (some < math.inf) ^ 1)
                    places.set(where(some > peaks, vector(at + offset), places))
                    peaks.set(where(some > peaks, some, peaks))
            peak, is_unusable = max_of(peaks), any_of(is_faulty)
            place = reduce(minimum, where(peaks == peak, places + lane_numbers(), span))
            output = strips.output(row) + strips.column
            output[0] = where(is_unusable, math.inf, peak)
            column = place.to_float() + first.to_float()
            output[(strips.width + (span - 1)) // span] = where(is_unusable, NO_TOKEN, column)


Ending = Store | Gate | Argmax
