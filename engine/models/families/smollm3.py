"""SmolLM3: Llama, with no RoPE in some layers."""

from engine.layers.context import Scope
from engine.layers.rope import Rope
from engine.models.families.family import WINDOWED, Mixer
from engine.models.families.llama import Llama


class SmolLM3(Llama):
    architecture = "SmolLM3ForCausalLM"
    layer_types = WINDOWED

    def attention(self, layer: Scope, index: int, rope: Rope | None) -> Mixer:
        # Despite the field's name, it has a 1 for each layer with RoPE.
        return super().attention(layer, index, rope if self.config.no_rope_layers[index] else None)
