"""Finds out how a model calls the kernels, by running one token through it."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from engine.execution.runner import cache_layout
from engine.kernels import recurrence
from engine.kernels.interface import (
    AttentionSpec,
    BatchLayout,
    BeamCells,
    HeadNorms,
    Kernels,
    LatentRotation,
    upload,
)
from engine.kernels.reference.workload import AttentionLayers, KernelWorkload, Rotation
from engine.kv_cache import KVCache, KVCacheSpec, LayerCache
from engine.layers.context import ForwardContext
from engine.layers.decoder import Model


class _Observer:
    """An `Attention` that computes nothing, and notes how the layers call it."""

    def __init__(self, cache: KVCacheSpec) -> None:
        self.layers = AttentionLayers(cache, rotations=(), specs=())
        self._rotations: dict[tuple[bool, bool, int], Rotation] = {}

    def rotate_and_store(
        self, heads: Tensor, rope_table: Tensor | None, norms: HeadNorms | None, cache: LayerCache
    ) -> Tensor:
        count = heads.shape[1]
        self._rotations[rope_table is None, norms is None, count] = Rotation(
            rope_table, norms, count
        )
        self.layers = self.layers._replace(rotations=tuple(self._rotations.values()))
        return heads[:, : self.layers.cache.num_heads].contiguous()

    def store_latents(
        self,
        latents: Tensor,
        heads: Tensor,
        queries: Tensor,
        rule: LatentRotation,
        cache: LayerCache,
    ) -> None:
        self.layers = self.layers._replace(latents=(rule, heads.shape[2]))

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        specs = tuple(dict.fromkeys([*self.layers.specs, spec]))
        self.layers = self.layers._replace(specs=specs, sinks=sinks)
        return queries[..., : self.layers.cache.value_dim].contiguous()


def observe(model: Model, kernels: Kernels, block_size: int) -> KernelWorkload:
    shape, device = model.shape, kernels.device
    layout = cache_layout(shape, kernels, block_size)
    shapes: dict[int | None, KVCacheSpec] = {
        group: replace(spec, window=0)
        for group, spec in enumerate(layout.groups)
        if isinstance(spec, KVCacheSpec)
    }
    observers = {spec: _Observer(spec) for spec in shapes.values()}
    zero = upload(np.zeros(1, np.int64), device)
    run = recurrence.table_of_runs(lengths=[1], positions=[0])
    rows = BatchLayout(
        slots=zero,
        positions=zero,
        host_positions=run[:, recurrence.POSITION],
        block_table=zero[None].int(),
        block_size=block_size,
        beams=BeamCells(zero, zero),
    )
    context = ForwardContext(
        positions=zero,
        token_ids=zero,
        kv_cache=KVCache(layout, 1, 1, device),
        layouts=[rows] * len(layout.groups),
        attentions={group: observers[spec] for group, spec in shapes.items()},
        runs=recurrence.Runs(upload(run, device), run[:, recurrence.RUN_LENGTH]),
    )
    hidden = model.forward(embeddings := model.embed(zero), context)
    if head := model.draft_head:
        head.forward(zero, head.no_features(1), context)
    products = model.adapters.products if model.adapters else []
    return KernelWorkload(
        adapters=tuple({(one.a.shape, one.b.shape): one for one, _ in products}.values()),
        device=hidden.device,
        dtype=embeddings.dtype,
        attentions=tuple(one.layers for one in observers.values()),
        block_format=layout.format,
        vocabulary=len(shape.tokens),
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        activation=shape.activation,
        has_separate_ups=bool(shape.per_layer_parameters),
        router=shape.router,
        states=shape.linear_attention,
        is_sharded=shape.shard.size > 1,
    )
