"""Paged attention as a few dense calls, each over sequences of about the same shape."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.cpu.groups import Decodes, Group
from engine.kernels.interface import BatchLayout

# Bounds the KV that one call gathers, unless a single sequence is longer.
_MAX_GROUP_CONTEXT = 8192
# Below this, padding costs less than another call.
_SHORT_CONTEXT = 128
# Beams get calls of their own if those spare this many tokens' KV from being gathered again.
_WORTH_SHARING = 512
# Bounds the scores of one such call, in beams times context.
_MAX_SHARED_SCORES = 2**18


class GroupedAttention:
    def __init__(self, layout: BatchLayout, group_size: int) -> None:
        self.locations = layout.locations()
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
            kind = Decodes if rows.shape[1] == 1 else Group
            width = -(-contexts[members].max() // layout.block_size)
            self._groups.append(kind(layout, rows, width))
        self._rows = torch.cat([group.rows.view(-1) for group in self._groups])
        self._sizes = [group.rows.numel() for group in self._groups]
        # Where among the groups' rows each of the step's is, ahead of any repeats as padding.
        self._places = torch.from_numpy(np.unique(self._rows.numpy(), return_index=True)[1])
        self._is_one_call = len(self._groups) == 1 and len(self._rows) == len(self._places)

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        window: int,
        scale: float | None = None,
        softcap: float = 0.0,
    ) -> Tensor:
        rule = cache, window, scale or cache.shape[3] ** -0.5, softcap
        if self._is_one_call:
            return self._groups[0](queries, *rule)
        parts = queries.index_select(0, self._rows).split_with_sizes(self._sizes)
        attended = [group(part, *rule) for group, part in zip(self._groups, parts, strict=True)]
        return torch.cat(attended).index_select(0, self._places)


def _sharing_groups(layout: BatchLayout) -> Iterator[Group]:
    for first_row, count, tokens in layout.shared_prefixes:
        shared = tokens // layout.block_size
        if (count - 1) * shared * layout.block_size < _WORTH_SHARING:
            continue
        width = int(layout.positions[first_row]) // layout.block_size + 1
        by_scores, by_own_kv = _MAX_SHARED_SCORES // width, _MAX_GROUP_CONTEXT // (width - shared)
        per_call = max(min(by_scores, by_own_kv) // layout.block_size, 1)
        for rows in torch.arange(first_row, first_row + count)[:, None].split(per_call):
            yield Group(layout, rows, width, shared)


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
