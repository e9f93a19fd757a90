"""Which inputs go into the next step. Requests take turns, so a large one holds up no other."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from engine.messages import Embed, TokenIds


class Input(NamedTuple):
    request: Embed
    # Its place in the client's request.
    place: int
    token_ids: TokenIds
    queued_at: float


class _Waiting:
    """A request's inputs go longest first, so that a step has inputs of similar lengths."""

    def __init__(self, request: Embed) -> None:
        self.request = request
        self.left: list[int] = np.argsort(request.lengths, kind="stable").tolist()
        self._ends = request.lengths.cumsum()
        self._queued_at = time.monotonic()

    @property
    def next_length(self) -> int:
        return int(self.request.lengths[self.left[-1]])

    def take(self) -> Input:
        length, number = self.next_length, self.left.pop()
        token_ids = self.request.token_ids[self._ends[number] - length : self._ends[number]]
        return Input(self.request, int(self.request.indices[number]), token_ids, self._queued_at)


class InputQueue:
    def __init__(self) -> None:
        # For each priority, its requests by id, in the order of their turns.
        self._lines: dict[int, OrderedDict[int, _Waiting]] = {}
        self._priority_of: dict[int, int] = {}
        self.num_inputs = self.num_tokens = 0

    @property
    def num_requests(self) -> int:
        return len(self._priority_of)

    def requests(self) -> Iterator[Embed]:
        return (one.request for line in self._lines.values() for one in line.values())

    def add(self, request: Embed) -> None:
        self._lines.setdefault(request.priority, OrderedDict())[request.id] = _Waiting(request)
        self._priority_of[request.id] = request.priority
        self.num_inputs += len(request.lengths)
        self.num_tokens += len(request.token_ids)

    def remove(self, request_ids: Iterable[int]) -> None:
        for request_id in self._priority_of.keys() & request_ids:
            priority = self._priority_of.pop(request_id)
            waiting = self._lines[priority].pop(request_id)
            self.num_inputs -= len(waiting.left)
            self.num_tokens -= int(waiting.request.lengths[waiting.left].sum())
            if not self._lines[priority]:
                del self._lines[priority]

    def take_step(self, max_inputs: int, max_tokens: int) -> list[Input]:
        """An input is never cut, so one that is over `max_tokens` gets a step to itself."""
        step: list[Input] = []
        room = max_tokens
        while self._lines and len(step) < max_inputs:
            line = self._lines[min(self._lines)]
            request_id, waiting = next(iter(line.items()))
            if step and waiting.next_length > room:
                break
            step.append(taken := waiting.take())
            room -= len(taken.token_ids)
            self.num_inputs -= 1
            self.num_tokens -= len(taken.token_ids)
            line.move_to_end(request_id)
            if not waiting.left:
                self.remove([request_id])
        return step
