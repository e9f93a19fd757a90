"""The feed-forward part of a decoder layer."""

import torch
from torch import Tensor

from engine.kernels.interface import SILU, Activation
from engine.layers.context import ForwardContext, Scope
from engine.layers.linear import Linear, Projection, Summand


class GatedMLP:
    """down(activation(gate(x), up(x)))"""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        width: int,
        *,
        activation: Activation = SILU,
        bias: bool = False,
        # Whether the checkpoint has the gate and the up projection in one matrix.
        fused: bool = False,
    ) -> None:
        self._kernels, self._activation = scope.kernels, activation
        columns = scope.own_columns(width)
        down, own, _ = Summand.read(
            scope / "down_proj", hidden_size, width, inputs=columns, bias=bias
        )
        self._down = Linear(scope, down)
        del down  # or its copy as stored would add to the peak of loading

        def read(name: str, outputs: int, kept: Tensor) -> Projection:
            return Projection.read(scope / name, outputs, hidden_size, bias=bias, outputs=kept)

        if fused:
            gate_up = [read("gate_up_proj", 2 * width, torch.cat([own, width + own]))]
        else:
            gate_up = [read(name, width, own) for name in ("gate_proj", "up_proj")]
        self._gate_up = Linear(scope, *gate_up)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        hidden = self._kernels.gated_activation(self._gate_up(x, context), self._activation)
        return self._down(hidden, context)
