"""Phi-3 and Phi-4. Their checkpoints have the projections of one input in one matrix."""

from engine.layers.attention import Projections
from engine.layers.context import Scope
from engine.models.families.family import MLP
from engine.models.families.mistral import Mistral


class Phi3(Mistral):
    architecture = "Phi3ForCausalLM"
    partial_rope = True

    def projections(self) -> Projections:
        return Projections(fused=True)

    def mlp(self, layer: Scope, index: int) -> MLP:
        return self.gated_mlp(layer / "mlp", index, fused=True)
