"""A strip of a product whose weights are codes of 8 or 4 bits. Its inputs are not quantized.

The depth is cut into pieces, none of which crosses a group. A piece sums inputs times bare codes,
and only then applies its zero and scale:

    sum(x * (code - zero) * scale) = (sum(x * code) - zero * sum(x)) * scale

A weight thus costs little more than its conversion to a float. Every block cuts the depth into the
same pieces, so a row's result does not depend on the other rows.

With few rows, that conversion is most of the work. It takes fewer instructions if the floats may be
off by a power of two. The few inputs are then scaled the other way, which is exact.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from engine.kernels.cpu.compiler.functions import (
    FP8_SHORTFALL_LOG2,
    constants,
    fp4,
    minimum,
    multiply_add,
    small_fp8,
    sum_of,
    vector,
)
from engine.kernels.cpu.compiler.memory import Pointer, forget_loads
from engine.kernels.cpu.compiler.values import Operand, Value, Variable, loop, target, when
from engine.kernels.cpu.products.blocks import TASK_ROWS, Product, Sums, strip_width
from engine.kernels.cpu.register_blocks import BLOCK_ROWS, accumulate, block_vectors
from engine.kernels.quantized import BITS, INPUTS_MULTIPLE, Kind

# As float32, the weights of a slab fill half of the smallest first-level cache.
SLAB_WEIGHTS = 4096
# What scaled inputs leave of a subnormal's power of two, so that neither they nor sums overflow.
_SUBNORMAL_SUMS_LOG2 = -59

# Groups and the depth are multiples of this, so it suits any piece of the inputs.
_INPUT_LANES = INPUTS_MULTIPLE


class Decoding(NamedTuple):
    # It takes the address of a step's codes, and which of the step's parts is wanted.
    decode: Callable[[Pointer, int], Value]
    # For each part, the floats are the true values times 2 to this power.
    errors: tuple[int, ...] = (0,)
    # The power of two that the sums are off by, once the inputs have made up for the rest.
    sums_error: int = 0


def codes_per_step(kind: Kind) -> int:
    """All but FP8's are packed in words. Integers are unsigned there, so a mask picks one out."""
    return 1 if kind == "fp8" else 32 // BITS[kind]


def exact_decoding(kind: Kind) -> Decoding:
    match kind:
        case "int8":
            return Decoding(lambda words, part: (words.vector(0) >> 8 * part & 255).to_float())
        case "fp8":
            return Decoding(lambda codes, _: codes.vector(0))
        case "int4":
            return Decoding(lambda words, part: (words.vector(0) >> 4 * part & 15).to_float())
        case "fp4":
            return Decoding(lambda words, part: fp4(words.vector(0), part))


def quick_decoding(kind: Kind) -> Decoding:
    if target().has_fast_subnormals:
        return _into_float32s_fields(kind)
    if kind == "fp8":
        return Decoding(lambda codes, _: small_fp8(codes.vector_of_bytes()), (FP8_SHORTFALL_LOG2,))
    if kind == "fp4":
        return exact_decoding(kind)
    # The top code would be read as signed.
    return _masked_integers(BITS[kind], 31, Value.to_float)


def _masked_integers(bits: int, usable_bits: int, as_floats: Callable[[Value], Value]) -> Decoding:
    """A code that lies within the usable bits of its word is masked where it is, with no shift."""
    places = [at if at + bits <= usable_bits else 0 for at in range(0, 32, bits)]

    def decode(words: Pointer, part: int) -> Value:
        shifted = words.vector(0) >> bits * part - places[part]
        return as_floats(shifted & 2**bits - 1 << places[part])

    return Decoding(decode, tuple(places))


def _into_float32s_fields(kind: Kind) -> Decoding:
    """No conversion at all: a code's bits, in the right place, are a tiny float32."""

    def fp4(words: Pointer, part: int) -> Value:
        return ((words.vector(0) << 28 - 4 * part).signed_shift(6) & 0x81C00000).from_bits()

    def fp8(codes: Pointer, _: int) -> Value:
        return (codes.widened_bytes() << 20 & 0x87F00000).from_bits()

    if kind in ("int4", "int8"):
        # The lowest 24 bits of a float32 count steps of 2 ** -149.
        decode, places, _ = _masked_integers(BITS[kind], 24, Value.from_bits)
        return Decoding(decode, tuple(place - 149 for place in places), _SUBNORMAL_SUMS_LOG2)
    if kind == "fp4":
        return Decoding(fp4, (-126,), _SUBNORMAL_SUMS_LOG2)
    return Decoding(fp8, (-120,), _SUBNORMAL_SUMS_LOG2)


