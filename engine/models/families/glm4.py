"""GLM-4, and its sibling with experts (GLM-4.5 and later). RoPE turns half of each head."""

from dataclasses import replace

from engine.kernels.experts import RouterSpec
from engine.layers.attention import Projections
from engine.layers.context import Scope
from engine.models.families.family import MLP, ModelFamily, NormNames
from engine.models.families.moe import MoeFamily


class Glm4(ModelFamily):
    architecture = "Glm4ForCausalLM"
    norm_names = NormNames(
        after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"
    )
    partial_rope = interleaved_rope = True
    mlp_names = "gate_up_proj", "down_proj"

    def projections(self) -> Projections:
        return Projections(qkv_bias=self.config.attention_bias)


class Glm4Moe(MoeFamily):
    architecture = "Glm4MoeForCausalLM"
    partial_rope = True

    def projections(self) -> Projections:
        norms = self.config.use_qk_norm
        return Projections(
            qkv_bias=self.config.attention_bias, norms="each head" if norms else None
        )

    def router_spec(self) -> RouterSpec:
        config = self.config
        rule = {"renormalize": config.norm_topk_prob, "scale": config.routed_scaling_factor}
        groups = {"num_groups": config.n_group, "top_groups": config.topk_group}
        return replace(super().router_spec(), sigmoid=True, **rule, **groups)

    def expert_width(self) -> int:
        return self.config.moe_intermediate_size

    def has_experts(self, layer: int) -> bool:
        return layer >= self.config.first_k_dense_replace

    def mlp_width(self, layer: int) -> int:
        shared = self.expert_width() * self.config.n_shared_experts
        return shared if self.has_experts(layer) else self.config.intermediate_size

    def mlp(self, layer: Scope, index: int) -> MLP:
        if not self.has_experts(index):
            return super().mlp(layer, index)
        router = layer / "mlp.gate"
        bias = router.read_floats("e_score_correction_bias", self.config.num_local_experts)
        shared = self.gated_mlp(layer / "mlp.shared_experts", index)
        return self.mixture(router, layer / "mlp.experts", choice_bias=bias, shared=shared)
