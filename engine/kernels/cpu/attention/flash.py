"""Flash attention that reads the paged cache in place. One kernel serves prefill and decode.

A task takes one query block (see `rows.py`) and one KV head. It walks the keys in runs. For each
run it computes scores, folds them into a running softmax, and adds up the weighted values. Runs
start at fixed positions, so a query's result does not depend on the other rows of its step.

With a bfloat16 cache and a CPU that multiplies pairs of those, queries and weights are rounded to
bfloat16 too. Each step of a product then takes two dimensions, or two keys.
"""

import math
from dataclasses import dataclass
from itertools import product

import torch

from engine.kernels.cpu.attention.pages import RUN_KEYS, KVHead, Latents, OwnKeys
from engine.kernels.cpu.attention.rows import Row, query_block_rows
from engine.kernels.cpu.compiler.functions import (
    LOG2_E,
    exp2,
    lane_numbers,
    max_of,
    maximum,
    minimum,
    multiply_add,
    sigmoid,
    sum_of,
    vector,
    where,
)
from engine.kernels.cpu.compiler.memory import CACHE_LINE_BYTES, Pointer, forget_loads
from engine.kernels.cpu.compiler.packed import dot_pairs
from engine.kernels.cpu.compiler.values import (
    Operand,
    Value,
    Variable,
    loop,
    repeat_while,
    spans,
    target,
    when,
)
from engine.kernels.cpu.launcher import Kernel
from engine.kernels.cpu.register_blocks import BLOCK_ROWS, accumulate, block_vectors, row_blocks
from engine.kernels.cpu.threads import CpuTask

# Scores are computed for at most so many keys at a time, and so for fewer past the last key.
# The softmax takes as many at once, which makes several vectors that do not wait for each other.
_SCORED_KEYS = 32
# The narrowest instruction for pairs takes so many.
_FEWEST_PAIRS = 4
# Finite, so that a query that has seen no key yet subtracts no infinities.
_LOWEST_PEAK = -1e30


@dataclass(frozen=True, kw_only=True)
class _Run:
    """Up to `RUN_KEYS` adjacent keys of one sequence, from the start of a block on."""

    head: KVHead
    # Its own blocks, and the position of its first key.
    blocks: Pointer
    start: Value
    length: Value
    # How many of them lie in blocks behind the window. Those may belong to others by now.
    freed: Value
    # The keys that are likely to be read next, and their blocks.
    later_keys: Pointer
    later_blocks: Pointer


