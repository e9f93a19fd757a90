"""Integer codes of 4 or 8 bits, packed into 32-bit words with the first in the lowest bits."""

import torch
from torch import Tensor

from engine.kernels.quantized import QuantizedWeight, pair_nibbles, split_nibbles
from engine.layers.context import Scope
from engine.models.formats.floats import mismatch, read_typed


def read_words(module: Scope, name: str, *shape: int) -> Tensor:
    return read_typed(module, name, (torch.int32,), *shape)


def count_words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def as_bytes(words: Tensor) -> Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def unpack(words: Tensor, bits: int) -> Tensor:
    """A uint8 for each code, along the last axis."""
    return split_nibbles(as_bytes(words)) if bits == 4 else as_bytes(words)


def integer_weight(
    module: Scope,
    *,
    bits: int,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group_size: int,
    groups: Tensor | None = None,
) -> QuantizedWeight:
    """From unsigned bytes of codes and unsigned zeros, both with the outputs first.

    `groups` says which group each input is in, where they are not simply in order.
    """
    inputs, order = codes.shape[-1] * 8 // bits, None
    in_order = torch.arange(inputs) // group_size
    if groups is not None and not torch.equal(groups.long(), in_order):
        ascending, order = groups.long().sort(stable=True)
        if not torch.equal(ascending, in_order):
            raise mismatch(module, "g_idx", "has groups of unequal sizes")
        codes = pair_nibbles(split_nibbles(codes)[..., order]) if bits == 4 else codes[..., order]

    def as_kept(unsigned: Tensor) -> Tensor:
        return (unsigned if bits == 4 else unsigned ^ 128).view(torch.int8)

    return QuantizedWeight(
        kind="int4" if bits == 4 else "int8",
        codes=codes if bits == 4 else as_kept(codes),
        scales=scales,
        zeros=None if zeros is None else as_kept(zeros),
        group_size=group_size,
        order=None if order is None else order.int(),
    )
