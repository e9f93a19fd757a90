"""Finds out how a model calls the kernels, by running one token through it."""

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
    upload,
)
from engine.kernels.reference.workload import KernelWorkload, Rotation
from engine.kv_cache import KVCache, KVCacheSpec, LayerCache
from engine.layers.context import ForwardContext
from engine.layers.decoder import Model


class _Observer:
    """An `Attention` that computes nothing, and notes how the layers call it."""

    def __init__(self, num_heads: int) -> None:
        self._num_heads = num_heads
        self.rotations: dict[tuple[bool, bool], Rotation] = {}
        self.specs: dict[AttentionSpec, None] = {}
        self.sinks: Tensor | None = None

    def rotate_and_store(
        self, heads: Tensor, rope_table: Tensor | None, norms: HeadNorms | None, cache: LayerCache
    ) -> Tensor:
        self.rotations[rope_table is None, norms is None] = Rotation(rope_table, norms)
        return heads[:, : self._num_heads].contiguous()

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        self.specs[spec], self.sinks = None, sinks
        return queries


def observe(model: Model, kernels: Kernels, block_size: int) -> KernelWorkload:
    shape, observer, device = model.shape, _Observer(model.shape.num_heads), kernels.device
    layout = cache_layout(shape, kernels, block_size)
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
        kv_cache=KVCache(layout, 1, 1, device),
        layouts=[rows] * len(layout.groups),
        attentions=dict.fromkeys(range(len(layout.groups)), observer),
        runs=recurrence.Runs(upload(run, device), run[:, recurrence.RUN_LENGTH]),
    )
    hidden = model.forward(embeddings := model.embed(zero), context)
    products = model.adapters.products if model.adapters else []
    return KernelWorkload(
        adapters=tuple({(one.a.shape, one.b.shape): one for one, _ in products}.values()),
        device=hidden.device,
        dtype=embeddings.dtype,
        cache=next(spec for spec in shape.caches if isinstance(spec, KVCacheSpec)),
        block_format=layout.format,
        vocabulary=len(shape.tokens),
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        rotations=tuple(observer.rotations.values()),
        attention_specs=tuple(observer.specs),
        sinks=observer.sinks,
        activation=shape.activation,
        router=shape.router,
        states=shape.linear_attention,
        is_sharded=shape.shard.size > 1,
    )
