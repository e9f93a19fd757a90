"""The cache on the device: what each layer declares that it keeps, and the pages that hold it.

A page is opaque bytes, of which layers take views. So forks, the prefix cache and page moves serve
any kind of cache alike. There are two sizes of page. A block has some tokens' worth of one group of
layers. A state has all that a sequence keeps in the layers whose cache does not grow.

Which page holds which tokens is for the host to know, in `scheduling/kv/`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from engine.sharding.shard import Shard

Shape = tuple[int, ...]
# Each tensor of a page starts on a multiple of so many bytes, as a GPU's wide loads want.
_ALIGNMENT = 16


class BlockFormat(NamedTuple):
    """What the settings and the kernels decide for all layers."""

    block_size: int
    dtype: torch.dtype
    # Whether a block's keys have the tokens as their last axis.
    transposed_keys: bool


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """What one layer keeps. A cache of a new shape is a subclass that gives its `shapes`."""

    # Whether it has a state for each sequence, and not a block for every few tokens.
    per_sequence: ClassVar[bool] = False
    # How many tokens it looks back over, the current one included. 0 is all of them.
    window: int = 0

    def shapes(self, format: BlockFormat) -> tuple[Shape, ...]:
        """Of its tensors in one page."""
        raise NotImplementedError

    def dtype(self, format: BlockFormat) -> torch.dtype:
        return torch.float32 if self.per_sequence else format.dtype

    def view(self, *tensors: Tensor) -> Any:
        """What the layer is given. Each tensor has the pages as its first axis."""
        return tensors

    def part(self, shard: Shard) -> Self:
        """What one rank keeps."""
        return self

    def sizes(self, format: BlockFormat) -> list[int]:
        """The bytes that each of its tensors takes in a page."""
        exact = (math.prod(shape) * self.dtype(format).itemsize for shape in self.shapes(format))
        return [size + -size % _ALIGNMENT for size in exact]


class LayerCache(NamedTuple):
    """Both are [blocks, KV heads, tokens, head_dim], or with the last two swapped for the keys.

    Each block of the keys is contiguous, and `stride(0)` is the same for both. Latents are never
    swapped, and their values are the start of each key.
    """

    keys: Tensor
    values: Tensor


@dataclass(frozen=True, kw_only=True)
class KVCacheSpec(CacheSpec):
    """Keys and values, for full or sliding-window attention."""

    # Of the queries that read them.
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def value_dim(self) -> int:
        return self.head_dim

    @property
    def group_size(self) -> int:
        """How many query heads share a KV head."""
        return self.num_heads // self.num_kv_heads

    def heads_at_once(self, most: int) -> int:
        """A kernel takes a large group in equal parts, which read the same keys."""
        return max(size for size in range(1, most + 1) if self.group_size % size == 0)

    def shapes(self, format: BlockFormat) -> tuple[Shape, ...]:
        heads, tokens, dim = values = self.num_kv_heads, format.block_size, self.head_dim
        return (heads, dim, tokens) if format.transposed_keys else values, values

    def view(self, *tensors: Tensor) -> LayerCache:
        return LayerCache(*tensors)

    def part(self, shard: Shard) -> Self:
        heads, kv_heads = shard.heads(self.num_heads), shard.heads(self.num_kv_heads)
        return replace(self, num_heads=len(heads), num_kv_heads=len(kv_heads))


@dataclass(frozen=True, kw_only=True)
class LatentCacheSpec(KVCacheSpec):
    """One vector for a token, which all heads read: its latent, and then its rotary key."""

    num_kv_heads: int = 1
    rope_dim: int

    @property
    def value_dim(self) -> int:
        return self.head_dim - self.rope_dim

    def shapes(self, format: BlockFormat) -> tuple[Shape, ...]:
        return ((1, format.block_size, self.head_dim),)

    def view(self, *tensors: Tensor) -> LayerCache:
        [keys] = tensors
        return LayerCache(keys, keys[..., : self.value_dim])


@dataclass(frozen=True, kw_only=True)
class StateSpec(CacheSpec):
    """The state of linear attention.

    That of Mamba-2 is the same: its C and B are queries and keys, and its groups are key heads.
    """

    per_sequence = True
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    # How many tokens the convolution sees.
    taps: int
    # The kernel that updates it.
    rule: Literal["delta_rule", "selective_scan"] = "delta_rule"

    @property
    def values(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of queries, keys and values together."""
        return 2 * self.num_key_heads * self.key_dim + self.values

    def shapes(self, format: BlockFormat) -> tuple[Shape, ...]:
        # The convolution's last inputs. That of position p is at p % taps.
        ring = self.taps, self.channels
        # A matrix for each head. An extra row holds the last position that it took in.
        return ring, (self.num_value_heads, self.key_dim + 1, self.value_dim)

    def part(self, shard: Shard) -> Self:
        keys, values = shard.heads(self.num_key_heads), shard.heads(self.num_value_heads)
        return replace(self, num_key_heads=len(keys), num_value_heads=len(values))


