"""A gated delta net: attention that keeps a state of fixed size in place of keys and values."""

import torch
from torch import Tensor

from engine.kernels.recurrence import Decays
from engine.kv_cache import StateSpec
from engine.layers.context import ForwardContext, Scope
from engine.layers.linear import HeadsOutput, Linear, Projection, indices_of
from engine.sharding.shard import scaled


class GatedDeltaNet:
    def __init__(
        self,
        scope: Scope,
        *,
        layer: int,
        spec: StateSpec,
        hidden_size: int,
        norm_eps: float,
        fused: bool = False,
    ) -> None:
        """`spec` is the whole model's. If `fused`, the checkpoint has two matrices for the four."""
        self._kernels, self._layer, self._norm_eps = scope.kernels, layer, norm_eps
        heads, values = spec.num_value_heads, spec.num_value_heads * spec.value_dim
        own, own_keys = map(scope.ranks.shard.heads, (heads, spec.num_key_heads))
        own_heads, own_values = indices_of(own), indices_of(scaled(own, spec.value_dim))
        queries, keys = (
            indices_of(scaled(own_keys, spec.key_dim)),
            spec.num_key_heads * spec.key_dim,
        )
        channels = torch.cat([queries, keys + queries, 2 * keys + own_values])
        places = _places_of_projections(spec, fused)

        def read(scope: Scope, name: str, kept: Tensor) -> Projection:
            matrix, size, outputs = places[name]
            return Projection.read(scope / matrix, size, hidden_size, outputs=outputs[kept])

        def read_floats(name: str, kept: Tensor, *shape: int) -> Tensor:
            return scope.read_floats(name, *shape)[kept.to(scope.kernels.device)]

        self._qkv = Linear(scope, read(scope, "qkv", channels))
        self._output_gates = Linear(scope, read(scope, "z", own_values))
        self._gates = Linear(scope, *(read(scope.as_stored, name, own_heads) for name in "ba"))
        taps = read_floats("conv1d.weight", channels, spec.channels, 1, spec.taps)
        self._taps = taps[:, 0].T.clone(memory_format=torch.contiguous_format)
        rates, biases = (read_floats(name, own_heads, heads) for name in ("A_log", "dt_bias"))
        self._decays = Decays(rates.exp(), biases)
        self._norm = (scope / "norm").read_floats("weight", spec.value_dim)
        self._output = HeadsOutput(
            scope / "out_proj", hidden_size, values, inputs=scaled(own, spec.value_dim)
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        kernels, runs = self._kernels, context.runs
        assert runs is not None
        rings, matrices = context.kv_cache.layers[self._layer]
        heads = kernels.convolve(self._qkv(x, context), self._taps, rings, runs)
        heads = kernels.delta_rule(heads, self._gates(x, context), self._decays, matrices, runs)
        gated = kernels.gated_rms_norm(
            heads, self._output_gates(x, context), self._norm, self._norm_eps
        )
        return self._output(gated.flatten(1), context)


def _places_of_projections(spec: StateSpec, fused: bool) -> dict[str, tuple[str, int, Tensor]]:
    """For each, the checkpoint's matrix, how many outputs that has, and which are its own."""
    groups, heads = spec.num_key_heads, spec.num_value_heads
    values = heads * spec.value_dim
    if not fused:
        sizes = {"qkv": spec.channels, "z": values, "b": heads, "a": heads}
        return {name: (f"in_proj_{name}", size, torch.arange(size)) for name, size in sizes.items()}
    # All that belongs to one key head lies together.
    size, widths = spec.channels + values, [spec.key_dim] * 2 + [values // groups] * 2
    *qkv, z = (one.flatten() for one in torch.arange(size).view(groups, -1).split(widths, dim=1))
    b, a = (one.flatten() for one in torch.arange(2 * heads).view(groups, -1).chunk(2, dim=1))
    return {
        "qkv": ("in_proj_qkvz", size, torch.cat(qkv)),
        "z": ("in_proj_qkvz", size, z),
        "b": ("in_proj_ba", 2 * heads, b),
        "a": ("in_proj_ba", 2 * heads, a),
    }
