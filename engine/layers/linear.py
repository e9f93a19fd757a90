"""Layers that are one matrix."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.interface import Activation, as_gating
from engine.kernels.quantized import Part, Weight, concatenate, take_outputs
from engine.layers.adapters import MatrixShape, Source, matrix_name
from engine.layers.context import ForwardContext, Scope, Shape
from engine.sharding.shard import as_slice

# Outputs in up to so many adjacent runs are read run by run. More are picked from all they span.
_MOST_RUNS = 3


class Projection(NamedTuple):
    """A matrix as it was read, while it can still be rearranged. It may be a stack of experts."""

    weight: Weight
    bias: Tensor | None
    # For adapters. One that is made of several matrices has none.
    source: Source | None = None

    @classmethod
    def read(
        cls, module: Scope, *shape: int, bias: bool = False, outputs: Tensor | None = None
    ) -> "Projection":
        """The shape ends in outputs and inputs. `outputs` names those to keep, in their order."""

        def read_span(some: Tensor) -> Projection:
            span = range(int(some.min()), int(some.max()) + 1)
            return _read_part(module, shape, Part(span, range(shape[-1])), bias)

        outputs = torch.arange(shape[-2]) if outputs is None else outputs
        runs = outputs.tensor_split((outputs.diff() != 1).nonzero()[:, 0] + 1)
        if len(runs) > _MOST_RUNS:
            read: Projection | None = read_span(outputs).take(outputs - outputs.min())
        else:
            read = fuse(tuple(map(read_span, runs)))
        assert read, "the runs of one matrix are all quantized alike"
        return read._replace(source=_source(module, shape, outputs, torch.arange(shape[-1])))

    def take(self, outputs: Tensor) -> "Projection":
        """With only these outputs, in this order."""
        bias = None if self.bias is None else self.bias[..., outputs.to(self.bias.device)]
        return Projection(take_outputs(self.weight, outputs), bias)


class Summand(NamedTuple):
    """Some of a matrix's inputs. The products of all the ranks' summands add up to the whole's."""

    projection: Projection
    inputs: Tensor
    # With activation order it takes whole groups, whose members lie all over the inputs.
    is_scattered: bool

    @classmethod
    def read(cls, module: Scope, *shape: int, inputs: range, bias: bool = False) -> "Summand":
        part = Part(range(shape[-2]), inputs)
        weight, own_bias, _ = _read_part(module, shape, part, bias and inputs.start == 0)
        taken, is_scattered = indices_of(inputs), False
        if not (isinstance(weight, Tensor) or weight.order is None or len(inputs) == shape[-1]):
            taken, is_scattered = weight.order.long(), True
            weight = replace(weight, order=None)
        source = _source(module, shape, indices_of(part.outputs), taken.cpu())
        return cls(Projection(weight, own_bias, source), taken, is_scattered)


def indices_of(span: range) -> Tensor:
    return torch.arange(span.start, span.stop)


def _source(module: Scope, shape: Shape, outputs: Tensor, inputs: Tensor) -> Source:
    return Source(matrix_name(module.prefix), MatrixShape(1, *shape[-2:]), outputs, inputs)


def _read_part(module: Scope, shape: Shape, part: Part, bias: bool) -> Projection:
    biases = module.read("bias", *shape[:-1])[..., as_slice(part.outputs)] if bias else None
    return Projection(module.read_matrix(shape, part), biases)


def fuse(projections: tuple[Projection, ...]) -> Projection | None:
    """One with the outputs of all. None if they are quantized in different ways."""
    if (weight := concatenate([one.weight for one in projections])) is None:
        return None
    biases = [one.bias for one in projections if one.bias is not None]
    return Projection(weight, torch.cat(biases, dim=-1) if biases else None)


class Linear:
    def __init__(self, scope: Scope, *projections: Projection, is_gated: bool = False) -> None:
        """Projections of one input. They run as one product if they can."""
        self._kernels = kernels = scope.kernels
        if fused := fuse(projections):
            self._matrix = kernels.pack(fused.weight, fused.bias, is_gated)
        else:
            packed = [kernels.pack(one.weight, one.bias) for one in projections]
            self._matrix = kernels.side_by_side(packed)
        sources = [one.source for one in projections if one.source]
        self._adapters = scope.adapters.reserve(sources) if scope.adapters else None
        self._gating = None if self._adapters else as_gating(self._matrix)

    @classmethod
    def read(cls, module: Scope, outputs: int, inputs: int, bias: bool = False) -> "Linear":
        """The whole matrix, on every rank."""
        return cls(module, Projection.read(module, outputs, inputs, bias=bias))

    def __call__(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        output = self._matrix.multiply(x)
        if self._adapters and context and context.adapter_groups is not None:
            self._kernels.add_adapters(output, x, self._adapters, context.adapter_groups)
        return output

    def gated(self, x: Tensor, activation: Activation, context: ForwardContext) -> Tensor:
        """The `gated_activation` of its outputs. An adapter must add to them first."""
        matrix = self._gating if activation.has_gates else None
        if matrix and (output := matrix.multiply_gated(x, activation)) is not None:
            return output
        return self._kernels.gated_activation(self(x, context), activation)


class HeadsOutput:
    """The matrix after attention. A rank gives it its own heads, and gets its share of the sum."""

    def __init__(self, module: Scope, *shape: int, inputs: range, bias: bool = False) -> None:
        self._kernels, self._ranks = module.kernels, module.ranks
        projection, taken, self._trades = Summand.read(module, *shape, inputs=inputs, bias=bias)
        self._linear = Linear(module, projection)
        self._taken = taken.to(module.kernels.device)

    def __call__(self, heads: Tensor, context: ForwardContext) -> Tensor:
        if self._trades:
            self._kernels.change_rows(heads, self._trade)
        return self._linear(heads, context)

    def _trade(self, heads: Tensor) -> None:
        """Replace the rank's own heads by the inputs that its groups take."""
        of_all_ranks = self._ranks.all_gather(heads).transpose(0, 1).flatten(1)
        torch.index_select(of_all_ranks, 1, self._taken, out=heads)
