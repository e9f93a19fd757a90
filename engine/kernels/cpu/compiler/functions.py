"""Mathematical functions of `Value`s. Each works lane by lane, unless it says otherwise.

No CPU that Rayloom runs on converts floats of 8 and 4 bits by itself, so that is here too. FP8 has
a sign, 4 bits of exponent and 3 of fraction. FP4 has a sign, 2 and 1.
"""

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from engine.kernels.cpu.compiler.values import (
    FLOAT,
    INT32,
    Operand,
    Value,
    builder,
    call,
    code_of,
    like,
    shuffle,
    target,
    unify,
)
from engine.kernels.quantized import LARGEST_FP8

LOG2_E = math.log2(math.e)
# Adding this rounds a small float32 to a whole number, which then stands in the lowest bits.
_ROUNDER = 1.5 * 2**23

# `small_fp8` gives the true values times 2 to this power.
FP8_SHORTFALL_LOG2 = -8
_SIGN = 0x80000000


def vector(scalar: Operand, lanes: int | None = None) -> Value:
    """The scalar in every lane. By default there are as many as a register has."""
    element = FLOAT if code_of(scalar).type == FLOAT else INT32
    return Value(unify(Value(ir.VectorType(element, lanes or target().lanes)(None)), scalar)[1])


def constants(floats: list[float]) -> Value:
    return Value(ir.VectorType(FLOAT, len(floats))(floats))


def lane_numbers(lanes: int | None = None) -> Value:
    count = lanes or target().lanes
    return Value(ir.VectorType(INT32, count)(list(range(count))))


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    return Value(builder().select(condition.code, *unify(then, otherwise)))


def maximum(first: Value, second: Operand) -> Value:
    """`first` if either is NaN."""
    return where(first < second, second, first)


def minimum(first: Value, second: Operand) -> Value:
    """`first` if either is NaN."""
    return where(first > second, second, first)


def multiply_add(left: Operand, right: Operand, addend: Operand) -> Value:
    """One instruction, with one rounding, where the CPU has it."""
    codes = unify(left, right, addend)
    kind = codes[0].type
    suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
    return Value(call(f"llvm.fmuladd.{suffix}", kind, *codes))


def reduce(combine: Callable[[Value, Value], Value], values: Value) -> Value:
    """Combine a vector's lanes into one scalar, always in the same order."""
    code = values.code
    while half := code.type.count // 2:
        low, high = (shuffle(code, code, range(at, at + half)) for at in (0, half))
        code = combine(Value(low), Value(high)).code
    return Value(code)[0]


def sum_of(values: Value) -> Value:
    return reduce(Value.__add__, values)


def max_of(values: Value) -> Value:
    return reduce(maximum, values)


def any_of(conditions: Value) -> Value:
    code = conditions.code
    return Value(builder().bitcast(code, ir.IntType(code.type.count))) != 0


def sqrt(scalar: Value) -> Value:
    return Value(call("llvm.sqrt.f32", FLOAT, scalar.code))


def log1p(scalar: Value) -> Value:
    return Value(call("log1pf", FLOAT, scalar.code))


def rounded_bits(x: Value) -> Value:
    """Integers whose lowest 22 bits are those of x rounded to the nearest whole number."""
    return (x + _ROUNDER).to_bits()


def rounded(x: Value) -> Value:
    """To the nearest whole number, for a float of a size under 2 ** 22."""
    return x + _ROUNDER - _ROUNDER


def reordered(values: Value, lanes: Sequence[int]) -> Value:
    return Value(shuffle(values.code, values.code, lanes))


def transposed(square: list[Value]) -> list[Value]:
    """Of as many vectors as each has lanes. Each round interleaves the two halves of the list."""
    size, half = len(square), len(square) // 2
    for _ in range(size.bit_length() - 1):
        square = [
            Value(shuffle(one.code, other.code, [at + i // 2 + i % 2 * size for i in range(size)]))
            for one, other in zip(square[:half], square[half:], strict=True)
            for at in (0, half)
        ]
    return square


def exp2(x: Value) -> Value:
    """Two to the power of x, within 3e-7 of its size. It is exactly 0 from -127 down."""
    x = minimum(maximum(x, -127), 127)
    fraction = x - rounded(x)
    series: Operand = math.log(2) ** 6 / math.factorial(6)
    for power in reversed(range(6)):
        series = multiply_add(fraction, series, math.log(2) ** power / math.factorial(power))
    return ((rounded_bits(x) + 127) << 23).from_bits() * series


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp2(x * -LOG2_E))


def small_fp8(vector: Value) -> Value:
    """Decodes a vector of bytes. A caller that scales the values anyway saves a multiplication."""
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
