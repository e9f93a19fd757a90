"""Paged attention as a few dense calls, each over sequences of about the same shape."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import BatchLayout

# Bounds the KV that one call gathers, unless a single sequence is longer.
_MAX_GROUP_CONTEXT = 8192
# Below this, padding costs less than another call.
_SHORT_CONTEXT = 128


@dataclass(slots=True)
class _Group:
    """Sequences padded to the same number of queries by repeating each one's last."""

    rows: Tensor  # [sequences, queries]
    positions: Tensor  # [sequences, queries]
    blocks: Tensor  # [sequences, blocks]
    masks_by_window: dict[int, Tensor] = field(default_factory=dict)


class GroupedAttention:
    def __init__(self, layout: BatchLayout, group_size: int) -> None:
        self.locations = layout.locations()
        self._block_size = layout.block_size
        self._group_size = group_size
        lengths = np.append(np.ones(layout.num_decodes, np.int64), layout.chunk_lengths)
        last_rows = lengths.cumsum() - 1
        contexts = layout.positions.numpy()[last_rows] + 1
        self._groups = []
        for members in _group_by_shape(lengths, contexts):
            last, length = last_rows[members, None], lengths[members, None]
            rows = torch.from_numpy(np.minimum(last - length + 1 + np.arange(length.max()), last))
            width = -(-contexts[members].max() // layout.block_size)
            blocks = layout.block_table[layout.slots[rows[:, 0]], :width]
            self._groups.append(_Group(rows, layout.positions[rows], blocks.long()))

    def __call__(self, queries: Tensor, cache: Tensor, window: int) -> Tensor:
        output = queries.new_empty(queries.shape)
        kv_heads, head_dim = cache.shape[1], cache.shape[3]
        pages = cache.view(-1, self._block_size * head_dim)
        first_pages = torch.arange(0, len(pages), len(pages) // (2 * kv_heads))[:, None]
        for group in self._groups:
            count, length = group.rows.shape
            gathered = pages.index_select(0, (first_pages + group.blocks.view(1, -1)).view(-1))
            keys, values = gathered.view(2, kv_heads, count, -1, head_dim).transpose(1, 2)
            mask = self._mask(group, window, queries.dtype)
            grouped = queries[group.rows]
            if length == 1:
                # The heads that share a KV head become its rows, so the KV is read once.
                grouped = grouped.view(count, kv_heads, self._group_size, head_dim)
                attended = functional.scaled_dot_product_attention(grouped, keys, values, mask)
                output[group.rows] = attended.reshape(count, 1, -1, head_dim)
            else:
                output[group.rows] = functional.scaled_dot_product_attention(
                    grouped.transpose(1, 2), keys, values, mask, enable_gqa=True
                ).transpose(1, 2)
        return output

    def _mask(self, group: _Group, window: int, dtype: torch.dtype) -> Tensor:
        if window not in group.masks_by_window:
            key_positions = torch.arange(group.blocks.shape[1] * self._block_size)
            distance = group.positions[:, None, :, None] - key_positions
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
            group.masks_by_window[window] = mask
        return group.masks_by_window[window]


def _group_by_shape(
    lengths: NDArray[np.int64], contexts: NDArray[np.int64]
) -> list[NDArray[np.intp]]:
    """Sequences whose query and context lengths round up to the same powers of two.

    So padding at most doubles either, and one long sequence does not pad all the short ones.
    """
    shapes = np.stack([lengths, np.maximum(contexts, _SHORT_CONTEXT)], axis=1)
    exponents = np.ceil(np.log2(shapes)).astype(np.int64)
    groups = []
    for shape in np.unique(exponents, axis=0):
        members = np.flatnonzero((exponents == shape).all(axis=1))
        per_call = max(_MAX_GROUP_CONTEXT >> shape[1], 1)
        groups += np.split(members, range(per_call, len(members), per_call))
    return groups
