"""The shapes and settings with which one model calls the kernels, and made-up inputs of those."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels.adapters import AdapterMatrices
from engine.kernels.experts import RouterSpec
from engine.kernels.interface import (
    ALL_SHARED,
    SILU,
    Activation,
    AttentionSpec,
    BatchLayout,
    BeamCells,
    HeadNorms,
    LatentRotation,
    SharedPrefix,
    upload,
)
from engine.kv_cache import (
    BlockFormat,
    CacheLayout,
    KVCache,
    KVCacheSpec,
    LatentCacheSpec,
    LayerCache,
    StateSpec,
)

# A state is large, and no trial uses more.
_MOST_STATES = 6


class Rotation(NamedTuple):
    rope_table: Tensor | None
    norms: HeadNorms | None
    # Of queries, keys and values together.
    num_heads: int


class AttentionLayers(NamedTuple):
    """A model's layers that have one shape of cache, and each distinct way that they use it."""

    cache: KVCacheSpec
    rotations: tuple[Rotation, ...]
    specs: tuple[AttentionSpec, ...]
    sinks: Tensor | None = None
    # With latents: how they are stored, and the size of the heads that their queries come from.
    latents: tuple[LatentRotation, int] | None = None


@dataclass(frozen=True, kw_only=True)
class KernelWorkload:
    device: torch.device
    # The activations that go into a kernel have this dtype.
    dtype: torch.dtype
    attentions: tuple[AttentionLayers, ...]
    block_format: BlockFormat
    vocabulary: int
    hidden_size: int
    # None for a model that has norms and MLPs of its own.
    intermediate_size: int | None
    activation: Activation = SILU
    has_separate_ups: bool = False
    # None for a model without experts, and for one without linear attention.
    router: RouterSpec | None = None
    states: StateSpec | None = None
    is_sharded: bool = False
    # One of each shape, if the model takes adapters.
    adapters: tuple[AdapterMatrices, ...] = ()

    def random(self, *shape: int, seed: int = 0) -> Tensor:
        """The same values at each call, so that a kernel and its reference each get their own."""
        return random_values(shape, self.device, seed).to(self.dtype)

    def layout(
        self,
        decodes: Sequence[int],
        chunks: Sequence[range] = (),
        shared: Sequence[SharedPrefix] = (),
    ) -> tuple[BatchLayout, int]:
        """A step with rows at these positions, and how many KV blocks it uses, in random order."""
        size = self.block_format.block_size
        spans = [*(range(at, at + 1) for at in decodes), *chunks]
        counts = np.array([-(-span.stop // size) for span in spans])
        table = np.zeros((len(spans), counts.max()), np.int32)
        in_use = np.arange(counts.max()) < counts[:, None]
        table[in_use] = np.random.default_rng(0).permutation(counts.sum())
        positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        slots = np.arange(len(spans)).repeat(list(map(len, spans)))
        beam_rows, cells = np.full((len(slots), 2), [ALL_SHARED, 0], np.int32), [0]
        for first, rows, tokens in shared:
            slots[first : first + rows] = first
            for row in range(first, first + rows):
                beam_rows[row] = tokens, len(cells) - tokens
                # Its own tokens lie in the blocks that it would have as a sequence, but backwards.
                own = np.arange(positions[row], tokens - 1, -1)
                cells += (table[row, own // size] * size + own % size).tolist()
        beams = BeamCells(
            *(upload(one, self.device) for one in (beam_rows, np.array(cells, np.int32)))
        )
        layout = BatchLayout(
            slots=upload(slots, self.device),
            positions=upload(positions, self.device),
            host_positions=positions,
            block_table=upload(table, self.device),
            block_size=size,
            chunk_lengths=np.array(list(map(len, chunks)), np.int64),
            beams=beams,
            shared_prefixes=shared,
        )
        return layout, int(counts.sum())

    def random_queries(self, spec: KVCacheSpec, rows: int) -> Tensor:
        return self.random(rows, spec.num_heads, spec.head_dim)

    def random_keys(self, spec: KVCacheSpec, blocks: int, transposed: bool = False) -> LayerCache:
        """One layer's keys and values, which are the same in either layout."""
        layout = CacheLayout([spec], self.block_format._replace(transposed_keys=transposed))
        [cache] = KVCache(layout, blocks, 0, self.device).layers
        keys = cache.keys.mT if transposed and not isinstance(spec, LatentCacheSpec) else cache.keys
        for seed, part in enumerate((keys, cache.values), 1):
            part.copy_(self.random(*part.shape, seed=seed))
        return cache

    def random_cache(self, num_pages: int, transposed_keys: bool, num_layers: int = 1) -> KVCache:
        """Layers of attention, and then any state. Its values are the same in any layout."""
        specs = [self.attentions[0].cache] * num_layers + ([self.states] if self.states else [])
        layout = CacheLayout(specs, self.block_format._replace(transposed_keys=transposed_keys))
        cache = KVCache(layout, num_pages, min(num_pages, _MOST_STATES), self.device)
        for layer, (first, second) in enumerate(cache.layers):
            first = first.mT if transposed_keys and layer < num_layers else first
            first.copy_(self.random(*first.shape, seed=layer + 1))
            second.copy_(self.random(*second.shape, seed=layer + 100))
        return cache


def random_values(shape: tuple[int, ...], device: torch.device, seed: int) -> Tensor:
    if device.type == "meta":  # It has no generator, and needs none.
        return torch.empty(shape, device=device)
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)
