"""Reference kernels that write, read and copy the KV cache."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.interface import AttentionSpec, BatchLayout, HeadNorms, LatentRotation, upload
from engine.kernels.quantized import FP8, LARGEST_FP8
from engine.kernels.reference.layers import rms_norm
from engine.kv_cache import KVCacheSpec, LayerCache

# These bound the memory that one pass takes: the keys that it gathers, its scores for each head,
# and the blocks that it copies.
_KEYS_PER_PASS = 2**15
_SCORES_PER_PASS = 2**20
_BLOCKS_PER_COPY = 32


def rotate_and_store(
    heads: Tensor,
    rope_table: Tensor | None,
    norms: HeadNorms | None,
    cache: LayerCache,
    layout: BatchLayout,
    num_heads: int,
) -> Tensor:
    queries, *fresh = split_and_rotate(heads, num_heads, rope_table, norms, layout.rope_places)
    for part, new in zip(cache, fresh, strict=True):
        if new.shape[1]:
            _store(part, new, layout)
    return queries.to(heads.dtype).contiguous()


def store_latents(
    latents: Tensor,
    heads: Tensor,
    queries: Tensor,
    rule: LatentRotation,
    cache: LayerCache,
    layout: BatchLayout,
) -> None:
    rank, rope_dim = len(rule.norm), rule.rope_table.shape[1]
    cos, sin = rule.rope_table[layout.rope_places, None].chunk(2, dim=2)
    queries[..., rank:] = _rotate(heads[..., -rope_dim:], cos, sin)
    latent, key = latents[:, None].split([rank, rope_dim], dim=2)
    parts = rms_norm(latent, rule.norm, rule.eps), _rotate(key, cos, sin)
    _store(cache.keys, torch.cat(parts, dim=2), layout)


def _store(part: Tensor, fresh: Tensor, layout: BatchLayout) -> None:
    rows = torch.arange(len(fresh), device=fresh.device)
    blocks, tokens = _cells_of(layout, rows, layout.positions)
    if part.dtype == FP8:
        fresh = fresh.clamp(-LARGEST_FP8, LARGEST_FP8)
    part[blocks, :, tokens] = fresh.to(part.dtype)


def _cells_of(layout: BatchLayout, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The block in which a row keeps its token at a position, and the place in that block."""
    (table, cells), size = layout.beams, layout.block_size
    shared, offset = table[rows].unbind(-1)
    listed = cells[(offset + positions).clamp(0, len(cells) - 1)]
    in_blocks = layout.block_table[layout.slots[rows], positions // size] * size + positions % size
    found = in_blocks.where(positions < shared, listed)
    return found // size, found % size


def split_and_rotate(
    heads: Tensor,
    num_heads: int,
    rope_table: Tensor | None,
    norms: HeadNorms | None,
    places: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values. `places` has each row's place in the RoPE table."""
    kv_heads = (heads.shape[1] - num_heads) // 2
    queries, keys, values = heads.split([num_heads, kv_heads, kv_heads], dim=1)
    if norms:
        queries, keys = _normed(queries, norms.query, norms), _normed(keys, norms.key, norms)
        values = values if norms.value is None else _normed(values, norms.value, norms)
    if rope_table is not None:
        cos, sin = rope_table[places, None].chunk(2, dim=2)
        queries, keys = _rotate(queries, cos, sin), _rotate(keys, cos, sin)
    return queries, keys, values


def _normed(heads: Tensor, weight: Tensor, norms: HeadNorms) -> Tensor:
    normed = rms_norm(heads.flatten(1) if norms.across_heads else heads, weight, norms.eps)
    return normed.view(heads.shape)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)


class PagedAttention:
    """Its shapes follow the lengths of the contexts, so no CUDA graph can hold it."""

    def __init__(self, layout: BatchLayout, spec: KVCacheSpec) -> None:
        self._layout = layout
        self._heads = spec.num_kv_heads, spec.group_size
        passes = (*_decode_passes(layout), *_chunk_passes(layout))
        self._passes = [(upload(rows, layout.slots.device), keys) for rows, keys in passes]

    def __call__(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        output = queries.new_empty(*queries.shape[:2], cache.values.shape[3])
        for rows, num_keys in self._passes:
            attended = self._attend(queries, cache, spec, sinks, rows, num_keys)
            output[rows] = attended.to(output.dtype)
        return output

    def _attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
        sinks: Tensor | None,
        rows: Tensor,
        num_keys: int,
    ) -> Tensor:
        """`rows` is [sequences, tokens]. None of them sees more than `num_keys` keys."""
        layout = self._layout
        key_positions = torch.arange(num_keys, device=rows.device)
        blocks, tokens = _cells_of(layout, rows[:, :1], key_positions)
        # [sequences, KV heads, keys, head_dim]
        keys, values = (part[blocks, :, tokens].transpose(1, 2).float() for part in cache)

        hidden = key_positions > layout.last_visible_with(spec)[rows][:, :, None]
        if spec.window:
            hidden |= key_positions <= layout.positions[rows][:, :, None] - spec.window
        # Cells that these sequences have not written may hold anything, even NaN.
        values.masked_fill_(hidden.all(dim=1)[:, None, :, None], 0)

        grouped = queries[rows].unflatten(2, self._heads).float()
        scores = torch.einsum("sthgd,shkd->shgtk", grouped, keys) * spec.scale
        if spec.softcap:
            scores = (scores / spec.softcap).tanh() * spec.softcap
        weights = scores.masked_fill_(hidden[:, None, None], -torch.inf).softmax(dim=-1)
        if sinks is not None:
            share = (scores.logsumexp(-1, keepdim=True) - sinks.view(*self._heads, 1, 1)).sigmoid()
            weights *= share
        return torch.einsum("shgtk,shkd->sthgd", weights, values).flatten(2, 3)


def _decode_passes(layout: BatchLayout) -> Iterator[tuple[NDArray[np.int64], int]]:
    """Contexts of similar lengths go together, and are padded to the longest."""
    lengths = layout.host_positions[: layout.num_decodes] + 1
    longest_first = np.argsort(-lengths)
    while len(longest_first):
        num_keys = int(lengths[longest_first[0]])
        rows, longest_first = np.split(longest_first, [max(_KEYS_PER_PASS // num_keys, 1)])
        yield rows[:, None], num_keys


def _chunk_passes(layout: BatchLayout) -> Iterator[tuple[NDArray[np.int64], int]]:
    end = layout.num_decodes
    for length in layout.chunk_lengths.tolist():
        start, end = end, end + length
        num_keys = int(layout.host_positions[end - 1]) + 1
        tokens = max(_SCORES_PER_PASS // num_keys, 1)
        for first in range(start, end, tokens):
            yield np.arange(first, min(first + tokens, end))[None], num_keys


def copy_blocks(memory: Tensor, sources: Tensor, targets: Tensor) -> None:
    parts = sources.split(_BLOCKS_PER_COPY), targets.split(_BLOCKS_PER_COPY)
    for some_sources, some_targets in zip(*parts, strict=True):
        memory.index_copy_(1, some_targets, memory.index_select(1, some_sources))
