"""Multi-head latent attention, which caches one short vector for all of a token's heads.

The model would expand each latent to a key and a value for every head. Both are linear, so here
the keys' matrix is applied to the queries, and the values' to the result. No latent is expanded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.kernels.interface import AttentionSpec, LatentRotation
from engine.kernels.quantized import FP8
from engine.layers.adapters import Factors, Source
from engine.layers.attention import CacheScales
from engine.layers.context import ForwardContext, Scope
from engine.layers.linear import HeadsOutput, Linear, Projection, indices_of
from engine.layers.rope import Rope
from engine.sharding.shard import scaled

# The two norms inside the layer have this one, whatever the config's is.
_NORM_EPS = 1e-6


class _HeadsLinear:
    """What a `Linear` is to one matrix, for a matrix of each head."""

    def __init__(
        self,
        scope: Scope,
        weight: Tensor,
        head_dim: int,
        source: Source,
        by_head: Callable[[Factors], Factors],
    ) -> None:
        """An input's heads have `head_dim` elements. The weight may take only the first ones."""
        self._kernels, self._matrix = scope.kernels, scope.kernels.pack_heads(weight)
        outputs = torch.arange(weight.shape[1]).expand(len(weight), -1)
        source = source._replace(outputs=outputs, inputs=torch.arange(head_dim), by_head=by_head)
        self._adapters = scope.adapters.reserve([source]) if scope.adapters else None

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        output = self._matrix.multiply(x)
        if self._adapters and context.adapter_groups is not None:
            self._kernels.add_adapters(output, x, self._adapters, context.adapter_groups)
        return output


class LatentAttention:
    def __init__(self, scope: Scope, config: Any, layer: int, scale: float, rope: Rope) -> None:
        """`config` is transformers', with the fields of DeepSeek V3."""
        self._kernels = kernels = scope.kernels
        self._layer, self._spec = layer, AttentionSpec(scale=scale)
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        rank, plain_dim, value_dim = config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim
        own, rope_dim = scope.ranks.shard.heads(heads), config.qk_rope_head_dim
        self._head_dim = head_dim = plain_dim + rope_dim

        def with_rotary_end(start: int) -> Tensor:
            return torch.cat([torch.arange(start), start + rope.head_order])

        self._query_latent = self._query_norm = None
        if query_rank := config.q_lora_rank:
            self._query_latent = Linear.read(scope / "q_a_proj", query_rank, hidden, bias)
            self._query_norm = (scope / "q_a_layernorm").read_floats("weight", query_rank)
        outputs = (indices_of(own)[:, None] * head_dim + with_rotary_end(plain_dim)).flatten()
        module, inputs = (
            (scope / "q_b_proj", query_rank) if query_rank else (scope / "q_proj", hidden)
        )
        self._heads = Linear(
            scope, Projection.read(module, heads * head_dim, inputs, outputs=outputs)
        )
        module, outputs = scope / "kv_a_proj_with_mqa", with_rotary_end(rank)
        self._latents = Linear(
            scope, Projection.read(module, rank + rope_dim, hidden, bias=bias, outputs=outputs)
        )

        # An FP8 cache holds each latent divided by this, which the two matrices after it undo.
        factor = CacheScales.read(scope).key if kernels.cache_dtype == FP8 else 1.0
        norm = (scope / "kv_a_layernorm").read_floats("weight", rank) / factor
        self._rotation = LatentRotation(rope.table, norm, _NORM_EPS)
        per_head, module = plain_dim + value_dim, scope.as_stored / "kv_b_proj"
        outputs = indices_of(scaled(own, per_head))
        weight, _, source = Projection.read(module, heads * per_head, rank, outputs=outputs)
        floats = weight if isinstance(weight, Tensor) else weight.dequantized()

        def of_keys_and_values(own_rows: Tensor) -> tuple[Tensor, ...]:
            by_head = (own_rows.float() * factor).unflatten(0, (len(own), per_head))
            return by_head.split([plain_dim, value_dim], dim=1)

        def absorbing(adapter: Factors) -> Factors:
            a = pad(of_keys_and_values(adapter.b[0, outputs])[0].mT, (0, rope_dim))
            return Factors(a, pad(adapter.a, (0, rope_dim)).mT.expand(len(own), -1, -1))

        def expanding(adapter: Factors) -> Factors:
            b = of_keys_and_values(adapter.b[0, outputs])[1]
            return Factors(adapter.a.expand(len(own), -1, -1), b)

        assert source is not None
        keys, values = of_keys_and_values(floats)
        # The added outputs make room for each query's rotary part.
        absorbed = pad(keys, (0, rope_dim)).mT
        self._absorb = _HeadsLinear(scope, absorbed, head_dim, source, absorbing)
        self._expand = _HeadsLinear(scope, values, rank, source, expanding)
        self._output = HeadsOutput(
            scope / "o_proj", hidden, heads * value_dim, inputs=scaled(own, value_dim), bias=bias
        )

    def store(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Caches the rows' latents, and returns their queries."""
        attention, cache = context.paged(self._layer)
        latents = self._latents(x, context)
        if self._query_latent:
            x = self._query_latent(x, context)
            x = self._kernels.add_rms_norm(x, None, self._query_norm, _NORM_EPS)
        heads = self._heads(x, context).unflatten(1, (-1, self._head_dim))
        queries = self._absorb(heads, context)
        attention.store_latents(latents, heads, queries, self._rotation, cache)
        return queries

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        (attention, cache), queries = context.paged(self._layer), self.store(x, context)
        attended = attention.attend(queries, cache, self._spec)
        return self._output(self._expand(attended, context).flatten(1), context)
