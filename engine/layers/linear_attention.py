"""Layers that keep a state of fixed size in place of keys and values: delta nets and Mamba-2."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kernels.recurrence import Decays
from engine.kv_cache import StateSpec
from engine.layers.context import ForwardContext, Scope
from engine.layers.linear import HeadsOutput, Linear, Projection, indices_of
from engine.sharding.shard import scaled


class _LinearAttention:
    """What both kinds read alike. `spec` is the whole model's."""

    def __init__(
        self, scope: Scope, layer: int, spec: StateSpec, hidden_size: int, bias: bool = False
    ) -> None:
        self._kernels, self._layer = scope.kernels, layer
        heads, groups = map(scope.ranks.shard.heads, (spec.num_value_heads, spec.num_key_heads))
        values = scaled(heads, spec.value_dim)
        # This rank's value heads, their elements, and the elements of its key heads.
        self._heads, self._values = indices_of(heads), indices_of(values)
        self._keys = indices_of(scaled(groups, spec.key_dim))
        rates, biases = (
            _read_some(scope, name, self._heads, spec.num_value_heads)
            for name in ("A_log", "dt_bias")
        )
        self._decays = Decays(rates.exp(), biases)
        self._output = HeadsOutput(
            scope / "out_proj", hidden_size, spec.values, inputs=values, bias=bias
        )


class GatedDeltaNet(_LinearAttention):
    def __init__(
        self,
        scope: Scope,
        *,
        layer: int,
        spec: StateSpec,
        hidden_size: int,
        norm_eps: float,
        # Whether the checkpoint has its four projections in two matrices.
        fused: bool = False,
    ) -> None:
        super().__init__(scope, layer, spec, hidden_size)
        keys, places = spec.num_key_heads * spec.key_dim, _places_of_projections(spec, fused)
        channels = torch.cat([self._keys, keys + self._keys, 2 * keys + self._values])

        def read(scope: Scope, name: str, kept: Tensor) -> Projection:
            matrix, size, outputs = places[name]
            return Projection.read(scope / matrix, size, hidden_size, outputs=outputs[kept])

        self._qkv = Linear(scope, read(scope, "qkv", channels))
        self._output_gates = Linear(scope, read(scope, "z", self._values))
        self._gates = Linear(scope, *(read(scope.as_stored, name, self._heads) for name in "ba"))
        self._taps = _read_taps(scope, spec, channels)
        self._norm = (scope / "norm").read_floats("weight", spec.value_dim), norm_eps

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        kernels, runs = self._kernels, context.runs
        assert runs is not None
        rings, matrices = context.kv_cache.layers[self._layer]
        heads = kernels.convolve(self._qkv(x, context), self._taps, rings, runs)
        heads = kernels.delta_rule(heads, self._gates(x, context), self._decays, matrices, runs)
        gated = kernels.gated_rms_norm(heads, self._output_gates(x, context), *self._norm)
        return self._output(gated.flatten(1), context)


class Mamba2(_LinearAttention):
    def __init__(
        self,
        scope: Scope,
        *,
        layer: int,
        spec: StateSpec,
        hidden_size: int,
        norm_eps: float,
        bias: bool,
        conv_bias: bool,
        step_limits: Sequence[float] | None,
    ) -> None:
        super().__init__(scope, layer, spec, hidden_size, bias)
        # The checkpoint has the gates, the values (x), keys (B) and queries (C), and the steps.
        keys, steps = spec.values + self._keys, spec.values + spec.channels
        channels = torch.cat([keys + spec.num_key_heads * spec.key_dim, keys, self._values])

        def read(outputs: Tensor) -> Linear:
            shape = steps + spec.num_value_heads, hidden_size
            part = Projection.read(scope / "in_proj", *shape, bias=bias, outputs=outputs)
            return Linear(scope, part)

        self._qkv = read(spec.values + channels)
        self._gates = read(torch.cat([self._values, steps + self._heads]))
        self._taps, self._conv_bias = _read_taps(scope, spec, channels), None
        if conv_bias:
            self._conv_bias = _read_some(scope, "conv1d.bias", channels, spec.channels)
        # Some configs write 1e308 for no limit, and kernels take float32.
        limits = torch.tensor(step_limits or (0, math.inf), dtype=torch.float64)
        least, largest = limits.float().tolist()
        self._decays = self._decays._replace(step_limits=(least, largest))
        self._skips = _read_some(scope, "D", self._heads, spec.num_value_heads)
        # A norm takes in all the values of one key head, which several ranks may share.
        weight = _read_some(scope, "norm.weight", self._values, spec.values)
        self._norm, self._norm_eps = weight.view(len(self._keys) // spec.key_dim, -1), norm_eps
        self._ranks, self._ranks_per_norm = (
            scope.ranks,
            scope.ranks.shard.size // spec.num_key_heads,
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        kernels, runs = self._kernels, context.runs
        assert runs is not None
        rings, matrices = context.kv_cache.layers[self._layer]
        heads = kernels.convolve(self._qkv(x, context), self._taps, rings, runs, self._conv_bias)
        gates = self._gates(x, context)
        heads = kernels.selective_scan(heads, gates, self._decays, matrices, runs, self._skips)
        groups = heads.view(-1, *self._norm.shape)
        if self._ranks_per_norm > 1:
            kernels.change_rows(groups, self._normalise_across_ranks)
            # Without a weight, this only copies them into the dtype that a product takes.
            return self._output(kernels.add_rms_norm(groups.flatten(1), None, None, 0), context)
        normed = kernels.gated_rms_norm(groups, None, self._norm, self._norm_eps)
        return self._output(normed.flatten(1), context)

    def _normalise_across_ranks(self, group: Tensor) -> None:
        squares = self._ranks.all_gather(group.float().square().mean(dim=2, keepdim=True))
        sharing = squares.split(self._ranks_per_norm)[
            self._ranks.shard.rank // self._ranks_per_norm
        ]
        group.copy_(group * (sharing.mean(dim=0) + self._norm_eps).rsqrt() * self._norm)


def _read_some(scope: Scope, name: str, kept: Tensor, *shape: int) -> Tensor:
    return scope.read_floats(name, *shape)[kept.to(scope.kernels.device)]


def _read_taps(scope: Scope, spec: StateSpec, channels: Tensor) -> Tensor:
    taps = _read_some(scope, "conv1d.weight", channels, spec.channels, 1, spec.taps)
    return taps[:, 0].T.clone(memory_format=torch.contiguous_format)


def _places_of_projections(spec: StateSpec, fused: bool) -> dict[str, tuple[str, int, Tensor]]:
    """For each, the checkpoint's matrix, how many outputs that has, and which are its own."""
    groups, heads, values = spec.num_key_heads, spec.num_value_heads, spec.values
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