class Place(NamedTuple):
    """Where a layer's bytes are in a page."""

    # None in a state.
    group: int | None
    plane: int
    offset: int


class CacheLayout:
    """Sorts the layers into groups whose layers have the same spec, and that fill one block each.

    A sequence has separate blocks for each group, so it can give up those behind a window while it
    keeps the others. All blocks have one size, and any block can serve any group. A model whose
    layers are all alike has one group.

    A page is cut into planes as wide as the largest layer, and smaller layers share one. Each plane
    of all pages is one run of memory, which keeps the reads of a layer close together.
    """

    def __init__(self, specs: Sequence[CacheSpec], format: BlockFormat) -> None:
        self.specs, self.format = specs, format
        sizes = {spec: sum(spec.sizes(format)) for spec in specs}
        in_states = [sizes[spec] for spec in specs if spec.per_sequence]
        counts = Counter(spec for spec in specs if not spec.per_sequence)
        width = max(map(sizes.__getitem__, counts))
        needed = [-(-count // (width // sizes[spec])) for spec, count in counts.items()]

        def cost(planes: int) -> float:
            """A short group wastes memory, and each group costs the host some time."""
            return sum(-(-count // planes) for count in needed) * (planes + 0.5)

        planes = min(range(1, max(needed) + 1), key=cost)
        # The planes and the bytes in each, of a block and of a state.
        self.page_shapes = (planes, width), (len(in_states), max(in_states, default=0))
        self.block_bytes, self.state_bytes = map(math.prod, self.page_shapes)
        self.groups: list[CacheSpec] = []
        self.places: list[Place] = []
        newest_group = {}
        for layer, spec in enumerate(specs):
            if spec.per_sequence:
                self.places.append(Place(None, sum(one.per_sequence for one in specs[:layer]), 0))
                continue
            per_plane = width // sizes[spec]
            if not (index := specs[:layer].count(spec) % (planes * per_plane)):
                newest_group[spec] = len(self.groups)
                self.groups.append(spec)
            plane, neighbours = divmod(index, per_plane)
            self.places.append(Place(newest_group[spec], plane, neighbours * sizes[spec]))


class KVCache:
    def __init__(
        self, layout: CacheLayout, num_blocks: int, num_states: int, device: torch.device
    ) -> None:
        self.layout = layout
        # The blocks and the states, each as [planes, pages, words].
        self.pools = [
            lazy_zeros((planes, count, width // torch.int32.itemsize), torch.int32, device)
            for (planes, width), count in zip(
                layout.page_shapes, (num_blocks, num_states), strict=True
            )
        ]
        self.layers = list(map(self._view, layout.specs, layout.places))

    def _view(self, spec: CacheSpec, place: Place) -> Any:
        format, offset, tensors = self.layout.format, place.offset, []
        plane = self.pools[spec.per_sequence][place.plane].view(spec.dtype(format))
        for shape, size in zip(spec.shapes(format), spec.sizes(format), strict=True):
            # Given outright, as torch would make up a stride for a pool of one page.
            strides = plane.shape[1], *(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            tensors.append(
                plane[:, offset // plane.itemsize :].as_strided((len(plane), *shape), strides)
            )
            offset += size
        return spec.view(*tensors)


def lazy_zeros(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy's zeros take up host memory only as they are written. They start on no cache line.
    size, line = math.prod(shape) * dtype.itemsize, 64
    memory = torch.from_numpy(np.zeros(size + line, np.uint8))
    return memory[-memory.data_ptr() % line :][:size].view(dtype).view(shape)
