"""Mathematical functions of `Value`s. Each works lane by lane, unless it says otherwise."""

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

LOG2_E = math.log2(math.e)
# Adding this rounds a small float32 to a whole number, which then stands in the lowest bits.
_ROUNDER = 1.5 * 2**23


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


def split_pairs(pairs: Value, half: int) -> Value:
    """As float32, the first (0) or the second (1) of the two bfloat16 values in each integer."""
    return (pairs & 0xFFFF0000 if half else pairs << 16).from_bits()


class _BFloat16(ir.Type):
    """llvmlite has no class for this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16 = _BFloat16()


def dot_pairs(left: Value, right: Value, sums: Value) -> Value:
    """Add to each sum the dot product of two pairs of bfloat16 values."""
    left_pairs, right_pairs = unify(left, right)
    if "avx512bf16" not in target().features:
        # What the instruction does, so that tests can run its callers on any CPU.
        for half in (1, 0):
            factors = (split_pairs(Value(pairs), half) for pairs in (left_pairs, right_pairs))
            sums = multiply_add(next(factors), next(factors), sums)
        return sums
    halves = ir.VectorType(_BFLOAT16, 2 * left_pairs.type.count)
    operands = (builder().bitcast(pairs, halves) for pairs in (left_pairs, right_pairs))
    returns = like(left_pairs.type, FLOAT)
    return Value(call("llvm.x86.avx512bf16.dpbf16ps.512", returns, sums.code, *operands))
