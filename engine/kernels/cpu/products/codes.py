"""A task of a product whose weights are codes of 8 or 4 bits. Its inputs are not quantized.

The depth is cut into pieces, none of which crosses a group. A piece sums inputs times bare codes,
and only then applies its zero and scale:

    sum(x * (code - zero) * scale) = (sum(x * code) - zero * sum(x)) * scale

A weight thus costs little more than its conversion to a float. Every block cuts the depth into the
same pieces, so a row's result does not depend on the other rows.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from engine.kernels.cpu.compiler.control import loop
from engine.kernels.cpu.compiler.functions import constants, minimum, multiply_add, sum_of, vector
from engine.kernels.cpu.compiler.memory import Pointer, forget_loads
from engine.kernels.cpu.compiler.values import Operand, Value, Variable, target
from engine.kernels.cpu.products.blocks import (
    SLAB_WEIGHTS,
    TASK_COLUMNS,
    TASK_ROWS,
    Product,
    Sums,
)
from engine.kernels.cpu.products.decoding import (
    Decoding,
    codes_per_step,
    exact_decoding,
    quick_decoding,
)
from engine.kernels.cpu.register_blocks import BLOCK_ROWS, accumulate, block_vectors
from engine.kernels.quantized import INPUTS_MULTIPLE, Kind

# Groups and the depth are multiples of this, so it suits any piece of the inputs.
_INPUT_LANES = INPUTS_MULTIPLE


class Groups(NamedTuple):
    """Scales and zeros are [groups, TASK_COLUMNS]."""

    scales: Pointer
    zeros: Pointer | None
    # Added to each of those, or else the zero of all groups.
    zero_offset: int
    size: Value
    piece_size: Value

    def add_scaled(
        self,
        results: Pointer,
        sums: Sequence[Sequence[Value]],
        input_sums: Sequence[Value] | None,
        group: Value,
        column: Value,
    ) -> None:
        """Apply a group's zeros and scales to a block's sums of bare codes, from its first row on.

        `input_sums` is None if the codes have no zeros.
        """
        for index in range(len(sums[0])):
            at = column + index * target().lanes
            scales = self.scales.vector(group * TASK_COLUMNS + at)
            zeros: Operand = self.zero_offset
            if self.zeros:
                stored = (self.zeros + group * TASK_COLUMNS + at).widened_bytes()
                zeros = (stored + self.zero_offset).to_float()
            for row, row_sums in enumerate(sums):
                total, row_results = row_sums[index], results + row * TASK_COLUMNS
                if input_sums:
                    total = multiply_add(zeros, 0 - input_sums[row], total)
                row_results[at] = multiply_add(total, scales, row_results.vector(at))


def piece_size(group_size: int, depth: int, panel_width: int) -> int:
    slab_depth = SLAB_WEIGHTS // panel_width
    return slab_depth if group_size >= depth else math.gcd(group_size, slab_depth)


class CodeProduct(Product):
    def __init__(
        self, x: Pointer, codes: Pointer, depth: Value, kind: Kind, groups: Groups
    ) -> None:
        super().__init__(x, codes, depth, per_step=codes_per_step(kind))
        self._groups, self._exact, self._quick = groups, exact_decoding(kind), quick_decoding(kind)
        self._has_zeros = kind in ("int4", "int8")
        self._is_bound_by_memory = kind == "int8"
        # Of each row, over the piece in hand.
        self._input_sums = Pointer.on_stack(TASK_ROWS)

    def _compute_whole_blocks(self, rows: Value) -> None:
        vectors, blocks = self._panel_width // target().lanes, rows // BLOCK_ROWS
        fetched = Variable(self._steps * TASK_COLUMNS)
        for first, end in self._pieces(0, rows):
            for column in loop(0, TASK_COLUMNS, self._panel_width):
                slab = self._widen_slab(first, end, column)
                for row in loop(0, rows, BLOCK_ROWS):
                    with self._piece_block(
                        row, BLOCK_ROWS, column, vectors, first, self._exact
                    ) as sums:
                        for step in loop(first, end):
                            self._fetch_for_next_task(fetched, blocks)
                            self._add_from_slab(sums, row, step, slab)

    def _compute_low_block(self, row: Value, height: int) -> None:
        lanes = target().lanes
        vectors = block_vectors(target(), height, TASK_COLUMNS // lanes)
        # While slow codes are decoded, there is time to fetch the next task's, which follow them.
        fetched = Variable(self._steps * TASK_COLUMNS)
        for first, end in self._pieces(row, row + height):
            inputs = self._scaled_inputs(row, height, first, end)
            for column in loop(0, TASK_COLUMNS, vectors * lanes):
                with self._piece_block(row, height, column, vectors, first, self._quick) as sums:
                    for step in loop(first, end):
                        if self._is_bound_by_memory:
                            self._fetch_ahead(step, column, vectors)
                        else:
                            for at in range(0, vectors * lanes, self._line):
                                self._weights.prefetch(fetched + at)
                            fetched += vectors * lanes
                        self._add_packed(sums, inputs, step, column)

    def _pieces(self, first_row: Operand, end_row: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the pieces. Gives the first step of each, and its end."""
        steps = self._groups.piece_size // self._per_step
        for first in loop(0, self._steps, steps):
            end = minimum(first + steps, self._steps)
            for row in loop(first_row, end_row) if self._has_zeros else ():
                total = Variable(vector(0.0, _INPUT_LANES))
                for at in loop(first * self._per_step, end * self._per_step, _INPUT_LANES):
                    total += self._x.vector(row * self._depth + at, _INPUT_LANES)
                self._input_sums[row] = sum_of(total)
            yield first, end

    @contextmanager
    def _piece_block(
        self,
        row: Value,
        height: int,
        column: Value,
        vectors: int,
        first_step: Value,
        decoding: Decoding,
    ) -> Iterator[Sums]:
        """Holds a piece's sums in registers, and then scales them and adds them to the results."""
        sums = [[Variable(vector(0.0)) for _ in range(vectors)] for _ in range(height)]
        yield sums
        exact = [[total * 2.0**-decoding.sums_error for total in row_sums] for row_sums in sums]
        input_sums = [self._input_sums[row + one] for one in range(height)]
        group, results = (
            first_step * self._per_step // self._groups.size,
            self.results + row * TASK_COLUMNS,
        )
        self._groups.add_scaled(
            results, exact, input_sums if self._has_zeros else None, group, column
        )

    def _widened(self, step: Value, part: int, column: Value, vectors: int) -> list[Value]:
        return [self._exact.decode(codes, part) for codes in self._stored(step, column, vectors)]

    def _scaled_inputs(self, row: Value, height: int, first: Value, end: Value) -> list[Pointer]:
        """A piece's inputs, to go with the quick decoding. Gives where step 0 of each would be."""
        inputs, (_, errors, sums_error) = self._inputs(row, height, Variable(0)), self._quick
        if not any(errors):
            return inputs
        by_lane = errors * (_INPUT_LANES // len(errors))
        factors = constants([2.0 ** (sums_error - error) for error in by_lane])
        longest, start = SLAB_WEIGHTS // self._panel_width, first * self._per_step
        scaled = [Pointer.on_stack(longest) + (0 - start) for _ in inputs]
        for at in loop(start, end * self._per_step, _INPUT_LANES):
            for source, copy in zip(inputs, scaled, strict=True):
                copy[at] = source.vector(at, _INPUT_LANES) * factors
        return scaled

    def _add_packed(self, sums: Sums, inputs: list[Pointer], step: Value, column: Value) -> None:
        for part in range(self._per_step):
            # Or LLVM keeps the words for the next part, in registers that the sums need.
            forget_loads()
            stored = self._stored(step, column, len(sums[0]))
            weights = [self._quick.decode(codes, part) for codes in stored]
            accumulate(sums, [x[step * self._per_step + part] for x in inputs], weights)

    def _stored(self, step: Value, column: Value, vectors: int) -> list[Pointer]:
        return [self._packed(step, column, index * target().lanes) for index in range(vectors)]
