"""The attention part of a decoder layer."""

from dataclasses import dataclass

from torch import Tensor

from engine.kernels.interface import AttentionSpec, HeadNorms
from engine.layers.context import ForwardContext, Scope
from engine.layers.linear import Linear
from engine.layers.norm import RMSNorm
from engine.layers.shape import ModelShape


@dataclass(frozen=True, kw_only=True)
class Projections:
    """What an attention layer's projections have beside their weights."""

    qkv_bias: bool = False
    output_bias: bool = False
    # If set, each query head and key head has an RMS norm, with this epsilon.
    head_norm_eps: float | None = None


class SelfAttention:
    def __init__(
        self,
        scope: Scope,
        *,
        layer: int,
        shape: ModelShape,
        spec: AttentionSpec,
        projections: Projections,
        rope_table: Tensor | None,
    ) -> None:
        self._layer = layer
        self._head_dim = head_dim = shape.head_dim
        self._spec = spec
        self._rope_table = rope_table
        hidden = shape.hidden_size
        queries, keys = shape.num_heads * head_dim, shape.num_kv_heads * head_dim
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self._qkv = Linear(scope, hidden, qkv, projections.qkv_bias)
        self._output = Linear(scope, queries, {"o_proj": hidden}, projections.output_bias)
        self._head_norms = None
        if (eps := projections.head_norm_eps) is not None:
            query, key = (RMSNorm(scope / name, head_dim, eps) for name in ("q_norm", "k_norm"))
            self._head_norms = HeadNorms(query.weight, key.weight, eps)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        attention, cache = context.attention, context.kv_cache.layers[self._layer]
        heads = self._qkv(x).unflatten(1, (-1, self._head_dim))
        queries = attention.rotate_and_store(heads, self._rope_table, self._head_norms, cache)
        return self._output(attention.attend(queries, cache, self._spec).flatten(1))