class GroupScales(NamedTuple):
    """Scales and zeros are [groups, strip width]."""

    scales: Pointer
    zeros: Pointer | None
    # This is added to each stored zero. Without stored ones, it is the zero of all groups.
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
        width = strip_width(target())
        for index in range(len(sums[0])):
            at = column + index * target().lanes
            scales = self.scales.vector(group * width + at)
            zeros: Operand = self.zero_offset
            if self.zeros:
                stored = (self.zeros + group * width + at).widened_bytes()
                zeros = (stored + self.zero_offset).to_float()
            for row, row_sums in enumerate(sums):
                total, row_results = row_sums[index], results + row * width
                if input_sums:
                    total = multiply_add(zeros, 0 - input_sums[row], total)
                row_results[at] = multiply_add(total, scales, row_results.vector(at))


def piece_size(group_size: int, depth: int, slab_depth: int) -> int:
    return slab_depth if group_size >= depth else math.gcd(group_size, slab_depth)


class CodeProduct(Product):
    def __init__(
        self,
        results: Pointer,
        x: Pointer,
        codes: Pointer,
        depth: Value,
        kind: Kind,
        groups: GroupScales,
    ) -> None:
        super().__init__(results, x, codes, depth, per_step=codes_per_step(kind))
        self._groups, self._exact, self._quick = groups, exact_decoding(kind), quick_decoding(kind)
        self._has_zeros = kind in ("int4", "int8")
        self._is_bound_by_memory = kind == "int8"
        # This has the sum of each row's inputs over the current piece.
        self._input_sums = Pointer.on_stack(TASK_ROWS)

    def compute(self, rows: Value) -> None:
        for at in loop(0, rows * self._strip_width, target().lanes):
            self._results[at] = vector(0.0)
        left_over = rows % BLOCK_ROWS
        with when(rows >= BLOCK_ROWS):
            self._compute_whole_blocks(rows - left_over)
        for height in range(1, BLOCK_ROWS):
            with when(left_over == height):
                self._compute_low_block(rows - height, height)

    def _compute_whole_blocks(self, rows: Value) -> None:
        """They are bound by arithmetic, so all use one slab that is decoded once."""
        vectors = self._panel_width // target().lanes
        next_strip = self._weights + self._steps * self._strip_width
        prefetch = self._fetcher(next_strip, rows // BLOCK_ROWS)
        for first, end in self._pieces(0, rows):
            for column in loop(0, self._strip_width, self._panel_width):
                slab = self._widen_slab(first, end, column)
                for row in loop(0, rows, BLOCK_ROWS):
                    with self._piece_block(
                        row, BLOCK_ROWS, column, vectors, first, self._exact
                    ) as sums:
                        for step in loop(first, end):
                            prefetch(step)
                            self._add_from_slab(sums, row, step, slab)

    def _compute_low_block(self, row: Value, height: int) -> None:
        """It has few rows to share a weight, so it is as wide as the registers allow."""
        lanes = target().lanes
        vectors = block_vectors(target(), height, self._strip_width // lanes)
        # While slow codes are decoded, there is time to fetch the next strip's, which follow them.
        fetched = Variable(self._steps * self._strip_width)
        for first, end in self._pieces(row, row + height):
            inputs = self._scaled_inputs(row, height, first, end)
            for column in loop(0, self._strip_width, vectors * lanes):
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
        group = first_step * self._per_step // self._groups.size
        results = self._results + row * self._strip_width
        self._groups.add_scaled(
            results, exact, input_sums if self._has_zeros else None, group, column
        )

    def _widen_slab(self, first: Value, end: Value, column: Value) -> Pointer:
        """Returns where step 0 would be, so that the slab is indexed by depth like the inputs."""
        lanes, width = target().lanes, self._panel_width
        slab = Pointer.on_stack(SLAB_WEIGHTS) + first * (-self._per_step * width)
        for step in loop(first, end):
            for part in range(self._per_step):
                start = slab + (step * self._per_step + part) * width
                for index, codes in enumerate(self._stored(step, column, width // lanes)):
                    start[index * lanes] = self._exact.decode(codes, part)
        return slab

    def _add_from_slab(self, sums: Sums, row: Value, step: Value, slab: Pointer) -> None:
        inputs, width = self._inputs(row, len(sums), step), self._panel_width
        for part in range(self._per_step):
            start = slab + (step * self._per_step + part) * width
            weights = [start.vector(at) for at in range(0, width, target().lanes)]
            accumulate(sums, (x[part] for x in inputs), weights)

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
            # LLVM would otherwise keep the words for the next part in registers that the sums need.
            forget_loads()
            stored = self._stored(step, column, len(sums[0]))
            weights = [self._quick.decode(codes, part) for codes in stored]
            accumulate(sums, (x[step * self._per_step + part] for x in inputs), weights)
