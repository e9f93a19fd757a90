"""The CPU's implementation of `Attention`."""

import torch
from torch import Tensor

from engine.kernels.cpu.attention.flash import ATTEND
from engine.kernels.cpu.attention.rotation import ROTATE_AND_STORE
from engine.kernels.cpu.attention.rows import describe_rows
from engine.kernels.cpu.launcher import Grid, Launcher
from engine.kernels.interface import AttentionSpec, BatchLayout, HeadNorms
from engine.kv_cache import LayerCache


class PagedAttention:
    def __init__(
        self, launcher: Launcher, layout: BatchLayout, group_size: int, output_dtype: torch.dtype
    ) -> None:
        self._launcher = launcher
        self._group_size = group_size
        self._output_dtype = output_dtype
        self._block_table, self._block_size = layout.block_table, layout.block_size
        self._row_table = describe_rows(layout, group_size)

    def rewrite(self, layout: BatchLayout) -> None:
        """Describe another step, with no more rows, to the launches that were recorded."""
        table = describe_rows(layout, self._group_size)
        self._row_table[: len(table)] = table

    def rotate_and_store(
        self, heads: Tensor, rope_table: Tensor | None, norms: HeadNorms | None, cache: LayerCache
    ) -> Tensor:
        (rows, all_heads, head_dim), num_kv_heads = heads.shape, cache.keys.shape[1]
        num_heads = all_heads - 2 * num_kv_heads
        queries = self._launcher.empty(rows, num_heads * head_dim, torch.float32)
        query_norm, key_norm, eps, across_heads = norms or (None, None, 0.0, False)
        self._launcher.launch(
            ROTATE_AND_STORE,
            Grid.by_rows(rows, all_heads * head_dim),
            heads.float().contiguous(),
            rope_table,
            query_norm,
            key_norm,
            float(eps),
            queries,
            *cache,
            cache.keys.stride(0),
            self._row_table,
            self._block_table,
            num_heads,
            num_kv_heads,
            head_dim=head_dim,
            block_size=self._block_size,
            across_heads=across_heads,
        )
        return queries.view(rows, num_heads, head_dim)

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        (rows, num_heads, head_dim), num_kv_heads = queries.shape, cache.keys.shape[1]
        output = self._launcher.empty(rows, num_heads * head_dim, self._output_dtype)
        self._launcher.launch(
            ATTEND,
            # A task whose row starts no query block has nothing to do.
            Grid(rows, columns=num_kv_heads),
            queries,
            sinks,
            *cache,
            cache.keys.stride(0),
            output,
            self._row_table,
            self._block_table,
            num_kv_heads,
            spec.window,
            float(spec.scale),
            group_size=self._group_size,
            head_dim=head_dim,
            block_size=self._block_size,
            softcap=spec.softcap,
        )
        return output.view(rows, num_heads, head_dim)