class _Queries:
    """A task's queries, each being one head of one row, and their running softmax."""

    def __init__(
        self, head: KVHead, capacity: int, group_size: int, softcap: float, scale: Value
    ) -> None:
        self._head, self._group_size, self._softcap = head, group_size, softcap
        self._in_pairs = (
            target().bfloat16_dot
            and head.keys.dtype == torch.bfloat16
            and head.head_dim % _FEWEST_PAIRS == 0
        )
        self._per_step = 1 + self._in_pairs
        self._add_product = dot_pairs if self._in_pairs else multiply_add
        operands = torch.bfloat16 if self._in_pairs else torch.float32
        self._queries = Pointer.on_stack(capacity * head.head_dim, operands)
        self._scale = scale * LOG2_E
        self._weighted = Pointer.on_stack(capacity * head.value_dim)
        self._peaks = Pointer.on_stack(capacity)
        # Each query has partial sums, which are added up only at the end.
        self._totals = Pointer.on_stack(capacity * _SCORED_KEYS)
        self._first_visible = Pointer.on_stack(capacity, torch.int64)
        self._last_visible = Pointer.on_stack(capacity, torch.int64)
        # These belong to the current register block.
        self._scores = Pointer.on_stack(BLOCK_ROWS * RUN_KEYS)
        self._weights = Pointer.on_stack(BLOCK_ROWS * RUN_KEYS, operands)
        self._decays = Pointer.on_stack(BLOCK_ROWS)

    def load(self, query: Value, source: Pointer, first: Value, last: Value) -> None:
        for span in spans(self._head.head_dim):
            (self._queries + query * self._head.head_dim)[span] = source[span]
        for span in spans(self._head.value_dim):
            (self._weighted + query * self._head.value_dim)[span] = vector(0.0)
        self._peaks[query] = _LOWEST_PEAK
        self._totals[query * _SCORED_KEYS] = vector(0.0, _SCORED_KEYS)
        self._first_visible[query], self._last_visible[query] = first, last

    def add_sink(self, query: Value, score: Value) -> None:
        self._peaks[query], self._totals[query * _SCORED_KEYS] = score * LOG2_E, 1.0

    def attend(self, first_query: Value, end_query: Value, run: _Run) -> None:
        for query, height in row_blocks(first_query, end_query, multiple_of=self._group_size):
            self._score(query, height, run)
            for offset in loop(0, height):
                self._soften(query + offset, offset, run)
            self._add_values(query, height, run)

    def store(self, query: Value, output: Pointer) -> None:
        share = 1 / sum_of(self._totals.vector(query * _SCORED_KEYS, _SCORED_KEYS))
        for span in spans(self._head.value_dim):
            output[span] = (self._weighted + query * self._head.value_dim)[span] * share

    def _scalar(self, source: Pointer) -> Value:
        return source.view(torch.int32)[0] if self._in_pairs else source[0]

    def _vector(self, source: Pointer, partner: Operand, lanes: int) -> Value:
        """`partner` is how far on the second of each pair is."""
        return source.pairs(0, partner, lanes) if self._in_pairs else source.vector(0, lanes)

    def _score(self, query: Value, height: int, run: _Run) -> None:
        head, size = run.head, run.head.block_size
        lanes = min(target().lanes, size)
        vectors = block_vectors(target(), height, _SCORED_KEYS // lanes)
        queries = [self._queries + (query + offset) * head.head_dim for offset in range(height)]
        for first_key in loop(0, run.length, vectors * lanes):
            # Past the last key any vector will do, as its scores are masked.
            last_vector = (run.length - 1) // lanes * lanes
            keys = [minimum(first_key + i * lanes, last_vector) for i in range(vectors)]
            starts = [run.blocks[key // size] * head.block_stride + key % size for key in keys]
            sums = [[Variable(vector(0.0, lanes)) for _ in starts] for _ in queries]
            line = min(per_line := CACHE_LINE_BYTES // head.values.dtype.itemsize, size)
            fetched_parts = range(0, self._per_step, max(per_line // size, 1))
            for dim in loop(0, head.head_dim, self._per_step):
                # Values are next, and their pages are as large as these.
                for start, part in product(starts[:: max(line // lanes, 1)], fetched_parts):
                    head.values.prefetch(start + (dim + part) * size)
                columns = [self._vector(head.keys + at + dim * size, size, lanes) for at in starts]
                scalars = (self._scalar(one + dim) for one in queries)
                accumulate(sums, scalars, columns, self._add_product)
            for offset, row in enumerate(sums):
                for index, scores in enumerate(row):
                    at = offset * RUN_KEYS + first_key + index * lanes
                    self._scores[at] = scores * self._scale

    def _soften(self, query: Value, offset: Value, run: _Run) -> None:
        """Turn one query's scores into weights, relative to the highest that it has seen."""
        lanes, scores = _SCORED_KEYS, self._scores + offset * RUN_KEYS
        if cap := self._softcap * LOG2_E:
            for key in loop(0, run.length, lanes):
                scores[key] = (2 * sigmoid(scores.vector(key, lanes) * (2 / cap)) - 1) * cap
        first = self._first_visible[query] - run.start
        last = minimum(self._last_visible[query] - run.start, run.length - 1)
        with when((first > 0) | (last < RUN_KEYS - 1)):
            for key in loop(0, run.length, lanes):
                numbers = lane_numbers(lanes) + key
                visible = (numbers >= first) & (numbers <= last)
                masked = where(visible, scores.vector(key, lanes), -math.inf)
                forget_loads()  # LLVM would make it a masked store, which AMD's cores do slowly.
                scores[key] = masked

        earlier_peak = self._peaks[query]
        peaks = Variable(vector(earlier_peak, lanes))
        for key in loop(0, run.length, lanes):
            peaks.set(maximum(scores.vector(key, lanes), peaks))
        self._peaks[query] = peak = max_of(peaks)
        self._decays[offset] = decay = exp2(earlier_peak - peak)
        totals = Variable(self._totals.vector(query * lanes, lanes) * decay)
        for key in loop(0, run.length, lanes):
            weights = exp2(scores.vector(key, lanes) - peak)
            self._weights[offset * RUN_KEYS + key] = weights
            totals += weights
        self._totals[query * lanes] = totals

    def _add_values(self, query: Value, height: int, run: _Run) -> None:
        head, size = run.head, run.head.block_size
        lanes = math.gcd(target().lanes, head.value_dim)
        vectors = block_vectors(target(), height, head.value_dim // lanes)
        offsets = range(0, vectors * lanes, lanes)
        line = CACHE_LINE_BYTES // head.keys.dtype.itemsize
        for dim in loop(0, head.value_dim, vectors * lanes):
            weighted = [
                self._weighted + (query + row) * head.value_dim + dim for row in range(height)
            ]
            sums = [
                [Variable(earlier.vector(at, lanes) * self._decays[row]) for at in offsets]
                for row, earlier in enumerate(weighted)
            ]
            # It stops at the last key. What an earlier sequence left beyond it may not be finite.
            for first_key in loop(run.freed, run.length, size):
                page = head.values + run.blocks[first_key // size] * head.block_stride
                later = run.later_keys + run.later_blocks[first_key // size] * head.block_stride
                weights = [self._weights + row * RUN_KEYS + first_key for row in range(height)]
                count = minimum(run.length - first_key, size)
                for key in loop(0, count, self._per_step):
                    start = key * head.value_dim + dim
                    for at in range(0, self._per_step * offsets.stop, line):
                        later.prefetch(dim * size + key * offsets.stop + at)
                    # A last key without a partner is paired with itself, at a weight of 0.
                    partner = minimum(count - key - 1, 1) * head.value_dim
                    values = [self._vector(page + start + at, partner, lanes) for at in offsets]
                    scalars = (self._scalar(one + key) for one in weights)
                    accumulate(sums, scalars, values, self._add_product)
            for output, row_sums in zip(weighted, sums, strict=True):
                for at, total in zip(offsets, row_sums, strict=True):
                    output[at] = total


def _attend(
    task: CpuTask,
    inputs: Pointer,
    sinks: Pointer | None,
    keys: Pointer,
    values: Pointer,
    block_stride: Value,
    output: Pointer,
    row_table: Pointer,
    block_table: Pointer,
    beam_cells: Pointer,
    num_columns: Value,
    columns_per_head: Value,
    window: Value,
    always_causal: Value,
    scale: Value,
    *,
    group_size: int,
    head_dim: int,
    value_dim: int,
    block_size: int,
    softcap: float,
) -> None:
    """`group_size` counts the query heads of one column, which may be only some of a KV head's."""
    page = task.column // columns_per_head * block_size * head_dim
    head = KVHead(
        keys=keys + page,
        values=values + page,
        block_stride=block_stride,
        head_dim=head_dim,
        value_dim=value_dim,
        block_size=block_size,
    )
    own = Latents(head) if value_dim < head_dim else OwnKeys(head)
    capacity = query_block_rows(group_size) * group_size
    pages = own.head if isinstance(own, Latents) else head
    queries = _Queries(pages, capacity, group_size, softcap, scale)

    def row_at(index: Operand) -> Row:
        return Row(row_table, task.first_row + index, (block_table, beam_cells), block_size)

    leader = row_at(0)
    num_rows = leader.query_block_rows

    def head_of(query: Value) -> Value:
        row = task.first_row + query // group_size
        return (row * num_columns + task.column) * group_size + query % group_size

    def first_visible(row: Row) -> Value:
        return where(window > 0, maximum(row.position + 1 - window, 0), 0)

    with when(num_rows > 0):
        end = Variable(0)
        for query in loop(0, num_rows * group_size):
            row = row_at(query // group_size)
            last = where(always_causal > 0, row.position, row.last_visible)
            queries.load(query, inputs + head_of(query) * head_dim, first_visible(row), last)
            if sinks:
                queries.add_sink(query, sinks[task.column * group_size + query % group_size])
            end.set(maximum(end, last + 1))

        start = Variable(first_visible(leader) // RUN_KEYS * RUN_KEYS)
        with repeat_while(lambda: start < end):
            # All rows read a shared run together. Past a shared prompt, each beam has its own.
            is_shared = start < leader.shared_keys
            rows_at_once = where(is_shared, num_rows, 1)
            limit = where(is_shared, minimum(end, leader.shared_keys), end)
            length = minimum(limit - start, RUN_KEYS)
            freed = maximum(first_visible(leader) - start, 0) // block_size * block_size
            if isinstance(own, Latents):
                pages, blocks = own.head, own.blocks
            else:
                pages = own.unless(is_shared)
                blocks = (leader.blocks + start // block_size).or_else(is_shared, own.blocks)
                with when(start >= leader.shared_keys):
                    own.prepare(length)
            # After a row's last whole run, this thread is likely to take the next KV head.
            goes_on = is_shared & (start + 2 * length <= limit) & (value_dim == head_dim)
            run = _Run(
                head=pages,
                blocks=blocks,
                start=start.get(),
                length=length,
                freed=freed,
                later_keys=head.keys + where(goes_on, Variable(0), block_size * head_dim),
                later_blocks=blocks + where(goes_on, length // block_size, 0),
            )
            for index in loop(0, num_rows, rows_at_once):
                if isinstance(own, Latents):
                    own.gather(row_at(index), start, length)
                else:
                    with when(start >= leader.shared_keys):
                        own.gather(row_at(index).own_cells + start, length)
                queries.attend(index * group_size, (index + rows_at_once) * group_size, run)
            start += length

        for query in loop(0, num_rows * group_size):
            queries.store(query, output + head_of(query) * value_dim)


ATTEND = Kernel(_attend)
