"""Flash attention over the paged cache. One kernel runs both kinds of task in `tasks.py`.

A program takes one KV head of a task. Its queries are the heads of the task's rows that share this
KV head, so they read its keys once between them. If a tile has no room for all those heads, each
of several programs takes an equal part of them. KV_HEADS and GROUP then count such parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu import FUSED_ARITHMETIC
from engine.kernels.gpu.attention import tasks
from engine.kernels.gpu.attention.tasks import BLOCK_TASKS, ROW_TASKS
from engine.kernels.gpu.attention.tiles import TileChoice
from engine.kernels.gpu.minifloats import as_bytes_if_fp8, from_fp8
from engine.kernels.interface import AttentionSpec, BatchLayout, upload
from engine.kv_cache import KVCacheSpec, LayerCache

# A kernel may read only globals that are marked as constants.
_ROW_TASKS = tl.constexpr(tasks.ROW_TASKS)
_HEADER = tl.constexpr(tasks.HEADER)
_FIRST_ROW = tl.constexpr(tasks.FIRST_ROW)
_NUM_ROWS = tl.constexpr(tasks.NUM_ROWS)
_FIRST_KEY = tl.constexpr(tasks.FIRST_KEY)
_END_KEY = tl.constexpr(tasks.END_KEY)
_PART = tl.constexpr(tasks.PART)
_NUM_PARTS = tl.constexpr(tasks.NUM_PARTS)
_FIRST_PARTIAL = tl.constexpr(tasks.FIRST_PARTIAL)
_NUM_MERGERS = tl.constexpr(tasks.NUM_MERGERS)
_NUM_COLUMNS = tl.constexpr(tasks.NUM_COLUMNS)
_LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a query that has seen no key yet subtracts no infinities.
_LOWEST_PEAK = tl.constexpr(-1e30)

_MIN_DOT_SIZE = 16
_MANY_PROGRAMS = 512


@triton.jit(do_not_specialize=["table_stride"])
def attend(
    queries: tl.tensor,
    sinks: tl.tensor,  # [heads], or None
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,  # [partials, heads, head_dim]
    log_totals: tl.tensor,  # [partials, heads]: how much each partial result weighs
    arrivals: tl.tensor,  # [rows, KV_HEADS]: how many parts are done. Zero between launches
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.int64,
    beam_rows: tl.tensor,
    beam_cells: tl.tensor,
    scale: float,
    KIND: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARERS: tl.constexpr,  # how many programs read each KV head
    HEAD_DIM: tl.constexpr,  # of the values
    PADDED_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,  # if not 0, each key is its value and then so many elements
    PADDED_ROPE_DIM: tl.constexpr,
    BLOCK_BITS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    BLOCK_SIZE: tl.constexpr = 2**BLOCK_BITS
    kv_head = tl.program_id(0).to(tl.int64)
    row_in_task = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    dims = tl.arange(0, PADDED_DIM)[None, :]
    rope_dims = HEAD_DIM + tl.arange(0, PADDED_ROPE_DIM)[None, :]
    KEY_DIM: tl.constexpr = HEAD_DIM + ROPE_DIM
    key_head = key_cache + kv_head // SHARERS * BLOCK_SIZE * KEY_DIM
    value_head = value_cache + kv_head // SHARERS * BLOCK_SIZE * KEY_DIM
    first_task = tl.load(table + KIND).to(tl.int32) + tl.program_id(1)
    end_task = tl.load(table + KIND + 1).to(tl.int32)

    for index in range(first_task, end_task, tl.num_programs(1)):
        task = table + _HEADER + index * _NUM_COLUMNS
        first_row = tl.load(task + _FIRST_ROW)
        begin = tl.load(task + _FIRST_KEY).to(tl.int32)
        end = tl.load(task + _END_KEY).to(tl.int32)
        num_parts = tl.load(task + _NUM_PARTS).to(tl.int32)
        blocks = block_table + tl.load(slots + first_row) * table_stride
        rows = first_row + row_in_task
        # Each entry of `blocks` stands for 2 ** shift keys.
        shift = tl.full([], BLOCK_BITS, tl.int32)
        if KIND == _ROW_TASKS:
            live = row_in_task < 1
            # The task of a beam has only its own keys, which a list of cells gives one by one.
            is_beam = begin >= tl.load(beam_rows + 2 * first_row)
            blocks = tl.where(is_beam, beam_cells + tl.load(beam_rows + 2 * first_row + 1), blocks)
            shift = tl.where(is_beam, 0, shift)
        else:
            live = row_in_task < tl.load(task + _NUM_ROWS)
            newest = tl.load(last_visible + rows, live, other=0).to(tl.int32)
            end = tl.minimum(end, tl.max(newest) + 1)
        first_position = tl.load(positions + first_row).to(tl.int32)
        # Every row sees all the keys of the middle, which is whole tiles. Only edges need masks.
        middle = begin
        if WINDOW:
            oldest = tl.load(positions + rows, live, other=0).to(tl.int32) - WINDOW + 1
            begin = tl.maximum(begin, first_position - WINDOW + 1)
            middle = begin + tl.cdiv(tl.maximum(tl.max(oldest) - begin, 0), KEYS) * KEYS
        middle_keys = tl.maximum(tl.minimum(end, first_position + 1) - middle, 0) // KEYS * KEYS
        if KIND == _ROW_TASKS:
            # These wait for memory and not for arithmetic, and a second loop would wait again.
            middle_keys = 0

        inside = live[:, None] & (dims < HEAD_DIM)
        cells = (rows * KV_HEADS * GROUP + head)[:, None] * HEAD_DIM + dims
        query = queries + (rows * KV_HEADS * GROUP + head)[:, None] * KEY_DIM
        q = tl.load(query + dims, inside, other=0.0)
        if ROPE_DIM:
            q_rope = tl.load(query + rope_dims, live[:, None] & (rope_dims < KEY_DIM), other=0.0)
        scales = tl.full([QUERIES], scale, tl.float32)
        if key_cache.dtype.element_ty == tl.uint8 and q.dtype == tl.bfloat16:
            # FP8 converts only to float16 in one step, so the queries are brought into its range.
            sizes = tl.maximum(tl.max(tl.abs(q.to(tl.float32)), axis=1), 1e-20)
            if ROPE_DIM:
                sizes = tl.maximum(tl.max(tl.abs(q_rope.to(tl.float32)), axis=1), sizes)
                q_rope = (q_rope / sizes[:, None]).to(tl.float16)
            factors, scales = (q / sizes[:, None]).to(tl.float16), scales * sizes
        else:
            factors = q

        peak = tl.full([QUERIES], _LOWEST_PEAK, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        weighted = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
        if sinks is not None:
            # A row's sink counts once, in its first part.
            is_first = tl.load(task + _PART) == 0
            peak = tl.where(is_first, tl.load(sinks + head) * _LOG2_E, peak)
            total = tl.where(is_first, 1.0, total)
        for AT_EDGE in tl.static_range(1 if KIND == _ROW_TASKS else 0, 2):
            low, high = (begin, end - middle_keys) if AT_EDGE else (middle, middle + middle_keys)
            for start in range(low, high, KEYS):
                keys = start + tl.arange(0, KEYS)
                present = tl.full([KEYS], True, tl.int1)
                if AT_EDGE:
                    keys += tl.where(start < middle, 0, middle_keys)
                    present = keys < end
                entry = tl.load(blocks + (keys >> shift), present, other=0)
                # Unsigned, so that the division by the block size is one shift.
                cell = ((entry << shift) + (keys & (1 << shift) - 1)).to(tl.uint32)
                block = (cell // BLOCK_SIZE).to(tl.int64)
                stored = block * BLOCK_STRIDE + (cell % BLOCK_SIZE).to(tl.int32) * KEY_DIM
                wanted = present[:, None] & (dims < HEAD_DIM)
                k = _load_as(factors, key_head + stored[:, None] + dims, wanted)
                if not ROPE_DIM:
                    v = _load_as(factors, value_head + stored[:, None] + dims, wanted)
                elif key_cache.dtype.element_ty == tl.uint8:
                    # Triton does not prefetch bytes that two products convert. The policy keeps it
                    # from merging this load with the one above.
                    v = _load_as(factors, key_head + stored[:, None] + dims, wanted, "evict_first")
                else:
                    v = k

                scores, to_log2 = tl.dot(factors, tl.trans(k), input_precision="ieee"), scales
                if ROPE_DIM:
                    is_rope = present[:, None] & (rope_dims < KEY_DIM)
                    k_rope = _load_as(factors, key_head + stored[:, None] + rope_dims, is_rope)
                    scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
                if SOFTCAP > 0:
                    scores = 2 * tl.sigmoid(scores * (scales * (2 / SOFTCAP))[:, None]) - 1
                    to_log2 = tl.full([QUERIES], SOFTCAP, tl.float32)
                to_log2 *= _LOG2_E
                if AT_EDGE:
                    visible = present[None, :]
                    if KIND != _ROW_TASKS:
                        visible = keys[None, :] <= tl.minimum(newest, end - 1)[:, None]
                        if WINDOW:
                            visible &= keys[None, :] >= oldest[:, None]
                    scores = tl.where(visible, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, axis=1) * to_log2)
                weights = tl.exp2(scores * to_log2[:, None] - new_peak[:, None])
                decay = tl.exp2(peak - new_peak)
                total = total * decay + tl.sum(weights, axis=1)
                weighted *= decay[:, None]
                weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")
                peak = new_peak

        total = tl.where(total > 0, total, 1.0)
        weighted /= total[:, None]
        if num_parts == 1:
            tl.store(output + cells, weighted, inside)
        else:
            runs = (tl.load(task + _FIRST_PARTIAL) + row_in_task * num_parts) * KV_HEADS * GROUP
            own = runs + head + tl.load(task + _PART) * KV_HEADS * GROUP
            tl.store(log_totals + own, peak + tl.log2(total), live)
            tl.store(partials + own[:, None] * HEAD_DIM + dims, weighted, inside)
            if _is_last(arrivals + first_row * KV_HEADS + kv_head, tl.load(task + _NUM_MERGERS)):
                merged = _merge(
                    partials + (runs + head)[:, None] * HEAD_DIM + dims,
                    log_totals + runs + head,
                    inside,
                    live,
                    num_parts,
                    KV_HEADS * GROUP,
                    HEAD_DIM,
                    UNROLL=4 if KIND == _ROW_TASKS else 1,
                )
                tl.store(output + cells, merged, inside)


@triton.jit
def _load_as(
    like: tl.tensor, cells: tl.tensor, wanted: tl.tensor, EVICTION: tl.constexpr = ""
) -> tl.tensor:
    values = tl.load(cells, wanted, other=0, eviction_policy=EVICTION)
    if cells.dtype.element_ty == tl.uint8:
        values = from_fp8(values).to(like.dtype)
    return values


@triton.jit
def _is_last(counter: tl.tensor, num_mergers: tl.tensor) -> tl.tensor:
    """Count this part as done. The last of them resets the counter, for the next layer."""
    # One thread counts for the whole program, so all the others must have stored their results.
    tl.debug_barrier()
    is_last = num_mergers > 0
    if is_last:
        is_last = tl.atomic_add(counter, 1, sem="acq_rel") + 1 == num_mergers
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    inside: tl.tensor,
    live: tl.tensor,
    num_parts: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """The parts are added in a fixed order, so it does not matter which of them was last."""
    peak = tl.full(live.shape, _LOWEST_PEAK, tl.float32)
    total = tl.zeros(live.shape, tl.float32)
    merged = tl.zeros(inside.shape, tl.float32)
    for part in tl.range(num_parts, loop_unroll_factor=UNROLL):
        # Other multiprocessors wrote these, so this one's own cache must be bypassed.
        log = tl.load(log_totals + part * HEADS, live, other=0.0, cache_modifier=".cg")
        partial = tl.load(partials + part * HEADS * HEAD_DIM, inside, 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, log)
        weight, decay = tl.exp2(log - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + weight
        merged = merged * decay[:, None] + partial * weight[:, None]
        peak = new_peak
    return merged / total[:, None]


class PagedAttention:
    def __init__(self, layout: BatchLayout, cache: KVCacheSpec, tiles: TileChoice) -> None:
        self._layout, self._cache, planner = layout, cache, tiles.planner([cache])
        is_many = layout.num_decodes * planner.num_kv_heads >= _MANY_PROGRAMS
        self._row_tile = (tiles.many_rows if is_many else tiles.few_rows).fitted_to(cache)
        self._block_tile = tiles.block_tasks.fitted_to(cache)
        device = layout.slots.device
        if layout.tasks:
            self._table, self._counts = layout.tasks
        else:
            table, self._counts = planner.plan(
                layout.host_positions, layout.chunk_lengths, layout.shared_prefixes
            )
            self._table = upload(table, device)
        self._arrivals = torch.zeros(
            len(layout.slots), cache.num_heads, dtype=torch.int32, device=device
        )

    def __call__(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        layout, counts = self._layout, self._counts
        (rows, heads, key_dim), head_dim = queries.shape, self._cache.value_dim
        output = queries.new_empty(rows, heads, head_dim)
        partials = queries.new_empty(max(counts.partials, 1), heads, head_dim, dtype=torch.float32)
        log_totals = partials.new_empty(len(partials), heads)
        # Blocks come first, because a beam's row task merges what its prompt's task has written.
        for kind, programs, tile, rows_per_task in (
            (BLOCK_TASKS, counts.block_tasks, self._block_tile, counts.rows_per_block),
            (ROW_TASKS, counts.row_tasks, self._row_tile, 1),
        ):
            if not programs:
                continue
            group = self._cache.heads_at_once(tile.queries // rows_per_task)
            attend[heads // group, programs](
                queries,
                sinks,
                *map(as_bytes_if_fp8, cache),
                output,
                partials,
                log_totals,
                self._arrivals,
                self._table,
                layout.slots,
                layout.positions,
                layout.last_visible_with(spec),
                layout.block_table,
                layout.block_table.stride(0),
                *layout.beams,
                spec.scale,
                KIND=kind,
                SOFTCAP=spec.softcap,
                WINDOW=spec.window,
                KV_HEADS=heads // group,
                GROUP=group,
                SHARERS=self._cache.group_size // group,
                HEAD_DIM=head_dim,
                PADDED_DIM=max(triton.next_power_of_2(head_dim), _MIN_DOT_SIZE),
                ROPE_DIM=key_dim - head_dim,
                PADDED_ROPE_DIM=max(triton.next_power_of_2(key_dim - head_dim), _MIN_DOT_SIZE),
                BLOCK_BITS=layout.block_size.bit_length() - 1,
                BLOCK_STRIDE=cache.keys.stride(0),
                QUERIES=tile.queries,
                KEYS=tile.keys,
                num_warps=tile.warps,
                num_stages=tile.stages,
                **FUSED_ARITHMETIC,
            )
        return output
