"""Floats of 8 and 4 bits, which no CPU that Rayloom runs on converts by itself.

FP8 has a sign, 4 bits of exponent and 3 of fraction. FP4 has a sign, 2 and 1.
"""

from llvmlite import ir

from engine.kernels.cpu.compiler.functions import maximum, minimum
from engine.kernels.cpu.compiler.values import FLOAT, INT32, Value, builder, like, target
from engine.kernels.quantized import LARGEST_FP8

# `small_fp8` gives the true values times 2 to this power.
FP8_SHORTFALL_LOG2 = -8
_SIGN = 0x80000000


def small_fp8(vector: Value) -> Value:
    """From a vector of bytes. A caller that scales the values anyway saves a multiplication."""
    codes = vector.code
    if not target().converts_float16:
        bits = Value(builder().sext(codes, like(codes.type, INT32)))
        return _minifloat(bits & _SIGN, (bits & 0x7F) << 20, smallest_normal=-14)
    # The same bits, moved into a float16, which has one more of exponent.
    halves = (Value(builder().sext(codes, like(codes.type, ir.IntType(16)))) << 7) & 0xBFFF
    as_floats = builder().bitcast(halves.code, like(codes.type, ir.HalfType()))
    return Value(builder().fpext(as_floats, like(codes.type, FLOAT)))


def fp4(words: Value, nibble: int) -> Value:
    """One of the eight codes in each integer, counted from the lowest bits."""
    on_top = words << 28 - 4 * nibble
    return _minifloat(on_top & _SIGN, (on_top >> 6) & 0x01C00000, smallest_normal=0)


def round_to_fp8(x: Value) -> Value:
    """The code of the nearest value, or of the even one of two. What is too large is clipped."""
    bits = x.to_bits()
    size = minimum((bits & 0x7FFFFFFF).from_bits(), LARGEST_FP8)
    exponent = maximum(size.to_bits() >> 23, 127 - 6)
    # A float this large has steps of FP8's own size, so the addition does the rounding.
    steps = (size + ((exponent + 20) << 23).from_bits()).to_bits() & 0x1F
    return (steps + ((exponent - (127 - 6)) << 3)) | ((bits >> 24) & 0x80)


def _minifloat(sign: Value, fields: Value, smallest_normal: int) -> Value:
    """`fields` has exponent and fraction where a float32 does. `smallest_normal` is a log2."""
    normal = (fields + (126 + smallest_normal << 23)).from_bits()
    # With an exponent of 0 there is no leading 1. Only then is the second of these the smaller.
    size = minimum(normal, normal + normal - 2.0**smallest_normal)
    return (size.to_bits() | sign).from_bits()
