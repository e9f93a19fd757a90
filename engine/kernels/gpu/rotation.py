"""The kernel that applies RoPE to queries and keys, and writes keys and values to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.launching import FUSED_ARITHMETIC
from engine.kernels.interface import BatchLayout, HeadNorms
from engine.kv_cache import LayerCache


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


@triton.jit(do_not_specialize=["table_stride"])
def _rotate_and_store(
    heads: tl.tensor,
    queries: tl.tensor,
    rope_table: tl.tensor,  # None if nothing is rotated
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.int64,
    eps: float,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    if rope_table is None:
        cos = tl.full([1, PADDED_HALF], 1.0, tl.float32)
        sin = tl.zeros([1, PADDED_HALF], tl.float32)
    else:
        cos = tl.load(rope_table + position * 2 * HALF + pairs, pairs < HALF)
        sin = tl.load(rope_table + position * 2 * HALF + HALF + pairs, pairs < HALF)
    blocks = block_table + tl.load(slots + token) * table_stride
    block = tl.load(blocks + position // BLOCK_SIZE).to(tl.int64)
    row = heads + token * (HEADS + 2 * KV_HEADS) * 2 * HALF

    head = tl.arange(0, PADDED_HEADS)[:, None]
    inside = (head < HEADS) & (pairs < HALF)
    cells = head * 2 * HALF + pairs
    rotated = queries + token * HEADS * 2 * HALF + cells
    _rotate(row + cells, rotated, inside, pairs, cos, sin, query_norm, eps, HALF)

    kv_head = tl.arange(0, PADDED_KV_HEADS)[:, None].to(tl.int64)
    kv_inside = (kv_head < KV_HEADS) & (pairs < HALF)
    keys = row + (HEADS + kv_head) * 2 * HALF + pairs
    place = block * BLOCK_STRIDE + (kv_head * BLOCK_SIZE + position % BLOCK_SIZE) * 2 * HALF + pairs
    _rotate(keys, key_cache + place, kv_inside, pairs, cos, sin, key_norm, eps, HALF)

    values = keys + KV_HEADS * 2 * HALF
    tl.store(value_cache + place, tl.load(values, kv_inside), kv_inside)
    tl.store(value_cache + place + HALF, tl.load(values + HALF, kv_inside), kv_inside)


def rotate_and_store(
    heads: Tensor,
    rope_table: Tensor | None,
    norms: HeadNorms | None,
    cache: LayerCache,
    layout: BatchLayout,
) -> Tensor:
    tokens, all_heads, head_dim = heads.shape
    kv_heads = cache.keys.shape[1]
    query_heads = all_heads - 2 * kv_heads
    queries = cache.keys.new_empty(tokens, query_heads, head_dim)
    query_norm, key_norm, eps = norms or (None, None, 0.0)
    _rotate_and_store[(tokens,)](
        heads,
        queries,
        rope_table,
        query_norm,
        key_norm,
        *cache,
        layout.slots,
        layout.positions,
        layout.block_table,
        layout.block_table.stride(0),
        eps,
        BLOCK_STRIDE=cache.keys.stride(0),
        HEADS=query_heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        BLOCK_SIZE=layout.block_size,
        PADDED_HEADS=triton.next_power_of_2(query_heads),
        PADDED_KV_HEADS=triton.next_power_of_2(kv_heads),
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
        **FUSED_ARITHMETIC,
    )
    return queries
