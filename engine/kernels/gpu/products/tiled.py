"""One Triton kernel for every kind of weight, and for a single matrix or for experts.

It computes the transposed product, weights times inputs. That puts the weights on the side of the
tensor cores that is read from registers, where they were dequantized, and few rows on the side
that may be narrow. Sizes are arguments and not constants, so a model's matrices share kernels.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.experts import Routing
from engine.kernels.gpu import FUSED_ARITHMETIC
from engine.kernels.gpu.layers import activate
from engine.kernels.gpu.minifloats import as_bytes_if_fp8
from engine.kernels.gpu.products.rounding import round_to_fp8
from engine.kernels.gpu.products.stored import StoredWeight, read_tile
from engine.kernels.interface import SILU, Activation

# So many tiles of rows go through the weights together, and share them in the card's cache.
_BAND = 8


@triton.jit
def _rows_of_tile(
    tile: tl.tensor, ends: tl.tensor, num_experts: int, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its first pair, and the end of the expert's. A spare one has none."""
    experts = tl.arange(0, EXPERTS)
    inside = experts < num_experts
    stops = tl.load(ends + experts, inside, other=0)
    starts = tl.load(ends + experts - 1, inside & (experts > 0), other=0)
    tiles = (stops - starts + ROWS - 1) // ROWS
    index = tile - (tl.cumsum(tiles, axis=0) - tiles)
    own = ((index >= 0) & (index < tiles)).to(tl.int32)
    return tl.sum(own * experts), tl.sum(own * (starts + index * ROWS)), tl.sum(own * stops)


@triton.jit
def _add_up(parts: tl.tensor, splits: tl.tensor, rows: tl.tensor, end_row: tl.tensor) -> tl.tensor:
    """In a fixed order, so it does not matter which part was last. Four are read at once."""
    total = tl.zeros(parts.shape, tl.float32)
    for first in range(0, splits, 4):
        for later in tl.static_range(4):
            inside = rows[None, :] < tl.where(first + later < splits, end_row, 0)
            # Other multiprocessors wrote these, so this one's own cache must be bypassed.
            part = parts + (first + later) * parts.numel
            total += tl.load(part, inside, other=0.0, cache_modifier=".cg")
    return total


