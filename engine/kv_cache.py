"""The KV cache on the device: its layout and its dtype.

Which block holds which tokens is for the host to know, in `scheduling/`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class LayerGroups:
    """Sorts the attention layers into groups of one size, whose layers all have the same window.

    A sequence has separate blocks for each group, so it can give up those behind a window while it
    keeps the others. All blocks have one size, and any block can serve any group. A model whose
    layers are all alike has one group.
    """

    def __init__(self, layer_windows: Sequence[int]) -> None:
        counts = Counter(layer_windows)

        def cost(size: int) -> float:
            """A short group wastes memory, and each group costs the host some time."""
            return sum(-(-count // size) for count in counts.values()) * (size + 0.5)

        self.size = min(range(1, max(counts.values()) + 1), key=cost)
        # Of each group. 0 is no window.
        self.windows: list[int] = []
        # Of each layer: its group, and its place in that.
        self.places: list[tuple[int, int]] = []
        seen: Counter[int] = Counter()
        newest_group = {}
        for window in layer_windows:
            if seen[window] % self.size == 0:
                newest_group[window] = len(self.windows)
                self.windows.append(window)
            self.places.append((newest_group[window], seen[window] % self.size))
            seen[window] += 1


@dataclass(frozen=True, kw_only=True)
class KVCacheSpec:
    # The layers that one block serves, which are those of one of `LayerGroups`' groups.
    num_layers: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype
    # Whether a block's keys have the tokens as their last axis. The kernels choose.
    transposed_keys: bool

    @property
    def block_bytes(self) -> int:
        """Of one block's keys and values, in all its layers."""
        per_token = 2 * self.num_layers * self.num_kv_heads * self.head_dim
        return per_token * self.block_size * self.dtype.itemsize


class LayerCache(NamedTuple):
    """Both are [blocks, KV heads, tokens, head_dim], or with the last two swapped for the keys.

    Each block of each is contiguous, and `stride(0)` is the same for both.
    """

    keys: Tensor
    values: Tensor


class KVCache:
    def __init__(self, spec: KVCacheSpec, num_blocks: int, device: torch.device) -> None:
        self.spec = spec
        shape = spec.num_layers, num_blocks, 2, spec.num_kv_heads, spec.block_size, spec.head_dim
        layers = lazy_zeros(shape, spec.dtype, device)
        # [layers, blocks, a block's elements], which is all that a copy of blocks needs to know.
        self.memory = layers.flatten(2).view(
            torch.uint8 if spec.dtype.itemsize == 1 else spec.dtype
        )
        self.layers = [self._split(layer) for layer in layers]

    def _split(self, layer: Tensor) -> LayerCache:
        keys, values = layer.unbind(1)
        return LayerCache(keys.view(keys.mT.shape) if self.spec.transposed_keys else keys, values)


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy's zeros take up host memory only as they are written. They start on no cache line.
    size, line = math.prod(shape) * dtype.itemsize, 64
    memory = torch.from_numpy(np.zeros(size + line, np.uint8))
    return memory[-memory.data_ptr() % line :][:size].view(dtype).view(shape)
