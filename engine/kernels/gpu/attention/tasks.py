"""Cuts a step's attention into tasks. A task is some rows, and a range of the keys that they read.

There are two kinds, and each has a launch of its own.

- A row task has one decode row.
- A block task has adjacent rows that read the same keys: a piece of a prefill chunk, or beams of
  one search, which read their shared prompt once between them.

A long range of keys is split into parts, so that it does not keep one program busy while the rest
of the GPU idles. Each part writes a partial result, and the last to finish merges them. A beam
always has parts: the shared prompt's, and its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.kernels.interface import SharedPrefix, TaskCounts

Indices = NDArray[np.int64]

# A table starts with where each kind's tasks begin, and where they all end. The tasks follow.
ROW_TASKS, BLOCK_TASKS, HEADER = 0, 1, 4
(
    FIRST_ROW,
    NUM_ROWS,
    FIRST_KEY,
    END_KEY,
    PART,
    NUM_PARTS,  # of each of its rows, in tasks of both kinds
    FIRST_PARTIAL,  # each row has a run of NUM_PARTS partial results
    NUM_MERGERS,  # the tasks of which the last merges. 0 leaves that to the rows' own tasks
    NUM_COLUMNS,
) = range(9)

_ALL_KEYS = 2**30
_PART_ALIGNMENT, _MOST_PARTS = 64, 32
# A block's partial results are many, and so it takes longer parts to be worth merging them.
_SHORTEST_ROW_PART, _SHORTEST_BLOCK_PART = 64, 256
# That is about four for each multiprocessor of a large GPU.
_PROGRAMS_WANTED = 512


class _Readers(NamedTuple):
    """Tasks of one kind before they are split. Each array has an entry for each."""

    first_row: Indices
    num_rows: Indices
    first_key: Indices
    end_key: Indices


@dataclass(frozen=True, kw_only=True)
class TaskPlanner:
    num_kv_heads: int
    rows_per_block: int

    @property
    def _tasks_wanted(self) -> int:
        """A task runs as one program for each KV head."""
        return max(_PROGRAMS_WANTED // self.num_kv_heads, 1)

    def plan(
        self, positions: Indices, chunk_lengths: Indices, shared_prefixes: Sequence[SharedPrefix]
    ) -> tuple[Indices, TaskCounts]:
        """The table of a step's tasks."""
        num_decodes = len(positions) - int(chunk_lengths.sum())
        rows = np.arange(num_decodes)
        decodes = _Readers(rows, np.ones_like(rows), np.zeros_like(rows), positions[rows] + 1)
        spans = []
        for first_row, num_rows, tokens in shared_prefixes:
            decodes.first_key[first_row : first_row + num_rows] = tokens
            spans.append((first_row, num_rows))
        row_tasks = self._split(decodes, _SHORTEST_ROW_PART)
        block_tasks = row_tasks[:0]
        if spans or len(chunk_lengths):
            blocks = self._blocks(positions, chunk_lengths, spans, decodes.first_key)
            block_tasks = self._split(blocks, _SHORTEST_BLOCK_PART)
            _share_parts(row_tasks, block_tasks, decodes.first_key)

        num_partials = _number_partials(len(positions), row_tasks, block_tasks)
        header = [0, len(row_tasks), len(row_tasks) + len(block_tasks), 0]
        table = np.concatenate([header, row_tasks.ravel(), block_tasks.ravel()])
        return table, TaskCounts(
            len(row_tasks), len(block_tasks), num_partials, self.rows_per_block
        )

    def counts_for_any(self, rows: int, sequences: int, with_blocks: bool) -> TaskCounts:
        """Launches that suit any step of up to so many rows, as those of a graph must.

        A program takes further tasks if there are more tasks than programs.
        """
        wanted = self._tasks_wanted
        row_programs = min(min(rows, sequences) + wanted, rows * _MOST_PARTS)
        if not with_blocks:
            return TaskCounts(row_programs, 0, wanted, self.rows_per_block)
        block_programs = max(rows // self.rows_per_block + 8, wanted // 2)
        partials = 2 * rows + wanted * (self.rows_per_block + 1)
        return TaskCounts(row_programs, block_programs, partials, self.rows_per_block)

    def longest_table(self, rows: int) -> int:
        return HEADER + 2 * (rows + self._tasks_wanted) * NUM_COLUMNS

    def _blocks(
        self,
        positions: Indices,
        chunk_lengths: Indices,
        beam_spans: list[tuple[int, int]],
        shared_keys: Indices,
    ) -> _Readers:
        num_decodes, size = len(shared_keys), self.rows_per_block
        first_beams, widths = np.array(beam_spans, np.int64).reshape(-1, 2).T
        starts = np.append(first_beams, num_decodes + chunk_lengths.cumsum() - chunk_lengths)
        lengths = np.append(widths, chunk_lengths)
        span, index = _spread(-(-lengths // size))
        first_row = starts[span] + index * size
        num_rows = np.minimum(lengths[span] - index * size, size)
        end_key = positions[first_row + num_rows - 1] + 1
        of_beams = first_row < num_decodes
        end_key[of_beams] = shared_keys[first_row[of_beams]]
        return _Readers(first_row, num_rows, np.zeros_like(first_row), end_key)

    def _split(self, readers: _Readers, shortest: int) -> Indices:
        """The readers that get split have at most `_tasks_wanted` parts between them."""
        keys = readers.end_key - readers.first_key
        total = int(keys.sum())
        # The parts are read side by side but merged in turn, which the square root balances.
        shortest = max(
            -(-total // self._tasks_wanted), 4 * isqrt(total // (len(keys) or 1)), shortest
        )
        num_parts = np.minimum(np.maximum(keys // shortest, 1), _MOST_PARTS)
        reader, part = _spread(num_parts)
        tasks = np.empty((len(reader), NUM_COLUMNS), np.int64)
        for column, values in zip((FIRST_ROW, NUM_ROWS, FIRST_KEY, END_KEY), readers, strict=True):
            tasks[:, column] = values[reader]
        tasks[:, PART] = part
        tasks[:, NUM_PARTS] = tasks[:, NUM_MERGERS] = num_parts[reader]
        if len(later := np.flatnonzero(part)):
            skipped = keys[reader[later]] * part[later] // num_parts[reader[later]]
            tasks[later, FIRST_KEY] += skipped - skipped % _PART_ALIGNMENT
            tasks[later - 1, END_KEY] = tasks[later, FIRST_KEY]
        # Programs start in this order, so that the short ones fill the gaps at the end.
        return tasks[np.argsort(tasks[:, FIRST_KEY] - tasks[:, END_KEY])]


def _spread(counts: Indices) -> tuple[Indices, Indices]:
    """Counts of [2, 1] give the owners [0, 0, 1], and the indices [0, 1, 0] within those."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _share_parts(row_tasks: Indices, block_tasks: Indices, shared_keys: Indices) -> None:
    """Join the parts of each beam's prompt to its own, and open the range of each chunk's last."""
    of_beams = block_tasks[:, FIRST_ROW] < len(shared_keys)
    # The rows of an image see beyond their own positions. The kernel knows how far.
    is_last = block_tasks[:, PART] + 1 == block_tasks[:, NUM_PARTS]
    block_tasks[is_last & ~of_beams, END_KEY] = _ALL_KEYS
    if of_beams.any():
        prompts = block_tasks[is_last & of_beams]
        owner, index = _spread(prompts[:, NUM_ROWS])
        prompt_parts = np.zeros_like(shared_keys)
        prompt_parts[prompts[owner, FIRST_ROW] + index] = prompts[owner, NUM_PARTS]
        # A search's beams have one length, and so as many parts of their own.
        own_parts = np.zeros_like(shared_keys)
        own_parts[row_tasks[:, FIRST_ROW]] = row_tasks[:, NUM_PARTS]
        block_tasks[of_beams, NUM_PARTS] += own_parts[block_tasks[of_beams, FIRST_ROW]]
        block_tasks[of_beams, NUM_MERGERS] = 0
        row_tasks[:, [PART, NUM_PARTS]] += prompt_parts[row_tasks[:, FIRST_ROW], None]


def _number_partials(num_rows: int, row_tasks: Indices, block_tasks: Indices) -> int:
    """Give each row that has several parts a run of partial results. Returns how many there are."""
    parts = np.zeros(num_rows, np.int64)
    if len(block_tasks):
        owner, index = _spread(block_tasks[:, NUM_ROWS])
        parts[block_tasks[owner, FIRST_ROW] + index] = block_tasks[owner, NUM_PARTS]
    parts[row_tasks[:, FIRST_ROW]] = row_tasks[:, NUM_PARTS]
    parts[parts == 1] = 0
    ends = parts.cumsum()
    for tasks in (row_tasks, block_tasks):
        tasks[:, FIRST_PARTIAL] = (ends - parts)[tasks[:, FIRST_ROW]]
    return int(ends[-1])
