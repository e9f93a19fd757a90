"""What the families with experts have in common."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from engine.kernels.experts import Experts, RouterSpec
from engine.layers.adapters import (
    EXPERTS_DOWN,
    EXPERTS_GATE_UP,
    EXPERTS_UP,
    MatrixShape,
    Source,
    matrix_name,
)
from engine.layers.context import Scope
from engine.layers.linear import Linear, Projection, Summand, fuse, indices_of
from engine.layers.mlp import (
    MLP_NAMES,
    ExpertsLinear,
    MixtureOfExperts,
    stack_experts,
    stacked_module,
)
from engine.layers.shape import ModelShape
from engine.models.families.family import MLP, ModelFamily


class _Stacks(NamedTuple):
    gate_up: Experts
    down: Experts
    # This rank's part of the hidden layer: one line for all experts, or one for each.
    columns: Tensor


class MoeFamily(ModelFamily):
    # These name an expert's gate, up and down projections, where each has a module of its own.
    expert_names: ClassVar[tuple[str, ...]] = MLP_NAMES
    expert_bias: ClassVar[bool] = False

    def router_spec(self) -> RouterSpec:
        config = self.config
        return RouterSpec(num_experts=config.num_local_experts, top_k=config.num_experts_per_tok)

    def expert_width(self) -> int:
        return self.config.intermediate_size

    def has_experts(self, layer: int) -> bool:
        return True

    def mlp_width(self, layer: int) -> int:
        return 0 if self.has_experts(layer) else self.config.intermediate_size

    def measure(self) -> ModelShape:
        shape = super().measure()
        if not (layers := sum(map(self.has_experts, self.layers))):
            return shape
        count, hidden, width = self.expert_sizes()
        parameters = layers * count * (shape.activation.inputs + 1) * width * hidden
        return replace(
            shape,
            router=self.router_spec(),
            intermediate_size=width,
            expert_parameters=parameters,
            layer_parameters=shape.layer_parameters + parameters,
        )

    def mlp(self, layer: Scope, index: int) -> MLP:
        if not self.has_experts(index):
            return super().mlp(layer, index)
        return self.mixture(layer / "mlp.gate", layer / "mlp.experts")

    def mixture(
        self, router: Scope, experts: Scope, router_bias: bool = False, **extras: Any
    ) -> MixtureOfExperts:
        """`extras` are the optional fields of `MixtureOfExperts`."""
        spec, kernels, hidden = self.router_spec(), experts.kernels, self.shape.hidden_size
        experts = replace(experts, encoding=experts.expert_encoding)
        read = self._read_one_by_one if (experts / "0").exists else self._read_stacked
        stacks = read(experts, experts.own_columns(self.expert_width()))
        gate_up, down = self._with_adapters(experts, stacks)
        return MixtureOfExperts(
            kernels=kernels,
            spec=spec,
            activation=self.shape.activation,
            router=Linear.read(router.as_stored, spec.num_experts, hidden, router_bias),
            gate_up=gate_up,
            down=down,
            **extras,
        )

    def stacked_module(self, experts: Scope, name: str) -> Scope:
        """Where a checkpoint has all the experts' `gate_up_proj`, or their `down_proj`."""
        return stacked_module(experts, name)

    def gates_and_ups(self, columns: Tensor) -> Tensor:
        """The outputs of a stacked `gate_up_proj` that are these columns' gates, and their ups."""
        return torch.cat([columns, self.expert_width() + columns][: self.shape.activation.inputs])

    def mlp_widths(self) -> set[int]:
        return super().mlp_widths() | ({self.expert_width()} if self.shape.router else set())

    def expert_sizes(self) -> tuple[int, int, int]:
        """The shape of the stacked down projections."""
        return self.router_spec().num_experts, self.config.hidden_size, self.expert_width()

    def _with_adapters(self, scope: Scope, stacks: _Stacks) -> tuple[ExpertsLinear, ExpertsLinear]:
        count, hidden, width = self.expert_sizes()
        layer, whole = matrix_name(scope.prefix).partition(".mlp")[0], torch.arange(hidden)
        gates_and_ups = torch.stack(list(map(self.gates_and_ups, stacks.columns)))

        def linear(
            experts: Experts, name: str, shape: MatrixShape, outputs: Tensor, inputs: Tensor
        ) -> ExpertsLinear:
            source, store = Source(f"{layer}.{name}", shape, outputs, inputs), scope.adapters
            return ExpertsLinear(scope.kernels, experts, store.reserve([source]) if store else None)

        rising = MatrixShape(count, self.shape.activation.inputs * width, hidden)
        falling = MatrixShape(count, hidden, width)
        return (
            linear(stacks.gate_up, self._rising_name(), rising, gates_and_ups, whole),
            linear(stacks.down, EXPERTS_DOWN, falling, whole, stacks.columns),
        )

    def _rising_name(self) -> str:
        return EXPERTS_GATE_UP if self.shape.activation.has_gates else EXPERTS_UP

    def _read_stacked(self, experts: Scope, columns: range) -> _Stacks:
        (count, hidden, width), bias = self.expert_sizes(), self.expert_bias
        names, rule = (self._rising_name(), EXPERTS_DOWN), self.shape.activation
        gate_up, down = (self.stacked_module(experts, one.rpartition(".")[2]) for one in names)
        pack, outputs = partial(_pack, experts), self.gates_and_ups(indices_of(columns))
        return _Stacks(
            pack(
                Projection.read(
                    gate_up, count, rule.inputs * width, hidden, bias=bias, outputs=outputs
                ),
                is_gated=rule.has_gates,
            ),
            pack(Summand.read(down, count, hidden, width, inputs=columns, bias=bias).projection),
            indices_of(columns)[None],
        )

    def _read_one_by_one(self, experts: Scope, columns: range) -> _Stacks:
        (count, hidden, width), (*gate_and_up, down) = self.expert_sizes(), self.expert_names
        modules, pack = [experts / str(one) for one in range(count)], partial(_pack, experts)

        def read_gate_up(expert: Scope, own: Tensor) -> Projection | None:
            parts = (expert / name for name in gate_and_up)
            return fuse(tuple(Projection.read(one, width, hidden, outputs=own) for one in parts))

        downs, own_columns, _ = zip(
            *(Summand.read(one / down, hidden, width, inputs=columns) for one in modules),
            strict=True,
        )
        packed_downs = pack(stack_experts(experts, downs))
        del downs  # their stored copies would add to the peak of loading
        gate_ups = list(map(read_gate_up, modules, own_columns))
        packed_gate_ups = pack(stack_experts(experts, gate_ups), self.shape.activation.has_gates)
        return _Stacks(packed_gate_ups, packed_downs, torch.stack(own_columns).cpu())


def _pack(scope: Scope, stacked: Projection, is_gated: bool = False) -> Experts:
    return scope.kernels.pack_experts(stacked.weight, stacked.bias, is_gated)
