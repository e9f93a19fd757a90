"""The ways in which a product turns a vector of codes into floats.

With few rows, that is most of its work. It takes fewer instructions if the floats may be off by a
power of two. The few inputs are then scaled the other way, which is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.minifloats import FP8_SHORTFALL_LOG2, fp4, small_fp8
from engine.kernels.cpu.compiler.values import Value, target
from engine.kernels.quantized import Kind

# The codes of 4 bits in a word.
NIBBLES = 8
# What scaled inputs leave of a subnormal's power of two, so that neither they nor sums overflow.
_SUBNORMAL_SUMS_LOG2 = -59


class Decoding(NamedTuple):
    # From the address of a step's codes, and which of the step's parts is wanted.
    decode: Callable[[Pointer, int], Value]
    # For each part, the floats are the true values times 2 to this power.
    errors: tuple[int, ...] = (0,)
    # The power of two that the sums are off by, once the inputs have made up for the rest.
    sums_error: int = 0


def exact_decoding(kind: Kind) -> Decoding:
    match kind:
        case "int8":
            return Decoding(lambda codes, _: codes.widened_bytes().to_float())
        case "fp8":
            return Decoding(lambda codes, _: codes.vector(0))
        case "int4":
            return Decoding(lambda words, part: (words.vector(0) >> 4 * part & 15).to_float())
        case "fp4":
            return Decoding(lambda words, part: fp4(words.vector(0), part))


def quick_decoding(kind: Kind) -> Decoding:
    if kind == "int8":
        return exact_decoding(kind)
    if target().has_fast_subnormals:
        return _into_float32s_fields(kind)
    if kind == "fp8":
        return Decoding(lambda codes, _: small_fp8(codes.vector_of_bytes()), (FP8_SHORTFALL_LOG2,))
    if kind == "int4":
        return Decoding(_masked_integer, (*range(0, 28, 4), 0))
    return exact_decoding(kind)


def _masked_integer(words: Pointer, part: int) -> Value:
    # The top code would be read as signed, and needs no mask once it is shifted.
    word = words.vector(0)
    return (word >> 28 if part == NIBBLES - 1 else word & 15 << 4 * part).to_float()


def _into_float32s_fields(kind: Kind) -> Decoding:
    """No conversion at all: a code's bits, in the right place, are a tiny float32."""

    def int4(words: Pointer, part: int) -> Value:
        # The lowest 24 bits of a float32 count steps of 2 ** -149.
        word = words.vector(0)
        return (word & 15 << 4 * part if part < 6 else word >> 4 * part & 15).from_bits()

    def fp4(words: Pointer, part: int) -> Value:
        return ((words.vector(0) << 28 - 4 * part).signed_shift(6) & 0x81C00000).from_bits()

    def fp8(codes: Pointer, _: int) -> Value:
        return (codes.widened_bytes() << 20 & 0x87F00000).from_bits()

    if kind == "int4":
        return Decoding(int4, (*range(-149, -125, 4), -149, -149), _SUBNORMAL_SUMS_LOG2)
    if kind == "fp4":
        return Decoding(fp4, (-126,), _SUBNORMAL_SUMS_LOG2)
    return Decoding(fp8, (-120,), _SUBNORMAL_SUMS_LOG2)
