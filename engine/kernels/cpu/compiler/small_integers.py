"""AVX2's arithmetic on bytes and on 16-bit integers. A `Value` holds them packed in its lanes."""

from llvmlite import ir

from engine.kernels.cpu.compiler.values import INT32, Value, builder, call, shuffle, unify

_BYTES, _HALVES = ir.VectorType(ir.IntType(8), 32), ir.VectorType(ir.IntType(16), 16)
_WORDS = ir.VectorType(INT32, 8)


def multiply_bytes(unsigned: Value, signed: Value) -> Value:
    """Each half of a lane becomes the sum of its two bytes' products, which must fit 16 bits."""
    return _by_register("llvm.x86.avx2.pmadd.ub.sw", _BYTES, _HALVES, unsigned, signed)


def add_halves(left: Value, right: Value) -> Value:
    """Half by half, with no carry between the two."""
    halves = ir.VectorType(ir.IntType(16), 2 * left.code.type.count)
    total = builder().add(*(builder().bitcast(one.code, halves) for one in (left, right)))
    return Value(builder().bitcast(total, left.code.type))


def sum_of_halves(halves: Value) -> Value:
    """Each lane's two signed halves, added."""
    ones = Value(unify(halves, 0x00010001)[1])
    return _by_register("llvm.x86.avx2.pmadd.wd", _HALVES, _WORDS, halves, ones)


def _by_register(name: str, takes: ir.Type, gives: ir.Type, left: Value, right: Value) -> Value:
    """A wider vector, as AVX-512 has, takes two instructions."""
    operands, parts = unify(left, right), []
    for first in range(0, operands[0].type.count, _WORDS.count):
        lanes = range(first, first + _WORDS.count)
        arguments = (builder().bitcast(shuffle(one, one, lanes), takes) for one in operands)
        parts.append(builder().bitcast(call(name, gives, *arguments), _WORDS))
    return Value(shuffle(parts[0], parts[-1], range(operands[0].type.count)))
