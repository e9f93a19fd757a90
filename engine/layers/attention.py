"""The attention part of a decoder layer."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from engine.config import StartupError
from engine.kernels.interface import AttentionSpec, HeadNorms
from engine.kernels.quantized import FP8
from engine.layers.context import ForwardContext, Scope
from engine.layers.linear import HeadsOutput, Linear, Projection, indices_of
from engine.layers.rope import Rope
from engine.layers.shape import ModelShape
from engine.sharding.shard import as_slice, scaled

# Within an attention layer, as llmcompressor, ModelOpt, Quark, AutoFP8 and vLLM have named them.
KEY_SCALE_NAMES, _VALUE_SCALE_NAMES = (
    (
        f"{part}_scale",
        f"attn.{part}_scale",
        f"{part}_proj.{part}_scale",
        f"qkv_proj.{part}_scale",
        f"{part}_proj.output_scale",
        "kv_scale",
    )
    for part in "kv"
)


class CacheScales(NamedTuple):
    """A checkpoint's scales for an FP8 cache, which holds each number divided by its scale."""

    key: float = 1.0
    value: float = 1.0

    @classmethod
    def read(cls, attention: Scope) -> "CacheScales":
        return cls(*(_read_scale(attention, one) for one in (KEY_SCALE_NAMES, _VALUE_SCALE_NAMES)))


def _read_scale(attention: Scope, names: tuple[str, ...]) -> float:
    for name in names:
        if (shape := attention.shape_of(name)) is not None:
            # If each head has its own, the largest clips none of them.
            scale = float(attention.read(name, *shape).float().max())
            if not 0 < scale < math.inf:
                raise StartupError(
                    f"{attention.prefix}{name} is {scale}, so kv_cache_dtype cannot be fp8"
                )
            return scale
    return 1.0


@dataclass(frozen=True, kw_only=True)
class Projections:
    """What an attention layer has beside its four matrices."""

    qkv_bias: bool = False
    output_bias: bool = False
    # Whether the checkpoint has queries, keys and values in one matrix.
    fused: bool = False
    # Queries and keys may have RMS norms: of each head, or of a token's heads together.
    norms: Literal["each head", "across heads"] | None = None
    sinks: bool = False
    # Whether each query head is followed by as many gates for the head's output.
    output_gate: bool = False
    # Whether values have a norm, which has no weight, and whether the keys' matrix makes them.
    value_norm: bool = False
    values_are_keys: bool = False
    # The width of its input, if that is not the model's.
    input_size: int | None = None


