"""A strip of a product of integer codes and inputs that are rounded to integers.

One instruction multiplies two or four times as many such pairs as floats, and no code has to be
converted. The inputs are rounded beforehand, in chunks that each have a scale of their own. A
chunk's sum is exact, so a row's result does not depend on the other rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from engine.kernels.cpu.compiler.functions import (
    max_of,
    maximum,
    minimum,
    multiply_add,
    reordered,
    rounded,
    rounded_bits,
    sum_of,
    vector,
)
from engine.kernels.cpu.compiler.memory import Pointer, forget_loads
from engine.kernels.cpu.compiler.packed import (
    dot_bytes,
    dot_bytes_in_halves,
    dot_halves,
    sum_of_halves,
)
from engine.kernels.cpu.compiler.target import Target
from engine.kernels.cpu.compiler.values import Value, Variable, loop, target
from engine.kernels.cpu.launcher import Kernel
from engine.kernels.cpu.products.blocks import Block, Product, Sums
from engine.kernels.cpu.products.codes import GroupScales, codes_per_step
from engine.kernels.cpu.register_blocks import BLOCK_ROWS, accumulate
from engine.kernels.cpu.threads import CpuTask
from engine.kernels.quantized import BITS, Kind, QuantizedWeight, Weight

SLAB_DEPTH = 512


class Rounding(NamedTuple):
    """A rounded chunk is its integers, then its scale, and then the sum of what it stands for."""

    bits: int
    chunk: int
    # How many codes lie where a word of inputs has one. Each instruction takes one of them.
    parts: int

    @property
    def integer_words(self) -> int:
        return self.chunk * self.bits // 32

    @property
    def chunk_words(self) -> int:
        return self.integer_words + 2


def rounding_for(weight: Weight, target: Target) -> Rounding | None:
    """None if the weight needs a product by floats."""
    if not (isinstance(weight, QuantizedWeight) and weight.kind in ("int4", "int8")):
        return None
    # Without VNNI, two products of bytes are added in 16 bits, which 8-bit codes would overflow.
    bits = 16 if weight.kind == "int8" and not target.bytes_dot else 8
    # Finer integers can share a scale among more inputs, and each chunk's end costs time.
    for chunk in (128, 64, 32) if bits == 16 else (32,):
        if weight.shape[-1] % chunk == weight.group_size % chunk == 0:
            return Rounding(bits, chunk, bits // BITS[weight.kind])
    return None


def dot_for(rounding: Rounding, target: Target) -> Callable[[Value, Value, Value], Value]:
    if rounding.bits == 16:
        return dot_halves
    return dot_bytes if target.bytes_dot else dot_bytes_in_halves


def _round_inputs(
    task: CpuTask, x: Pointer, output: Pointer, chunks_per_row: Value, *, rounding: Rounding
) -> None:
    bits, size, parts = rounding
    largest, per_step = 2 ** (bits - 1) - 1, parts * 32 // bits
    # The inputs of a step's first part come first.
    order = sorted(range(size), key=lambda at: (at // per_step, at % parts))
    for chunk in loop(task.first_row * chunks_per_row, task.end_row * chunks_per_row):
        values, words = x.vector(chunk * size, size), output + chunk * rounding.chunk_words
        peak = maximum(max_of(maximum(values, 0 - values)), 1e-30)
        scaled = values * (largest / peak)
        integers = words.view(torch.int8 if bits == 8 else torch.int16)
        integers[0] = reordered(rounded_bits(scaled), order)
        floats = words.view(torch.float32) + rounding.integer_words
        floats[0] = scale = peak / largest
        # A NaN or an infinity has no integer, and reaches the results through this.
        floats[1] = sum_of(rounded(scaled)) * scale


ROUND_INPUTS = Kernel(_round_inputs)


class IntegerProduct(Product):
    def __init__(
        self,
        results: Pointer,
        x: Pointer,
        codes: Pointer,
        depth: Value,
        kind: Kind,
        groups: GroupScales,
        rounding: Rounding,
    ) -> None:
        """`x` is what `ROUND_INPUTS` has written. The depth and the groups are whole chunks."""
        super().__init__(results, x, codes, depth, codes_per_step(kind))
        self._groups, self._rounding, self._code_bits = groups, rounding, BITS[kind]
        self._chunk_steps = rounding.chunk // self._per_step
        self._dot = dot_for(rounding, target())

    def compute(self, rows: Value) -> None:
        for at in loop(0, rows * self._strip_width, target().lanes):
            self._results[at] = vector(0.0)
        # A mask and a product need a register each.
        tallest = BLOCK_ROWS - (target().registers <= 16)
        piece_steps = self._groups.piece_size // self._per_step
        for block in self._blocks(rows, SLAB_DEPTH // self._per_step, tallest):
            for first in loop(block.first, block.end, piece_steps):
                self._add_piece(block, first, minimum(first + piece_steps, block.end))

    def _add_piece(self, block: Block, first: Value, end: Value) -> None:
        """A piece lies within one slab, and within one group."""
        rounding, rows = self._rounding, range(block.height)
        row_words = self._depth // rounding.chunk * rounding.chunk_words
        sums = [[Variable(vector(0.0)) for _ in range(block.vectors)] for _ in rows]
        input_sums = [Variable(0.0) for _ in rows]
        for chunk in loop(first // self._chunk_steps, end // self._chunk_steps):
            start = self._x + chunk * rounding.chunk_words
            inputs = [start + (block.row + index) * row_words for index in rows]
            exact = self._sum_chunk(block, inputs, chunk * self._chunk_steps)
            for index, words in enumerate(inputs):
                floats = words.view(torch.float32) + rounding.integer_words
                input_sums[index] += floats[1]
                for total, whole in zip(sums[index], exact[index], strict=True):
                    summed = sum_of_halves(whole) if self._dot is dot_bytes_in_halves else whole
                    total.set(multiply_add(summed.to_float(), floats[0], total))
        results = self._results + block.row * self._strip_width
        group = first * self._per_step // self._groups.size
        self._groups.add_scaled(results, sums, input_sums, group, block.column)

    def _sum_chunk(self, block: Block, inputs: list[Pointer], first: Value) -> Sums:
        bits, _, parts = self._rounding
        mask = sum(2**self._code_bits - 1 << at for at in range(0, 32, bits))
        sums = [[Variable(vector(0)) for _ in range(block.vectors)] for _ in inputs]
        for step in loop(0, self._chunk_steps):
            block.prefetch(first + step)
            stored = self._stored(first + step, block.column, block.vectors)
            for part in range(parts):
                # LLVM would otherwise load the next part early, into registers that the sums need.
                forget_loads()
                codes = [one.vector(0) >> part * self._code_bits & mask for one in stored]
                accumulate(sums, (x[step * parts + part] for x in inputs), codes, self._dot)
        return sums
