"""What the families with experts have in common."""

from dataclasses import replace
from typing import Any, ClassVar

from engine.kernels.experts import RouterSpec
from engine.layers.context import Scope
from engine.layers.experts import MixtureOfExperts, read_one_by_one, read_stacked
from engine.layers.linear import Linear, Projection
from engine.layers.shape import ModelShape
from engine.models.families.family import MLP, Family


class SparseFamily(Family):
    # Of one expert's gate, up and down projections, in a checkpoint that has a module for each.
    expert_names: ClassVar[tuple[str, ...]] = ("gate_proj", "up_proj", "down_proj")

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
        shape, spec, width = super().measure(), self.router_spec(), self.expert_width()
        experts = sum(map(self.has_experts, self.layers)) * spec.num_experts
        parameters = experts * 3 * width * shape.hidden_size
        return replace(
            shape,
            router=spec,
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
        return MixtureOfExperts(
            kernels=kernels,
            spec=spec,
            activation=self.shape.activation,
            router=Linear.read(router.as_stored, spec.num_experts, hidden, router_bias),
            gate_up=kernels.pack_experts(*self.read_gate_up(experts)),
            down=kernels.pack_experts(*self.read_down(experts)),
            **extras,
        )

    def read_gate_up(self, experts: Scope) -> Projection:
        count, hidden, width = self.expert_sizes()
        if (experts / "0").exists:
            return read_one_by_one(experts, self.expert_names[:2], (count, width, hidden))
        return self.read_stacked(experts, "gate_up_proj", (count, 2 * width, hidden))

    def read_down(self, experts: Scope) -> Projection:
        if (experts / "0").exists:
            return read_one_by_one(experts, self.expert_names[2:], self.expert_sizes())
        return self.read_stacked(experts, "down_proj", self.expert_sizes())

    def read_stacked(self, experts: Scope, name: str, shape: tuple[int, int, int]) -> Projection:
        return read_stacked(experts, name, shape)

    def expert_sizes(self) -> tuple[int, int, int]:
        """The shape of the stacked down projections."""
        return self.router_spec().num_experts, self.shape.hidden_size, self.expert_width()
