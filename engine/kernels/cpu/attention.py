"""Paged attention as a few dense calls, each over sequences of about the same shape."""

from collections.abc import Iterator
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
# Beams get calls of their own if those spare this many tokens' KV from being gathered again.
_WORTH_SHARING = 512
# Bounds the scores of one such call, in beams times context.
_MAX_SHARED_SCORES = 2**18


@dataclass(slots=True)
class _Group:
    """Sequences padded to the same number of queries by repeating each one's last."""

    rows: Tensor  # [sequences, queries]
    blocks: Tensor  # [sequences, blocks]
    # Blocks that all the sequences have, ahead of their own.
    shared_blocks: Tensor | None = None
    masks_by_window: dict[int, Tensor] = field(default_factory=dict)


class GroupedAttention:
    def __init__(self, layout: BatchLayout, group_size: int) -> None:
        self.locations = layout.locations()
        self._block_size = layout.block_size
        self._positions = layout.positions
        self._horizons = layout.positions if layout.horizons is None else layout.horizons
        lengths = np.append(np.ones(layout.num_decodes, np.int64), layout.chunk_lengths)
        last_rows = lengths.cumsum() - 1
        contexts = layout.positions.numpy()[last_rows] + 1
        self._groups = list(_sharing_groups(layout))
        ungrouped = np.ones(len(lengths), bool)
        for group in self._groups:
            ungrouped[group.rows.numpy()] = False
        rest = np.flatnonzero(ungrouped)
        for members in (rest[part] for part in _group_by_shape(lengths[rest], contexts[rest])):
            last, length = last_rows[members, None], lengths[members, None]
            rows = torch.from_numpy(np.minimum(last - length + 1 + np.arange(length.max()), last))
            width = -(-contexts[members].max() // layout.block_size)
            blocks = layout.block_table[layout.slots[rows[:, 0]], :width]
            self._groups.append(_Group(rows, blocks.long()))

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        window: int,
        scale: float | None = None,
        softcap: float = 0.0,
    ) -> Tensor:
        output = queries.new_empty(queries.shape)
        kv_heads, head_dim = cache.shape[1], cache.shape[3]
        scale = scale or head_dim**-0.5
        pages = cache.view(-1, self._block_size * head_dim)
        first_pages = torch.arange(0, len(pages), len(pages) // (2 * kv_heads))[:, None]

        def gather(blocks: Tensor) -> Tensor:
            gathered = pages.index_select(0, (first_pages + blocks.view(1, -1)).view(-1))
            return gathered.view(2, kv_heads, len(blocks), -1, head_dim)

        for group in self._groups:
            keys, values = gather(group.blocks)
            mask = self._mask(group, window, queries.dtype)
            # [sequences, heads, queries, head_dim]
            grouped = queries[group.rows].transpose(1, 2)
            if group.rows.shape[1] == 1 or softcap:
                shared = None if group.shared_blocks is None else gather(group.shared_blocks)
                attended = _attend_plainly(grouped * scale, shared, keys, values, mask, softcap)
            else:
                keys, values = keys.transpose(0, 1), values.transpose(0, 1)
                attended = functional.scaled_dot_product_attention(
                    grouped, keys, values, mask, scale=scale, enable_gqa=True
                )
            output[group.rows] = attended.transpose(1, 2)
        return output

    def _mask(self, group: _Group, window: int, dtype: torch.dtype) -> Tensor:
        if window not in group.masks_by_window:
            shared = 0 if group.shared_blocks is None else group.shared_blocks.shape[1]
            key_positions = torch.arange((shared + group.blocks.shape[1]) * self._block_size)
            rows = group.rows[:, None, :, None]
            hidden = key_positions > self._horizons[rows]
            if window:
                hidden |= key_positions <= self._positions[rows] - window
            mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
            group.masks_by_window[window] = mask
        return group.masks_by_window[window]


def _attend_plainly(
    queries: Tensor,
    shared: Tensor | None,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    softcap: float,
) -> Tensor:
    """The heads that share a KV head become its rows. For one query, this outruns fused attention.

    `shared` is keys and values that come ahead of every sequence's own, and are read once for all.
    """
    kv_heads, count, _, head_dim = keys.shape
    rows = queries.reshape(count, kv_heads, -1, head_dim).transpose(0, 1)
    scores = rows @ keys.transpose(2, 3)
    if shared is not None:
        on_shared = rows.flatten(1, 2) @ shared[0, :, 0].transpose(1, 2)
        scores = torch.cat([on_shared.unflatten(1, (count, -1)), scores], dim=3)
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    scores.unflatten(2, (-1, mask.shape[2])).add_(mask)
    on_shared, on_own = scores.softmax(dim=3).tensor_split([-keys.shape[2]], dim=3)
    attended = on_own @ values
    if shared is not None:
        attended += (on_shared.flatten(1, 2) @ shared[1, :, 0]).unflatten(1, (count, -1))
    return attended.transpose(0, 1).reshape(queries.shape)


def _sharing_groups(layout: BatchLayout) -> Iterator[_Group]:
    for first_row, count, tokens in layout.shared_prefixes:
        shared = tokens // layout.block_size
        if (count - 1) * shared * layout.block_size < _WORTH_SHARING:
            continue
        width = int(layout.positions[first_row]) // layout.block_size + 1
        by_scores, by_own_kv = _MAX_SHARED_SCORES // width, _MAX_GROUP_CONTEXT // (width - shared)
        per_call = max(min(by_scores, by_own_kv) // layout.block_size, 1)
        for rows in torch.arange(first_row, first_row + count)[:, None].split(per_call):
            blocks = layout.block_table[layout.slots[rows[:, 0]], :width].long()
            own = blocks[:, shared:].contiguous()
            yield _Group(rows, own, blocks[:1, :shared])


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
