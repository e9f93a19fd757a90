"""How far each constrained sequence has got in its grammar, and its mask for the next token.

"Grammar" here stands for any constraint: also a catalogue, or a list of bad words. Masks are worked
out on threads of their own, so that a slow one holds up only its own sequence.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from engine.constraints.matchers import Compiler, Matcher
from engine.messages import Generate, SamplingParams
from engine.step.plan import Masks

_log = logging.getLogger("rayloom")

# A step waits this long for the masks that the last one asked for. Most take far less.
_GRACE_S = 0.002


class _Progress(NamedTuple):
    """The matchers and the mask of each beam. A plain sequence counts as one beam."""

    matchers: list[list[Matcher]]
    masks: Masks


_NOT_COMPILED = _Progress([], np.zeros((0, 0), np.uint8))
_FAILED = _Progress([], np.zeros((0, 0), np.uint8))


@dataclass(slots=True, eq=False, kw_only=True)
class GrammarState:
    sequence_id: int
    sampling: SamplingParams
    # False while a thread is working out the next masks.
    ready: bool = False
    current: _Progress = _NOT_COMPILED
    # Where it began. A request's samples share this, and a restart returns to it, so its matchers
    # are never advanced in place.
    initial: _Progress = _NOT_COMPILED
    # Counts restarts, so that a result from before one can be ignored.
    attempt: int = 0

    @property
    def masks(self) -> Masks:
        assert self.ready
        return self.current.masks

    @property
    def failed(self) -> bool:
        return self.current is _FAILED

    def restart(self) -> None:
        self.current, self.ready = self.initial, True
        self.attempt += 1


class Grammars:
    """Compiles grammars and advances `GrammarState`s. Only the engine's thread calls it."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._compiler = Compiler(token_bytes)
        self._vocabulary = len(token_bytes)
        self._compiling, self._stepping = ThreadPoolExecutor(2), ThreadPoolExecutor(4)
        self._results: SimpleQueue[list[tuple[GrammarState, int, _Progress]]] = SimpleQueue()
        # Jobs whose results have not been collected: in all, and since the last `collect`.
        self.outstanding = 0
        self._recent = 0

    def begin(self, request: Generate) -> dict[int, GrammarState]:
        """A state for each sequence id. Each comes back from `collect` with its first mask."""
        sampling, outputs = request.sampling, request.samples()
        constraint = sampling.constraint
        assert constraint is not None
        states = [
            GrammarState(sequence_id=request.first_id + sample, sampling=sampling)
            for sample in outputs
        ]

        def work() -> Iterator[_Progress]:
            start = self._with_masks([self._compiler.matchers(constraint)], sampling)
            for output in outputs.values():
                beams = [_after(start.matchers[0], output, fork=True)] if output else None
                yield self._with_masks(beams, sampling) if beams else start

        self._submit(self._compiling, states, work)
        return {state.sequence_id: state for state in states}

    def advance(self, state: GrammarState, parents: list[int], tokens: list[int]) -> None:
        """Start on the masks of new beams, each of which is an old beam plus one token."""
        assert state.ready
        before, state.ready = state.current, False
        # A parent's last child takes over its matchers, since a copy grows with the text.
        last_child = {parent: child for child, parent in enumerate(parents)}
        heirs = {} if before is state.initial else last_child

        def work() -> Iterator[_Progress]:
            beams = [
                _after(before.matchers[parent], [token], fork=heirs.get(parent) != child)
                for child, (parent, token) in enumerate(zip(parents, tokens, strict=True))
            ]
            yield self._with_masks(beams, state.sampling)

        self._submit(self._stepping, [state], work)

    def collect(self, idle: bool) -> Iterator[GrammarState]:
        """The states that have got their masks.

        It waits a moment for the jobs begun since the last call, or for any if the engine is idle.
        """
        deadline = time.monotonic() + _GRACE_S
        awaited, self._recent = max(self._recent, idle), 0
        while self.outstanding:
            try:
                results = self._results.get(awaited > 0, max(deadline - time.monotonic(), 0))
            except Empty:
                return
            self.outstanding -= 1
            awaited -= 1
            for state, attempt, progress in results:
                if attempt == state.attempt:
                    if state.initial is _NOT_COMPILED:
                        state.initial = progress
                    state.current, state.ready = progress, True
                    yield state

    def _submit(
        self,
        threads: ThreadPoolExecutor,
        states: list[GrammarState],
        work: Callable[[], Iterator[_Progress]],
    ) -> None:
        attempts = [state.attempt for state in states]

        def run() -> None:
            try:
                results = list(work())
            except Exception as error:  # its message may quote the client's grammar
                _log.error("A constraint failed with %s", type(error).__name__)
                results = [_FAILED] * len(states)
            self._results.put(list(zip(states, attempts, results, strict=True)))

        self.outstanding += 1
        self._recent += 1
        threads.submit(run)

    def _with_masks(self, beams: list[list[Matcher]], sampling: SamplingParams) -> _Progress:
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
        return _Progress(beams, np.stack(masks))


def _after(matchers: list[Matcher], tokens: Sequence[int], fork: bool) -> list[Matcher]:
    moved = [matcher.fork() for matcher in matchers] if fork else matchers
    for matcher in moved:
        for token in tokens:
            matcher.consume(token)
    return moved
