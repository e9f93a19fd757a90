"""The sizes of a model that its layers, its caches and its sampler depend on."""

from dataclasses import dataclass
from functools import cached_property

from engine.kernels.experts import RouterSpec
from engine.kernels.interface import SILU, Activation
from engine.kv_cache import LayerGroups
from engine.state_cache import StateSpec


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    # Of each layer that has a KV cache: how many tokens a query sees, or 0 for all.
    windows: tuple[int, ...]
    # Of all the layers together, without the embedding and the head.
    layer_parameters: int
    # How many of those are in experts.
    expert_parameters: int = 0
    # The width of a gated MLP. None for a transformers class, which has its own norms and MLPs.
    intermediate_size: int | None = None
    activation: Activation = SILU
    router: RouterSpec | None = None
    # Of the layers with linear attention, if there are any.
    states: StateSpec | None = None
    # With longrope: a sequence of up to so many tokens takes the short factors.
    short_context: int | None = None

    @property
    def group_size(self) -> int:
        """How many query heads share a KV head."""
        return self.num_heads // self.num_kv_heads

    @cached_property
    def layer_groups(self) -> LayerGroups:
        return LayerGroups(self.windows)
