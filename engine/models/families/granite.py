"""Granite: Llama, with multipliers on its embeddings, scores, updates and logits.

Granite 4 has Mamba-2 in most of its layers, and a shared MLP beside any experts.
"""

from typing import Any

from engine.kernels.interface import AttentionSpec
from engine.kv_cache import CacheSpec, StateSpec
from engine.layers.context import Scope
from engine.layers.decoder import Scales
from engine.layers.linear_attention import Mamba2
from engine.layers.mlp import stacked_module
from engine.layers.rope import Rope
from engine.models.families.family import MLP, Mixer
from engine.models.families.llama import Llama
from engine.models.families.moe import MoeFamily
from engine.models.refusals import refuse_unless


class Granite(Llama):
    architecture = "GraniteForCausalLM"

    def attention_spec(self, window: int) -> AttentionSpec:
        return AttentionSpec(scale=self.config.attention_multiplier, window=window)

    def scales(self) -> Scales:
        config = self.config
        return Scales(
            embedding=config.embedding_multiplier,
            update=config.residual_multiplier,
            logits=1 / config.logits_scaling,
        )


class GraniteMoe(Granite, MoeFamily):
    architecture = "GraniteMoeForCausalLM"

    def mlp(self, layer: Scope, index: int, **extras: Any) -> MLP:
        if ((block := layer / "block_sparse_moe") / "router.layer").exists:
            # ModelOpt saves the experts one by one.
            experts = block / "experts" if (block / "experts").exists else block
            return self.mixture(block / "router.layer", experts, **extras)
        # transformers uses these names in memory, and may save under them too.
        return self.mixture(block / "router", block / "experts", **extras)

    def stacked_module(self, experts: Scope, name: str) -> Scope:
        own_name = {"gate_up_proj": "input_linear", "down_proj": "output_linear"}[name]
        return stacked_module(experts, own_name if (experts / own_name).exists else name)


class GraniteMoeHybrid(GraniteMoe):
    architecture = "GraniteMoeHybridForCausalLM"
    layer_types = "full_attention", "linear_attention"
    mlp_names = "input_linear", "output_linear"

    def cache_spec(self, layer: int) -> CacheSpec:
        if self.kinds[layer] == "full_attention":
            return super().cache_spec(layer)
        refuse_unless("hidden_act", self.config.hidden_act, ("silu", "swish"))
        return StateSpec(
            rule="selective_scan",
            num_key_heads=self.config.mamba_n_groups,
            num_value_heads=self.config.mamba_n_heads,
            key_dim=self.config.mamba_d_state,
            value_dim=self.config.mamba_d_head,
            taps=self.config.mamba_d_conv,
        )

    def has_experts(self, layer: int) -> bool:
        return bool(self.config.num_local_experts)

    def mlp_width(self, layer: int) -> int:
        return self.config.shared_intermediate_size

    def has_rope(self) -> bool:
        return self.config.position_embedding_type == "rope"

    def attention(self, layer: Scope, index: int, rope: Rope | None) -> Mixer:
        if not isinstance(spec := self.shape.caches[index], StateSpec):
            return super().attention(layer, index, rope)
        return Mamba2(
            layer / "mamba",
            layer=index,
            spec=spec,
            hidden_size=self.shape.hidden_size,
            norm_eps=self.config.rms_norm_eps,
            bias=self.config.mamba_proj_bias,
            conv_bias=self.config.mamba_conv_bias,
            step_limits=self.config.time_step_limit,
        )

    def mlp(self, layer: Scope, index: int, **extras: Any) -> MLP:
        shared = self.gated_mlp(layer / "shared_mlp", index)
        return super().mlp(layer, index, shared=shared) if self.has_experts(index) else shared
