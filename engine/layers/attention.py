"""The attention part of a decoder layer."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from engine.kernels.interface import AttentionSpec, HeadNorms
from engine.layers.context import ForwardContext, Scope
from engine.layers.linear import Linear, Projection
from engine.layers.rope import Rope
from engine.layers.shape import ModelShape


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


class SelfAttention:
    def __init__(
        self,
        scope: Scope,
        *,
        place: tuple[int, int],
        shape: ModelShape,
        spec: AttentionSpec,
        projections: Projections,
        rope: Rope | None,
        norm_eps: float,
        norm_offset: float,
    ) -> None:
        """`place` is its place in the KV cache. The offset is added to each weight of a norm."""
        self._kernels, self._place, self._spec = scope.kernels, place, spec
        self._head_dim = head_dim = shape.head_dim
        self._rope_table = rope.table if rope else None
        order = rope.head_order if rope else None

        qkv, gate = _read_qkv(scope, shape, projections, order)
        self._qkv = Linear(scope.kernels, *qkv)
        self._gate = Linear(scope.kernels, gate) if gate else None
        sizes = shape.hidden_size, shape.num_heads * head_dim
        self._output = Linear.read(scope / "o_proj", *sizes, projections.output_bias)
        self._sinks = scope.read_floats("sinks", shape.num_heads) if projections.sinks else None

        def read_norm(name: str, heads: int) -> Tensor:
            weight = (scope / name).read_floats("weight", heads * head_dim) + norm_offset
            return weight if order is None else weight[_for_heads(order, heads).to(weight.device)]

        self._norms = None
        if projections.norms:
            across = projections.norms == "across heads"
            heads = (shape.num_heads, shape.num_kv_heads) if across else (1, 1)
            query, key = map(read_norm, ("q_norm", "k_norm"), heads)
            self._norms = HeadNorms(query, key, norm_eps, across)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        attention, cache = context.paged(self._place)
        heads = self._qkv(x).unflatten(1, (-1, self._head_dim))
        queries = attention.rotate_and_store(heads, self._rope_table, self._norms, cache)
        attended = attention.attend(queries, cache, self._spec, self._sinks).flatten(1)
        if self._gate:
            attended = self._kernels.sigmoid_multiply(attended, self._gate(x))
        return self._output(attended)


def _read_qkv(
    scope: Scope, shape: ModelShape, projections: Projections, order: Tensor | None
) -> tuple[list[Projection], Projection | None]:
    """Queries, keys and values, and the output gate. `order` rearranges the first two's heads."""

    def read(name: str, heads: int) -> Projection:
        sizes = heads * shape.head_dim, shape.hidden_size
        return Projection.read(scope / name, *sizes, bias=projections.qkv_bias)

    counts, gate = (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads), None
    if projections.fused:
        outputs = torch.arange(sum(counts) * shape.head_dim)
        parts = outputs.split([count * shape.head_dim for count in counts])
        qkv = list(map(read("qkv_proj", sum(counts)).take, parts))
    elif projections.output_gate:
        outputs = torch.arange(2 * counts[0] * shape.head_dim).view(counts[0], 2, -1)
        query, gate = map(read("q_proj", 2 * counts[0]).take, outputs.transpose(0, 1).flatten(1))
        qkv = [query, *map(read, ("k_proj", "v_proj"), counts[1:])]
    else:
        qkv = list(map(read, ("q_proj", "k_proj", "v_proj"), counts))
    if order is not None:
        qkv[:2] = (qkv[part].take(_for_heads(order, counts[part])) for part in (0, 1))
    return qkv, gate


def _for_heads(order: Tensor, heads: int) -> Tensor:
    return (torch.arange(heads)[:, None] * len(order) + order).flatten()
