"""Fused kernels for what lies between a layer's matrix products. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import HeadNorms

_ACTIVATION_TILE = 1024


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + cells, inside, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + cells, inside, other=0.0)).to(x.dtype)
        tl.store(residual + cells, x, inside)
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(output + cells, wide * scale * tl.load(weight + columns, inside), inside)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, width = residual.shape
    output = torch.empty_like(residual)
    _add_rms_norm[(tokens,)](
        residual,
        update,
        weight,
        output,
        eps,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        num_warps=4 if width <= 2048 else 8,
    )
    return output


@triton.jit
def _silu_multiply(
    gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gates = gate_up + token * 2 * WIDTH + columns
    gate = tl.load(gates, inside).to(tl.float32)
    up = tl.load(gates + WIDTH, inside).to(tl.float32)
    tl.store(output + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_multiply(gate_up: Tensor) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, width)
    grid = (tokens, triton.cdiv(width, _ACTIVATION_TILE))
    _silu_multiply[grid](gate_up, output, WIDTH=width, TILE=_ACTIVATION_TILE)
    return output


@triton.jit
def _rotate(
    sources: tl.tensor,
    targets: tl.tensor,
    inside: tl.tensor,
    pairs: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    eps: float,
    HALF: tl.constexpr,
) -> None:
    """Normalise and rotate heads, given pointers to their first halves as [heads, pairs]."""
    first = tl.load(sources, inside, other=0.0).to(tl.float32)
    second = tl.load(sources + HALF, inside, other=0.0).to(tl.float32)
    if norm is not None:
        mean_square = tl.sum(first * first + second * second, axis=1) / (2 * HALF)
        scale = tl.rsqrt(mean_square + eps)[:, None]
        first *= scale * tl.load(norm + pairs, pairs < HALF)
        second *= scale * tl.load(norm + HALF + pairs, pairs < HALF)
    tl.store(targets, first * cos - second * sin, inside)
    tl.store(targets + HALF, second * cos + first * sin, inside)


@triton.jit
def _rotate_and_store(
    heads: tl.tensor,
    queries: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cache: tl.tensor,
    locations: tl.tensor,
    cache_head_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    cos = tl.load(cosines + token * HALF + pairs, pairs < HALF)
    sin = tl.load(sines + token * HALF + pairs, pairs < HALF)
    row = heads + token * (HEADS + 2 * KV_HEADS) * 2 * HALF

    head = tl.arange(0, PADDED_HEADS)[:, None]
    inside = (head < HEADS) & (pairs < HALF)
    cells = head * 2 * HALF + pairs
    rotated = queries + token * HEADS * 2 * HALF + cells
    _rotate(row + cells, rotated, inside, pairs, cos, sin, query_norm, eps, HALF)

    kv_head = tl.arange(0, PADDED_KV_HEADS)[:, None].to(tl.int64)
    kv_inside = (kv_head < KV_HEADS) & (pairs < HALF)
    keys = row + (HEADS + kv_head) * 2 * HALF + pairs
    place = cache + tl.load(locations + token) * 2 * HALF + pairs
    cached_keys = place + kv_head * cache_head_stride
    _rotate(keys, cached_keys, kv_inside, pairs, cos, sin, key_norm, eps, HALF)

    values = keys + KV_HEADS * 2 * HALF
    cached_values = place + (KV_HEADS + kv_head) * cache_head_stride
    tl.store(cached_values, tl.load(values, kv_inside), kv_inside)
    tl.store(cached_values + HALF, tl.load(values + HALF, kv_inside), kv_inside)


def rotate_and_store(
    heads: Tensor,
    cos: Tensor,
    sin: Tensor,
    norms: HeadNorms | None,
    cache: Tensor,
    locations: Tensor,
) -> Tensor:
    tokens, all_heads, head_dim = heads.shape
    kv_heads = cache.shape[1]
    query_heads = all_heads - 2 * kv_heads
    queries = heads.new_empty(tokens, query_heads, head_dim)
    query_norm, key_norm, eps = norms or (None, None, 0.0)
    _rotate_and_store[(tokens,)](
        heads,
        queries,
        cos,
        sin,
        query_norm,
        key_norm,
        cache,
        locations,
        cache.stride(1),
        eps,
        HEADS=query_heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        PADDED_HEADS=triton.next_power_of_2(query_heads),
        PADDED_KV_HEADS=triton.next_power_of_2(kv_heads),
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
    )
    return queries
