"""Layers that are one matrix."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from engine.kernels.interface import Kernels
from engine.kernels.quantized import Weight, concatenate, take_outputs
from engine.layers.context import Scope


class Projection(NamedTuple):
    """A matrix as it was read, while it can still be rearranged. It may be a stack of experts."""

    weight: Weight
    bias: Tensor | None

    @classmethod
    def read(cls, module: Scope, *shape: int, bias: bool = False) -> Self:
        """The shape ends in outputs and inputs."""
        return cls(module.read_matrix(*shape), module.read("bias", *shape[:-1]) if bias else None)

    def take(self, outputs: Tensor) -> "Projection":
        """With only these outputs, in this order."""
        bias = None if self.bias is None else self.bias[..., outputs.to(self.bias.device)]
        return Projection(take_outputs(self.weight, outputs), bias)


def fuse(projections: tuple[Projection, ...]) -> Projection | None:
    """One with the outputs of all. None if they are quantized in different ways."""
    if (weight := concatenate([one.weight for one in projections])) is None:
        return None
    biases = [one.bias for one in projections if one.bias is not None]
    return Projection(weight, torch.cat(biases, dim=-1) if biases else None)


class Linear:
    def __init__(self, kernels: Kernels, *projections: Projection) -> None:
        """Projections of one input. They run as one product if they can."""
        if fused := fuse(projections):
            self._matrix = kernels.pack(*fused)
        else:
            self._matrix = kernels.side_by_side([kernels.pack(*one) for one in projections])

    @classmethod
    def read(cls, module: Scope, outputs: int, inputs: int, bias: bool = False) -> Self:
        return cls(module.kernels, Projection.read(module, outputs, inputs, bias=bias))

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix.multiply(x)


class Embedding:
    """A row for each token. Called like a `Linear`, it is the head of a model that ties the two."""

    def __init__(self, module: Scope, tokens: int, width: int) -> None:
        weight = module.as_stored.read_matrix(tokens, width)
        floats = weight if isinstance(weight, Tensor) else weight.dequantized()
        self._matrix = module.kernels.pack_table(floats)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix.multiply(x)

    def look_up(self, token_ids: Tensor) -> Tensor:
        return self._matrix.rows(token_ids)
