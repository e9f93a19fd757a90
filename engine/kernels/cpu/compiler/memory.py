"""How a kernel reads and writes memory."""

from __future__ import annotations

import torch
from llvmlite import ir

from engine.kernels.cpu.compiler.functions import FP8_SHORTFALL_LOG2, round_to_fp8, small_fp8, where
from engine.kernels.cpu.compiler.values import (
    ADDRESS,
    FLOAT,
    INT32,
    INT64,
    Operand,
    Span,
    Value,
    builder,
    call,
    code_of,
    like,
    shuffle,
    target,
)
from engine.kernels.quantized import FP8

CACHE_LINE_BYTES = 64
_BYTE = ir.IntType(8)
_STORED_TYPES = {
    torch.float64: ir.DoubleType(),
    torch.float32: FLOAT,
    torch.float16: ir.HalfType(),
    torch.bfloat16: ir.IntType(16),
    FP8: _BYTE,
    torch.int64: INT64,
    torch.int32: INT32,
    torch.int16: ir.IntType(16),
    torch.int8: _BYTE,
}


class Pointer:
    """The address of a tensor's element. Indices count elements, and nothing checks their range.

    `pointer[i]` is one element, and `pointer[span]` a vector. Floats of every size are read as
    float32, and are rounded when they are written.
    """

    def __init__(self, address: ir.Value, dtype: torch.dtype) -> None:
        self.address = address
        self.dtype = dtype
        self._stored = _STORED_TYPES[dtype]

    @classmethod
    def on_stack(cls, length: int, dtype: torch.dtype = torch.float32) -> Pointer:
        """Uninitialised memory that only the running thread sees."""
        with builder().goto_entry_block():
            place = builder().alloca(ir.ArrayType(_STORED_TYPES[dtype], length))
        place.align, place.type = CACHE_LINE_BYTES, ADDRESS
        return cls(place, dtype)

    def __add__(self, offset: Operand) -> Pointer:
        address = builder().gep(self.address, [code_of(offset)], source_etype=self._stored)
        return Pointer(address, self.dtype)

    def view(self, dtype: torch.dtype) -> Pointer:
        return Pointer(self.address, dtype)

    def or_else(self, condition: Value, other: Pointer) -> Pointer:
        """This one if the condition holds."""
        return Pointer(builder().select(condition.code, self.address, other.address), self.dtype)

    def raw(self) -> Pointer:
        """For copying elements as they are stored."""
        return self.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[self.dtype.itemsize])

    def __getitem__(self, index: Operand | Span) -> Value:
        if isinstance(index, Span):
            return self.load(index, padding=0)
        code = self._read(index, self._stored)
        return Value(code if self.dtype.is_floating_point else builder().sext(code, INT64))

    def load(self, span: Span, padding: float) -> Value:
        code = self._read(span.start, ir.VectorType(self._stored, span.size))
        if span.size == span.lanes:
            return Value(code)
        filler = code.type([float(padding) if self.dtype.is_floating_point else 0] * span.size)
        return Value(shuffle(code, filler, [min(lane, span.size) for lane in range(span.lanes)]))

    def vector(self, start: Operand, lanes: int | None = None) -> Value:
        lanes = lanes or target().lanes
        return self[Span(start, lanes, lanes)]

    def pairs(self, first: Operand, second: Operand, lanes: int) -> Value:
        """Two vectors of 16-bit elements as they are stored, with one of each in every lane."""
        kind = ir.VectorType(self._stored, lanes)
        both = [builder().load((self + at).address, typ=kind, align=2) for at in (first, second)]
        order = [lane + half * lanes for lane in range(lanes) for half in range(2)]
        return Value(builder().bitcast(shuffle(both[0], both[1], order), like(kind, INT32)))

    def vector_of_bytes(self) -> Value:
        return Value(
            builder().load(self.address, typ=ir.VectorType(_BYTE, target().lanes), align=1)
        )

    def widened_bytes(self) -> Value:
        """A vector of bytes, each read as a signed integer."""
        code = self.vector_of_bytes().code
        return Value(builder().sext(code, like(code.type, INT32)))

    def integer(self, index: Operand) -> Value:
        """A whole number that is stored as a float64."""
        code = builder().load((self + index).address, typ=self._stored)
        return Value(builder().fptosi(code, INT64))

    def __setitem__(self, index: Operand | Span, value: Operand) -> None:
        """A vector at a plain index is written whole."""
        code = code_of(value)
        if isinstance(index, Span):
            code, index = shuffle(code, code, range(index.size)), index.start
        stored = like(code.type, self._stored)
        if self.dtype == torch.bfloat16:
            code = builder().trunc(_round_to_bfloat16(Value(code)).code, stored)
        elif self.dtype == FP8:
            code = builder().trunc(round_to_fp8(Value(code)).code, stored)
        elif self.dtype == torch.float16:
            code = builder().fptrunc(code, stored)
        elif not self.dtype.is_floating_point:
            code = builder().trunc(code, stored)
        builder().store(code, (self + index).address, align=self.dtype.itemsize)

    def prefetch(self, index: Operand) -> None:
        """Start to bring an element into the cache. Any address is harmless."""
        for_reading, into_every_cache, as_data = INT32(0), INT32(3), INT32(1)
        address = (self + index).address
        call("llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_cache, as_data)

    def atomic_load(self) -> Value:
        align = self.dtype.itemsize
        code = builder().load_atomic(self.address, "acquire", align, typ=self._stored)
        return Value(builder().sext(code, INT64))

    def atomic_increment(self) -> None:
        builder().atomic_rmw("add", self.address, self._stored(1), "acq_rel")

    def compare_and_swap(self, expected: int, new: int) -> Value:
        """Whether the element was as expected, in which case it now has the new value."""
        values = self._stored(expected), self._stored(new)
        outcome = builder().cmpxchg(self.address, *values, "acq_rel", "acquire")
        return Value(builder().extract_value(outcome, 1))

    def _read(self, index: Operand, kind: ir.Type) -> ir.Value:
        code = builder().load((self + index).address, typ=kind, align=self.dtype.itemsize)
        if self.dtype == torch.bfloat16:
            return (Value(builder().zext(code, like(kind, INT32))) << 16).from_bits().code
        if self.dtype == FP8:
            return (small_fp8(Value(code)) * 2.0**-FP8_SHORTFALL_LOG2).code
        if self.dtype == torch.float16:
            return builder().fpext(code, like(kind, FLOAT))
        return builder().fptrunc(code, like(kind, FLOAT)) if self.dtype == torch.float64 else code


def forget_loads() -> None:
    """What is read after this is read from memory again. It costs no instruction."""
    builder().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _round_to_bfloat16(x: Value) -> Value:
    """Rounds to the nearest, and to the even one of two that are as near."""
    bits = x.to_bits()
    is_number = x == x
    return where(is_number, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
