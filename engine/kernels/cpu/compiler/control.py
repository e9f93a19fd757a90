"""Loops and branches that happen when a kernel runs.

Python's own `for` and `if` happen when it is compiled: `for _ in range(4)` writes its body four
times, and `for i in loop(0, n)` writes it once, as a loop.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from engine.kernels.cpu.compiler.values import Operand, Value, Variable, builder, target


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.code):
        yield


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().code, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    index = Variable(start)
    with repeat_while(lambda: index < stop):
        yield index.get()
        index += step


class Span(NamedTuple):
    """Adjacent elements that go into one vector. Its lanes past `size` are padding."""

    start: Operand
    size: int
    lanes: int


def spans(length: int, lanes: int | None = None) -> Iterator[Span]:
    """Loop over so many elements, a vector at a time. The last vector may be partly filled."""
    lanes = lanes or target().lanes
    whole, rest = length - length % lanes, length % lanes
    if whole:
        for start in loop(0, whole, lanes):
            yield Span(start, lanes, lanes)
    if rest:
        yield Span(whole, rest, lanes)
