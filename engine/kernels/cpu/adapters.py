"""The kernel of LoRA. A task takes one group of rows and one part, through both A and B."""

from collections.abc import Iterator

from engine.kernels.adapters import NOTHING, RANK_MULTIPLE
from engine.kernels.cpu.compiler.functions import multiply_add, sum_of, vector, where
from engine.kernels.cpu.compiler.memory import CACHE_LINE_BYTES, Pointer
from engine.kernels.cpu.compiler.values import Value, Variable, loop, target, when
from engine.kernels.cpu.launcher import Kernel
from engine.kernels.cpu.threads import CpuTask

GROUP_ROWS = 4
# How far ahead the weights are fetched along a row of B.
_BYTES_AHEAD = 4 * CACHE_LINE_BYTES


def _add_adapters(
    task: CpuTask,
    output: Pointer,
    x: Pointer,
    a: Pointer,
    b: Pointer,
    ranks: Pointer,
    bounds: Pointer,
    groups: Pointer,
    places: Pointer | None,
    experts: Pointer | None,
    num_experts: Value,
    top_k: Value,
    parts: Value,
    depth: Value,
    *,
    max_rank: int,
) -> None:
    group = groups + task.first_row * (1 + GROUP_ROWS)
    part, width = task.column % parts, bounds[parts]
    slot = group[0]

    def add(entry: Value, rows: list[Value], rank: Value) -> None:
        # A missing row computes the first one again, and is not written.
        inputs = [x + where(row == NOTHING, rows[0], row) * depth for row in rows]
        low = _shrink(inputs, a + (entry * parts + part) * max_rank * depth, rank, depth, max_rank)
        own_b, columns = b + entry * max_rank * width, (bounds[part], bounds[part + 1])
        _expand(low, own_b, rank, output, rows, columns, width)

    with when(slot != NOTHING), when((rank := ranks[slot * parts + part]) > 0):
        if places and experts:
            # The pairs of a group have different experts, so each goes by itself.
            for member in loop(1, 1 + GROUP_ROWS):
                with when(group[member] != NOTHING):
                    pair = places[group[member] * top_k + task.column // parts]
                    add(slot * num_experts + experts[pair], [pair], rank)
        else:
            head, members = task.column // parts, [group[1 + at] for at in range(GROUP_ROWS)]
            rows = [where(one == NOTHING, one, one * top_k + head) for one in members]
            add(slot * num_experts + head, rows, rank)


def _vectors_per_row() -> int:
    """How many vectors of sums a row gets, so that a whole group's take half the registers."""
    return min(target().registers // 2 // GROUP_ROWS, RANK_MULTIPLE)


def _pieces(start: Value, end: Value, *sizes: int) -> Iterator[tuple[Value, int]]:
    """Loop over a range in pieces of the first size, and over what is left in the next sizes."""
    for size in sizes:
        whole_end = end - (end - start) % size
        for at in loop(start, whole_end, size):
            yield at, size
        start = whole_end


def _shrink(
    inputs: list[Pointer], a: Pointer, rank: Value, depth: Value, max_rank: int
) -> list[Pointer]:
    """Each input times A."""
    low, lanes = [Pointer.on_stack(max_rank) for _ in inputs], target().lanes
    height, whole_depth = _vectors_per_row(), depth - depth % lanes
    for first in loop(0, rank, height):
        lines = [a + (first + line) * depth for line in range(height)]
        sums = [[Variable(vector(0.0)) for _ in lines] for _ in inputs]
        for at in loop(0, whole_depth, lanes):
            weights = [line.vector(at) for line in lines]
            for line in lines:
                line.prefetch(at + height * depth)
            for row_sums, x in zip(sums, inputs, strict=True):
                for total, weight in zip(row_sums, weights, strict=True):
                    total.set(multiply_add(x.vector(at), weight, total))
        for results, row_sums, x in zip(low, sums, inputs, strict=True):
            for index, (total, line) in enumerate(zip(row_sums, lines, strict=True)):
                results[first + index] = sum_of(total)
                for at in loop(whole_depth, depth):
                    results[first + index] += x[at] * line[at]
    return low


def _expand(
    low: list[Pointer],
    b: Pointer,
    rank: Value,
    output: Pointer,
    rows: list[Value],
    columns: tuple[Value, Value],
    width: Value,
) -> None:
    """Add each of `low` times B to its row of the output."""
    lanes, item_bytes = target().lanes, b.dtype.itemsize
    for at, size in _pieces(*columns, _vectors_per_row() * lanes, lanes, 1):
        sums = [Variable(vector(0.0, size)) for _ in rows]
        for line in loop(0, rank):
            weights = b + line * width + at
            for offset in range(0, size * item_bytes, CACHE_LINE_BYTES):
                weights.prefetch((offset + _BYTES_AHEAD) // item_bytes)
            for total, factors in zip(sums, low, strict=True):
                total.set(multiply_add(factors[line], weights.vector(0, size), total))
        for row, total in zip(rows, sums, strict=True):
            with when(row != NOTHING):
                output[row * width + at] = output.vector(row * width + at, size) + total


ADD_ADAPTERS = Kernel(_add_adapters)
