"""Qwen2 and Qwen2.5. Queries, keys and values have biases, and some layers may have a window."""

from engine.layers.attention import Projections
from engine.models.families.family import Family


class Qwen2(Family):
    architecture = "Qwen2ForCausalLM"
    layer_types = ("full_attention", "sliding_attention")

    def projections(self) -> Projections:
        return Projections(qkv_bias=True)

    def window(self, layer: int) -> int:
        slides = self.config.layer_types[layer] == "sliding_attention"
        return (self.config.sliding_window or 0) if slides else 0
