"""Flash attention over the paged cache. One kernel serves prefill and decode.

A program takes one KV head and a block of rows, each row being one query head of one token, so
the heads that share KV read it once. When there are too few decodes to fill the GPU, each
context is split over several programs and a second kernel merges their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.query_blocks import queries_per_block, split_chunks
from engine.kernels.gpu.rotation import rotate_and_store
from engine.kernels.interface import AttentionSpec, BatchLayout, HeadNorms, upload
from engine.kv_cache import LayerCache

_LOG2_E = tl.constexpr(math.log2(math.e))
_MIN_DOT_SIZE = 16
_MAX_SPLITS = 16
# About four programs for each multiprocessor of a large GPU.
_PROGRAMS_WANTED = 512


@triton.jit
def _attend(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    output: tl.tensor,
    log_totals: tl.tensor,  # None unless contexts are split
    query_blocks: tl.tensor,  # first token and token count of each; None for decodes
    slots: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    block_table: tl.tensor,
    table_stride: int,
    block_stride: int,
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
    if query_blocks is None:
        first_token = tl.program_id(0).to(tl.int64)
        token_count = 1
    else:
        first_token = tl.load(query_blocks + 2 * tl.program_id(0))
        token_count = tl.load(query_blocks + 2 * tl.program_id(0) + 1).to(tl.int32)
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
    if query_blocks is None:
        row_last_visible = row_positions
        end = first_position + 1
    else:
        row_last_visible = tl.load(last_visible + first_token + rows // GROUP, live, other=0)
        row_last_visible = row_last_visible.to(tl.int32)[:, None]
        end = tl.max(row_last_visible) + 1
    if WINDOW:
        begin = tl.maximum(first_position - WINDOW + 1, 0) // KEYS * KEYS
    if log_totals is not None:
        span = tl.cdiv(end - begin, tl.num_programs(2) * KEYS) * KEYS
        begin += tl.program_id(2) * span
        end = tl.minimum(end, begin + span)

    key_head = key_cache + kv_head * BLOCK_SIZE * HEAD_DIM
    value_head = value_cache + kv_head * BLOCK_SIZE * HEAD_DIM
    # A finite floor, so that a row that has seen no key yet subtracts no infinities.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for start in range(begin, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        block = tl.load(blocks + keys // BLOCK_SIZE, keys < end, other=0).to(tl.int64)
        cells = (block * block_stride + keys % BLOCK_SIZE * HEAD_DIM)[:, None] + dims
        present = (keys < end)[:, None] & (dims < HEAD_DIM)
        k = tl.load(key_head + cells, present, other=0.0)
        v = tl.load(value_head + cells, present, other=0.0)

        visible = keys[None, :] <= row_last_visible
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
        self._layout = layout
        self._group_size = group_size
        self._decode_rows = max(triton.next_power_of_2(group_size), _MIN_DOT_SIZE)
        padded, decodes = layout.padded, layout.num_decodes
        self._decode_positions = padded.decode_positions if padded else layout.positions[:decodes]
        self._query_blocks = padded.query_blocks if padded else None
        if len(layout.chunk_lengths):
            query_blocks = split_chunks(decodes, layout.chunk_lengths, group_size)
            self._query_blocks = upload(query_blocks, layout.slots.device)

    def rotate_and_store(
        self, heads: Tensor, rope_table: Tensor | None, norms: HeadNorms | None, cache: LayerCache
    ) -> Tensor:
        return rotate_and_store(heads, rope_table, norms, cache, self._layout)

    def attend(self, queries: Tensor, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        layout, (_, heads, head_dim), kv_heads = self._layout, queries.shape, cache.keys.shape[1]
        padded_dim = max(triton.next_power_of_2(head_dim), _MIN_DOT_SIZE)
        # Blocks must fit the 99 KiB of shared memory that the smaller GPUs give a program.
        wide = padded_dim * queries.element_size() > 256
        output = torch.empty_like(queries)

        def launch(
            grid: tuple[int, ...],
            rows: int,
            target: Tensor,
            logs: Tensor | None = None,
            query_blocks: Tensor | None = None,
        ) -> None:
            _attend[grid](
                queries,
                *cache,
                target,
                logs,
                query_blocks,
                layout.slots,
                self._decode_positions if query_blocks is None else layout.positions,
                layout.positions if layout.last_visible is None else layout.last_visible,
                layout.block_table,
                layout.block_table.stride(0),
                cache.keys.stride(0),
                spec.scale,
                SOFTCAP=spec.softcap,
                WINDOW=spec.window,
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
                launch((decodes, kv_heads), self._decode_rows, output)
            else:
                partials = queries.new_empty(decodes, heads, splits, head_dim, dtype=torch.float32)
                logs = partials.new_empty(decodes, heads, splits)
                launch((decodes, kv_heads, splits), self._decode_rows, partials, logs)
                _merge_splits[(decodes * heads,)](
                    partials, logs, output, splits, head_dim, padded_dim, _MAX_SPLITS
                )
        # Last, because in a padded step the decode programs write zeros to the chunks' rows.
        if (query_blocks := self._query_blocks) is not None:
            launch(
                (len(query_blocks), kv_heads),
                queries_per_block(self._group_size),
                output,
                query_blocks=query_blocks,
            )
        return output
