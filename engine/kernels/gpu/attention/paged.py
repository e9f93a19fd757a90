"""Launches the attention kernel for the tasks of a step."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from engine.kernels.gpu.attention import flash
from engine.kernels.gpu.attention.tasks import BLOCK_TASKS, ROW_TASKS, TaskPlanner
from engine.kernels.gpu.launching import FUSED_ARITHMETIC
from engine.kernels.gpu.minifloats import as_bytes_if_fp8
from engine.kernels.interface import AttentionSpec, BatchLayout, upload
from engine.kv_cache import LayerCache

_MIN_DOT_SIZE = 16


class Tile(NamedTuple):
    """How much a program holds at once. A query is one head of one row."""

    queries: int
    keys: int
    warps: int
    # How far ahead keys are fetched. They wait for the block table, so 3 is one round and 5 is two.
    stages: int

    def queries_for(self, group_size: int) -> int:
        """A tile has at least one whole row."""
        return max(self.queries, triton.next_power_of_2(group_size))


class TileChoice(NamedTuple):
    """`tuning.py` finds the fastest for a card and a model."""

    row_tasks: Tile = Tile(16, 64, 4, 2)
    block_tasks: Tile = Tile(64, 64, 4, 2)

    def planner(self, group_size: int, num_kv_heads: int, block_size: int) -> TaskPlanner:
        rows = self.block_tasks.queries_for(group_size) // group_size
        return TaskPlanner(num_kv_heads=num_kv_heads, rows_per_block=rows, block_size=block_size)


class PagedAttention:
    def __init__(
        self, layout: BatchLayout, group_size: int, num_kv_heads: int, tiles: TileChoice
    ) -> None:
        self._layout = layout
        self._group_size = group_size
        self._tiles = tiles
        device = layout.slots.device
        if layout.tasks:
            self._table, self._counts = layout.tasks
        else:
            table, self._counts = tiles.planner(group_size, num_kv_heads, layout.block_size).plan(
                layout.host_positions, layout.chunk_lengths, layout.shared_prefixes
            )
            self._table = upload(table, device)
        self._arrivals = torch.zeros(
            len(layout.slots), num_kv_heads, dtype=torch.int32, device=device
        )

    def __call__(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        layout, counts = self._layout, self._counts
        (_, heads, head_dim), kv_heads = queries.shape, cache.keys.shape[1]
        output = torch.empty_like(queries)
        partials = queries.new_empty(max(counts.partials, 1), heads, head_dim, dtype=torch.float32)
        log_totals = partials.new_empty(len(partials), heads)
        # Blocks come first, because a beam's row task merges what its prompt's task has written.
        for kind, programs, tile in (
            (BLOCK_TASKS, counts.block_tasks, self._tiles.block_tasks),
            (ROW_TASKS, counts.row_tasks, self._tiles.row_tasks),
        ):
            if not programs:
                continue
            flash.attend[kv_heads, programs](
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
                layout.positions if layout.last_visible is None else layout.last_visible,
                layout.block_table,
                layout.block_table.stride(0),
                spec.scale,
                KIND=kind,
                SOFTCAP=spec.softcap,
                WINDOW=spec.window,
                KV_HEADS=kv_heads,
                GROUP=self._group_size,
                HEAD_DIM=head_dim,
                PADDED_DIM=max(triton.next_power_of_2(head_dim), _MIN_DOT_SIZE),
                BLOCK_SIZE=layout.block_size,
                BLOCK_STRIDE=cache.keys.stride(0),
                QUERIES=tile.queries_for(self._group_size),
                KEYS=tile.keys,
                num_warps=tile.warps,
                num_stages=tile.stages,
                **FUSED_ARITHMETIC,
            )
        return output
