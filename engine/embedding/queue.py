"""Which inputs go into the next step. Requests take turns, so a large one holds up no other."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from engine.config import SchedulingPolicy
from engine.messages import Embed, TokenIds
from engine.scheduling.line import Line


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
    def __init__(self, policy: SchedulingPolicy) -> None:
        self._line = Line[_Waiting](policy)
        self.num_inputs = self.num_tokens = 0

    @property
    def num_requests(self) -> int:
        return len(self._line)

    def requests(self) -> Iterator[Embed]:
        return (one.request for one in self._line)

    def add(self, request: Embed) -> None:
        self._line.add(request.id, _Waiting(request), request.priority)
        self.num_inputs += len(request.lengths)
        self.num_tokens += len(request.token_ids)

    def remove(self, request_ids: Iterable[int]) -> None:
        for request_id in filter(self._line.__contains__, request_ids):
            waiting = self._line.remove(request_id)
            self.num_inputs -= len(waiting.left)
            self.num_tokens -= int(waiting.request.lengths[waiting.left].sum())

    def take_step(self, max_inputs: int, max_tokens: int) -> list[Input]:
        """An input is never cut, so one that is over `max_tokens` gets a step to itself."""
        step: list[Input] = []
        room = max_tokens
        while self._line and len(step) < max_inputs:
            waiting = next(iter(self._line))
            if step and waiting.next_length > room:
                break
            step.append(taken := waiting.take())
            room -= len(taken.token_ids)
            self.num_inputs -= 1
            self.num_tokens -= len(taken.token_ids)
            self._line.note_served(waiting.request.id)
            if waiting.left:
                self._line.send_to_back(waiting.request.id, had_its_share=False)
            else:
                self._line.remove(waiting.request.id)
        return step
