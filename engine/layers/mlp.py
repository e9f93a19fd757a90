"""The feed-forward part of a decoder layer: one MLP, or a mixture of experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from engine.config import StartupError
from engine.kernels.adapters import AdapterMatrices
from engine.kernels.experts import Experts, RouterSpec, Routing
from engine.kernels.interface import SILU, Activation, Kernels, as_gating
from engine.kernels.quantized import stack
from engine.layers.context import ForwardContext, Scope, Shape, Weights
from engine.layers.linear import Linear, Projection, Summand

MLP_NAMES = "gate_proj", "up_proj", "down_proj"


class GatedMLP:
    """down(activation(gate(x), up(x))), or without the gate if the activation takes none."""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        width: int,
        *,
        activation: Activation = SILU,
        bias: bool = False,
        # The checkpoint's matrices. If it has only two, the first has any gates and then the ups.
        names: tuple[str, ...] = MLP_NAMES,
    ) -> None:
        self._kernels, self._activation = scope.kernels, activation
        columns, (*rising, falling) = scope.own_columns(width), names
        down, own, _ = Summand.read(scope / falling, hidden_size, width, inputs=columns, bias=bias)
        self._down = Linear(scope, down)
        del down  # or its copy as stored would add to the peak of loading

        def read(name: str, outputs: int, kept: Tensor) -> Projection:
            return Projection.read(scope / name, outputs, hidden_size, bias=bias, outputs=kept)

        if len(rising) < activation.inputs:
            gate_up = [read(rising[0], 2 * width, torch.cat([own, width + own]))]
        else:
            gate_up = [read(name, width, own) for name in rising]
        self._gate_up = Linear(scope, *gate_up, is_gated=activation.has_gates)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._down(self._gate_up.gated(x, self._activation, context), context)


class ExpertsLinear(NamedTuple):
    """What a `Linear` is to one matrix, for a stack of experts."""

    kernels: Kernels
    experts: Experts
    adapters: AdapterMatrices | None

    def __call__(self, pairs: Tensor, routing: Routing, context: ForwardContext) -> Tensor:
        output = self.experts.multiply(pairs, routing)
        if self.adapters and context.adapter_groups is not None:
            self.kernels.add_adapters(output, pairs, self.adapters, context.adapter_groups, routing)
        return output

    def gated(
        self, x: Tensor, routing: Routing, activation: Activation, context: ForwardContext
    ) -> Tensor:
        """From rows to the `gated_activation` of their pairs. An adapter must add to them first."""
        kernels, may_fuse = self.kernels, activation.has_gates and not self.adapters
        experts = as_gating(self.experts) if may_fuse else None
        if experts and (output := experts.multiply_gated(x, activation, routing)) is not None:
            return output
        pairs = self(kernels.spread_to_experts(x, routing), routing, context)
        return kernels.gated_activation(pairs, activation)


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts:
    kernels: Kernels
    spec: RouterSpec
    activation: Activation
    router: Linear
    gate_up: ExpertsLinear
    down: ExpertsLinear
    # Added to the scores when experts are chosen, and not when they are weighed.
    choice_bias: Tensor | None = None
    # What each expert's weight is multiplied by.
    expert_scales: Tensor | None = None
    # An MLP that every row goes through, and what gives the logit of its weight.
    shared: Callable[[Tensor, ForwardContext], Tensor] | None = None
    shared_gate: Linear | None = None
    # Experts may work on narrower rows. These lead there and back, and `shared` goes around them.
    latent: tuple[Linear, Linear] | None = None

    def __call__(self, x: Tensor, context: ForwardContext, routed: Tensor | None = None) -> Tensor:
        """`routed` is the router's input, if that is not `x`."""
        kernels, logits = self.kernels, self.router(x if routed is None else routed, context)
        routing = kernels.route(logits, self.choice_bias, self.spec, self.expert_scales)
        rows = self.latent[0](x, context) if self.latent else x
        pairs = self.gate_up.gated(rows, routing, self.activation, context)
        pairs = self.down(pairs, routing, context)
        extras = self.shared, self.shared_gate
        shared, gate = (part(x, context) if part else None for part in extras)
        if not self.latent:
            return kernels.mix_experts(pairs, routing, shared, gate)
        # Without a weight, the norm's kernel adds in place, and gives a copy that a product takes.
        mixed = kernels.add_rms_norm(kernels.mix_experts(pairs, routing, None, None), None, None, 0)
        kernels.add_rms_norm(output := self.latent[1](mixed, context), shared, None, 0)
        return output


def stack_experts(scope: Scope, experts: Sequence[Projection | None]) -> Projection:
    """Of experts that were read one by one. None is one whose matrices would not fuse."""
    weights = [one.weight for one in experts if one]
    if len(weights) < len(experts) or (stacked := stack(weights)) is None:
        raise StartupError(
            f"the experts in {scope.prefix[:-1]} are not all quantized alike, "
            "which is not supported"
        )
    return Projection(stacked, None)


def stacked_module(scope: Scope, name: str, transposed: bool = False) -> Scope:
    """For one tensor of all experts. It is `name` itself, or the weight of such a module."""
    if (module := scope / name).exists:
        return module
    return replace(module, weights=_BareParameter(scope.weights, transposed))


class _BareParameter(NamedTuple):
    """Shows a parameter `w` as a module: `w.weight` is `w`, and `w.bias` is `w_bias`."""

    weights: Weights
    # Whether its weight and scales are stored with the inputs before the outputs.
    transposed: bool

    def read(self, name: str, shape: Shape) -> Tensor:
        stored = self.weights.read(self._stored_name(name), self._turned(name, shape))
        return stored.mT if self._is_turned(name, shape) else stored

    def shape_of(self, name: str) -> Shape | None:
        shape = self.weights.shape_of(self._stored_name(name))
        return shape and self._turned(name, shape)

    def skip(self, module: str) -> None:
        self.weights.skip(module)

    def has_module(self, name: str) -> bool:
        return False

    def _is_turned(self, name: str, shape: Shape) -> bool:
        return self.transposed and len(shape) == 3 and name.rpartition(".")[2].startswith("weight")

    def _turned(self, name: str, shape: Shape) -> Shape:
        return (shape[0], shape[2], shape[1]) if self._is_turned(name, shape) else shape

    def _stored_name(self, name: str) -> str:
        """`w.weight_scale` is `w_weight_scale` as ModelOpt writes it, and otherwise `w_scale`."""
        module, _, tensor = name.rpartition(".")
        if self.weights.shape_of(whole := f"{module}_{tensor}") is not None:
            return whole
        return module + f"_{tensor}".removeprefix("_weight")
