"""The kernels that choose each row's experts, and that mix the experts' answers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.experts import RouterSpec, Routing
from engine.kernels.gpu import FUSED_ARITHMETIC

_MIX_BLOCK, _SORT_BLOCK = 1024, 2048


@triton.jit
def _choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    scale: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_EXPERTS)
    inside = experts < EXPERTS
    scores = tl.load(logits + row * EXPERTS + experts, inside, other=float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + experts, inside, other=0.0)
    # With NaN for scores, the choice falls on expert 0, which at least exists.
    ranks = tl.where(inside & (ranks == ranks), ranks, float("-inf"))
    if TOP_GROUPS < GROUPS:
        groups = tl.arange(0, PADDED_GROUPS)
        is_member = experts[None, :] // (EXPERTS // GROUPS) == groups[:, None]
        members = tl.where(is_member, ranks[None, :], float("-inf"))
        is_best = experts[None, :] == tl.argmax(members, axis=1)[:, None]
        sums = tl.max(members, axis=1) + tl.max(tl.where(is_best, float("-inf"), members), axis=1)
        is_kept = experts < 0
        for _ in range(TOP_GROUPS):
            group = tl.argmax(sums, axis=0)
            is_kept |= experts // (EXPERTS // GROUPS) == group
            sums = tl.where(groups == group, float("-inf"), sums)
        ranks = tl.where(is_kept, ranks, float("-inf"))

    places = tl.arange(0, PADDED_TOP_K)
    chosen, chosen_scores = tl.zeros([PADDED_TOP_K], tl.int32), tl.zeros([PADDED_TOP_K], tl.float32)
    for place in range(TOP_K):
        best = tl.argmax(ranks, axis=0)
        score = tl.sum(tl.where(experts == best, scores, 0.0))
        chosen = tl.where(places == place, best, chosen)
        chosen_scores = tl.where(places == place, score, chosen_scores)
        ranks = tl.where(experts == best, float("-inf"), ranks)
    if RENORMALIZE:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    if scales is not None:
        chosen_scores *= tl.load(scales + chosen)
    tl.store(choices + row * TOP_K + places, chosen, places < TOP_K)
    tl.store(weights + row * TOP_K + places, chosen_scores * scale, places < TOP_K)


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_pairs(
    choices: tl.tensor,
    places: tl.tensor,
    experts: tl.tensor,
    sources: tl.tensor,
    ends: tl.tensor,
    num_pairs: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A counting sort. Each program counts the pairs before its expert's, and then places those."""
    expert, earlier = tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    for start in range(0, num_pairs, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        earlier += tl.load(choices + pairs, pairs < num_pairs, other=expert) < expert
    end = tl.sum(earlier)
    for start in range(0, num_pairs, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        is_own = tl.load(choices + pairs, pairs < num_pairs, other=-1) == expert
        place = end + tl.cumsum(is_own.to(tl.int32), axis=0) - 1
        tl.store(places + pairs, place, is_own)
        tl.store(experts + place, expert, is_own)
        tl.store(sources + place, pairs // TOP_K, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(ends + expert, end)


def route(
    logits: Tensor, bias: Tensor | None, spec: RouterSpec, scales: Tensor | None = None
) -> Routing:
    choices = logits.new_empty(len(logits), spec.top_k, dtype=torch.int32)
    weights = torch.empty_like(choices, dtype=torch.float32)
    sizes = spec.num_experts, spec.top_k
    _choose_experts[(len(logits),)](
        *(logits, bias, scales, choices, weights, float(spec.scale)),
        *sizes,
        *map(triton.next_power_of_2, sizes),
        SIGMOID=spec.sigmoid,
        RENORMALIZE=spec.renormalize,
        GROUPS=spec.num_groups,
        TOP_GROUPS=spec.top_groups,
        PADDED_GROUPS=triton.next_power_of_2(spec.num_groups),
        num_warps=1,
        **FUSED_ARITHMETIC,
    )
    places, experts, sources = (torch.empty_like(choices) for _ in range(3))
    ends = choices.new_empty(spec.num_experts)
    _sort_pairs[(spec.num_experts,)](
        *(choices, places, experts, sources, ends, choices.numel(), spec.top_k, _SORT_BLOCK),
        num_warps=8,
        **FUSED_ARITHMETIC,
    )
    return Routing(weights, places, experts, sources, ends)


@triton.jit
def _mix_experts(
    pairs: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    output: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < WIDTH, tl.zeros([BLOCK], tl.float32)
    if shared is not None:
        total += tl.load(shared + row * WIDTH + columns, inside)
    if shared_gate is not None:
        total *= tl.sigmoid(tl.load(shared_gate + row).to(tl.float32))
    for choice in tl.static_range(TOP_K):
        answer = pairs + tl.load(places + row * TOP_K + choice).to(tl.int64) * WIDTH
        total += tl.load(answer + columns, inside) * tl.load(weights + row * TOP_K + choice)
    tl.store(output + row * WIDTH + columns, total, inside)


def mix_experts(
    pairs: Tensor, routing: Routing, shared: Tensor | None, shared_gate: Tensor | None
) -> Tensor:
    rows, top_k, width = pairs.shape
    output = pairs.new_empty(rows, width)
    _mix_experts[rows, triton.cdiv(width, _MIX_BLOCK)](
        *(pairs, routing.places, routing.weights, shared, shared_gate, output),
        *(top_k, width, _MIX_BLOCK),
        **FUSED_ARITHMETIC,
    )
    return output
