"""The kernel that applies RoPE to queries and keys, and writes keys and values to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu import FUSED_ARITHMETIC
from engine.kernels.gpu.minifloats import as_bytes_if_fp8, to_fp8
from engine.kernels.interface import BatchLayout, HeadNorms
from engine.kernels.quantized import FP8
from engine.kv_cache import LayerCache


@triton.jit
def _store(targets: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    if targets.dtype.element_ty == tl.uint8:
        tl.store(targets, to_fp8(values), inside)
    else:
        tl.store(targets, values, inside)


@triton.jit
def _rotate(
    sources: tl.tensor,
    targets: tl.tensor,
    inside: tl.tensor,
    cells: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    eps: float,
    HALF: tl.constexpr,
    NORMED_HEADS: tl.constexpr,
) -> None:
    """Normalise and rotate heads, given pointers to their first halves as [heads, pairs]."""
    first = tl.load(sources, inside, other=0.0).to(tl.float32)
    second = tl.load(sources + HALF, inside, other=0.0).to(tl.float32)
    if norm is not None:
        squares = tl.sum(first * first + second * second, axis=1, keep_dims=True)
        if NORMED_HEADS > 1:
            squares = tl.sum(squares, axis=0, keep_dims=True)
        scale = tl.rsqrt(squares / (NORMED_HEADS * 2 * HALF) + eps)
        weights = norm + cells % (NORMED_HEADS * 2 * HALF)
        first *= scale * tl.load(weights, inside)
        second *= scale * tl.load(weights + HALF, inside)
    _store(targets, first * cos - second * sin, inside)
    _store(targets + HALF, second * cos + first * sin, inside)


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
    rope_positions: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.int64,
    beam_rows: tl.tensor,
    beam_cells: tl.tensor,
    eps: float,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    if rope_table is None:
        cos = tl.full([1, PADDED_HALF], 1.0, tl.float32)
        sin = tl.zeros([1, PADDED_HALF], tl.float32)
    else:
        angles = rope_table + tl.load(rope_positions + token) * 2 * HALF + pairs
        cos, sin = tl.load(angles, pairs < HALF), tl.load(angles + HALF, pairs < HALF)
    blocks = block_table + tl.load(slots + token) * table_stride
    if position < tl.load(beam_rows + 2 * token):
        cell = tl.load(blocks + position // BLOCK_SIZE) * BLOCK_SIZE + position % BLOCK_SIZE
    else:
        cell = tl.load(beam_cells + tl.load(beam_rows + 2 * token + 1) + position).to(tl.int64)
    block = cell // BLOCK_SIZE
    row = heads + token * (HEADS + 2 * KV_HEADS) * 2 * HALF

    head = tl.arange(0, PADDED_HEADS)[:, None]
    inside = (head < HEADS) & (pairs < HALF)
    cells = head * 2 * HALF + pairs
    rotated = queries + token * HEADS * 2 * HALF + cells
    NORMED: tl.constexpr = HEADS if ACROSS_HEADS else 1
    _rotate(row + cells, rotated, inside, cells, cos, sin, query_norm, eps, HALF, NORMED)

    kv_head = tl.arange(0, PADDED_KV_HEADS)[:, None].to(tl.int64)
    kv_inside = (kv_head < KV_HEADS) & (pairs < HALF)
    kv_cells = kv_head * 2 * HALF + pairs
    keys = row + HEADS * 2 * HALF + kv_cells
    place = block * BLOCK_STRIDE + (kv_head * BLOCK_SIZE + cell % BLOCK_SIZE) * 2 * HALF + pairs
    KV_NORMED: tl.constexpr = KV_HEADS if ACROSS_HEADS else 1
    _rotate(keys, key_cache + place, kv_inside, kv_cells, cos, sin, key_norm, eps, HALF, KV_NORMED)

    values = keys + KV_HEADS * 2 * HALF
    _store(value_cache + place, tl.load(values, kv_inside), kv_inside)
    _store(value_cache + place + HALF, tl.load(values + HALF, kv_inside), kv_inside)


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
    like = heads if cache.keys.dtype == FP8 else cache.keys
    queries = like.new_empty(tokens, query_heads, head_dim)
    query_norm, key_norm, eps, across_heads = norms or (None, None, 0.0, False)
    _rotate_and_store[(tokens,)](
        heads,
        queries,
        rope_table,
        query_norm,
        key_norm,
        *map(as_bytes_if_fp8, cache),
        layout.slots,
        layout.positions,
        layout.positions if layout.rope_positions is None else layout.rope_positions,
        layout.block_table,
        layout.block_table.stride(0),
        *layout.beams,
        eps,
        BLOCK_STRIDE=cache.keys.stride(0),
        HEADS=query_heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        BLOCK_SIZE=layout.block_size,
        PADDED_HEADS=triton.next_power_of_2(query_heads),
        PADDED_KV_HEADS=triton.next_power_of_2(kv_heads),
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
        ACROSS_HEADS=across_heads,
        **FUSED_ARITHMETIC,
    )
    return queries
