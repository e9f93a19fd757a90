"""Llama, and models of its type such as SmolLM2. The config may give each matrix a bias."""

from engine.layers.attention import Projections
from engine.layers.context import Scope
from engine.layers.mlp import GatedMLP
from engine.models.families.family import Family


class Llama(Family):
    architecture = "LlamaForCausalLM"

    def projections(self) -> Projections:
        bias = self.config.attention_bias
        return Projections(qkv_bias=bias, output_bias=bias)

    def mlp(self, scope: Scope) -> GatedMLP:
        config = self.config
        return GatedMLP(scope, config.hidden_size, config.intermediate_size, config.mlp_bias)
