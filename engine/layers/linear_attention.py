"""A gated delta net: attention that keeps a state of fixed size in place of keys and values."""

import torch
from torch import Tensor

from engine.kernels.recurrence import Decays
from engine.layers.context import ForwardContext, Scope
from engine.layers.linear import Linear, Projection
from engine.state_cache import StateSpec


class GatedDeltaNet:
    def __init__(
        self, scope: Scope, *, index: int, spec: StateSpec, hidden_size: int, norm_eps: float
    ) -> None:
        """`index` counts the layers of this kind."""
        self._kernels, self._index, self._norm_eps = scope.kernels, index, norm_eps
        heads, values = spec.num_value_heads, spec.num_value_heads * spec.value_dim
        self._qkv = Linear.read(scope / "in_proj_qkv", spec.channels, hidden_size)
        self._output_gates = Linear.read(scope / "in_proj_z", values, hidden_size)
        gates = (scope.as_stored / name for name in ("in_proj_b", "in_proj_a"))
        self._gates = Linear(
            scope.kernels, *(Projection.read(one, heads, hidden_size) for one in gates)
        )
        taps = (scope / "conv1d").read_floats("weight", spec.channels, 1, spec.taps)
        self._taps = taps[:, 0].T.clone(memory_format=torch.contiguous_format)
        rates, biases = (scope.read_floats(name, heads) for name in ("A_log", "dt_bias"))
        self._decays = Decays(rates.exp(), biases)
        self._norm = (scope / "norm").read_floats("weight", spec.value_dim)
        self._output = Linear.read(scope / "out_proj", hidden_size, values)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        kernels, runs, states = self._kernels, context.runs, context.state_cache
        assert runs is not None
        assert states is not None
        heads = kernels.convolve(self._qkv(x), self._taps, states.rings[self._index], runs)
        matrices = states.matrices[self._index]
        heads = kernels.delta_rule(heads, self._gates(x), self._decays, matrices, runs)
        gated = kernels.gated_rms_norm(heads, self._output_gates(x), self._norm, self._norm_eps)
        return self._output(gated.flatten(1))