@triton.jit(do_not_specialize=["num_rows", "x_stride", "num_experts", "splits", "is_gated"])
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,  # None unless x has codes of FP8
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    output_scales: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,  # None for a single matrix
    sources: tl.tensor,
    partials: tl.tensor,  # None if the tile is never shared
    arrivals: tl.tensor,
    output: tl.tensor,
    num_rows: int,
    x_stride: int,
    outputs: int,
    inputs: int,
    num_experts: int,
    splits: int,
    is_gated: int,
    slope: float,
    cubic: float,
    offset: float,
    limit: float,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    PIECE: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    band, split = tl.program_id(2) // splits, tl.program_id(2) % splits
    tile = band * tl.num_programs(0) + tl.program_id(0)
    if ends is None:
        expert, first_row, end_row = tl.zeros([], tl.int32), tile * ROWS, num_rows
    else:
        expert, first_row, end_row = _rows_of_tile(tile, ends, num_experts, EXPERTS, ROWS)
    if first_row >= end_row:
        return
    expert, rows = expert.to(tl.int64), first_row + tl.arange(0, ROWS)
    is_row, x_rows = rows < end_row, rows.to(tl.int64)
    if sources is not None:
        x_rows = tl.where(is_gated != 0, tl.load(sources + rows, is_row, other=0), x_rows)
    # Eight outputs of the matrix's first half alternate with eight of its second. The tensor cores
    # then leave a gate and its up in the same thread.
    half, at = tl.cdiv(outputs, 16) * 8, tl.arange(0, COLUMNS)
    first_column = tl.program_id(1) * (COLUMNS // 2)
    lines = first_column + at // 16 * 8 + at // 8 % 2 * half + at % 8
    lines = tl.max_contiguous(tl.multiple_of(lines, 8), 8)
    is_line = lines < outputs

    total, share = tl.zeros([COLUMNS, ROWS], tl.float32), tl.cdiv(inputs, DEPTH * splits)
    end_step = tl.minimum((split + 1) * share, tl.cdiv(inputs, DEPTH))
    # Unless the loop itself names its stages, Triton does not prefetch scales of the results.
    for step in tl.range(split * share, end_step, num_stages=STAGES):
        depth = step * DEPTH + tl.arange(0, DEPTH)
        inside = is_row[:, None] & (depth < inputs)[None, :]
        if order is not None:
            depth = tl.load(order + expert * inputs + depth, depth < inputs, other=0)
        operand = tl.load(x + x_rows[:, None] * inputs + depth[None, :], inside, other=0.0)
        weights = read_tile(
            *(values, scales, offsets, expert, lines, step * DEPTH, outputs, inputs),
            GROUP=GROUP if x_scales is None else 0,
            PIECE=PIECE,
            DEPTH=DEPTH,
            DTYPE=operand.dtype,
            KIND=KIND,
        )
        if x_scales is not None and GROUP:
            group = step * DEPTH // GROUP
            own = scales + (expert * tl.cdiv(inputs, GROUP) + group) * outputs + lines
            scale = tl.load(own, is_line, other=0.0)
            # Triton would have every thread fetch all of a smaller load for itself.
            twice = x_scales + group * x_stride + x_rows[:, None] + tl.zeros([1, 2], tl.int32)
            x_scale, _ = tl.load(twice, is_row[:, None], other=0.0).split()
            total += tl.dot(weights, operand.T) * scale[:, None] * x_scale[None, :]
        else:
            total = tl.dot(weights, operand.T, total, input_precision="ieee")

    if partials is not None:  # noqa: SIM102 (Triton settles this one as it compiles)
        if splits > 1:
            place = tile * tl.num_programs(1) + tl.program_id(1)
            parts = partials + place * splits * total.numel
            parts += tl.arange(0, ROWS)[None, :] * COLUMNS + at[:, None]
            tl.store(parts + split * total.numel, total, is_row[None, :])
            # One thread counts for the whole program, so all the others must have stored theirs.
            tl.debug_barrier()
            if tl.atomic_add(arrivals + place, 1, sem="acq_rel") + 1 < splits:
                return
            tl.store(arrivals + place, 0)
            total = _add_up(parts, splits, rows, end_row)
    if output_scales is not None:
        total *= tl.load(output_scales + expert * outputs + lines, is_line, other=0.0)[:, None]
        if x_scales is not None:
            total *= tl.load(x_scales + x_rows, is_row, other=0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + expert * outputs + lines, is_line, other=0.0)[:, None]
    halves = total.reshape(COLUMNS // 16, 2, 8, ROWS).permute(3, 0, 2, 1)
    first, second = halves.reshape(ROWS, COLUMNS // 2, 2).split()
    columns = (first_column + tl.arange(0, COLUMNS // 2))[None, :]
    is_result = is_row[:, None] & (columns < half)
    if is_gated:
        activated = activate(first, second, slope, cubic, offset, limit)
        tl.store(output + rows.to(tl.int64)[:, None] * half + columns, activated, is_result)
    else:
        results = output + rows.to(tl.int64)[:, None] * outputs + columns
        tl.store(results, first, is_result & (columns < outputs))
        tl.store(results + half, second, is_result & (columns + half < outputs))


class Tiled(NamedTuple):
    """A program computes `rows` by `columns` of the result, from `depth` inputs at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # While there would be no more programs than this, several share a tile's inputs (split-K).
    programs: int = 0
    rounds_inputs: bool = False

    @property
    def name(self) -> str:
        return "tiled_fp8_product" if self.rounds_inputs else "tiled_product"

    def multiply(
        self,
        weight: StoredWeight,
        x: Tensor,
        routing: Routing | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        """With an activation, experts take the rows themselves, and not a copy for each pair."""
        *stack, outputs, inputs = weight.shape
        shape = routing.sources.shape if routing else x.shape[:1]
        num_rows, experts = shape.numel(), math.prod(stack)
        output = x.new_empty(*shape, outputs // 2 if activation else outputs)
        x, x_scales, values = x.flatten(0, -2), None, as_bytes_if_fp8(weight.values)
        if self.rounds_inputs:
            (x, x_scales), values = round_to_fp8(x, weight.group_size), weight.values
        # The last tile of each expert may be short. The host does not know, and need not wait.
        down = min(num_rows, triton.cdiv(num_rows, self.rows) + experts - 1)
        band, across = min(down, _BAND), triton.cdiv(outputs, self.columns)
        splits, partials = self.count_splits(down * across, inputs), None
        if self.programs:
            size = down * across * splits * self.rows * self.columns if splits > 1 else 1
            partials = x.new_empty(size, dtype=torch.float32)
        _multiply[band, across, triton.cdiv(down, band) * splits](
            *(x, x_scales, values, weight.scales, weight.offsets, weight.output_scales),
            *(weight.order if routing else None, weight.bias),
            *((routing.extents, routing.sources) if routing else (None, None)),
            *(partials, weight.arrivals, output, num_rows, len(x), outputs, inputs, experts),
            *(splits, int(activation is not None), *map(float, (activation or SILU).coefficients)),
            *(weight.kind, weight.group_size, math.gcd(weight.group_size, self.depth)),
            *(triton.next_power_of_2(experts), self.rows, self.columns, self.depth, self.stages),
            num_warps=self.warps,
            num_stages=self.stages,
            **FUSED_ARITHMETIC,
        )
        return output

    def count_splits(self, tiles: int, inputs: int) -> int:
        steps = triton.cdiv(inputs, self.depth)
        # Each takes at least two steps, and none is left without any.
        share = max(triton.cdiv(steps, max(self.programs // tiles, 1)), 2)
        return triton.cdiv(steps, share)
