"""The kernels of linear attention.

A program holds its part of one run's state in registers while it goes through the run, and then
takes another run from the list. It takes a short run a row at a time. For a long one, the scan has
a second form, which takes a tile of rows in a few matrix products.

That form comes from "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024). Row i adds to the
state its key times a change. The change is the row's value, less what the state recalls for its
key. Part of that was there before the tile, and the rest is from the changes of the tile's earlier
rows. So the changes solve a triangular system, whose matrix does not depend on the state.
`_prepare_tiles` inverts all those matrices at once, and `_scan_tiles` then carries the state from
tile to tile.

With `skips`, the same kernels are Mamba-2's selective scan. Its changes do not depend on the state,
so there is no system to solve, and the tiles are the chunks of "Transformers are SSMs" (Dao and Gu,
2024).

Tiles cut the step's rows evenly, so one may have rows of several runs. They are kept apart by masks
and never by a factor of 0, which would let a NaN through.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info

from engine.kernels import recurrence
from engine.kernels.gpu import FUSED_ARITHMETIC
from engine.kernels.recurrence import Decays, Runs

# A kernel may read only globals that are marked as constants.
_RUN_LENGTH = tl.constexpr(recurrence.RUN_LENGTH)
_POSITION = tl.constexpr(recurrence.POSITION)
_STATE = tl.constexpr(recurrence.STATE)
_CHECKPOINT = tl.constexpr(recurrence.CHECKPOINT)
_ROWS_TO_STOP = tl.constexpr(recurrence.ROWS_TO_STOP)
_LISTED_LENGTH = tl.constexpr(recurrence.LISTED_LENGTH)
_LISTED_ROW = tl.constexpr(recurrence.LISTED_ROW)
_NUM_COLUMNS = tl.constexpr(recurrence.NUM_COLUMNS)

_CHANNELS_PER_PROGRAM, _VALUES_PER_PROGRAM = 256, 32
_CONVOLVED_ROWS = 8
# A run of up to so many rows is faster a row at a time.
_SHORT_RUN = 4
# How many runs have programs of their own, in a step that is not only decodes.
_RUNS_AT_ONCE, _LONG_RUNS_AT_ONCE = 32, 4


class _Tiling(NamedTuple):
    rows: int
    values: int
    warps: int


def _tiling(dtype: torch.dtype, key_dim: int) -> _Tiling | None:
    """None without tensor cores, where matrix products would gain nothing."""
    if not target_info.cuda_capability_geq(8):
        return None
    if dtype == torch.float32:
        return _Tiling(rows=16, values=16, warps=4)
    is_hopper = target_info.cuda_capability_geq(9) and not target_info.cuda_capability_geq(10)
    if is_hopper and key_dim <= 128:
        # Elsewhere so many rows overflow the registers or the shared memory.
        return _Tiling(rows=64, values=32, warps=8)
    return _Tiling(rows=32, values=16, warps=4)


@triton.jit
def _listed_run(runs: tl.tensor, index: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its first row and its length, which is 0 past the end of the list."""
    entry = runs + index * _NUM_COLUMNS
    length = tl.load(entry + _LISTED_LENGTH, index < rows, other=0).to(tl.int32)
    return tl.load(entry + _LISTED_ROW, index < rows, other=0), length


