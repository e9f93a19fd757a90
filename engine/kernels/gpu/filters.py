"""The passes over one row of scores that top-k and top-p need. None of them sorts it.

A token's gap is how far its score lies below the row's peak. Gaps are not negative, so they order
as their bits do, and the bits of a wanted gap can be settled one by one.
"""

import triton
import triton.language as tl

LARGEST_FLOAT = tl.constexpr(3.4028234663852886e38)
_LARGEST_FLOAT_BITS = tl.constexpr(0x7F7FFFFF)
_GAP_BITS = tl.constexpr(31)


@triton.jit
def load_gaps(
    scores: tl.tensor, peak: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    # The absolute value only turns -0.0 into 0.0, whose bits are the lowest.
    return tl.abs(peak - tl.load(scores + tokens, tokens < VOCABULARY, other=float("-inf")))


@triton.jit
def just_below(gap: tl.tensor) -> tl.tensor:
    return (gap.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)


@triton.jit
def mass_within(
    scores: tl.tensor,
    peak: tl.tensor,
    reach: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The probability of the tokens within reach of the peak, in units of the likeliest one's."""
    masses = tl.zeros([LANES], tl.float32)
    for start in tl.range(0, VOCABULARY, LANES, loop_unroll_factor=4):
        gaps = load_gaps(scores, peak, start + tl.arange(0, LANES), VOCABULARY)
        masses += tl.where(gaps <= reach, tl.exp(-gaps), 0.0)
    return tl.sum(masses)


@triton.jit
def kth_gap(
    scores: tl.tensor, peak: tl.tensor, k: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The gap of the k-th best token.

    One pass deals the tokens out to lanes, and each lane puts its best three on a shortlist. The
    shortlist's answer is exact unless some lane's fourth beats it. Only then is the row searched.
    """
    first = tl.full([LANES], _LARGEST_FLOAT_BITS, tl.int32)
    second, third, fourth = first, first, first
    for start in tl.range(0, VOCABULARY, LANES, loop_unroll_factor=4):
        gaps = load_gaps(scores, peak, start + tl.arange(0, LANES), VOCABULARY)
        bits = gaps.to(tl.int32, bitcast=True)
        fourth = tl.minimum(fourth, tl.maximum(third, bits))
        third = tl.minimum(third, tl.maximum(second, bits))
        second = tl.minimum(second, tl.maximum(first, bits))
        first = tl.minimum(first, bits)

    found = tl.zeros([], tl.int32)
    for settled in range(_GAP_BITS):
        trial = found | (0x40000000 >> settled)
        better = (first < trial).to(tl.int32) + (second < trial) + (third < trial)
        found = tl.where(tl.sum(better) < k, trial, found)
    found = tl.minimum(found, _LARGEST_FLOAT_BITS)
    if tl.min(fourth) < found:
        found = _kth_bits_in_row(scores, peak, k, VOCABULARY, LANES)
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _kth_bits_in_row(
    scores: tl.tensor, peak: tl.tensor, k: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    found = tl.zeros([], tl.int32)
    for settled in range(_GAP_BITS):
        trial = found | (0x40000000 >> settled)
        better = tl.zeros([LANES], tl.int32)
        for start in tl.range(0, VOCABULARY, LANES, loop_unroll_factor=4):
            gaps = load_gaps(scores, peak, start + tl.arange(0, LANES), VOCABULARY)
            better += gaps.to(tl.int32, bitcast=True) < trial
        found = tl.where(tl.sum(better) < k, trial, found)
    return tl.minimum(found, _LARGEST_FLOAT_BITS)
