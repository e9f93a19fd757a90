"""The two kernels of LoRA. One multiplies each group of rows by its A, and the other by its B.

A decode step has few groups, so the first kernel also splits a row's inputs among programs. The
second adds up their results, always in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.adapters import AdapterMatrices
from engine.kernels.experts import Routing
from engine.kernels.gpu import FUSED_ARITHMETIC

_MIN_DOT_SIZE = 16
# A program takes so many inputs or outputs at once, and at most so many lines of a rank.
_BLOCK, _RANK_BLOCK = 64, 64
_INPUTS_PER_SPLIT, _OUTPUTS_PER_PROGRAM = 512, 256


@triton.jit
def _find_rows(
    groups: tl.tensor,
    places: tl.tensor,
    experts: tl.tensor,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's adapter slot, its entry in A and B, and its rows. Negative stands for none."""
    members = tl.arange(0, GROUP)
    if places is None:
        group, head = groups + tl.program_id(0) // TOP_K * (1 + GROUP), tl.program_id(0) % TOP_K
        slot = tl.load(group)
        entry, rows = slot * EXPERTS + head, tl.load(group + 1 + members) * TOP_K + head
    else:
        # The pairs of a group have different experts, so each has a program to itself.
        member, choice = tl.program_id(0) // TOP_K, tl.program_id(0) % TOP_K
        group = groups + member // GROUP * (1 + GROUP)
        row = tl.load(group + 1 + member % GROUP)
        pair = tl.load(places + row * TOP_K + choice, row >= 0, other=0)
        slot = tl.where(row >= 0, tl.load(group), -1)
        entry, rows = slot * EXPERTS + tl.load(experts + pair), tl.where(members == 0, pair, -1)
    return slot, entry.to(tl.int64), rows.to(tl.int64)


@triton.jit
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    low: tl.tensor,
    ranks: tl.tensor,
    groups: tl.tensor,
    places: tl.tensor,
    experts: tl.tensor,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    slot, entry, rows = _find_rows(groups, places, experts, GROUP, EXPERTS, TOP_K)
    part, split, is_row = tl.program_id(1), tl.program_id(2), (rows >= 0)[:, None]
    rank = tl.load(ranks + slot * PARTS + part, slot >= 0, other=0)
    for first in range(0, RANK, RANK_BLOCK):
        if first < rank:
            lines = (first + tl.arange(0, RANK_BLOCK))[None, :]
            own_a = a + ((entry * PARTS + part) * RANK + lines) * DEPTH
            total = tl.zeros([GROUP, RANK_BLOCK], tl.float32)
            for offset in range(0, SHARE, BLOCK):
                at = split * SHARE + offset + tl.arange(0, BLOCK)
                inputs = x + rows[:, None] * DEPTH + at[None, :]
                values = tl.load(inputs, is_row & (at < DEPTH)[None, :], other=0.0)
                weights = tl.load(own_a + at[:, None], (lines < rank) & (at < DEPTH)[:, None], 0.0)
                total = tl.dot(values, weights, total, input_precision="ieee")
            results = low + ((rows[:, None] * PARTS + part) * SPLITS + split) * RANK + lines
            tl.store(results, total, is_row & (lines < rank))


@triton.jit
def _expand(
    output: tl.tensor,
    b: tl.tensor,
    bounds: tl.tensor,
    low: tl.tensor,
    ranks: tl.tensor,
    groups: tl.tensor,
    places: tl.tensor,
    experts: tl.tensor,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    slot, entry, rows = _find_rows(groups, places, experts, GROUP, EXPERTS, TOP_K)
    part, is_row = tl.program_id(1), (rows >= 0)[:, None]
    rank = tl.load(ranks + slot * PARTS + part, slot >= 0, other=0)
    start, end = tl.load(bounds + part) + tl.program_id(2) * SHARE, tl.load(bounds + part + 1)
    for first in range(0, RANK, RANK_BLOCK):
        if (first < rank) & (start < end):
            lines = first + tl.arange(0, RANK_BLOCK)
            results = low + (rows[:, None] * PARTS + part) * SPLITS * RANK + lines[None, :]
            factors = tl.zeros([GROUP, RANK_BLOCK], tl.float32)
            for split in range(SPLITS):
                factors += tl.load(results + split * RANK, is_row & (lines < rank)[None, :], 0.0)
            own_b = b + (entry * RANK + lines[:, None]) * WIDTH
            for offset in range(0, SHARE, BLOCK):
                at = (start + offset + tl.arange(0, BLOCK))[None, :]
                weights = tl.load(own_b + at, (lines < rank)[:, None] & (at < end), other=0.0)
                added = tl.dot(factors.to(weights.dtype), weights, input_precision="ieee")
                cells, inside = output + rows[:, None] * WIDTH + at, is_row & (at < end)
                tl.store(cells, tl.load(cells, inside).to(tl.float32) + added, inside)
            # The next lines add to the same cells, which other threads may have written.
            tl.debug_barrier()


def add_adapters(
    output: Tensor,
    x: Tensor,
    matrices: AdapterMatrices,
    groups: Tensor,
    routing: Routing | None = None,
) -> None:
    a, b, ranks, bounds, widest_part, _ = matrices
    (_, num_experts, parts, rank, depth), group = a.shape, groups.shape[1] - 1
    places, experts = (routing.places, routing.experts) if routing else (None, None)
    top_k = x.shape[1:-1].numel()
    programs = len(groups) * top_k * (group if routing else 1)
    splits = triton.cdiv(depth, _INPUTS_PER_SPLIT)
    low = x.new_empty(len(x) * top_k, parts, splits, rank, dtype=torch.float32)
    rank_block = min(max(triton.next_power_of_2(rank), _MIN_DOT_SIZE), _RANK_BLOCK)
    sizes = group, num_experts, top_k, parts, rank, rank_block, _BLOCK, splits
    shared = low, ranks, groups, places, experts, *sizes
    _shrink[programs, parts, splits](x, a, *shared, depth, _INPUTS_PER_SPLIT, **FUSED_ARITHMETIC)
    _expand[programs, parts, triton.cdiv(widest_part, _OUTPUTS_PER_PROGRAM)](
        output, b, bounds, *shared, b.shape[3], _OUTPUTS_PER_PROGRAM, **FUSED_ARITHMETIC
    )