class SelfAttention:
    def __init__(
        self,
        scope: Scope,
        *,
        layer: int,
        shape: ModelShape,
        spec: AttentionSpec,
        projections: Projections,
        rope: Rope | None,
        norm_eps: float,
        norm_offset: float,
        owner: Scope | None = None,
    ) -> None:
        """`shape` is the whole model's. The offset is added to each weight of a norm.

        With an `owner`, it makes only queries, and reads the cache that the owner has written.
        """
        self._kernels, self._ranks = scope.kernels, scope.ranks
        self._layer, self._spec = layer, spec
        self._head_dim = head_dim = shape.head_dim
        self._rope_table = rope.table if rope else None
        self._query_scales = rope.query_scales if rope else None
        order = rope.head_order if rope else torch.arange(head_dim)

        qkv, gate = _read_qkv(scope, shape, projections, order, only_queries=bool(owner))
        self._qkv = Linear(scope, *qkv)
        self._gate = Linear(scope, gate) if gate else None
        own = scope.ranks.shard.heads(shape.num_heads)
        self._output = HeadsOutput(
            scope / "o_proj",
            *(shape.hidden_size, shape.num_heads * head_dim),
            inputs=scaled(own, head_dim),
            bias=projections.output_bias,
        )
        self._sinks = None
        if projections.sinks:
            self._sinks = scope.read_floats("sinks", shape.num_heads)[as_slice(own)].clone()

        # The kernels know of no scales. Keys and values are divided by theirs ahead of the cache,
        # and the queries and the output are multiplied by them, which undoes that.
        scales = (
            CacheScales.read(owner or scope) if scope.kernels.cache_dtype == FP8 else CacheScales()
        )
        self._value_scale, self._qkv_factors = scales.value, None
        factors = [scales.key, 1 / scales.key, 1 / scales.value]

        def read_norm(name: str, heads: int, factor: float) -> Tensor:
            weight = ((scope / name).read_floats("weight", heads * head_dim) + norm_offset) * factor
            return weight[_elements(scope.ranks.shard.heads(heads), order).to(weight.device)]

        # The kernel applies a norm, unless that takes in the heads of other ranks.
        self._norms = self._norms_across_ranks = None
        if projections.norms:
            across = projections.norms == "across heads"
            heads = (shape.num_heads, shape.num_kv_heads) if across else (1, 1)
            query, key = map(read_norm, ("q_norm", "q_norm" if owner else "k_norm"), heads, factors)
            # A norm would cancel a factor that came before it, so its weight has taken that in.
            factors[:2], value = (1.0, 1.0), None
            if projections.value_norm:
                value, factors[2] = torch.full_like(key, factors[2]), 1.0
            self._norms = HeadNorms(query, key, norm_eps, across, value)
            if across and scope.ranks.shard.size > 1:
                self._norms, self._norms_across_ranks = None, self._norms
        if factors != [1, 1, 1]:
            own_kv = scope.ranks.shard.heads(shape.num_kv_heads)
            widths = torch.tensor([len(own), len(own_kv), len(own_kv)]) * head_dim
            self._qkv_factors = torch.tensor(factors).repeat_interleave(widths)
            self._qkv_factors = self._qkv_factors.to(scope.kernels.device)

    def store(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Caches the rows' keys and values, and returns their queries."""
        attention, cache = context.paged(self._layer)
        heads = self._qkv(x, context)
        if (factors := self._qkv_factors) is not None:
            self._kernels.change_rows(heads, partial(_multiply, factors))
        if self._norms_across_ranks:
            self._kernels.change_rows(heads, self._normalise_across_ranks)
        heads = heads.unflatten(1, (-1, self._head_dim))
        return attention.rotate_and_store(heads, self._rope_table, self._norms, cache)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        (attention, cache), queries = context.paged(self._layer), self.store(x, context)
        if (scales := self._query_scales) is not None:
            self._kernels.change_rows(queries, partial(_scale_queries, scales, context.positions))
        attended = attention.attend(queries, cache, self._spec, self._sinks).flatten(1)
        if self._value_scale != 1:
            self._kernels.change_rows(attended, partial(_multiply, self._value_scale))
        if self._gate:
            attended = self._kernels.sigmoid_multiply(attended, self._gate(x, context))
        return self._output(attended, context)

    def _normalise_across_ranks(self, heads: Tensor) -> None:
        assert self._norms_across_ranks is not None
        query, key, eps, *_ = self._norms_across_ranks
        queries, keys, _ = heads.split([len(query), len(key), len(key)], dim=1)
        squares = torch.stack([one.float().square().mean(1) for one in (queries, keys)])
        self._ranks.all_reduce(squares)
        scales = (squares / self._ranks.shard.size + eps).rsqrt()[:, :, None]
        queries.copy_(queries * scales[0] * query)
        keys.copy_(keys * scales[1] * key)


def _multiply(factors: Tensor | float, x: Tensor) -> None:
    x.mul_(factors)


def _scale_queries(scales: Tensor, positions: Tensor, queries: Tensor) -> None:
    """A pass that the CPU replays has more positions than a step has rows."""
    queries.mul_(scales.index_select(0, positions[: len(queries)])[:, None, None])


def _read_qkv(
    scope: Scope, shape: ModelShape, projections: Projections, order: Tensor, only_queries: bool
) -> tuple[list[Projection], Projection | None]:
    """Queries, keys and values, and the output gate. `order` rearranges the first two's heads."""
    head_dim, counts = shape.head_dim, (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
    own, own_kv = map(scope.ranks.shard.heads, counts[:2])
    queries, keys = _elements(own, order), _elements(own_kv, order)
    values = indices_of(scaled(own_kv, head_dim))

    def read(name: str, heads: int, outputs: Tensor) -> Projection:
        sizes = heads * head_dim, projections.input_size or shape.hidden_size
        return Projection.read(scope / name, *sizes, bias=projections.qkv_bias, outputs=outputs)

    if projections.fused:
        parts = queries, keys + counts[0] * head_dim, values + sum(counts[:2]) * head_dim
        return [read("qkv_proj", sum(counts), part) for part in parts], None
    if projections.output_gate:
        starts = indices_of(own)[:, None] * 2 * head_dim
        query, gate = (
            read("q_proj", 2 * counts[0], (starts + within).flatten())
            for within in (order, torch.arange(head_dim, 2 * head_dim))
        )
    else:
        query, gate = read("q_proj", counts[0], queries), None
    if only_queries:
        return [query], gate
    of_values = "k_proj" if projections.values_are_keys else "v_proj"
    return [query, read("k_proj", counts[1], keys), read(of_values, counts[2], values)], gate


def _elements(heads: range, order: Tensor) -> Tensor:
    return (indices_of(heads)[:, None] * len(order) + order).flatten()
