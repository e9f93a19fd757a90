"""The table that tells the attention kernels about each row of a step.

Rows that read the same keys form a query block, which one task computes. A query block is a piece
of a prefill chunk, some beams of one search, or a single decoding sequence.
"""

import numpy as np
from numpy.typing import NDArray

from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import Value, Variable, when
from engine.kernels.interface import BatchLayout

(
    _FIRST_CELL,
    _POSITION,
    _ROPE_POSITION,
    _LAST_VISIBLE,
    _QUERY_BLOCK_ROWS,
    _SHARED_KEYS,
    _LIST_OFFSET,
    ROW_COLUMNS,
) = range(8)
# The query heads that one task takes, over all its rows.
_QUERIES_PER_TASK = 96


def query_block_rows(group_size: int) -> int:
    return max(_QUERIES_PER_TASK // group_size, 1)


def describe_rows(layout: BatchLayout, group_size: int, table: NDArray[np.int64]) -> None:
    positions = layout.positions.numpy()
    table = table[: len(positions)]
    table[:] = positions[:, None]
    table[:, _FIRST_CELL] = layout.slots.numpy() * layout.block_table.stride(0)
    for column, given in (
        (_ROPE_POSITION, layout.rope_positions),
        (_LAST_VISIBLE, layout.last_visible),
    ):
        if given is not None:
            table[:, column] = given.numpy()
    table[:, _QUERY_BLOCK_ROWS], table[:, _SHARED_KEYS:] = 1, layout.beams.rows.numpy()

    def join(first_row: int, rows: int, most_rows: int) -> None:
        joined = table[first_row : first_row + rows]
        joined[:, _QUERY_BLOCK_ROWS] = 0
        joined[::most_rows, _QUERY_BLOCK_ROWS] = np.arange(rows, 0, -most_rows).clip(max=most_rows)

    most_rows = query_block_rows(group_size)
    # A search has at least two blocks, or a few KV heads would make too few tasks for the threads.
    for first_row, rows, _ in layout.shared_prefixes:
        join(first_row, rows, min(most_rows, -(-rows // 2)))
    lengths = layout.chunk_lengths.tolist()
    first_row = len(table) - sum(lengths)
    for length in lengths:
        join(first_row, length, most_rows)
        first_row += length


class Row:
    """One row of that table, as a kernel reads it."""

    def __init__(
        self, row_table: Pointer, index: Value, tables: tuple[Pointer, Pointer], block_size: int
    ) -> None:
        """`tables` has the block table, and the beams' cells."""
        cells, (block_table, beam_cells) = row_table + index * ROW_COLUMNS, tables
        self._block_size = block_size
        # The KV blocks of the row's sequence.
        self.blocks = block_table + cells[_FIRST_CELL]
        self.position = cells[_POSITION]
        self.rope_position = cells[_ROPE_POSITION]
        self.last_visible = cells[_LAST_VISIBLE]
        # The size of the query block that starts at this row, or 0 if none does.
        self.query_block_rows = cells[_QUERY_BLOCK_ROWS]
        # All rows of the query block have so many of their first keys in the same KV blocks.
        self.shared_keys = cells[_SHARED_KEYS]
        # Its later ones are a beam's own, and this lists the cell of each by its position.
        self.own_cells = beam_cells + cells[_LIST_OFFSET]

    def cell(self, position: Value) -> Value:
        size = self._block_size
        cell = Variable(self.blocks[position // size] * size + position % size)
        with when(position >= self.shared_keys):
            cell.set(self.own_cells[position])
        return cell.get()
