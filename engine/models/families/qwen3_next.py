"""Qwen3-Next: Qwen3.5's layers, with fused matrices in linear attention and some dense MLPs."""

from dataclasses import replace

from engine.kernels.experts import RouterSpec
from engine.layers.context import Scope
from engine.models.families.family import MLP
from engine.models.families.qwen3_5 import Qwen3_5Moe


class Qwen3Next(Qwen3_5Moe):
    architecture = "Qwen3NextForCausalLM"
    fused_linear_attention = True

    def router_spec(self) -> RouterSpec:
        return replace(super().router_spec(), renormalize=self.config.norm_topk_prob)

    def has_experts(self, layer: int) -> bool:
        config = self.config
        is_due = config.num_experts > 0 and (layer + 1) % config.decoder_sparse_step == 0
        return is_due and layer not in config.mlp_only_layers

    def mlp_width(self, layer: int) -> int:
        is_dense = not self.has_experts(layer)
        return self.config.intermediate_size if is_dense else super().mlp_width(layer)

    def mlp(self, layer: Scope, index: int) -> MLP:
        is_dense = not self.has_experts(index)
        return self.gated_mlp(layer / "mlp", index) if is_dense else super().mlp(layer, index)
