"""The ways in which a product turns a vector of codes into floats.

With few rows, that is most of its work. It takes fewer instructions if the floats may be off by a
power of two. The few inputs are then scaled the other way, which is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.minifloats import FP8_SHORTFALL_LOG2, fp4, small_fp8
from engine.kernels.cpu.compiler.values import Value, target
from engine.kernels.quantized import BITS, Kind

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


def codes_per_step(kind: Kind) -> int:
    """All but FP8's are packed in words. Integers are unsigned there, so a mask picks one out."""
    return 1 if kind == "fp8" else 32 // BITS[kind]


def exact_decoding(kind: Kind) -> Decoding:
    match kind:
        case "int8":
            return Decoding(lambda words, part: (words.vector(0) >> 8 * part & 255).to_float())
        case "fp8":
            return Decoding(lambda codes, _: codes.vector(0))
        case "int4":
            return Decoding(lambda words, part: (words.vector(0) >> 4 * part & 15).to_float())
        case "fp4":
            return Decoding(lambda words, part: fp4(words.vector(0), part))


def quick_decoding(kind: Kind) -> Decoding:
    if target().has_fast_subnormals:
        return _into_float32s_fields(kind)
    if kind == "fp8":
        return Decoding(lambda codes, _: small_fp8(codes.vector_of_bytes()), (FP8_SHORTFALL_LOG2,))
    if kind == "fp4":
        return exact_decoding(kind)
    # The top code would be read as signed.
    return _masked_integers(BITS[kind], 31, Value.to_float)


def _masked_integers(bits: int, usable_bits: int, as_floats: Callable[[Value], Value]) -> Decoding:
    """A code that lies within the usable bits of its word is masked where it is, with no shift."""
    places = [at if at + bits <= usable_bits else 0 for at in range(0, 32, bits)]

    def decode(words: Pointer, part: int) -> Value:
        shifted = words.vector(0) >> bits * part - places[part]
        return as_floats(shifted & 2**bits - 1 << places[part])

    return Decoding(decode, tuple(places))


def _into_float32s_fields(kind: Kind) -> Decoding:
    """No conversion at all: a code's bits, in the right place, are a tiny float32."""

    def fp4(words: Pointer, part: int) -> Value:
        return ((words.vector(0) << 28 - 4 * part).signed_shift(6) & 0x81C00000).from_bits()

    def fp8(codes: Pointer, _: int) -> Value:
        return (codes.widened_bytes() << 20 & 0x87F00000).from_bits()

    if kind in ("int4", "int8"):
        # The lowest 24 bits of a float32 count steps of 2 ** -149.
        decode, places, _ = _masked_integers(BITS[kind], 24, Value.from_bits)
        return Decoding(decode, tuple(place - 149 for place in places), _SUBNORMAL_SUMS_LOG2)
    if kind == "fp4":
        return Decoding(fp4, (-126,), _SUBNORMAL_SUMS_LOG2)
    return Decoding(fp8, (-120,), _SUBNORMAL_SUMS_LOG2)
