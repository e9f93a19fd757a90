"""Matrices of floats, and the tensors that the quantized formats have in common.

Integer codes of 4 or 8 bits are packed into 32-bit words, with the first in the lowest bits.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from engine.config import StartupError
from engine.kernels.quantized import (
    Encoding,
    Part,
    QuantizedWeight,
    Weight,
    pair_nibbles,
    split_nibbles,
    with_part_of_groups,
)
from engine.layers.context import Scope, Shape
from engine.sharding.shard import as_slice

FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16


class Floats:
    """Every format is a subclass, since any checkpoint has some layers in floats."""

    # The values of the `quantization` setting that agree with it.
    names: ClassVar[tuple[str, ...]] = ()
    only_experts: ClassVar[bool] = False
    # What most of its matrices are like. It sizes memory, and shapes random weights.
    encoding: Encoding | None = None
    # The kind of KV cache that its scales for keys and values were made for, if it has any.
    cache_scales_for = "FP8"

    def read_matrix(self, module: Scope, shape: Shape, part: Part) -> Weight:
        return part.of(read_typed(module, "weight", FLOATS, *shape))


def read_typed(module: Scope, name: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
    tensor = module.read(name, *shape)
    if tensor.dtype not in dtypes:
        raise mismatch(module, name, f"is of type {tensor.dtype}")
    return tensor


def mismatch(module: Scope, name: str, finding: str) -> StartupError:
    return StartupError(
        f"{module.prefix}{name} {finding}, which its quantization_config does not explain"
    )


def count_groups(inputs: int, group_size: int | None) -> int:
    return -(-inputs // (group_size or inputs))


def read_words(module: Scope, name: str, *shape: int) -> Tensor:
    return read_typed(module, name, (torch.int32,), *shape)


def count_words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def as_bytes(words: Tensor) -> Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def unpack(words: Tensor, bits: int) -> Tensor:
    """A uint8 for each code, along the last axis."""
    return split_nibbles(as_bytes(words)) if bits == 4 else as_bytes(words)


def codes_in(words: Tensor, bits: int, part: Part) -> Tensor:
    """A part's codes as bytes, from words that each hold adjacent inputs of one output."""
    return as_bytes(part.of(words, 32 // bits))[..., : len(part.inputs) * bits // 8]


def integer_weight(
    module: Scope,
    shape: Shape,
    part: Part,
    *,
    bits: int,
    read_codes: Callable[[Part], Tensor],
    scales: Tensor,
    zeros: Tensor | None,
    group_size: int,
    groups: Tensor | None = None,
) -> QuantizedWeight:
    """A part, from its unsigned bytes of codes, and from all the scales and unsigned zeros.

    Each has the outputs first. `groups` says which group each input is in, where they are not
    simply in order. The part's inputs then count in the order of the groups.
    """
    inputs, order = shape[-1], None
    in_order = torch.arange(inputs) // group_size
    if groups is None or torch.equal(groups.long(), in_order):
        codes = read_codes(part)
    else:
        ascending, order = groups.long().sort(stable=True)
        if not torch.equal(ascending, in_order):
            raise mismatch(module, "g_idx", "has groups of unequal sizes")
        codes, own = read_codes(Part(part.outputs, range(inputs))), order[as_slice(part.inputs)]
        codes = pair_nibbles(split_nibbles(codes)[..., own]) if bits == 4 else codes[..., own]

    def as_kept(unsigned: Tensor) -> Tensor:
        return (unsigned if bits == 4 else unsigned ^ 128).view(torch.int8)

    weight = QuantizedWeight(
        kind="int4" if bits == 4 else "int8",
        codes=codes if bits == 4 else as_kept(codes),
        scales=scales,
        zeros=None if zeros is None else as_kept(zeros),
        group_size=group_size,
        order=None if order is None else order.int(),
    )
    return with_part_of_groups(weight, part, inputs)
