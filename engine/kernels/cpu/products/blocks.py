"""How a product's strip is cut into register blocks, whatever its weights are made of.

A strip is four vectors of columns, for up to TASK_ROWS rows. A packed weight is
[panels, depth steps, panel width]. A panel is the columns of the narrowest register block. A depth
step is one weight, or as many adjacent ones as share 32 bits. A slab is some steps of one panel.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from engine.kernels.cpu.compiler.functions import minimum, where
from engine.kernels.cpu.compiler.memory import CACHE_LINE_BYTES, Pointer
from engine.kernels.cpu.compiler.target import Target
from engine.kernels.cpu.compiler.values import Operand, Value, Variable, loop, target, when
from engine.kernels.cpu.register_blocks import BLOCK_ROWS, block_vectors

TASK_ROWS = 16 * BLOCK_ROWS
_STRIP_VECTORS = 4
_LINES_AHEAD = 16
# With fewer rows, reading the weights takes longer than the arithmetic.
_MANY_ROWS = 3

Sums = list[list[Variable]]


def strip_width(target: Target) -> int:
    return target.lanes * _STRIP_VECTORS


def panel_width(target: Target) -> int:
    return target.lanes * block_vectors(target, BLOCK_ROWS, _STRIP_VECTORS)


class Block(NamedTuple):
    row: Value
    height: int
    column: Value
    vectors: int
    # Its steps.
    first: Value
    end: Value
    # It is to be called with each step, and fetches weights that are needed later.
    prefetch: Callable[[Value], None]


class Product:
    """Some rows times one strip."""

    def __init__(
        self, results: Pointer, x: Pointer, weights: Pointer, depth: Value, per_step: int
    ) -> None:
        """`results` is [rows, strip width]. `weights` has an element for each step of a column."""
        self._results, self._x, self._weights, self._depth = results, x, weights, depth
        self._per_step, self._steps = per_step, depth // per_step
        self._strip_width, self._panel_width = strip_width(target()), panel_width(target())
        self._line = CACHE_LINE_BYTES // weights.dtype.itemsize

    def compute(self, rows: Value) -> None:
        raise NotImplementedError

    def _blocks(self, rows: Value, slab_steps: Operand, tallest: int) -> Iterator[Block]:
        """Loop over the blocks. All those of a slab follow each other, while it is in the cache."""
        lanes, width = target().lanes, self._panel_width
        count = (rows + (tallest - 1)) // tallest
        for first in loop(0, self._steps, slab_steps):
            end = minimum(first + slab_steps, self._steps)
            for height in range(1, _MANY_ROWS):
                vectors = block_vectors(target(), height, _STRIP_VECTORS)
                with when(rows == height):
                    for column in loop(0, self._strip_width, vectors * lanes):
                        prefetch = partial(self._fetch_ahead, column=column, vectors=vectors)
                        yield Block(Variable(0), height, column, vectors, first, end, prefetch)
            for column in loop(0, where(rows < _MANY_ROWS, Variable(0), self._strip_width), width):
                # After a panel's last slab comes the first of the same panel in the next strip.
                later = where(end < self._steps, end * width, self._steps * self._strip_width)
                fetch_share = self._fetcher(self._packed(0, column, 0) + later, count)
                row = Variable(0)
                for index in loop(0, count):
                    # Their heights are even, since a low block takes nearly as long as a tall one.
                    even = (rows - row) // (count - index)
                    for height in range(_MANY_ROWS, tallest + 1):
                        with when(even == height):
                            yield Block(
                                row, height, column, width // lanes, first, end, fetch_share
                            )
                    row += even

    def _packed(self, step: Operand, column: Value, offset: int) -> Pointer:
        """The weights at an offset from a column that starts a panel."""
        in_panel = offset % self._panel_width
        panel = self._weights + (column + (offset - in_panel)) * self._steps
        return panel + step * self._panel_width + in_panel

    def _stored(self, step: Value, column: Value, vectors: int) -> list[Pointer]:
        return [self._packed(step, column, index * target().lanes) for index in range(vectors)]

    def _inputs(self, row: Value, height: int, step: Value) -> list[Pointer]:
        rows = [self._x + (row + index) * self._depth for index in range(height)]
        return [one + step * self._per_step for one in rows]

    def _fetch_ahead(self, step: Value, column: Value, vectors: int) -> None:
        """Past a panel's end, it fetches the panel that takes its place in the next block."""
        lanes, width, near = target().lanes, self._panel_width, _LINES_AHEAD * self._line
        other_panels = self._steps * (vectors * lanes - width)
        ahead = near + where(step + near // width < self._steps, 0, other_panels)
        for at in range(0, vectors * lanes, max(min(self._line, width), lanes)):
            self._packed(step, column, at).prefetch(ahead)

    def _fetcher(self, weights: Pointer, blocks: Value) -> Callable[[Value], None]:
        """Each step of so many blocks fetches its share of these, while the arithmetic goes on."""
        step_bytes, fetched = self._panel_width * weights.dtype.itemsize, Variable(0)
        share = (blocks + (step_bytes - 1)) // blocks

        def prefetch(_: Value) -> None:
            for at in range(0, step_bytes, CACHE_LINE_BYTES):
                weights.view(torch.int8).prefetch(fetched + at)
            fetched.set(fetched + share)

        return prefetch