@triton.jit(do_not_specialize=["rows"])
def _convolve_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As if the step were one run, which is right for all but the first few rows of each."""
    own = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, cells = (own < rows) & (channels < CHANNELS), own * CHANNELS + channels
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, channels < CHANNELS, other=0.0)
    for back in tl.static_range(TAPS):
        inputs = tl.load(x + cells - back * CHANNELS, inside & (own >= back), other=0.0)
        tap = weight + (TAPS - 1 - back) * CHANNELS
        total += inputs.to(tl.float32) * tl.load(tap + channels, channels < CHANNELS, other=0.0)
    tl.store(output + cells, total * tl.sigmoid(total), inside)


@triton.jit(do_not_specialize=["rows", "has_middles"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rings: tl.tensor,
    runs: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    has_middles: tl.tensor,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """After `_convolve_rows` it takes only a run's first rows, and those that a ring must keep."""
    places = tl.arange(0, PADDED_TAPS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, cells = (places < TAPS) & (channels < CHANNELS), places * CHANNELS + channels
    index = tl.program_id(0)
    first_row, length = _listed_run(runs, index, rows)
    while length > 0:
        start = tl.load(runs + first_row * _NUM_COLUMNS + _POSITION).to(tl.int32)
        own = rings + tl.load(runs + first_row * _NUM_COLUMNS + _STATE) * STRIDE
        ring = tl.where(start > 0, tl.load(own + cells, inside, other=0.0), 0.0)
        offset = 0
        while offset < length:
            row, newest = first_row + offset, (start + offset) % TAPS
            fresh = tl.load(x + row * CHANNELS + channels, channels < CHANNELS, other=0.0)
            checkpoint = tl.load(runs + row * _NUM_COLUMNS + _CHECKPOINT)
            to_stop = tl.load(runs + row * _NUM_COLUMNS + _ROWS_TO_STOP).to(tl.int32)
            ring = tl.where(places == newest, fresh.to(tl.float32), ring)
            if offset < TAPS or has_middles == 0:
                # The newest input meets the last tap.
                taps = (places + TAPS - 1 - newest) % TAPS
                weights = tl.load(weight + taps * CHANNELS + channels, inside, other=0.0)
                total = tl.sum(ring * weights, axis=0, keep_dims=True)
                if bias is not None:
                    total += tl.load(bias + channels, channels < CHANNELS, other=0.0)
                result = total * tl.sigmoid(total)
                tl.store(output + row * CHANNELS + channels, result, channels < CHANNELS)
                offset += 1
            else:
                offset += tl.maximum(to_stop - TAPS, 1)
            if checkpoint > 0:
                tl.store(rings + checkpoint * STRIDE + cells, ring, inside)
        tl.store(own + cells, ring, inside)
        index += tl.num_programs(0)
        first_row, length = _listed_run(runs, index, rows)


def _runs_at_once(runs: Runs) -> int:
    return len(runs.table) if runs.only_decodes else min(len(runs.table), _RUNS_AT_ONCE)


def convolve(
    x: Tensor, weight: Tensor, rings: Tensor, runs: Runs, bias: Tensor | None = None
) -> Tensor:
    (taps, channels), output = weight.shape, torch.empty_like(x)
    blocks = triton.cdiv(channels, _CHANNELS_PER_PROGRAM)
    if not runs.only_decodes:
        _convolve_rows[blocks, triton.cdiv(len(x), _CONVOLVED_ROWS)](
            *(x, weight, bias, output, len(x)),
            *(taps, channels, _CONVOLVED_ROWS, _CHANNELS_PER_PROGRAM),
            num_warps=2,
            **FUSED_ARITHMETIC,
        )
    _convolve[_runs_at_once(runs), blocks](
        *(x, weight, bias, rings, runs.table, output, len(x), int(not runs.only_decodes)),
        *(rings.stride(0), taps, channels, triton.next_power_of_2(taps), _CHANNELS_PER_PROGRAM),
        num_warps=2,
        **FUSED_ARITHMETIC,
    )
    return output


@triton.jit
def _inputs(
    heads: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a value head's query, key and value begin."""
    ALL_KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    inputs = heads + rows * (2 * ALL_KEYS + HEADS * VALUE_DIM)
    query = inputs + head // (HEADS // KEY_HEADS) * KEY_DIM
    return query, query + ALL_KEYS, inputs + 2 * ALL_KEYS + head * VALUE_DIM


@triton.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, axis=-1) + 1e-6)


