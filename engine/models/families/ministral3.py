"""Ministral 3 and Devstral 2: Mistral, whose queries grow with their position as Llama 4's do."""

import torch

from engine.layers.context import Scope
from engine.layers.rope import Rope
from engine.models.families.mistral import Mistral


class Ministral3(Mistral):
    architecture = "Ministral3ForCausalLM"

    def rope(self, scope: Scope, kind: str) -> Rope:
        rope, parameters = super().rope(scope, kind), self.rope_parameters(kind)
        beta = parameters.get("llama_4_scaling_beta")
        original = parameters.get("original_max_position_embeddings", self.max_model_len)
        if not beta or self.max_model_len <= original:
            return rope
        contexts = torch.arange(self.max_model_len) // original
        return rope._replace(query_scales=(1 + beta * contexts.log1p()).to(scope.kernels.device))
