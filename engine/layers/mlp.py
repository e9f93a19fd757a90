"""The feed-forward part of a decoder layer."""

from torch import Tensor

from engine.layers.context import Scope
from engine.layers.linear import Linear


class GatedMLP:
    """down(silu(gate(x)) * up(x))"""

    def __init__(
        self, scope: Scope, hidden_size: int, intermediate_size: int, bias: bool = False
    ) -> None:
        self._kernels = scope.kernels
        gate_up = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
        self._gate_up = Linear(scope, hidden_size, gate_up, bias)
        self._down = Linear(scope, intermediate_size, {"down_proj": hidden_size}, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.silu_multiply(self._gate_up(x)))