@triton.jit
def _strength_and_log_kept(
    gates: tl.tensor,
    rate: tl.tensor,
    bias: tl.tensor,
    skips: tl.tensor,
    limits: tl.tuple,
    GATES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    x = tl.load(gates + GATES).to(tl.float32) + bias
    # Mamba's steps are often near a thousandth, of which a sum with 1 would keep few digits.
    y = tl.exp(-tl.abs(x))
    step = tl.maximum(x, 0.0) + tl.where(y < 0.03, y * (1 - y * (0.5 - y / 3)), tl.log(1 + y))
    if skips is None:
        strength = tl.sigmoid(tl.load(gates).to(tl.float32))
    else:
        step = tl.where(step < limits[0], limits[0], tl.where(step > limits[1], limits[1], step))
        strength = step
    return strength, -rate * step


@triton.jit
def _skip_and_gate(
    answers: tl.tensor, values: tl.tensor, skip: tl.tensor, gates: tl.tensor
) -> tl.tensor:
    gates = gates.to(tl.float32)
    return (answers + values * skip) * gates * tl.sigmoid(gates)


@triton.jit(do_not_specialize=["rows", "longest"])
def _scan_rows(
    heads: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    limits: tl.tuple,
    skips: tl.tensor,
    matrices: tl.tensor,
    runs: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    longest: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    GATES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Takes the runs of up to `longest` rows."""
    index, head = tl.program_id(0), tl.program_id(1)
    dims, columns = tl.arange(0, PADDED_KEY_DIM), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    present = columns < VALUE_DIM
    inside = (dims < KEY_DIM)[:, None] & present[None, :]
    cells = dims[:, None] * VALUE_DIM + columns[None, :]
    position_cells = KEY_DIM * VALUE_DIM + columns
    matrices += head * (KEY_DIM + 1) * VALUE_DIM
    rate, bias = tl.load(rates + head), tl.load(biases + head)

    first_row, length = _listed_run(runs, index, rows)
    while length > 0:
        if length <= longest:
            start = tl.load(runs + first_row * _NUM_COLUMNS + _POSITION).to(tl.int32)
            own = matrices + tl.load(runs + first_row * _NUM_COLUMNS + _STATE) * STRIDE
            matrix = tl.where(start > 0, tl.load(own + cells, inside, other=0.0), 0.0)
            last_position = tl.load(own + position_cells, present, other=0.0)
            last_position = tl.where(start > 0, last_position, -1.0)
            for offset in range(length):
                row, position = first_row + offset, (start + offset).to(tl.float32)
                at = _inputs(heads, row, head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM)
                query = tl.load(at[0] + dims, dims < KEY_DIM, other=0.0)
                key = tl.load(at[1] + dims, dims < KEY_DIM, other=0.0)
                value = tl.load(at[2] + columns, present, other=0.0).to(tl.float32)
                own_gates = gates + row * (GATES + HEADS)
                strength, log_kept = _strength_and_log_kept(
                    own_gates + head, rate, bias, skips, limits, GATES
                )

                is_new = last_position != position
                matrix *= tl.where(is_new, tl.exp(log_kept), 1.0)[None, :]
                error = value
                if skips is None:
                    query, key = query * _inverse_length(query), key * _inverse_length(key)
                    error -= tl.sum(matrix * key[:, None], axis=0)
                matrix += key[:, None] * tl.where(is_new, error * strength, 0.0)[None, :]
                last_position = tl.zeros_like(last_position) + position
                answer = tl.sum(matrix * query[:, None], axis=0)
                if skips is None:
                    answer *= KEY_DIM**-0.5
                else:
                    gate = tl.load(own_gates + head * VALUE_DIM + columns, present, other=0.0)
                    answer = _skip_and_gate(answer, value, tl.load(skips + head), gate)
                tl.store(output + (row * HEADS + head) * VALUE_DIM + columns, answer, present)
                checkpoint = tl.load(runs + row * _NUM_COLUMNS + _CHECKPOINT)
                if checkpoint > 0:
                    copy = matrices + checkpoint * STRIDE
                    tl.store(copy + cells, matrix, inside)
                    tl.store(copy + position_cells, last_position, present)
            # Several threads read each position, and one of them is about to write it.
            tl.debug_barrier()
            tl.store(own + cells, matrix, inside)
            tl.store(own + position_cells, last_position, present)
        index += tl.num_programs(0)
        first_row, length = _listed_run(runs, index, rows)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    # With float32, three products in tf32 together keep its precision.
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def _invert(lower: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus a matrix that has entries only below its diagonal.

    From the inverses of two neighbouring blocks on the diagonal, two products give that of the
    block of twice their size. A power series would take no more products, but its terms grow huge.
    """
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0)).to(lower.dtype)
    size = 2
    while size < TILE:
        corners = tl.where((i ^ j >= size) & (i ^ j < 2 * size), lower, 0.0)
        inverse -= _dot(_dot(inverse, corners).to(lower.dtype), inverse).to(lower.dtype)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["rows"])
