"""The GPU's `Matrix` and `Experts`: one stored weight, and a method for each number of rows."""

from typing import NamedTuple, Protocol

from torch import Tensor

from engine.kernels.experts import Routing
from engine.kernels.gpu.products.stored import StoredWeight
from engine.kernels.gpu.products.tiled import Tiled
from engine.kernels.interface import Activation


class Method(Protocol):
    @property
    def name(self) -> str:
        """What the log and the metric of fallbacks call it."""

    @property
    def rounds_inputs(self) -> bool:
        """Whether it rounds its inputs to FP8, and so is further from its reference."""

    def multiply(self, weight: StoredWeight, x: Tensor, routing: Routing | None = None) -> Tensor:
        """`x` is contiguous. A single matrix gets it in the order of its codes."""


# Each by the most rows or pairs that it takes, in rising order. The last takes all beyond too.
Methods = dict[int, Method]


class TunedProduct(NamedTuple):
    weight: StoredWeight
    methods: Methods

    def multiply(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        return self._method(x, routing).multiply(self.weight, self._in_order(x, routing), routing)

    def multiply_gated(
        self, x: Tensor, activation: Activation, routing: Routing | None = None
    ) -> Tensor | None:
        method = self._method(x, routing)
        if not isinstance(method, Tiled) or self.weight.shape[-2] % 16:
            return None
        return method.multiply(self.weight, self._in_order(x, routing), routing, activation)

    def _method(self, x: Tensor, routing: Routing | None) -> Method:
        rows = min(routing.sources.numel() if routing else len(x), max(self.methods))
        return next(method for most, method in self.methods.items() if rows <= most)

    def _in_order(self, x: Tensor, routing: Routing | None) -> Tensor:
        """Each expert has an order of its own, which the kernel follows as it reads."""
        order = self.weight.order
        return x.contiguous() if routing or order is None else x.index_select(1, order)
