"""A task of a product whose weights are codes of 8 or 4 bits. Its inputs are not quantized.

The depth is cut into pieces, none of which crosses a group. A piece sums inputs times bare codes,
and only then applies its zero and scale:

    sum(x * (code - zero) * scale) = (sum(x * code) - zero * sum(x)) * scale

A weight thus costs little more than its conversion to a float. Every block cuts the depth into the
same pieces, so a row's result does not depend on the other rows.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from engine.kernels.cpu.compiler.control import loop
from engine.kernels.cpu.compiler.functions import minimum, multiply_add, sum_of, vector
from engine.kernels.cpu.compiler.memory import Pointer, forget_loads
from engine.kernels.cpu.compiler.minifloats import FP8_SHORTFALL, fp4
from engine.kernels.cpu.compiler.values import Operand, Value, Variable, target
from engine.kernels.cpu.products.blocks import (
    SLAB_WEIGHTS,
    TASK_COLUMNS,
    TASK_ROWS,
    Product,
    Sums,
)
from engine.kernels.cpu.register_blocks import BLOCK_ROWS, accumulate, block_vectors
from engine.kernels.quantized import BITS, INT4_ZERO, Kind

# Where there are zeros, groups and the depth are multiples of this.
_SUM_LANES = 8


class Groups(NamedTuple):
    """Scales and zeros are [groups, TASK_COLUMNS]."""

    scales: Pointer
    zeros: Pointer | None
    size: Value
    piece_size: Value


def piece_size(group_size: int, depth: int, panel_width: int) -> int:
    slab_depth = SLAB_WEIGHTS // panel_width
    return slab_depth if group_size >= depth else math.gcd(group_size, slab_depth)


class CodeProduct(Product):
    def __init__(
        self, x: Pointer, codes: Pointer, depth: Value, kind: Kind, groups: Groups
    ) -> None:
        super().__init__(x, codes, depth, per_step=8 if BITS[kind] == 4 else 1)
        self._kind, self._groups = kind, groups
        self._has_zeros = kind == "int4" or groups.zeros is not None
        # Of each row, over the piece in hand.
        self._input_sums = Pointer.on_stack(TASK_ROWS)

    def _compute_whole_blocks(self, rows: Value) -> None:
        vectors, blocks = self._panel_width // target().lanes, rows // BLOCK_ROWS
        fetched = Variable(self._steps * TASK_COLUMNS)
        for first, end in self._pieces(0, rows):
            for column in loop(0, TASK_COLUMNS, self._panel_width):
                slab = self._widen_slab(first, end, column)
                for row in loop(0, rows, BLOCK_ROWS):
                    with self._piece_block(row, BLOCK_ROWS, column, vectors, first) as sums:
                        for step in loop(first, end):
                            self._fetch_for_next_task(fetched, blocks)
                            self._add_from_slab(sums, row, step, slab)

    def _compute_low_block(self, row: Value, height: int) -> None:
        lanes = target().lanes
        vectors = block_vectors(target(), height, TASK_COLUMNS // lanes)
        for first, end in self._pieces(row, row + height):
            for column in loop(0, TASK_COLUMNS, vectors * lanes):
                with self._piece_block(row, height, column, vectors, first) as sums:
                    for step in loop(first, end):
                        self._fetch_ahead(step, column, vectors)
                        self._add_packed(sums, row, step, column)

    def _pieces(self, first_row: Operand, end_row: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the pieces. Gives the first step of each, and its end."""
        steps = self._groups.piece_size // self._per_step
        for first in loop(0, self._steps, steps):
            end = minimum(first + steps, self._steps)
            for row in loop(first_row, end_row) if self._has_zeros else ():
                total = Variable(vector(0.0, _SUM_LANES))
                for at in loop(first * self._per_step, end * self._per_step, _SUM_LANES):
                    total += self._x.vector(row * self._depth + at, _SUM_LANES)
                self._input_sums[row] = sum_of(total)
            yield first, end

    @contextmanager
    def _piece_block(
        self, row: Value, height: int, column: Value, vectors: int, first_step: Value
    ) -> Iterator[Sums]:
        """Holds a piece's sums in registers, and then scales them and adds them to the results."""
        sums = [[Variable(vector(0.0)) for _ in range(vectors)] for _ in range(height)]
        yield sums
        groups = self._groups
        group = first_step * self._per_step // groups.size * TASK_COLUMNS
        for index in range(vectors):
            at = column + index * target().lanes
            scales = groups.scales.vector(group + at) * (
                FP8_SHORTFALL if self._kind == "fp8" else 1
            )
            zeros = (groups.zeros + group + at).bytes_as_floats() if groups.zeros else INT4_ZERO
            for offset, row_sums in enumerate(sums):
                total: Value = row_sums[index]
                if self._has_zeros:
                    total = multiply_add(zeros, 0 - self._input_sums[row + offset], total)
                results = self.results + (row + offset) * TASK_COLUMNS
                results[at] = multiply_add(total, scales, results.vector(at))

    def _widened(self, step: Value, part: int, column: Value, vectors: int) -> list[Value]:
        stored = self._stored(step, column, vectors)
        if self._kind == "int4":
            return [((words.vector(0) >> 4 * part) & 15).to_float() for words in stored]
        if self._kind == "fp4":
            return [fp4(words.vector(0), part) for words in stored]
        return [codes.bytes_as_floats() for codes in stored]

    def _add_packed(self, sums: Sums, row: Value, step: Value, column: Value) -> None:
        inputs, vectors = self._inputs(row, len(sums), step), len(sums[0])
        for part in range(self._per_step):
            # Or LLVM keeps the words for the next part, in registers that the sums need.
            forget_loads()
            scalars = [x[part] for x in inputs]
            if self._kind == "int4" and len(sums) < vectors and part < 7:
                # A code that is not shifted down is too large by a power of two. Dividing the few
                # inputs by that is exact, and costs less. The top code would be read as signed.
                scalars = [x * 16.0**-part for x in scalars]
                stored = self._stored(step, column, vectors)
                weights = [(words.vector(0) & 15 << 4 * part).to_float() for words in stored]
            else:
                weights = self._widened(step, part, column, vectors)
            accumulate(sums, scalars, weights)

    def _stored(self, step: Value, column: Value, vectors: int) -> list[Pointer]:
        return [self._packed(step, column, index * target().lanes) for index in range(vectors)]
