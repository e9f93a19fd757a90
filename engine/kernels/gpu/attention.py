"""Flash attention over the paged cache. One kernel serves prefill and decode.

A program takes one KV head and a tile of rows, each row being one query head of one token, so
the heads that share KV read it once. When there are too few decodes to fill the GPU, each
context is split over several programs and a second kernel merges their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.tiles import prefill_tiles, tile_rows
from engine.kernels.interface import BatchLayout, upload

_LOG2_E = tl.constexpr(math.log2(math.e))
_MIN_DOT_SIZE = 16
_MAX_SPLITS = 16
# About four programs for each multiprocessor of a large GPU.
_PROGRAMS_WANTED = 512


@triton.jit
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,
    log_totals: tl.tensor,  # None unless contexts are split
    tiles: tl.tensor,  # first token and token count of each; None for decodes
    slots: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,
    block_table: tl.tensor,
    table_stride: int,
    cache_head_stride: int,
    scale: float,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(1).to(tl.int64)
    if tiles is None:
        first_token = tl.program_id(0).to(tl.int64)
        token_count = 1
    else:
        first_token = tl.load(tiles + 2 * tl.program_id(0))
        token_count = tl.load(tiles + 2 * tl.program_id(0) + 1).to(tl.int32)
    first_position = tl.load(positions + first_token).to(tl.int32)
    blocks = block_table + tl.load(slots + first_token) * table_stride

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    live = rows // GROUP < token_count
    inside = live[:, None] & (dims < HEAD_DIM)
    row_positions = (first_position + rows // GROUP)[:, None]
    heads = ((first_token + rows // GROUP) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    q = tl.load(queries + heads[:, None] * HEAD_DIM + dims, inside, other=0.0)

    begin = 0
    if tiles is None:
        row_horizons = row_positions
        end = first_position + 1
    else:
        row_horizons = tl.load(horizons + first_token + rows // GROUP, live, other=0)
        row_horizons = row_horizons.to(tl.int32)[:, None]
        end = tl.max(row_horizons) + 1
    if WINDOW:
        begin = tl.maximum(first_position - WINDOW + 1, 0) // KEYS * KEYS
    if log_totals is not None:
        span = tl.cdiv(end - begin, tl.num_programs(2) * KEYS) * KEYS
        begin += tl.program_id(2) * span
        end = tl.minimum(end, begin + span)

    key_head = cache + kv_head * cache_head_stride
    value_head = cache + (KV_HEADS + kv_head) * cache_head_stride
    # A finite floor, so that a row that has seen no key yet subtracts no infinities.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for start in range(begin, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        block = tl.load(blocks + keys // BLOCK_SIZE, keys < end, other=0).to(tl.int64)
        cells = (block * BLOCK_SIZE + keys % BLOCK_SIZE)[:, None] * HEAD_DIM + dims
        present = (keys < end)[:, None] & (dims < HEAD_DIM)
        k = tl.load(key_head + cells, present, other=0.0)
        v = tl.load(value_head + cells, present, other=0.0)

        visible = keys[None, :] <= row_horizons
        if WINDOW:
            visible &= keys[None, :] > row_positions - WINDOW
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total > 0, total, 1.0)
    if log_totals is not None:
        heads = heads * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_totals + heads, peak + tl.log2(total), live)
    tl.store(output + heads[:, None] * HEAD_DIM + dims, weighted / total[:, None], inside)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    splits: int,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    logs = tl.load(log_totals + head * splits + split, split < splits, other=float("-inf"))
    shares = tl.exp2(logs - tl.max(logs))
    cells = (head * splits + split)[:, None] * HEAD_DIM + dims[None, :]
    inside = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    merged = tl.sum(tl.load(partials + cells, inside, other=0.0) * shares[:, None], axis=0)
    tl.store(output + head * HEAD_DIM + dims, merged / tl.sum(shares), dims < HEAD_DIM)


class PagedAttention:
    def __init__(self, layout: BatchLayout, group_size: int) -> None:
        self.locations = layout.locations()
        self._layout = layout
        self._group_size = group_size
        self._decode_rows = max(triton.next_power_of_2(group_size), _MIN_DOT_SIZE)
        padded, decodes = layout.padded, layout.num_decodes
        self._decode_positions = padded.decode_positions if padded else layout.positions[:decodes]
        self._tiles = padded.tiles if padded else None
        if len(layout.chunk_lengths):
            tiles = prefill_tiles(decodes, layout.chunk_lengths, group_size)
            self._tiles = upload(tiles, layout.slots.device)

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        window: int,
        scale: float | None = None,
        softcap: float = 0.0,
    ) -> Tensor:
        layout, (_, heads, head_dim), kv_heads = self._layout, queries.shape, cache.shape[1]
        padded_dim = max(triton.next_power_of_2(head_dim), _MIN_DOT_SIZE)
        # Tiles must fit the 99 KiB of shared memory that the smaller GPUs give a program.
        wide = padded_dim * queries.element_size() > 256
        output = torch.empty_like(queries)

        def attend(
            grid: tuple[int, ...],
            rows: int,
            target: Tensor,
            logs: Tensor | None = None,
            tiles: Tensor | None = None,
        ) -> None:
            _attend[grid](
                queries,
                cache,
                target,
                logs,
                tiles,
                layout.slots,
                self._decode_positions if tiles is None else layout.positions,
                layout.positions if layout.horizons is None else layout.horizons,
                layout.block_table,
                layout.block_table.stride(0),
                cache.stride(1),
                float(scale or head_dim**-0.5),
                SOFTCAP=softcap,
                WINDOW=window,
                KV_HEADS=kv_heads,
                GROUP=self._group_size,
                HEAD_DIM=head_dim,
                PADDED_DIM=padded_dim,
                BLOCK_SIZE=layout.block_size,
                ROWS=rows,
                KEYS=16 if wide else 64,
                num_warps=8 if rows * padded_dim >= 128 * 128 else 4,
                num_stages=2 if wide else 3,
            )

        if decodes := len(self._decode_positions):
            splits = min(_PROGRAMS_WANTED // (decodes * kv_heads), _MAX_SPLITS)
            if splits <= 1:
                attend((decodes, kv_heads), self._decode_rows, output)
            else:
                partials = queries.new_empty(decodes, heads, splits, head_dim, dtype=torch.float32)
                logs = partials.new_empty(decodes, heads, splits)
                attend((decodes, kv_heads, splits), self._decode_rows, partials, logs)
                _merge_splits[(decodes * heads,)](
                    partials, logs, output, splits, head_dim, padded_dim, _MAX_SPLITS
                )
        # Last, because in a padded step the decode programs write zeros to the chunks' rows.
        if (tiles := self._tiles) is not None:
            attend((len(tiles), kv_heads), tile_rows(self._group_size), output, tiles=tiles)
        return output
