"""A strip of a product whose weights are floats of 16 or 32 bits."""

import torch

from engine.kernels.cpu.compiler.functions import vector
from engine.kernels.cpu.compiler.memory import Pointer, forget_loads
from engine.kernels.cpu.compiler.packed import dot_pairs, split_pairs
from engine.kernels.cpu.compiler.values import Value, Variable, loop, target, when
from engine.kernels.cpu.products.blocks import Block, Product, Sums
from engine.kernels.cpu.register_blocks import BLOCK_ROWS, accumulate

# It is half of the smallest first-level cache.
_SLAB_BYTES = 2**14


class FloatProduct(Product):
    def __init__(self, results: Pointer, x: Pointer, weights: Pointer, depth: Value) -> None:
        in_pairs = weights.dtype == torch.bfloat16
        words = weights.view(torch.int32) if in_pairs else weights
        super().__init__(results, x, words, depth, 1 + in_pairs)
        self._uses_dot = x.dtype == weights.dtype == torch.bfloat16

    def compute(self, rows: Value) -> None:
        longest = _SLAB_BYTES // (self._panel_width * self._weights.dtype.itemsize)
        slabs = (self._steps + (longest - 1)) // longest
        for block in self._blocks(rows, (self._steps + slabs - 1) // slabs, BLOCK_ROWS):
            offsets = range(0, block.vectors * target().lanes, target().lanes)
            corner = self._results + block.row * self._strip_width + block.column
            starts = [corner + index * self._strip_width for index in range(block.height)]
            sums = [[Variable(vector(0.0)) for _ in offsets] for _ in starts]
            places = [start + at for start in starts for at in offsets]
            cells = list(zip(places, (total for row in sums for total in row), strict=True))
            with when(block.first > 0):
                for place, total in cells:
                    total.set(place.vector(0))
            for step in loop(block.first, block.end):
                block.prefetch(step)
                self._add_step(sums, block, step)
            for place, total in cells:
                place[0] = total

    def _add_step(self, sums: Sums, block: Block, step: Value) -> None:
        inputs = self._inputs(block.row, block.height, step)
        stored = self._stored(step, block.column, block.vectors)
        if self._uses_dot:
            pairs = (x.view(torch.int32)[0] for x in inputs)
            accumulate(sums, pairs, [one.vector(0) for one in stored], dot_pairs)
            return
        for part in range(self._per_step):
            # LLVM would otherwise load the next part early, into registers that the sums need.
            forget_loads()
            accumulate(sums, (x[part] for x in inputs), [self._widen(one, part) for one in stored])

    def _widen(self, weights: Pointer, part: int) -> Value:
        if self._per_step == 1:
            return weights.vector(0)
        if target().registers > 16:
            return split_pairs(weights.vector(0), part)
        # No register is left for a mask. Read one value later, the second halves are the first.
        return split_pairs((weights.view(torch.bfloat16) + part).view(torch.int32).vector(0), 0)
