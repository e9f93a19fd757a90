"""Works out masks on threads of its own, so that a slow one holds up only its own sequence."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.constraints.matchers import Compiler, Matcher
from engine.messages import Generate, SamplingParams

_log = logging.getLogger("rayloom")

# A step waits this long for the masks that the last one asked for. Most take far less.
_GRACE_S = 0.002

# [beams, vocabulary / 8]: a bit for each token that may come next, lowest first.
Masks = NDArray[np.uint8]


class _Place(NamedTuple):
    # For each beam. A plain sequence is one beam.
    matchers: list[list[Matcher]]
    masks: Masks


@dataclass(slots=True, eq=False)
class Guide:
    sequence_id: int
    sampling: SamplingParams
    # Shared by a request's samples and kept for a restart, so its matchers never move.
    origin: _Place | None = None
    # None while a thread works on it.
    place: _Place | None = None
    # Tells a result from before a restart.
    attempt: int = 0

    @property
    def masks(self) -> Masks:
        assert self.place is not None
        return self.place.masks

    def restart(self) -> None:
        self.place = self.origin
        self.attempt += 1


class Guides:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._compiler = Compiler(token_bytes)
        self._vocabulary = len(token_bytes)
        self._compiling, self._stepping = ThreadPoolExecutor(2), ThreadPoolExecutor(4)
        self._results: SimpleQueue[list[tuple[Guide, int, _Place]]] = SimpleQueue()
        self.outstanding = 0
        self._expected = 0

    def begin(self, request: Generate) -> dict[int, Guide]:
        """By sequence id. Each comes back from `collect` once it has its first mask."""
        constraint, delivered = request.sampling.constraint, request.samples()
        assert constraint is not None
        guides = [Guide(request.first_id + sample, request.sampling) for sample in delivered]

        def work() -> Iterator[_Place]:
            origin = self._place([self._compiler.matchers(constraint)], request.sampling)
            for output in delivered.values():
                beams = [_after(origin.matchers[0], output, fork=True)] if output else None
                yield self._place(beams, request.sampling) if beams else origin

        self._submit(self._compiling, guides, work)
        return {guide.sequence_id: guide for guide in guides}

    def advance(self, guide: Guide, parents: list[int], tokens: list[int]) -> None:
        place, guide.place = guide.place, None
        assert place is not None
        # A parent's last child takes over its matchers, since a copy grows with the text.
        heirs = {} if place is guide.origin else {parent: at for at, parent in enumerate(parents)}

        def work() -> Iterator[_Place]:
            beams = [
                _after(place.matchers[parent], [token], fork=heirs.get(parent) != at)
                for at, (parent, token) in enumerate(zip(parents, tokens, strict=True))
            ]
            yield self._place(beams, guide.sampling)

        self._submit(self._stepping, [guide], work)

    def collect(self, idle: bool) -> Iterator[Guide]:
        """The guides that have got their masks. An `idle` engine waits a moment for any."""
        deadline = time.monotonic() + _GRACE_S
        expected, self._expected = max(self._expected, idle), 0
        while self.outstanding:
            try:
                results = self._results.get(expected > 0, max(deadline - time.monotonic(), 0))
            except Empty:
                return
            self.outstanding -= 1
            expected -= 1
            for guide, attempt, place in results:
                if attempt == guide.attempt:
                    guide.origin, guide.place = guide.origin or place, place
                    yield guide

    def _submit(
        self, threads: ThreadPoolExecutor, guides: list[Guide], work: Callable[[], Iterator[_Place]]
    ) -> None:
        attempts = [guide.attempt for guide in guides]

        def run() -> None:
            try:
                places = list(work())
            except Exception as error:  # its message may quote the client's grammar
                _log.error("A constraint failed with %s", type(error).__name__)
                places = [_Place([], np.zeros((1, 0), np.uint8))] * len(guides)
            self._results.put(list(zip(guides, attempts, places, strict=True)))

        self.outstanding += 1
        self._expected += 1
        threads.submit(run)

    def _place(self, beams: list[list[Matcher]], sampling: SamplingParams) -> _Place:
        listed = sampling.allowed_token_ids
        possible = np.full(self._vocabulary, listed is None)
        if listed is not None:
            possible[listed] = True
        masks = []
        for matchers in beams:
            allowed = possible.copy()
            for matcher in matchers:
                matcher.narrow(allowed)
            masks.append(np.packbits(allowed, bitorder="little"))
        return _Place(beams, np.stack(masks))


def _after(matchers: list[Matcher], tokens: Sequence[int], fork: bool) -> list[Matcher]:
    moved = [matcher.fork() for matcher in matchers] if fork else matchers
    for matcher in moved:
        for token in tokens:
            matcher.consume(token)
    return moved
