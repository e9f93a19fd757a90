"""Phi-3 and Phi-4. Their checkpoints have the projections of one input in one matrix."""

from engine.layers.attention import Projections
from engine.models.families.mistral import Mistral


class Phi3(Mistral):
    architecture = "Phi3ForCausalLM"
    partial_rope = True
    mlp_names = "gate_up_proj", "down_proj"

    def projections(self) -> Projections:
        return Projections(fused=True)
