"""The one form in which kernels take quantized weights, whatever format they were stored in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from engine.sharding.shard import as_slice

Kind = Literal["int8", "fp8", "int4", "fp4"]
BITS: dict[Kind, int] = {"int8": 8, "fp8": 8, "int4": 4, "fp4": 4}
FP8 = torch.float8_e4m3fn
LARGEST_FP8 = 448.0
# The inputs of a quantized weight, and those of each group, are a multiple of this.
INPUTS_MULTIPLE = 8
# What an int4 code has subtracted if its weight has no zero points.
INT4_ZERO = 8
# The values of the fp4 codes 0 to 7. The codes 8 to 15 are their negatives.
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LARGEST: dict[Kind, float] = {"int8": 127, "fp8": LARGEST_FP8, "int4": 7, "fp4": 6}
# Quantizing works on float32 copies of so many weights at a time.
_WEIGHTS_AT_ONCE = 2**20


class Encoding(NamedTuple):
    kind: Kind
    # How many adjacent inputs share a scale. None is all of them.
    group_size: int | None = None
    # Whether those scales are in FP8, and so need `output_scales`.
    has_fp8_scales: bool = False

    @property
    def bits(self) -> float:
        """For each weight. Only where scales are in FP8 are there enough of them to count."""
        return BITS[self.kind] + (8 / (self.group_size or math.inf) if self.has_fp8_scales else 0)


NVFP4 = Encoding("fp4", 16, has_fp8_scales=True)


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight:
    """A weight is (code - zero) * scale. A stack of experts has one more axis, in front."""

    kind: Kind
    # [outputs, inputs] of int8 or FP8. Codes of 4 bits are two to a uint8, the first in the low
    # half.
    codes: Tensor
    # [outputs, groups], in any float dtype. The last group may be short.
    scales: Tensor
    group_size: int
    # [outputs, 1] of float32, which multiplies `scales`. NVFP4 has it, as its scales are in FP8.
    # A checkpoint has one for each matrix, but matrices are joined.
    output_scales: Tensor | None = None
    # As `scales`, but int8. Only integer kinds may have them.
    zeros: Tensor | None = None
    # [inputs] of int32: which input each column of the codes multiplies. GPTQ's activation order
    # scatters a group over the inputs, and this brings its members together.
    order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * 8 // BITS[self.kind]

    def by_output(self) -> dict[str, Tensor]:
        """Its tensors that have an axis of outputs, by their names."""
        names = "codes", "scales", "output_scales", "zeros"
        return {name: one for name in names if (one := getattr(self, name)) is not None}

    def map_outputs(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(one) for name, one in self.by_output().items()}
        return replace(self, **changed)

    def to(self, device: torch.device) -> Self:
        """A contiguous copy."""

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

        order = None if self.order is None else place(self.order)
        return replace(self.map_outputs(place), order=order)

    def __getitem__(self, expert: int) -> Self:
        order = None if self.order is None else self.order[expert]
        return replace(self.map_outputs(lambda tensor: tensor[expert]), order=order)

    def dequantized(self) -> Tensor:
        """As float32, with the inputs in their own order."""

        def by_input(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(self.group_size, -1)[..., : self.shape[-1]]

        values = (split_nibbles(self.codes) if BITS[self.kind] == 4 else self.codes).float()
        if self.kind == "fp4":
            size = values % 8
            size = torch.maximum(size / 2, torch.maximum(size - 2, 2 * size - 8))
            values = torch.where(values < 8, size, -size)
        elif self.zeros is not None:
            values -= by_input(self.zeros)
        elif self.kind == "int4":
            values -= INT4_ZERO
        values *= by_input(self.scales.float())
        if self.output_scales is not None:
            values *= self.output_scales
        if self.order is None:
            return values
        return values.scatter(-1, self.order.long().unsqueeze(-2).expand_as(values), values)


Weight = Tensor | QuantizedWeight


def split_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def pair_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def take_outputs(weight: Weight, outputs: Tensor) -> Weight:
    def take(tensor: Tensor) -> Tensor:
        return tensor.index_select(-2, outputs.to(tensor.device))

    return take(weight) if isinstance(weight, Tensor) else weight.map_outputs(take)


class Part(NamedTuple):
    """The outputs and the inputs of a matrix that one rank holds."""

    outputs: range
    inputs: range

    def of(self, matrix: Tensor, inputs_per_element: int = 1) -> Tensor:
        """A view, so that no more of a mapped file is read."""
        return matrix[..., as_slice(self.outputs), as_slice(self.inputs, inputs_per_element)]


def take_part(weight: Weight, part: Part) -> Weight:
    if isinstance(weight, Tensor):
        return part.of(weight)
    return with_part_of_groups(
        replace(weight, codes=part.of(weight.codes, 8 // BITS[weight.kind])), part, weight.shape[-1]
    )


def with_part_of_groups(weight: QuantizedWeight, part: Part, all_inputs: int) -> QuantizedWeight:
    """Cuts the scales, zeros and order of a weight whose codes are cut to the part already.

    A part that starts or ends inside a group gets smaller groups, which repeat their scales. The
    `order` of a part names inputs of the whole matrix.
    """
    inputs, old_size = part.inputs, weight.group_size
    size = math.gcd(old_size, inputs.start, inputs.stop % all_inputs)
    if inputs.start // old_size == inputs[-1] // old_size:
        size = len(inputs)
    groups = torch.tensor(inputs[::size]) // old_size

    def regroup(by_group: Tensor) -> Tensor:
        own = by_group[..., as_slice(part.outputs), :]
        return own if len(inputs) == all_inputs else own[..., groups.to(own.device)]

    by_output = weight.output_scales
    return replace(
        weight,
        scales=regroup(weight.scales),
        output_scales=None if by_output is None else by_output[..., as_slice(part.outputs), :],
        zeros=None if weight.zeros is None else regroup(weight.zeros),
        group_size=size,
        order=None if weight.order is None else weight.order[..., as_slice(inputs)],
    )


def layout_of(weight: Weight) -> tuple[object, ...]:
    """Weights of one layout run on the same kernel."""
    if isinstance(weight, Tensor):
        return ()
    return weight.kind, weight.group_size, *weight.by_output(), weight.order is None


def concatenate(weights: Sequence[Weight]) -> Weight | None:
    """One weight with the outputs of all, or None if they differ too much for that."""
    first = weights[0]
    if len(weights) == 1:
        return first
    orders = [one.order for one in weights if not isinstance(one, Tensor) and one.order is not None]
    if not all(torch.equal(order, orders[0]) for order in orders):
        return None
    return _merge(weights, lambda tensors: torch.cat(tensors, dim=-2))


def stack(experts: Sequence[Weight]) -> Weight | None:
    """None if they differ in layout."""
    stacked = _merge(experts, torch.stack)
    if isinstance(stacked, QuantizedWeight) and stacked.order is not None:
        return replace(stacked, order=torch.stack([vars(one)["order"] for one in experts]))
    return stacked


def _merge(weights: Sequence[Weight], merge: Callable[[list[Tensor]], Tensor]) -> Weight | None:
    if len(set(map(layout_of, weights))) > 1:
        return None
    if not (quantized := [one for one in weights if not isinstance(one, Tensor)]):
        return merge([one for one in weights if isinstance(one, Tensor)])
    first = quantized[0]
    merged: dict[str, Any] = {
        name: merge([getattr(one, name) for one in quantized]) for name in first.by_output()
    }
    return replace(first, **merged)


def quantize(weight: Tensor, encoding: Encoding) -> QuantizedWeight:
    """Round each weight to the nearest code, on a scale that just holds its group's largest."""
    kind, inputs = encoding.kind, weight.shape[-1]
    size = min(encoding.group_size or inputs, inputs)
    rows = weight.flatten(0, -2).split(max(_WEIGHTS_AT_ONCE // inputs, 1))
    # A tensor without values takes no memory, and so needs no pieces.
    pieces = [
        _quantize_rows(some, encoding, size) for some in ([weight] if weight.is_meta else rows)
    ]
    tensors: dict[str, Any] = {
        name: torch.cat([piece[name] for piece in pieces]).reshape(*weight.shape[:-1], -1)
        for name in pieces[0]
    }
    return QuantizedWeight(kind=kind, group_size=size, **tensors)


def _quantize_rows(rows: Tensor, encoding: Encoding, size: int) -> dict[str, Tensor]:
    kind, inputs = encoding.kind, rows.shape[-1]
    groups = torch.nn.functional.pad(rows.float(), (0, -inputs % size)).unflatten(-1, (-1, size))
    scales = groups.abs().amax(-1).clamp(min=1e-30) / _LARGEST[kind]
    if kind == "fp4" and not encoding.has_fp8_scales:  # MXFP4's scales are powers of two.
        scales = scales.log2().ceil().exp2().bfloat16()
    kept = {"scales": scales}
    if encoding.has_fp8_scales:
        by_output = scales.amax(-1, keepdim=True) / LARGEST_FP8
        kept = {"scales": (scales / by_output).to(FP8), "output_scales": by_output}
        scales = kept["scales"].float() * by_output
    values = (groups / scales[..., None]).flatten(-2)[..., :inputs]
    return kept | {"codes": _nearest_codes(values, kind)}


def _nearest_codes(values: Tensor, kind: Kind) -> Tensor:
    match kind:
        case "fp8":
            return values.to(FP8)
        case "int8":
            return values.round().to(torch.int8)
        case "int4":
            codes = values.round() + INT4_ZERO
        case "fp4":
            steps = pairwise(_FP4_VALUES)
            codes = sum((values.abs() > (low + high) / 2 for low, high in steps), 8 * (values < 0))
    return pair_nibbles(codes.to(torch.uint8))
