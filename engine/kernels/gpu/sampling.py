"""Sampling with fixed shapes, so that it fits in a CUDA graph, and with no sort.

Each program branches on its own row's settings, so a row pays only for what it asked for.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import sampling
from engine.kernels.sampling import SamplingTables

# A kernel may read only globals that are marked as constants.
_TEMPERATURE = tl.constexpr(sampling.TEMPERATURE)
_TOP_K = tl.constexpr(sampling.TOP_K)
_TOP_P = tl.constexpr(sampling.TOP_P)
_MIN_P = tl.constexpr(sampling.MIN_P)
_SEED_LOW = tl.constexpr(sampling.SEED_LOW)
_SEED_HIGH = tl.constexpr(sampling.SEED_HIGH)
_ADJUSTED = tl.constexpr(sampling.ADJUSTED)
_REPETITION_PENALTY = tl.constexpr(sampling.REPETITION_PENALTY)
_PRESENCE_PENALTY = tl.constexpr(sampling.PRESENCE_PENALTY)
_FREQUENCY_PENALTY = tl.constexpr(sampling.FREQUENCY_PENALTY)
_MIN_LENGTH = tl.constexpr(sampling.MIN_LENGTH)
_NUM_SETTINGS = tl.constexpr(sampling.NUM_SETTINGS)
_STOP_FLAG = tl.constexpr(sampling.STOP_FLAG)
_PROMPT_FLAG = tl.constexpr(sampling.PROMPT_FLAG)
_OUTPUT_UNIT = tl.constexpr(sampling.OUTPUT_UNIT)

_BLOCK = 4096
_SEARCH_BLOCK = 1024


@triton.jit
def _score(
    logits: tl.tensor,
    scores: tl.tensor,
    settings: tl.tensor,
    bias: tl.tensor,
    history: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    WITH_TEMPERATURE: tl.constexpr,
) -> None:
    """Store the adjusted logits as float32 scores. The two may be the same tensor."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCABULARY
    slot = tl.load(slots + row)
    setting = settings + slot * _NUM_SETTINGS
    score = tl.load(logits + row * VOCABULARY + tokens, inside).to(tl.float32)
    if tl.load(setting + _ADJUSTED) > 0:
        score += tl.load(bias + slot * VOCABULARY + tokens, inside)
        entry = tl.load(history + slot * VOCABULARY + tokens, inside)
        repetition = tl.load(setting + _REPETITION_PENALTY).to(tl.float32)
        repeated = tl.where(score > 0, score / repetition, score * repetition)
        score = tl.where(entry >= _PROMPT_FLAG, repeated, score)
        times = (entry // _OUTPUT_UNIT).to(tl.float32)
        score -= times * tl.load(setting + _FREQUENCY_PENALTY).to(tl.float32)
        score -= tl.minimum(times, 1.0) * tl.load(setting + _PRESENCE_PENALTY).to(tl.float32)
        too_short = tl.load(positions + row) + 1 < tl.load(setting + _MIN_LENGTH).to(tl.int64)
        score = tl.where(too_short & ((entry & _STOP_FLAG) > 0), float("-inf"), score)
    if WITH_TEMPERATURE:
        temperature = tl.load(setting + _TEMPERATURE).to(tl.float32)
        if temperature > 0:
            score /= temperature
    tl.store(scores + row * VOCABULARY + tokens, score, inside)


@triton.jit
def _widest_gap(
    scores: tl.tensor,
    peak: tl.tensor,
    limit: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """How far below the peak one must go to collect `wanted` tokens, or that share of the mass.

    Only tokens within `limit` of the peak count. Gaps are not negative, so they order as their
    bits do: each pass over the row settles four bits of the answer, and eight make it exact.
    """
    digits = tl.arange(0, 16).to(tl.uint32)
    found = tl.zeros([], tl.uint32)
    for settled in range(8):
        shift = tl.cast(28 - 4 * settled, tl.uint32)
        # For each value of the next digit, the largest gap that has it.
        bounds = found + ((digits + 1) << shift) - 1
        collected = tl.zeros([16, BLOCK], tl.float32)
        for start in range(0, VOCABULARY, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            score = tl.load(scores + tokens, tokens < VOCABULARY, other=float("-inf"))
            gap = tl.abs(peak - score)
            weight = tl.where(gap <= limit, tl.exp(-gap) if BY_MASS else 1.0, 0.0)
            within = gap.to(tl.uint32, bitcast=True)[None, :] <= bounds[:, None]
            collected += tl.where(within, weight[None, :], 0.0)
        totals = tl.sum(collected, axis=1)
        if BY_MASS and settled == 0:
            wanted *= tl.max(totals)
        found += tl.min(tl.where(totals >= wanted, digits, 15)) << shift
    return tl.minimum(found, limit.to(tl.uint32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _find_cutoff(
    scores: tl.tensor,
    cutoffs: tl.tensor,
    settings: tl.tensor,
    slots: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store each row's peak score, and how far below it top-k, top-p and min-p reach."""
    row = tl.program_id(0).to(tl.int64)
    setting = settings + tl.load(slots + row) * _NUM_SETTINGS
    row_scores = scores + row * VOCABULARY
    peak = tl.zeros([], tl.float32)
    reach = tl.full([], float("inf"), tl.float32)
    if tl.load(setting + _TEMPERATURE) > 0:
        peaks = tl.full([BLOCK], float("-inf"), tl.float32)
        for start in range(0, VOCABULARY, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            score = tl.load(row_scores + tokens, tokens < VOCABULARY, other=float("-inf"))
            peaks = tl.maximum(peaks, score)
        peak = tl.max(peaks)
        top_k = tl.load(setting + _TOP_K).to(tl.float32)
        if top_k > 0:
            reach = _widest_gap(row_scores, peak, reach, top_k, False, VOCABULARY, BLOCK)
        top_p = tl.load(setting + _TOP_P).to(tl.float32)
        if top_p < 1:
            reach = _widest_gap(row_scores, peak, reach, top_p, True, VOCABULARY, BLOCK)
        min_p = tl.load(setting + _MIN_P).to(tl.float32)
        if min_p > 0:
            reach = tl.minimum(reach, tl.abs(tl.log(min_p)))
    tl.store(cutoffs + 2 * row, peak)
    tl.store(cutoffs + 2 * row + 1, reach)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _draw(
    scores: tl.tensor,
    cutoffs: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    settings: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the winner of each block of each row."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    setting = settings + tl.load(slots + row) * _NUM_SETTINGS
    score = tl.load(scores + row * VOCABULARY + tokens, tokens < VOCABULARY, other=float("-inf"))
    if tl.load(setting + _TEMPERATURE) > 0:
        seed_low = tl.load(setting + _SEED_LOW).to(tl.uint32)
        seed_high = tl.load(setting + _SEED_HIGH).to(tl.uint32)
        key = _mix(seed_low + _mix(seed_high + tl.load(positions + row).to(tl.uint32)))
        bits = _mix(_mix(tokens.to(tl.uint32)) ^ key)
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # -log1p(-u), by its series where 1 - u would round the small u that decide the draw.
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
        exponential = tl.where(uniform < 0.03, series, -tl.log(1 - uniform))
        gap = tl.load(cutoffs + 2 * row) - score
        survives = gap <= tl.load(cutoffs + 2 * row + 1)
        score = tl.where(survives, -gap - tl.log(exponential), float("-inf"))
    best, index = tl.max(score, axis=0, return_indices=True)
    cell = row * tl.num_programs(1) + block
    tl.store(best_scores + cell, best)
    # Whatever an overflowing model computes, the next step must get an id that it can embed.
    tl.store(best_tokens + cell, tl.minimum(block * BLOCK + index, VOCABULARY - 1))


def adjust_scores(scores: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor) -> None:
    rows, vocabulary = scores.shape
    grid = (rows, triton.cdiv(vocabulary, _BLOCK))
    _score[grid](scores, scores, *tables, slots, positions, vocabulary, _BLOCK, False, num_warps=8)


def sample(logits: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    grid = (rows, triton.cdiv(vocabulary, _BLOCK))
    scores = torch.empty_like(logits, dtype=torch.float32)
    cutoffs = scores.new_empty(rows, 2)
    best_scores, best_tokens = scores.new_empty(grid), slots.new_empty(grid)
    settings = tables.settings
    _score[grid](logits, scores, *tables, slots, positions, vocabulary, _BLOCK, True, num_warps=8)
    _find_cutoff[(rows,)](scores, cutoffs, settings, slots, vocabulary, _SEARCH_BLOCK, num_warps=8)
    _draw[grid](
        scores,
        cutoffs,
        best_scores,
        best_tokens,
        settings,
        slots,
        positions,
        vocabulary,
        _BLOCK,
        num_warps=8,
    )
    return best_tokens.gather(1, best_scores.argmax(dim=1, keepdim=True)).squeeze(1)
