"""How far each constrained sequence has got in its grammar, and its mask for the next token.

"Grammar" here stands for any constraint: also a catalogue, or a list of bad words. A step's masks
are worked out in one batch, on a thread, while the device runs that step's forward pass. If one
mask is slow, another thread takes over the rest, so it holds up only its own request. That
request then moves to a lane of slow ones, until its masks are quick again.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from threading import Event
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from engine.constraints.lanes import Lane
from engine.constraints.matchers import Compiler, Matcher, TrieMatcher
from engine.masks import Masks, allows
from engine.messages import Generate

_log = logging.getLogger("rayloom")

# Once its forward pass is over, a step waits this long for its masks. Most take far less.
_GRACE_S = 0.002
# A batch that finishes no mask for this long gets another thread.
_STALL_S = 0.001
# A mask that takes longer than this is slow.
_SLOW_MASK_S = 0.02
# A sequence fails if its next mask takes more CPU time than this, or a search if all its masks do.
_MOST_MASK_S = 2.0


class _TooSlow(Exception):
    pass


class _Owner:
    """One client request, for all its sequences."""

    is_slow = False


class _Progress(NamedTuple):
    """The matchers and the mask of each beam. A plain sequence counts as one beam."""

    matchers: list[list[Matcher]]
    masks: list[Masks]


_NOT_COMPILED = _Progress([], [])
_FAILED = _Progress([], [])


@dataclass(slots=True, eq=False, kw_only=True)
class GrammarState:
    sequence_id: int
    owner: _Owner
    # Set when its sequence has ended, so that no more time is spent on it.
    abandoned: bool = False
    # False while a thread is working out the next masks.
    ready: bool = False
    current: _Progress = _NOT_COMPILED
    # Where it began. A request's samples share this, and a restart returns to it, so its matchers
    # are never advanced in place.
    initial: _Progress = _NOT_COMPILED
    # Counts restarts, so that a result from before one can be ignored.
    attempt: int = 0
    # Whether the first beam's mask has any bit set.
    allows_a_token: bool = True

    @property
    def masks(self) -> list[Masks]:
        assert self.ready
        return self.current.masks

    @property
    def failed(self) -> bool:
        return self.current is _FAILED

    def ends_with(self, tokens: Sequence[int]) -> bool:
        """Whether these allowed tokens leave nothing to write, not even an ending."""
        first = self.current.matchers[0][0]
        return isinstance(first, TrieMatcher) and first.ends_with(tokens)

    def restart(self) -> None:
        self.current, self.ready = self.initial, True
        self.attempt += 1


class Move(NamedTuple):
    state: GrammarState
    # For each new beam: the old beam that it continues, and the token that it adds.
    parents: Sequence[int]
    tokens: Sequence[int]
    # A sequence's accepted draft tokens, which come before its token and need no masks.
    accepted: Sequence[int] = ()


@dataclass(slots=True, kw_only=True)
class _Lookahead:
    """The masks that follow each of a sequence's draft tokens, for as long as those are allowed."""

    state: GrammarState
    draft: Sequence[int]
    masks: list[Masks] = field(default_factory=list)
    # Set by its thread when it has them all, or by the engine when it waits no longer.
    is_over: bool = False


# A move, with the attempt and the progress that it starts from.
_Job = tuple[Move, int, _Progress]
# A state, the attempt that the result is of, its new progress, and whether that allows a token.
_Result = tuple[GrammarState, int, _Progress, bool]


