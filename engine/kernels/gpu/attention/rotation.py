"""The kernels that apply RoPE to queries and keys, and that write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu import FUSED_ARITHMETIC
from engine.kernels.gpu.minifloats import as_bytes_if_fp8, to_fp8
from engine.kernels.interface import BatchLayout, HeadNorms, LatentRotation
from engine.kernels.quantized import FP8
from engine.kv_cache import LayerCache

_HEADS_AT_ONCE = 32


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
    if cos is not None:
        first, second = first * cos - second * sin, second * cos + first * sin
    _store(targets, first, inside)
    _store(targets + HALF, second, inside)


@triton.jit
def _cell_of(
    token: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.int64,
    beam_rows: tl.tensor,
    beam_cells: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    position = tl.load(positions + token)
    blocks = block_table + tl.load(slots + token) * table_stride
    if position < tl.load(beam_rows + 2 * token):
        cell = tl.load(blocks + position // BLOCK_SIZE) * BLOCK_SIZE + position % BLOCK_SIZE
    else:
        cell = tl.load(beam_cells + tl.load(beam_rows + 2 * token + 1) + position).to(tl.int64)
    return cell


@triton.jit(do_not_specialize=["table_stride"])
def _rotate_and_store(
    heads: tl.tensor,
    queries: tl.tensor,
    rope_table: tl.tensor,  # None if nothing is rotated
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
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
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    if rope_table is None:
        cos = tl.full([1, PADDED_HALF], 1.0, tl.float32)
        sin = tl.zeros([1, PADDED_HALF], tl.float32)
    else:
        angles = rope_table + tl.load(rope_positions + token) * 2 * HALF + pairs
        cos, sin = tl.load(angles, pairs < HALF), tl.load(angles + HALF, pairs < HALF)
    cell = _cell_of(
        token, slots, positions, block_table, table_stride, beam_rows, beam_cells, BLOCK_SIZE
    )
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
    _rotate(values, value_cache + place, kv_inside, kv_cells, None, None, value_norm, eps, HALF, 1)


@triton.jit(do_not_specialize=["table_stride"])
def _store_latents(
    latents: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    rope_table: tl.tensor,
    norm: tl.tensor,
    eps: float,
    cache: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.int64,
    beam_rows: tl.tensor,
    beam_cells: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = RANK + 2 * HALF
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HALF)[None, :]
    angles = rope_table + tl.load(rope_positions + token) * 2 * HALF + pairs
    cos, sin = tl.load(angles, pairs < HALF), tl.load(angles + HALF, pairs < HALF)
    for first in range(0, HEADS, HEADS_AT_ONCE):
        head = first + tl.arange(0, HEADS_AT_ONCE)[:, None]
        sources = heads + (token * HEADS + head + 1) * HEAD_DIM - 2 * HALF + pairs
        targets = queries + (token * HEADS + head) * WIDTH + RANK + pairs
        inside = (head < HEADS) & (pairs < HALF)
        _rotate(sources, targets, inside, pairs, cos, sin, None, eps, HALF, 1)

    cell = _cell_of(
        token, slots, positions, block_table, table_stride, beam_rows, beam_cells, BLOCK_SIZE
    )
    stored = cache + cell // BLOCK_SIZE * BLOCK_STRIDE + cell % BLOCK_SIZE * WIDTH
    row, dims, key = latents + token * WIDTH, tl.arange(0, PADDED_RANK), RANK + pairs
    latent = tl.load(row + dims, dims < RANK, other=0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * tl.load(norm + dims, dims < RANK)
    _store(stored + dims, latent, dims < RANK)
    _rotate(row + key, stored + key, pairs < HALF, pairs, cos, sin, None, eps, HALF, 1)


def _places(layout: BatchLayout) -> tuple[Tensor | int, ...]:
    """Where each row's token is, as both kernels take it."""
    table = layout.block_table
    return layout.slots, layout.positions, layout.rope_places, table, table.stride(0), *layout.beams


def store_latents(
    latents: Tensor,
    heads: Tensor,
    queries: Tensor,
    rule: LatentRotation,
    cache: LayerCache,
    layout: BatchLayout,
) -> None:
    sizes = len(rule.norm), rule.rope_table.shape[1] // 2
    _store_latents[(len(latents),)](
        *(latents, heads, queries, *rule, as_bytes_if_fp8(cache.keys), *_places(layout)),
        *(cache.keys.stride(0), layout.block_size, *heads.shape[1:]),
        *(*sizes, *map(triton.next_power_of_2, sizes), _HEADS_AT_ONCE),
        **FUSED_ARITHMETIC,
    )


def rotate_and_store(
    heads: Tensor,
    rope_table: Tensor | None,
    norms: HeadNorms | None,
    cache: LayerCache,
    layout: BatchLayout,
    num_heads: int,
) -> Tensor:
    tokens, all_heads, head_dim = heads.shape
    kv_heads = (all_heads - num_heads) // 2
    like = heads if cache.keys.dtype == FP8 else cache.keys
    queries = like.new_empty(tokens, num_heads, head_dim)
    query_norm, key_norm, eps, across_heads, value_norm = norms or (None, None, 0.0, False, None)
    _rotate_and_store[(tokens,)](
        heads,
        queries,
        rope_table,
        query_norm,
        key_norm,
        value_norm,
        *map(as_bytes_if_fp8, cache),
        *_places(layout),
        eps,
        BLOCK_STRIDE=cache.keys.stride(0),
        HEADS=num_heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        BLOCK_SIZE=layout.block_size,
        PADDED_HEADS=triton.next_power_of_2(num_heads),
        PADDED_KV_HEADS=triton.next_power_of_2(max(kv_heads, 1)),
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
        ACROSS_HEADS=across_heads,
        **FUSED_ARITHMETIC,
    )
    return queries
