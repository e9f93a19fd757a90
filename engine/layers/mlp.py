"""The feed-forward part of a decoder layer."""

from torch import Tensor

from engine.kernels.interface import SILU, Activation
from engine.layers.context import Scope
from engine.layers.linear import Linear, Projection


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
        parts = {"gate_up_proj": 2 * width} if fused else {"gate_proj": width, "up_proj": width}
        gate_up = (
            Projection.read(scope / name, outputs, hidden_size, bias=bias)
            for name, outputs in parts.items()
        )
        self._gate_up = Linear(scope.kernels, *gate_up)
        self._down = Linear.read(scope / "down_proj", hidden_size, width, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.gated_activation(self._gate_up(x), self._activation))
