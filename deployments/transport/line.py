"""Where requests wait until some engine can start them soon, and what "soon" means.

An engine gets what its slots and its next two steps have room for, and what it gets through in a
moment on top. That keeps it busy while the news of a finish travels here and back. The rest stays
where an engine that joins, or that is quicker, can take it.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

from deployments.transport.routing import Backlog
from engine.config import SchedulingPolicy
from engine.scheduling.queue import MOST_PASSES

# An engine's rate is averaged over about the second figure, as sequences often end in waves.
_MOMENT_S, _RATE_WINDOW_S = 0.25, 2.0


class Claim(NamedTuple):
    """What a request takes of an engine."""

    sequences: int
    # It takes these until its first output.
    prompt_tokens: int
    beams: int = 0


class Commitments(Backlog):
    """What one ingress replica has given one engine, in one of the units of a `Claim`."""

    _done, _done_at = 0.0, 0.0

    def resize(self, before: int, after: int) -> None:
        super().resize(before, after)
        if after < before:
            self._done, self._done_at = self._recently_done + before - after, time.monotonic()

    def has_room(self, size: int, limit: int, of_others: int, num_ingresses: int) -> bool:
        """Each ingress replica has its part, or one with a long line would keep every place."""
        allowed = max(limit - of_others, limit / num_ingresses)
        ahead = self.ahead_of(size)
        return (
            ahead <= allowed or ahead <= allowed + self._recently_done * _MOMENT_S / _RATE_WINDOW_S
        )

    @property
    def _recently_done(self) -> float:
        return self._done * math.exp((self._done_at - time.monotonic()) / _RATE_WINDOW_S)


class Waiter(Protocol):
    arrived_at: float
    priority: int

    @property
    def claim(self) -> Claim: ...


_Waiter = TypeVar("_Waiter", bound=Waiter)


class Line(Generic[_Waiter]):
    """Its order is that of an engine's queue: by priority, and then by arrival.

    There may be room for a small request where there is none for a large one, since an engine
    shares itself between them. So requests of about one size have a lane, and may pass the others.
    """

    def __init__(self, policy: SchedulingPolicy) -> None:
        self._policy = policy
        self._lanes: dict[tuple[int, ...], OrderedDict[_Waiter, None]] = {}
        self._places: dict[_Waiter, tuple[tuple[int, ...], int]] = {}
        self._passes = 0
        self.backlog = Backlog()

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[_Waiter]:
        return iter(self._places)

    def add(self, request: _Waiter) -> None:
        claim = request.claim
        sizes = (size.bit_length() // 2 for size in claim) if self._policy != "fcfs" else ()
        key = request.priority, *sizes
        self._lanes.setdefault(key, OrderedDict())[request] = None
        self._places[request] = key, claim.sequences
        self.backlog.resize(0, claim.sequences)

    def discard(self, request: _Waiter) -> None:
        if request in self._places:
            key, sequences = self._places.pop(request)
            del self._lanes[key][request]
            if not self._lanes[key]:
                del self._lanes[key]
            self.backlog.resize(sequences, 0)

    def take(self, has_room: Callable[[_Waiter], bool]) -> _Waiter | None:
        """Removes the first for which there is room."""
        heads = sorted((next(iter(lane)) for lane in self._lanes.values()), key=_arrival)
        # Any client may set a priority, so under `fair` it cannot keep the others waiting for ever.
        in_order = heads if self._passes >= MOST_PASSES else sorted(heads, key=_priority)
        if (request := next(filter(has_room, in_order), None)) is not None:
            if request is heads[0]:
                self._passes = 0
            elif self._policy == "fair" and request.priority < heads[0].priority:
                self._passes += 1
            self.discard(request)
        return request


def _arrival(request: Waiter) -> float:
    return request.arrived_at


def _priority(request: Waiter) -> int:
    return request.priority
