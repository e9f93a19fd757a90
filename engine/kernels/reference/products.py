"""Matrix products in plain PyTorch. Only that of a single float matrix is fast."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.experts import Routing
from engine.kernels.interface import Matrix
from engine.kernels.quantized import Weight


class Product(Protocol):
    """A `Matrix`, or `Experts` if its weight is a stack."""

    def multiply(self, x: Tensor, routing: Routing | None = None) -> Tensor: ...


class DenseTable(NamedTuple):
    weight: Tensor

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight.index_select(0, indices)


class HeadMatrices(NamedTuple):
    weight: Tensor

    def multiply(self, x: Tensor) -> Tensor:
        heads, outputs, inputs = self.weight.shape
        output = x.new_empty(len(x), heads, outputs)
        torch.bmm(x[..., :inputs].transpose(0, 1), self.weight.mT, out=output.transpose(0, 1))
        return output


class SideBySide(NamedTuple):
    matrices: Sequence[Matrix]

    def multiply(self, x: Tensor) -> Tensor:
        return torch.cat([matrix.multiply(x) for matrix in self.matrices], dim=1)


class PlainProduct(NamedTuple):
    """Dequantizes at each call, and runs every expert on every pair.

    The weight and the bias are on the device, and what is not quantized has the model's dtype.
    """

    weight: Weight
    bias: Tensor | None

    def multiply(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        if routing is None:
            return _linear(x, self.weight, self.bias)
        output = x.new_zeros(*x.shape[:-1], self.weight.shape[1])
        for expert in range(self.weight.shape[0]):
            bias = None if self.bias is None else self.bias[expert]
            own = _linear(x, self.weight[expert], bias)
            output = torch.where(routing.experts[..., None] == expert, own, output)
        return output


def _linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    floats = weight if isinstance(weight, Tensor) else weight.dequantized().to(x.dtype)
    return functional.linear(x, floats, bias)
