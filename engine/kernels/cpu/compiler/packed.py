"""Dot products of the narrow numbers that a `Value` holds packed in its 32-bit lanes.

Each adds to `sums`, lane by lane. Where a target claims an instruction that its CPU lacks, the same
is computed in other ways, so that tests can run the callers on any CPU.
"""

from llvmlite import ir

from engine.kernels.cpu.compiler.functions import multiply_add
from engine.kernels.cpu.compiler.values import INT32, Value, builder, call, shuffle, target, unify

_AVX2_LANES = 8


class _BFloat16(ir.Type):
    """llvmlite has no class for this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16, _BYTE, _HALF = _BFloat16(), ir.IntType(8), ir.IntType(16)


def split_pairs(pairs: Value, half: int) -> Value:
    """As float32, the first (0) or the second (1) of the two bfloat16 values in each integer."""
    return (pairs & 0xFFFF0000 if half else pairs << 16).from_bits()


def dot_pairs(left: Value, right: Value, sums: Value) -> Value:
    """Of two pairs of bfloat16 values."""
    operands = unify(left, right)
    if "avx512bf16" not in target().features:
        for half in (1, 0):
            first, second = (split_pairs(Value(pairs), half) for pairs in operands)
            sums = multiply_add(first, second, sums)
        return sums
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.code.type.count}"
    return Value(call(name, sums.code.type, sums.code, *(_as(_BFLOAT16, one) for one in operands)))


def dot_bytes(signed: Value, unsigned: Value, sums: Value) -> Value:
    """Of two sets of four bytes. This is VNNI's instruction."""
    operands = unify(unsigned, signed)
    if not {"avx512vnni", "avxvnni"} & target().features:
        for at in range(0, 32, 8):
            left, right = Value(operands[0]) >> at & 255, Value(operands[1]) << 24 - at
            sums = sums + left * right.signed_shift(24)
        return sums
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.code.type.count}"
    return Value(call(name, sums.code.type, sums.code, *(_as(_BYTE, one) for one in operands)))


def dot_bytes_in_halves(signed: Value, unsigned: Value, sums: Value) -> Value:
    """As `dot_bytes`, but each half of a lane sums its own two, and must not overflow."""
    products = _in_avx2("llvm.x86.avx2.pmadd.ub.sw", _BYTE, _HALF, unsigned, signed)
    total = builder().add(_as(_HALF, products.code), _as(_HALF, sums.code))
    return Value(builder().bitcast(total, sums.code.type))


def dot_halves(left: Value, right: Value, sums: Value) -> Value:
    """Of two pairs of signed 16-bit integers."""
    return sums + _in_avx2("llvm.x86.avx2.pmadd.wd", _HALF, INT32, left, right)


def sum_of_halves(halves: Value) -> Value:
    return dot_halves(halves, Value(unify(halves, 0x00010001)[1]), halves & 0)


def _lanes_of(element: ir.Type, words: int) -> ir.VectorType:
    return ir.VectorType(element, words * 32 // (16 if element is _BFLOAT16 else element.width))


def _as(element: ir.Type, words: ir.Value) -> ir.Value:
    return builder().bitcast(words, _lanes_of(element, words.type.count))


def _in_avx2(name: str, takes: ir.Type, gives: ir.Type, left: Value, right: Value) -> Value:
    """A wider vector, as AVX-512 has, takes two instructions."""
    operands, parts = unify(left, right), []
    for first in range(0, operands[0].type.count, _AVX2_LANES):
        lanes = range(first, first + _AVX2_LANES)
        arguments = (_as(takes, shuffle(one, one, lanes)) for one in operands)
        result = call(name, _lanes_of(gives, _AVX2_LANES), *arguments)
        parts.append(builder().bitcast(result, _lanes_of(INT32, _AVX2_LANES)))
    return Value(shuffle(parts[0], parts[-1], range(operands[0].type.count)))
