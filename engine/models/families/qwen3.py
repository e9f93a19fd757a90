"""Qwen3. It is Qwen2 with a norm on each query head and key head, and with optional biases."""

from engine.layers.attention import Projections
from engine.models.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    architecture = "Qwen3ForCausalLM"

    def projections(self) -> Projections:
        bias = self.config.attention_bias
        return Projections(qkv_bias=bias, output_bias=bias, head_norm_eps=self.config.rms_norm_eps)