class Grammars:
    """Compiles grammars and advances `GrammarState`s. Only the engine's thread calls it."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._compiler = Compiler(token_bytes)
        self._results: deque[_Result] = deque()
        self._thread_finished = Event()
        self._compiling = Lane(4, self._compile, self._thread_finished.set)
        self._quick_masks = Lane(8, self._do_if_quick, self._thread_finished.set)
        self._slow_masks = Lane(2, self._do_slow, self._thread_finished.set)
        self._owners: WeakValueDictionary[int, _Owner] = WeakValueDictionary()
        # How many results have not been collected.
        self.outstanding = 0

    def begin(self, request: Generate) -> dict[int, GrammarState]:
        """A state for each sequence id. Each comes back from `collect` with its first mask."""
        owner = self._owners.setdefault(request.owner, _Owner())
        ids = (request.first_id + sample for sample in request.samples())
        states = [GrammarState(sequence_id=one, owner=owner) for one in ids]
        self.outstanding += len(states)
        self._compiling.add([(owner, (request, states))])
        return {state.sequence_id: state for state in states}

    def advance(self, moves: list[Move]) -> None:
        """Start on the masks that follow these moves."""
        jobs = []
        for move in moves:
            state = move.state
            assert state.ready
            state.ready = False
            jobs.append((state.owner, (move, state.attempt, state.current)))
        self.outstanding += len(moves)
        self._quick_masks.add(jobs)

    def collect(self, idle: bool) -> list[GrammarState]:
        """The states that have got their masks. An idle engine waits a moment for one."""
        if idle and not self._results:
            self._pause(_GRACE_S)
        collected = []
        for _ in range(len(self._results)):
            state, attempt, progress, allows_a_token = self._results.popleft()
            self.outstanding -= 1
            if attempt == state.attempt:
                if state.initial is _NOT_COMPILED:
                    state.initial = progress
                state.current, state.allows_a_token = progress, allows_a_token
                state.ready = True
                collected.append(state)
        return collected

    def wait_for(
        self, states: list[GrammarState], forward_is_over: Callable[[], bool]
    ) -> list[GrammarState]:
        """As `collect`, once these states are ready or it is too late for them."""
        collected: list[GrammarState] = []

        def all_are_ready() -> bool:
            collected.extend(self.collect(idle=False))
            return all(state.ready for state in states)

        self._wait_until(all_are_ready, forward_is_over)
        return collected

    def look_ahead(
        self, paths: list[tuple[GrammarState, list[int]]], forward_is_over: Callable[[], bool]
    ) -> list[list[Masks]]:
        """For each state that is ready, the masks after its draft. Late ones are left out."""
        jobs = [
            _Lookahead(state=state, draft=draft, is_over=state.owner.is_slow)
            for state, draft in paths
        ]
        # An owner's jobs start in order, so no later move changes a matcher that these still read.
        self._quick_masks.add([(job.state.owner, job) for job in jobs if not job.is_over])
        self._wait_until(lambda: all(job.is_over for job in jobs), forward_is_over)
        for job in jobs:
            job.is_over = True
        return [job.masks.copy() for job in jobs]

    def _wait_until(self, is_done: Callable[[], bool], forward_is_over: Callable[[], bool]) -> None:
        deadline = np.inf
        while not is_done() and time.monotonic() < deadline:
            if deadline == np.inf and forward_is_over():
                deadline = time.monotonic() + _GRACE_S
            self._pause(_STALL_S)

    def _pause(self, seconds: float) -> None:
        self._thread_finished.wait(seconds)
        self._thread_finished.clear()
        if not self._results:
            self._quick_masks.add_thread()

    def _compile(self, job: tuple[Generate, list[GrammarState]]) -> None:
        """Compile a request's constraints, and catch up with any output that it has."""
        request, states = job
        found = [_FAILED] * len(states)
        try:
            if not all(state.abandoned for state in states):
                matchers = self._compiler.matchers(request.sampling)
                start = _Progress([matchers], [_joint_mask(matchers)])
                outputs = request.samples().values()
                found = [_after(start, output) if output else start for output in outputs]
        except Exception as error:
            _log_failure(error)
        for state, progress in zip(states, found, strict=True):
            self._post(state, 0, progress)

    def _do_if_quick(self, job: _Job | _Lookahead) -> None:
        if isinstance(job, _Lookahead):
            _look_ahead(job)
        elif (owner := job[0].state.owner).is_slow:
            self._slow_masks.add([(owner, job)])
        else:
            self._do(job, deadline=None)

    def _do_slow(self, job: _Job) -> None:
        self._do(job, deadline=time.thread_time() + _MOST_MASK_S)

    def _do(self, job: _Job, deadline: float | None) -> None:
        """The thread's CPU clock is dear to read, so a quick single mask has no `deadline`."""
        (state, parents, tokens, accepted), attempt, before = job
        began, progress = time.perf_counter(), _FAILED
        if deadline is None and len(parents) > 1:
            deadline = time.thread_time() + _MOST_MASK_S
        try:
            if not state.abandoned:
                may_reuse = before is not state.initial
                if accepted:
                    before, may_reuse = _past(before, accepted, may_reuse), True
                progress = _advanced(before, parents, tokens, may_reuse, deadline)
        except Exception as error:
            _log_failure(error)
        state.owner.is_slow = time.perf_counter() - began > _SLOW_MASK_S * len(parents)
        self._post(state, attempt, progress)

    def _post(self, state: GrammarState, attempt: int, progress: _Progress) -> None:
        # Here, while the mask is still in this core's cache.
        allows_a_token = progress is not _FAILED and bool(np.count_nonzero(progress.masks[0]))
        self._results.append((state, attempt, progress, allows_a_token))


