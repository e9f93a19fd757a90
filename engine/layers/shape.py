"""The sizes of a model that its layers, its caches and its sampler depend on."""

from dataclasses import dataclass, replace

from engine.kernels.experts import RouterSpec
from engine.kernels.interface import SILU, Activation
from engine.kv_cache import CacheSpec, StateSpec
from engine.sharding.shard import WHOLE, Shard


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """Of a whole model, or of one rank's `part` of it."""

    # Of the whole model in either case.
    vocab_size: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    # What each layer keeps. Any last layers that read the caches of others are left out.
    caches: tuple[CacheSpec, ...]
    # Of all the layers together, without the embedding and the head.
    layer_parameters: int
    # How many of those are in experts.
    expert_parameters: int = 0
    # Of a second embedding, with a part for each layer.
    per_layer_parameters: int = 0
    # The width of a gated MLP. None for a transformers class, which has its own norms and MLPs.
    intermediate_size: int | None = None
    activation: Activation = SILU
    router: RouterSpec | None = None
    # With longrope: a sequence of up to so many tokens takes the short factors.
    short_context: int | None = None
    shard: Shard = WHOLE

    def part(self, shard: Shard, group_size: int | None = None) -> "ModelShape":
        """`group_size` is that of the quantized weights."""
        width = self.intermediate_size
        return replace(
            self,
            shard=shard,
            num_heads=len(shard.heads(self.num_heads)),
            num_kv_heads=len(shard.heads(self.num_kv_heads)),
            layer_parameters=self.layer_parameters // shard.size,
            expert_parameters=self.expert_parameters // shard.size,
            per_layer_parameters=self.per_layer_parameters // shard.size,
            intermediate_size=width and len(shard.columns(width, group_size)),
            caches=tuple(spec.part(shard) for spec in self.caches),
        )

    @property
    def tokens(self) -> range:
        """The token of each column of the logits. A column past the vocabulary is -inf."""
        return self.shard.tokens(self.vocab_size)

    @property
    def has_states(self) -> bool:
        return any(spec.per_sequence for spec in self.caches)

    @property
    def linear_attention(self) -> StateSpec | None:
        return next((spec for spec in self.caches if isinstance(spec, StateSpec)), None)