def _prepare_tiles(
    heads: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    limits: tl.tuple,
    skips: tl.tensor,
    matrices: tl.tensor,
    runs: tl.tensor,
    squares: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    GATES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes all that a tile needs of a head and that does not depend on the state.

    A part is those rows of the tile that have the same stop. No row sees another part.
    """
    head, tile = tl.program_id(0), tl.program_id(1).to(tl.int64)
    places, dims = tl.arange(0, TILE), tl.arange(0, PADDED_KEY_DIM)[None, :]
    i, j = places[:, None], places[None, :]
    # Past the step's end its last row stands in, and nothing reads the results.
    own = tl.minimum(tile * TILE + places, rows - 1)
    table = runs + own * _NUM_COLUMNS
    to_stop = tl.load(table + _ROWS_TO_STOP).to(tl.int32)
    is_last = (to_stop <= 1).to(tl.int32)
    part = tl.cumsum(is_last, axis=0) - is_last
    together = part[:, None] == part[None, :]

    own_gates = gates + own * (GATES + HEADS) + head
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    strength, log_kept = _strength_and_log_kept(own_gates, rate, bias, skips, limits, GATES)
    position = tl.load(table + _POSITION)
    goes_on = (tl.load(table + _RUN_LENGTH) > 0) & (position > 0)
    state = matrices + tl.load(table + _STATE) * STRIDE + head * (KEY_DIM + 1) * VALUE_DIM
    is_new = tl.load(state + KEY_DIM * VALUE_DIM, goes_on, other=-1.0) != position.to(tl.float32)
    strength, log_kept = tl.where(is_new, strength, 0.0), tl.where(is_new, log_kept, 0.0)

    # How much is kept from the part's start to each row, from each row to its end, and from row j
    # to row i. The logarithm of each is a difference of two sums, so those need more digits than
    # float32 has. They run through all parts, so they take no NaN.
    strength = tl.where(log_kept == log_kept, strength, log_kept)
    terms = tl.where(log_kept > -100, log_kept, -100.0).to(tl.float64)
    sums = tl.cumsum(terms, axis=0)
    firsts = tl.sum((part[:, None] < part[None, :]).to(tl.int32), axis=0)
    lasts = tl.minimum(places + tl.maximum(to_stop, 1), TILE) - 1
    from_start = tl.exp((sums - tl.gather(sums - terms, firsts, axis=0)).to(tl.float32))
    to_end = tl.exp((tl.gather(sums, lasts, axis=0) - sums).to(tl.float32))
    high = sums.to(tl.float32)
    low = (sums - high).to(tl.float32)
    between = tl.exp(tl.minimum(high[:, None] - high[None, :] + (low[:, None] - low[None, :]), 0))

    at = _inputs(heads, own[:, None], head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM)
    queries = tl.load(at[0] + dims, dims < KEY_DIM, other=0.0)
    keys = tl.load(at[1] + dims, dims < KEY_DIM, other=0.0)
    if skips is None:
        query_scale, key_scale = _inverse_length(queries) * KEY_DIM**-0.5, _inverse_length(keys)
    else:
        query_scale, key_scale = tl.full((TILE,), 1, tl.float32), tl.full((TILE,), 1, tl.float32)
    between *= key_scale[None, :]

    factors += (tile * HEADS + head) * 5 * TILE + places
    tl.store(factors, strength)
    tl.store(factors + TILE, strength * key_scale * from_start)
    tl.store(factors + 2 * TILE, query_scale * from_start)
    tl.store(factors + 3 * TILE, key_scale * to_end)
    tl.store(factors + 4 * TILE, from_start)

    squares += (tile * HEADS + head) * 2 * TILE * TILE + i * TILE + j
    scores = _dot(queries, tl.trans(keys)) * between * query_scale[:, None]
    tl.store(squares + TILE * TILE, tl.where(together & (j <= i), scores, 0.0))
    if skips is None:
        overlaps = _dot(keys, tl.trans(keys)) * between * (strength * key_scale)[:, None]
        # A NaN would spread to other parts. It still reaches its own, through keys or factors.
        overlaps = tl.where(together & (j < i) & (overlaps == overlaps), overlaps, 0.0)
        if keys.dtype != tl.float32:
            # No entry of it or of its inverse is above 1, and float16 has more digits.
            overlaps = overlaps.to(tl.float16)
        tl.store(squares, _invert(overlaps, TILE).to(tl.float32))


@triton.jit(do_not_specialize=["rows", "longest_skipped"])
def _scan_tiles(
    heads: tl.tensor,
    gates: tl.tensor,
    skips: tl.tensor,
    squares: tl.tensor,
    factors: tl.tensor,
    matrices: tl.tensor,
    runs: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    longest_skipped: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    GATES: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, head = tl.program_id(2), tl.program_id(1)
    dtype: tl.constexpr = heads.dtype.element_ty
    dims, columns = tl.arange(0, PADDED_KEY_DIM), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places, present = tl.arange(0, TILE), columns < VALUE_DIM
    inside = (dims < KEY_DIM)[:, None] & present[None, :]
    cells = dims[:, None] * VALUE_DIM + columns[None, :]
    matrices += head * (KEY_DIM + 1) * VALUE_DIM
    squares += head * 2 * TILE * TILE + places[:, None] * TILE + places[None, :]
    factors += head * 5 * TILE
    lines = places[:, None] * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    gates += places[:, None] * (GATES + HEADS) + head * VALUE_DIM + columns
    output += (places[:, None] * HEADS + head) * VALUE_DIM + columns

    first_row, length = _listed_run(runs, index, rows)
    while length > longest_skipped:
        start = tl.load(runs + first_row * _NUM_COLUMNS + _POSITION)
        own = matrices + tl.load(runs + first_row * _NUM_COLUMNS + _STATE) * STRIDE
        matrix = tl.where(start > 0, tl.load(own + cells, inside, other=0.0), 0.0)
        first, end = first_row.to(tl.int32), first_row.to(tl.int32) + length
        while first < end:
            stop = first + tl.load(runs + first * _NUM_COLUMNS + _ROWS_TO_STOP).to(tl.int32)
            for tile in tl.range(first // TILE, tl.cdiv(stop, TILE), num_stages=3):
                top = tl.cast(tile, tl.int64) * TILE
                mine = ((places >= first - tile * TILE) & (places < stop - tile * TILE))[:, None]
                at = _inputs(heads, top, head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM)
                queries = tl.load(at[0] + lines + dims, mine & (dims < KEY_DIM), other=0.0)
                keys = tl.load(at[1] + lines + dims, mine & (dims < KEY_DIM), other=0.0)
                values = tl.load(at[2] + lines + columns, mine & present, other=0.0)
                prepared = top * HEADS
                scores = tl.load(squares + (prepared * 2 + TILE) * TILE)
                own_factors = factors + prepared * 5
                of_rows = own_factors + places[:, None]
                strength = tl.load(of_rows, mine, other=0.0)
                answer_scale = tl.load(of_rows + 2 * TILE, mine, other=0.0)
                write_scale = tl.load(of_rows + 3 * TILE, mine, other=0.0)
                kept = tl.load(own_factors + 4 * TILE + tl.minimum(stop - tile * TILE, TILE) - 1)

                before = matrix.to(dtype)
                changes = values * strength
                if skips is None:
                    errors = changes - _dot(keys, before) * tl.load(of_rows + TILE, mine, other=0.0)
                    changes = _dot(tl.load(squares + prepared * 2 * TILE), errors.to(dtype))
                answers = _dot(scores, changes.to(dtype), _dot(queries, before) * answer_scale)
                if skips is not None:
                    own_gates = tl.load(gates + top * (GATES + HEADS), mine & present, other=0.0)
                    answers = _skip_and_gate(answers, values, tl.load(skips + head), own_gates)
                tl.store(output + top * HEADS * VALUE_DIM, answers, mine & present)
                if dtype == tl.float16:
                    # The scale of a very short key could take a change out of float16's range.
                    keys = (keys * write_scale).to(dtype)
                else:
                    changes *= write_scale
                matrix = _dot(tl.trans(keys), changes.to(dtype), matrix * kept)

            last = runs + (stop - 1) * _NUM_COLUMNS
            position = tl.load(last + _POSITION).to(tl.float32) + tl.zeros((BLOCK,), tl.float32)
            checkpoint = tl.load(last + _CHECKPOINT)
            if checkpoint > 0:
                copy = matrices + checkpoint * STRIDE
                tl.store(copy + cells, matrix, inside)
                tl.store(copy + KEY_DIM * VALUE_DIM + columns, position, present)
            if stop == end:
                tl.store(own + cells, matrix, inside)
                tl.store(own + KEY_DIM * VALUE_DIM + columns, position, present)
            first = stop
        index += tl.num_programs(2)
        first_row, length = _listed_run(runs, index, rows)


def scan(
    heads: Tensor,
    gates: Tensor,
    decays: Decays,
    matrices: Tensor,
    runs: Runs,
    skips: Tensor | None = None,
) -> Tensor:
    """The selective scan if there are `skips`, or else the delta rule."""
    num_heads, key_dim, value_dim = matrices.shape[1], matrices.shape[2] - 1, matrices.shape[3]
    num_key_heads = (heads.shape[1] - num_heads * value_dim) // (2 * key_dim)
    rows, padded_key_dim = len(heads), max(triton.next_power_of_2(key_dim), 16)
    sizes = matrices.stride(0), num_key_heads, num_heads, key_dim, value_dim, padded_key_dim
    # The last of these is how many gates a row has before its inputs for the decays.
    shape = *sizes, gates.shape[1] - num_heads
    inputs = heads, gates, *decays, skips, matrices, runs.table
    tiling = None if runs.only_decodes else _tiling(heads.dtype, key_dim)
    output = heads.new_empty(rows, num_heads, value_dim)
    _scan_rows[_runs_at_once(runs), num_heads, triton.cdiv(value_dim, _VALUES_PER_PROGRAM)](
        *(*inputs, output, rows, _SHORT_RUN if tiling else rows),
        *(*shape, _VALUES_PER_PROGRAM),
        num_warps=2,
        **FUSED_ARITHMETIC,
    )
    if not tiling:
        return output

    tile = tiling.rows
    tiles = triton.cdiv(rows, tile)
    squares = heads.new_empty(tiles, num_heads, 2, tile, tile)
    factors = matrices.new_empty(tiles, num_heads, 5, tile)
    _prepare_tiles[num_heads, tiles](
        *(*inputs, squares, factors, rows, *shape, tile),
        num_warps=4,
        **FUSED_ARITHMETIC,
    )
    _scan_tiles[triton.cdiv(value_dim, tiling.values), num_heads, _LONG_RUNS_AT_ONCE](
        *(heads, gates, skips, squares, factors, matrices, runs.table, output, rows, _SHORT_RUN),
        *(*shape, tile, tiling.values),
        num_warps=tiling.warps,
        **FUSED_ARITHMETIC,
    )
    return output
