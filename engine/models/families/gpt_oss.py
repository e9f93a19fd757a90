"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

import torch

from engine.kernels.interface import Activation
from engine.layers.attention import Projections
from engine.layers.context import Scope
from engine.layers.experts import read_stacked
from engine.layers.linear import Projection
from engine.models.families.family import MLP, WINDOWED
from engine.models.families.sparse import SparseFamily


class GptOss(SparseFamily):
    architecture = "GptOssForCausalLM"
    layer_types = WINDOWED

    def activation(self, field: str = "") -> Activation:
        # Not every release of transformers has these in its config.
        slope = getattr(self.config, "swiglu_alpha", 1.702)
        return Activation(slope=slope, offset=1.0, limit=getattr(self.config, "swiglu_limit", 7.0))

    def projections(self) -> Projections:
        bias = self.config.attention_bias
        return Projections(qkv_bias=bias, output_bias=bias, sinks=True)

    def mlp(self, layer: Scope, index: int) -> MLP:
        return self.mixture(layer / "mlp.router", layer / "mlp.experts", router_bias=True)

    def read_gate_up(self, experts: Scope) -> Projection:
        """Gates and ups alternate in the checkpoint."""
        gates_first = torch.arange(2 * self.expert_width()).view(-1, 2).T.flatten()
        count, hidden, width = self.expert_sizes()
        shape = count, 2 * width, hidden
        return read_stacked(experts, "gate_up_proj", shape, transposed=True, bias=True).take(
            gates_first
        )

    def read_down(self, experts: Scope) -> Projection:
        return read_stacked(experts, "down_proj", self.expert_sizes(), transposed=True, bias=True)
