"""Qwen3.5, dense and with experts. Most of its layers have linear attention."""

from dataclasses import replace

from engine.kernels.experts import RouterSpec
from engine.kv_cache import CacheSpec, StateSpec
from engine.layers.attention import Projections
from engine.layers.context import Scope
from engine.layers.linear import Linear
from engine.layers.linear_attention import GatedDeltaNet
from engine.layers.rope import Rope
from engine.layers.shape import ModelShape
from engine.models.families.family import MLP, Mixer, ModelFamily
from engine.models.families.moe import MoeFamily
from engine.models.refusals import refuse_unless


class Qwen3_5(ModelFamily):
    architecture = "Qwen3_5ForCausalLM"
    layer_types = "full_attention", "linear_attention"
    norm_offset = 1.0
    partial_rope = True
    fused_linear_attention = False

    def measure(self) -> ModelShape:
        config, shape = self.config, super().measure()
        refuse_unless("hidden_act", config.hidden_act, ("silu", "swish"))
        refuse_unless("layer_types", set(self.kinds), (set(self.layer_types),))
        gates = self.kinds.count("full_attention") * shape.num_heads * shape.head_dim
        return replace(shape, layer_parameters=shape.layer_parameters + gates * shape.hidden_size)

    def cache_spec(self, layer: int) -> CacheSpec:
        if self.kinds[layer] == "full_attention":
            return super().cache_spec(layer)
        return StateSpec(
            num_key_heads=self.config.linear_num_key_heads,
            num_value_heads=self.config.linear_num_value_heads,
            key_dim=self.config.linear_key_head_dim,
            value_dim=self.config.linear_value_head_dim,
            taps=self.config.linear_conv_kernel_dim,
        )

    def projections(self) -> Projections:
        bias = self.config.attention_bias
        return Projections(qkv_bias=bias, output_bias=bias, norms="each head", output_gate=True)

    def attention(self, layer: Scope, index: int, rope: Rope | None) -> Mixer:
        if not isinstance(spec := self.shape.caches[index], StateSpec):
            return super().attention(layer, index, rope)
        return GatedDeltaNet(
            layer / "linear_attn",
            layer=index,
            spec=spec,
            hidden_size=self.shape.hidden_size,
            norm_eps=self.config.rms_norm_eps,
            fused=self.fused_linear_attention,
        )


class Qwen3_5Moe(Qwen3_5, MoeFamily):
    architecture = "Qwen3_5MoeForCausalLM"

    def router_spec(self) -> RouterSpec:
        config = self.config
        return RouterSpec(num_experts=config.num_experts, top_k=config.num_experts_per_tok)

    def expert_width(self) -> int:
        return self.config.moe_intermediate_size

    def mlp_width(self, layer: int) -> int:
        return self.config.shared_expert_intermediate_size

    def mlp(self, layer: Scope, index: int) -> MLP:
        mlp = layer / "mlp"
        gate = Linear.read(mlp.as_stored / "shared_expert_gate", 1, self.shape.hidden_size)
        shared = self.gated_mlp(mlp / "shared_expert", index)
        return self.mixture(mlp / "gate", mlp / "experts", shared=shared, shared_gate=gate)
