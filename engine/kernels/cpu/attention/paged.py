"""The CPU's implementation of `Attention`, and its kernels that apply RoPE and fill the cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.kernels.cpu.attention.flash import ATTEND
from engine.kernels.cpu.attention.rows import ROW_COLUMNS, Row, describe_rows
from engine.kernels.cpu.compiler.functions import sqrt
from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import Value, Variable, loop, spans
from engine.kernels.cpu.launcher import Grid, Kernel, Launcher
from engine.kernels.cpu.layers import rms_norm, sum_of_squares
from engine.kernels.cpu.threads import CpuTask
from engine.kernels.interface import AttentionSpec, BatchLayout, HeadNorms, LatentRotation
from engine.kv_cache import KVCacheSpec, LayerCache

# A larger group is split, or the threads would have too few tasks.
_HEADS_PER_TASK = 32


def _rotate_and_store(
    task: CpuTask,
    heads: Pointer,
    rope_table: Pointer | None,
    query_norm: Pointer | None,
    key_norm: Pointer | None,
    value_norm: Pointer | None,
    eps: Value,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    block_stride: Value,
    row_table: Pointer,
    block_table: Pointer,
    beam_cells: Pointer,
    num_heads: Value,
    num_kv_heads: Value,
    *,
    head_dim: int,
    block_size: int,
    across_heads: bool,
) -> None:
    key = Pointer.on_stack(head_dim)
    for index in loop(task.first_row, task.end_row):
        row = Row(row_table, index, (block_table, beam_cells), block_size)
        angles = rope_table + row.rope_position * head_dim if rope_table else None
        sources = heads + index * (num_heads + 2 * num_kv_heads) * head_dim
        for head, normed in _normed(sources, num_heads, query_norm, eps, across_heads, head_dim):
            _rotate(normed, queries + (index * num_heads + head) * head_dim, angles, head_dim)

        cell = row.cell(row.position)
        block, token = cell // block_size, cell % block_size
        sources += num_heads * head_dim
        for head, normed in _normed(sources, num_kv_heads, key_norm, eps, across_heads, head_dim):
            page = block * block_stride + head * block_size * head_dim
            _rotate(normed, key, angles, head_dim)
            for dim in loop(0, head_dim):
                keys[page + dim * block_size + token] = key[dim]
        sources += num_kv_heads * head_dim
        for head, normed in _normed(sources, num_kv_heads, value_norm, eps, across_heads, head_dim):
            value = values + block * block_stride + (head * block_size + token) * head_dim
            _rotate(normed, value, None, head_dim)


def _store_latents(
    task: CpuTask,
    latents: Pointer,
    heads: Pointer,
    queries: Pointer,
    rope_table: Pointer,
    norm: Pointer,
    eps: Value,
    cache: Pointer,
    block_stride: Value,
    row_table: Pointer,
    block_table: Pointer,
    beam_cells: Pointer,
    num_heads: Value,
    head_dim: Value,
    *,
    rank: int,
    rope_dim: int,
    block_size: int,
) -> None:
    width = rank + rope_dim
    for index in loop(task.first_row, task.end_row):
        row = Row(row_table, index, (block_table, beam_cells), block_size)
        angles, cell = rope_table + row.rope_position * rope_dim, row.cell(row.position)
        for head in loop(index * num_heads, (index + 1) * num_heads):
            source = heads + ((head + 1) * head_dim - rope_dim)
            _rotate(source, queries + head * width + rank, angles, rope_dim)
        stored = cache + cell // block_size * block_stride + cell % block_size * width
        rms_norm(latents + index * width, norm, stored, eps, rank)
        _rotate(latents + index * width + rank, stored + rank, angles, rope_dim)


def _normed(
    heads: Pointer, count: Value, norm: Pointer | None, eps: Value, across_heads: bool, width: int
) -> Iterator[tuple[Value, Pointer]]:
    """Loop over some heads. Gives the number of each, and the head after its norm if it has one."""
    normed, mean_square = Pointer.on_stack(width), Variable(0.0)
    for head in loop(0, count) if across_heads else ():
        mean_square += sum_of_squares(heads + head * width, width) / (count * width).to_float()
    for head in loop(0, count):
        source = heads + head * width
        if norm:
            if not across_heads:
                mean_square.set(sum_of_squares(source, width) / width)
            scale, weight = 1 / sqrt(mean_square + eps), norm + head * (width * across_heads)
            for span in spans(width):
                normed[span] = source[span] * scale * weight[span]
        yield head, normed if norm else source


def _rotate(source: Pointer, output: Pointer, angles: Pointer | None, head_dim: int) -> None:
    if angles is None:
        for span in spans(head_dim):
            output[span] = source[span]
        return
    half = head_dim // 2
    for span in spans(half):
        first, second = source[span], (source + half)[span]
        cos, sin = angles[span], (angles + half)[span]
        output[span] = first * cos - second * sin
        (output + half)[span] = second * cos + first * sin


ROTATE_AND_STORE, STORE_LATENTS = Kernel(_rotate_and_store), Kernel(_store_latents)


class PagedAttention:
    def __init__(
        self, launcher: Launcher, layout: BatchLayout, spec: KVCacheSpec, output_dtype: torch.dtype
    ) -> None:
        self._launcher = launcher
        self._spec, self._group_size = spec, spec.heads_at_once(_HEADS_PER_TASK)
        self._output_dtype = output_dtype
        self._block_table, self._block_size = layout.block_table, layout.block_size
        self._beam_cells = layout.beams.cells
        self._row_table = torch.empty(len(layout.slots), ROW_COLUMNS, dtype=torch.int64)
        self.rewrite(layout)

    def rewrite(self, layout: BatchLayout) -> None:
        """Describe another step, with no more rows, to the launches that were recorded."""
        describe_rows(layout, self._group_size, self._row_table.numpy())

    def rotate_and_store(
        self, heads: Tensor, rope_table: Tensor | None, norms: HeadNorms | None, cache: LayerCache
    ) -> Tensor:
        (rows, all_heads, head_dim), num_heads = heads.shape, self._spec.num_heads
        queries = self._launcher.empty(rows, num_heads * head_dim, torch.float32)
        query_norm, key_norm, eps, across_heads, value_norm = norms or (
            None,
            None,
            0.0,
            False,
            None,
        )
        self._launcher.launch(
            ROTATE_AND_STORE,
            Grid.by_rows(rows, all_heads * head_dim),
            heads.float().contiguous(),
            rope_table,
            query_norm,
            key_norm,
            value_norm,
            float(eps),
            queries,
            *cache,
            cache.keys.stride(0),
            self._row_table,
            self._block_table,
            self._beam_cells,
            num_heads,
            (all_heads - num_heads) // 2,
            head_dim=head_dim,
            block_size=self._block_size,
            across_heads=across_heads,
        )
        return queries.view(rows, num_heads, head_dim)

    def store_latents(
        self,
        latents: Tensor,
        heads: Tensor,
        queries: Tensor,
        rule: LatentRotation,
        cache: LayerCache,
    ) -> None:
        (rows, num_heads, head_dim), rope_dim = heads.shape, rule.rope_table.shape[1]
        self._launcher.launch(
            STORE_LATENTS,
            Grid.by_rows(rows, latents.shape[1] + num_heads * rope_dim),
            *(latents, heads, queries, rule.rope_table, rule.norm, float(rule.eps)),
            *(cache.keys, cache.keys.stride(0)),
            *(self._row_table, self._block_table, self._beam_cells, num_heads, head_dim),
            rank=len(rule.norm),
            rope_dim=rope_dim,
            block_size=self._block_size,
        )

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        (rows, num_heads, head_dim), value_dim = queries.shape, self._spec.value_dim
        output = self._launcher.empty(rows, num_heads * value_dim, self._output_dtype)
        columns = num_heads // self._group_size
        self._launcher.launch(
            ATTEND,
            # A task whose row starts no query block has nothing to do.
            Grid(rows, columns=columns),
            queries,
            sinks,
            *cache,
            cache.keys.stride(0),
            output,
            self._row_table,
            self._block_table,
            self._beam_cells,
            columns,
            self._spec.group_size // self._group_size,
            spec.window,
            int(spec.always_causal),
            float(spec.scale),
            group_size=self._group_size,
            head_dim=head_dim,
            value_dim=value_dim,
            block_size=self._block_size,
            softcap=spec.softcap,
        )
        return output.view(rows, num_heads, value_dim)
