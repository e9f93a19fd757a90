"""Cuts a matrix product into blocks whose sums all stay in vector registers.

A block is a few rows by a few vectors of columns. Each step along the depth multiplies one scalar
of each row by each vector. Every sum thus adds its terms in one order, whatever block it is in,
and a row's result does not depend on the other rows of the batch.
"""

from collections.abc import Callable, Iterable, Iterator

from engine.kernels.cpu.compiler.functions import multiply_add
from engine.kernels.cpu.compiler.target import Target
from engine.kernels.cpu.compiler.values import Operand, Value, Variable, loop, when

BLOCK_ROWS = 6


def row_blocks(start: Operand, stop: Value, multiple_of: int = 1) -> Iterator[tuple[Value, int]]:
    """Loop over rows in blocks. Gives each block's first row and, as a constant, its height."""
    left_over = (stop - start) % BLOCK_ROWS
    for first_row in loop(start, stop - left_over, BLOCK_ROWS):
        yield first_row, BLOCK_ROWS
    possible = {count * multiple_of % BLOCK_ROWS for count in range(BLOCK_ROWS)} - {0}
    for height in sorted(possible):
        with when(left_over == height):
            yield stop - height, height


def block_vectors(target: Target, height: int, vectors: int) -> int:
    """The widest block that fits the registers, of those that divide so many vectors evenly."""

    def fits(width: int) -> bool:
        sums, operands = height * width, min(height, width) + 1
        return sums + operands < target.registers

    return max(width for width in range(1, vectors + 1) if vectors % width == 0 and fits(width))


def accumulate(
    sums: list[list[Variable]],
    scalars: Iterable[Value],
    vectors: list[Value],
    add_product: Callable[[Value, Value, Value], Value] = multiply_add,
) -> None:
    """Give it a generator of scalars. From a list, LLVM loads all at once and moves sums out."""
    for row, scalar in zip(sums, scalars, strict=True):
        for total, vector in zip(row, vectors, strict=True):
            total.set(add_product(scalar, vector, total))
