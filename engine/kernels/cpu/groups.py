"""Attention for one group of sequences of about the same shape, prepared once for all layers.

A step runs hundreds of small torch calls with cold caches, so their number matters as much as
their work.
"""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import BatchLayout


class Group:
    """Sequences padded to the same number of queries by repeating each one's last."""

    def __init__(self, layout: BatchLayout, rows: Tensor, width: int, shared: int = 0) -> None:
        """`rows` is [sequences, queries]. Of their `width` blocks, all have the first `shared`."""
        self.rows = rows
        self._block_size = layout.block_size
        blocks = layout.block_table[layout.slots[rows[:, 0]], :width].long()
        self._blocks, self._shared = blocks[:, shared:], blocks[:1, :shared]
        self._mask = cache(partial(_mask, layout, rows, width * layout.block_size))

    def __call__(
        self, queries: Tensor, kv: Tensor, window: int, scale: float, softcap: float
    ) -> Tensor:
        """[sequences times queries, heads, head_dim] in and out."""
        keys, values = self._gather(kv, self._blocks)
        mask = self._mask(window, queries.dtype)
        # [sequences, heads, queries, head_dim]
        grouped = queries.unflatten(0, self.rows.shape).transpose(1, 2)
        if self._shared.numel() or softcap:
            shared = self._gather(kv, self._shared) if self._shared.numel() else None
            attended = _attend_plainly(grouped * scale, shared, keys, values, mask, softcap)
        else:
            keys, values = keys.transpose(0, 1), values.transpose(0, 1)
            attended = functional.scaled_dot_product_attention(
                grouped, keys, values, mask, scale=scale, enable_gqa=True
            )
        return attended.transpose(1, 2).reshape(queries.shape)

    def _gather(self, kv: Tensor, blocks: Tensor) -> Tensor:
        """[2, kv_heads, sequences, context, head_dim]"""
        _, kv_heads, _, head_dim = kv.shape
        pages = kv.view(-1, self._block_size * head_dim)
        first_pages = torch.arange(0, len(pages), len(pages) // (2 * kv_heads))[:, None]
        gathered = pages.index_select(0, (first_pages + blocks.reshape(1, -1)).view(-1))
        return gathered.view(2, kv_heads, len(blocks), -1, head_dim)


class Decodes(Group):
    """One query each. Only keys are gathered: `embedding_bag` sums the values where they lie."""

    _indices: tuple[Tensor, Tensor, Tensor] | None = None

    def __call__(
        self, queries: Tensor, kv: Tensor, window: int, scale: float, softcap: float
    ) -> Tensor:
        if softcap:
            return super().__call__(queries, kv, window, scale, softcap)
        (count, heads, head_dim), kv_heads = queries.shape, kv.shape[1]
        self._indices = self._indices or self._find(kv, heads // kv_heads)
        key_pages, value_rows, bag_starts = self._indices
        keys = kv.view(-1, self._block_size * head_dim).index_select(0, key_pages)
        scores = torch.baddbmm(
            self._mask(window, queries.dtype, kv_heads),
            queries.reshape(count * kv_heads, -1, head_dim),
            keys.view(count * kv_heads, -1, head_dim).mT,
            alpha=scale,
        )
        weights, rows = scores.softmax(2).view(-1), kv.view(-1, head_dim)
        sums = torch.embedding_bag(rows, value_rows, bag_starts, per_sample_weights=weights)[0]
        return sums.view(count, heads, head_dim)

    def _find(self, kv: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
        _, kv_heads, locations, _ = kv.shape
        size = self._block_size
        # [sequences, kv_heads, blocks]
        key_pages = self._blocks[:, None] + torch.arange(kv_heads)[:, None] * (locations // size)
        first_rows = (key_pages * size + kv_heads * locations).repeat_interleave(group_size, 1)
        value_rows = (first_rows[..., None] + torch.arange(size)).view(-1)
        bag_starts = torch.arange(0, len(value_rows), key_pages.shape[2] * size)
        return key_pages.view(-1), value_rows, bag_starts


def _mask(
    layout: BatchLayout,
    rows: Tensor,
    context: int,
    window: int,
    dtype: torch.dtype,
    copies: int = 0,
) -> Tensor:
    """[sequences, 1, queries, context], or else [sequences times copies, queries, context]."""
    horizons = layout.positions if layout.horizons is None else layout.horizons
    rows = rows.repeat_interleave(copies, 0)[:, :, None] if copies else rows[:, None, :, None]
    key_positions = torch.arange(context)
    hidden = key_positions > horizons[rows]
    if window:
        hidden |= key_positions <= layout.positions[rows] - window
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attend_plainly(
    queries: Tensor,
    shared: Tensor | None,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    softcap: float,
) -> Tensor:
    """The heads that share a KV head become its rows.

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
