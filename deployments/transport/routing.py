"""Which actor gets a request: the one that has seen its prefix, unless that one is overloaded."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.messages import TokenIds

MARKS_REMEMBERED = 2**16
_MARK_TOKENS = 16
# An actor is overloaded beyond this multiple of the lightest load, plus this many sequences.
_TOLERATED_RATIO, _TOLERATED_EXTRA = 1.25, 4


@dataclass(frozen=True, slots=True)
class Remember:
    """Tells an engine the marks of a prompt that it was given, for other ingress replicas."""

    marks: list[int]


def prefix_marks(prompt: TokenIds) -> list[int]:
    """A hash of each prefix whose length is a multiple of 16. A collision only misroutes."""
    weights = _weights(1 << len(prompt).bit_length())[: len(prompt)]
    sums = ((prompt.astype(np.uint64) + 1) * weights).cumsum()
    return sums[_MARK_TOKENS - 1 :: _MARK_TOKENS].tolist()


def worth_remembering(marks: list[int]) -> list[int]:
    """Powers of two find a shared document. The last marks find a conversation's next turn.

    Two of those, because a chat template may write the end of a turn anew once it is past.
    """
    return [marks[2**power - 1] for power in range(len(marks).bit_length())] + marks[-2:]


@cache
def _weights(length: int) -> NDArray[np.uint64]:
    # Every ingress replica draws the same stream, and a longer one starts with the shorter.
    return np.random.PCG64(0).random_raw(length) | np.uint64(1)


class KnownPrefixes:
    def __init__(self) -> None:
        self._marks: OrderedDict[int, None] = OrderedDict()

    def add(self, marks: Iterable[int]) -> None:
        for mark in marks:
            self._marks[mark] = None
            self._marks.move_to_end(mark)
        while len(self._marks) > MARKS_REMEMBERED:
            self._marks.popitem(last=False)

    def longest(self, marks: Sequence[int]) -> int:
        known = self._marks
        return next((count for count in range(len(marks), 0, -1) if marks[count - 1] in known), 0)


class Candidate(Protocol):
    prefixes: KnownPrefixes

    @property
    def load(self) -> int: ...


_Candidate = TypeVar("_Candidate", bound=Candidate)


def choose(candidates: Sequence[_Candidate], marks: Sequence[int]) -> _Candidate:
    """Ties go to the lighter load, and then to the earlier candidate."""
    limit = min(one.load for one in candidates) * _TOLERATED_RATIO + _TOLERATED_EXTRA
    tolerable = (one for one in candidates if one.load <= limit)
    return min(tolerable, key=lambda one: (-one.prefixes.longest(marks), one.load))
