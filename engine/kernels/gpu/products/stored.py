"""How a GPU keeps a matrix or a stack of experts, and how a kernel reads a tile of it.

One copy serves every method. Floats and codes of 8 bits lie as torch's operators read them. Codes
of 4 bits are shuffled, so that each word holds just what one thread gives the tensor cores.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.language import target_info

from engine.kernels.gpu.minifloats import from_fp8
from engine.kernels.quantized import BITS, FP8, INT4_ZERO, Weight, pair_nibbles

# The most tiles that a product may have if several programs share each.
MOST_SHARED_TILES = 1024
# What `read_tile` makes of a 4-bit code that stands for 1. The stored scales make up for it.
_UNITS = {"int4": 0.25, "fp4": 2.0}


class StoredWeight(NamedTuple):
    """A weight is (code + offset) * scale."""

    kind: str
    shape: tuple[int, ...]
    values: Tensor
    bias: Tensor | None
    # For each tile, how many of the programs that share it are done. All are 0 between launches.
    arrivals: Tensor
    # [groups, outputs], so that a tile's are adjacent. An int32 is a scale and then its offset,
    # or with fp4 the FP8 scales of four groups.
    scales: Tensor | None = None
    offsets: Tensor | None = None
    order: Tensor | None = None
    # It is 0 if there are no such scales.
    group_size: int = 0
    # [1, outputs] of float32. These scale the results, which is less work than scaling the weights.
    output_scales: Tensor | None = None


def store(weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> StoredWeight:
    values = weight if isinstance(weight, Tensor) else weight.codes
    arrivals = values.new_zeros(MOST_SHARED_TILES, dtype=torch.int32)
    if isinstance(weight, Tensor):
        return StoredWeight("float", tuple(weight.shape), values, bias, arrivals)
    is_narrow, unit, zeros = BITS[weight.kind] == 4, _UNITS.get(weight.kind, 1.0), weight.zeros
    if weight.kind == "int4" and zeros is None:
        zeros = torch.full_like(weight.scales, INT4_ZERO)
    is_grouped = is_narrow or weight.scales.shape[-1] > 1 or zeros is not None

    def by_group(numbers: Tensor, factor: float) -> Tensor:
        # To keep up with 4-bit codes, the card must compute on two floats of 16 bits at once.
        return (numbers.mT.float() * factor).to(dtype if is_narrow else torch.float32).contiguous()

    stored = StoredWeight(
        weight.kind,
        weight.shape,
        _shuffled(values) if is_narrow else values,
        bias,
        arrivals,
        order=weight.order,
    )
    if weight.output_scales is not None:
        # A rank's part may have groups of 8. With larger ones, a word could span several tiles.
        assert (weight.kind, weight.scales.dtype, 16 % weight.group_size) == ("fp4", FP8, 0)
        codes = weight.scales.view(torch.uint8)
        words = functional.pad(codes, (0, -codes.shape[-1] % 4)).contiguous().view(torch.int32)
        return stored._replace(
            scales=words.mT.contiguous(),
            group_size=weight.group_size,
            output_scales=(weight.output_scales.mT / unit).contiguous(),
        )
    scales = by_group(weight.scales, 1 / unit)
    if not is_grouped:
        return stored._replace(output_scales=scales)
    offsets = None if zeros is None else by_group(zeros, -unit)
    if offsets is not None and offsets.itemsize == 2:
        # Triton prefetches nothing smaller than a word.
        scales, offsets = torch.stack([scales, offsets], -1).view(torch.int32)[..., 0], None
    return stored._replace(scales=scales, offsets=offsets, group_size=weight.group_size)


@triton.constexpr_function
def _pairs_in_a_run() -> int:
    """How many adjacent pairs of inputs Triton gives one thread. With others it shuffles them."""
    is_hopper = target_info.cuda_capability_geq(9) and not target_info.cuda_capability_geq(10)
    return 1 if is_hopper else 2


def _shuffled(pairs: Tensor) -> Tensor:
    """Four threads take turns at the runs in 32 inputs, and so each has four pairs.

    A thread's word has the first codes of its pairs in the low half, and the second in the high.
    """
    run, padded = _pairs_in_a_run(), functional.pad(pairs, (0, -pairs.shape[-1] % 16))
    by_thread = padded.unflatten(-1, (-1, 4 // run, 4, run)).transpose(-2, -3).flatten(-2)
    halves = [pair_nibbles(codes) for codes in (by_thread & 15, by_thread >> 4)]
    return torch.cat(halves, dim=-1).flatten(-3).view(torch.int32)


@triton.jit
def read_tile(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    expert: tl.tensor,
    lines: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GROUP: tl.constexpr,
    PIECE: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """The weights of these outputs and of DEPTH inputs. Each PIECE of those lies in one group."""
    if KIND == "int4" or KIND == "fp4":
        width, at = (
            tl.cdiv(inputs, 32) * 4,
            start // DEPTH * (DEPTH // 8) + tl.arange(0, DEPTH // 8),
        )
    else:
        width, at = inputs, start + tl.arange(0, DEPTH)
    is_line = (lines < outputs)[:, None]
    cells = values + (expert * outputs + lines)[:, None] * width + at[None, :]
    tile = tl.load(cells, is_line & (at < width)[None, :], other=0.0)
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    if KIND == "int4" or KIND == "fp4":
        tile = _as_tiny_floats(tile, KIND, HALF)
    elif tile.dtype == tl.uint8:
        tile = from_fp8(tile)
    elif KIND == "int8":
        # This float's last bit is worth 1. The card's own conversion would not keep up.
        tile = (tile.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 1.5 * 2**23
    if GROUP:
        # How many groups have their scales in one element.
        GROUPS: tl.constexpr = 4 if KIND == "fp4" and scales.dtype.element_ty == tl.int32 else 1
        firsts = (start + tl.arange(0, DEPTH // (GROUPS * PIECE)) * (GROUPS * PIECE))[None, :]
        own = expert * tl.cdiv(inputs, GROUPS * GROUP) + firsts // (GROUPS * GROUP)
        own = own * outputs + lines[:, None]
        scale = tl.load(scales + own, is_line & (firsts < inputs), other=0.0)[:, :, None]
        offset = None
        if GROUPS > 1:
            codes = (scale >> 8 * tl.arange(0, GROUPS)).to(tl.uint8)
            scale = from_fp8(codes).reshape(lines.shape[0], DEPTH // PIECE, 1).to(HALF)
        elif offsets is not None:
            offset = tl.load(offsets + own, is_line & (firsts < inputs), other=0.0)[:, :, None]
        elif scale.dtype == tl.int32:
            offset = (scale >> 16).to(tl.int16).to(HALF, bitcast=True)
            scale = scale.to(tl.int16).to(HALF, bitcast=True)
        pieces = tile.to(scale.dtype).reshape(lines.shape[0], DEPTH // PIECE, PIECE)
        nothing = tl.zeros([1, 1, 1], scale.dtype)
        if KIND == "int4" or KIND == "fp4":
            largest = tl.full([1, 1, 1], 2.0**HALF.exponent_bias, scale.dtype)
            pieces = _multiply_add(pieces, largest, nothing if offset is None else offset)
        elif offset is not None:
            pieces += offset
        tile = _multiply_add(pieces, scale, nothing).reshape(tile.shape)
    return tile.to(DTYPE)


@triton.jit
def _as_tiny_floats(words: tl.tensor, KIND: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """The smallest floats are evenly spaced, so a code in their bits needs no conversion."""
    words = words.to(tl.uint32, bitcast=True).reshape(words.shape[0], words.shape[1] // 4, 4)
    # With a range of shifts in place of these joins, Triton passes the floats between threads.
    pairs = tl.join(
        tl.join(_pair_at(words, 0, KIND, HALF), _pair_at(words, 8, KIND, HALF)),
        tl.join(_pair_at(words, 4, KIND, HALF), _pair_at(words, 12, KIND, HALF)),
    )
    pairs = pairs.permute(0, 1, 3, 4, 2) if _pairs_in_a_run() == 1 else pairs.permute(0, 1, 3, 2, 4)
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return halves.reshape(words.shape[0], words.shape[1] * 32).to(HALF, bitcast=True)


@triton.jit
def _pair_at(
    words: tl.tensor, BIT: tl.constexpr, KIND: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    EXPONENT: tl.constexpr = HALF.fp_mantissa_width
    if KIND == "int4":
        bits = _move_bits(words, 0b1111, BIT, EXPONENT - 3)
    else:
        bits = _move_bits(words, 0b111, BIT, EXPONENT - 1) | _move_bits(words, 1, BIT + 3, 15)
    return bits


@triton.jit
def _move_bits(
    words: tl.tensor, MASK: tl.constexpr, SOURCE: tl.constexpr, TARGET: tl.constexpr
) -> tl.tensor:
    """In both halves of each word."""
    moved = words >> SOURCE - TARGET if SOURCE > TARGET else words << TARGET - SOURCE
    return moved & (MASK << TARGET) * 0x10001


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Left to themselves, the compilers pair floats of 16 bits in ways that need more shuffling."""
    if a.dtype != tl.float32 and target_info.cuda_capability_geq(8):
        NAME: tl.constexpr = "fma.rn.bf16x2" if a.dtype == tl.bfloat16 else "fma.rn.f16x2"
        CODE: tl.constexpr = NAME + " $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], a.dtype, True, pack=2)
    else:
        result = a * b + c
    return result