def _advanced(
    before: _Progress,
    parents: Sequence[int],
    tokens: Sequence[int],
    may_reuse: bool,
    deadline: float | None,
) -> _Progress:
    if deadline is None and may_reuse and len(parents) == len(before.matchers) == 1:
        # Every plain sequence's case, which is worth a path that makes no new objects.
        [matchers] = before.matchers
        for matcher in matchers:
            matcher.consume(tokens[0])
        before.masks[0] = _joint_mask(matchers)
        return before
    beams, masks = [], []
    # A parent's last child takes over its matchers, since a copy grows with the text.
    heirs = {parent: child for child, parent in enumerate(parents)} if may_reuse else {}
    for child, parent in enumerate(parents):
        matchers = before.matchers[parent]
        if heirs.get(parent) != child:
            matchers = [matcher.fork() for matcher in matchers]
        for matcher in matchers:
            matcher.consume(tokens[child])
        beams.append(matchers)
        masks.append(_joint_mask(matchers))
        if deadline is not None and time.thread_time() > deadline:
            raise _TooSlow
    return _Progress(beams, masks)


def _past(start: _Progress, tokens: Sequence[int], may_reuse: bool) -> _Progress:
    """Its mask is still the one from before these tokens."""
    matchers = [matcher if may_reuse else matcher.fork() for matcher in start.matchers[0]]
    for matcher in matchers:
        for token in tokens:
            matcher.consume(token)
    return _Progress([matchers], start.masks.copy())


def _after(start: _Progress, tokens: Sequence[int]) -> _Progress:
    [matchers] = _past(start, tokens, may_reuse=False).matchers
    return _Progress([matchers], [_joint_mask(matchers)])


def _look_ahead(job: _Lookahead) -> None:
    progress = job.state.current
    try:
        for token in job.draft:
            if job.is_over or not allows(progress.masks[0], token):
                break
            progress = _advanced(progress, (0,), (token,), bool(job.masks), deadline=None)
            if not progress.masks[0].any():
                break
            # A copy, since a matcher fills one mask again and again.
            job.masks.append(progress.masks[0].copy())
    except Exception as error:
        _log_failure(error)
    job.is_over = True


def _joint_mask(matchers: list[Matcher]) -> Masks:
    if len(matchers) == 1:
        return matchers[0].mask()
    return reduce(np.bitwise_and, (matcher.mask() for matcher in matchers))


def _log_failure(error: Exception) -> None:
    # Not its message, which may quote the client's grammar.
    _log.error("A constraint failed with %s", type(error).__name__)
