"""Masks that take long, or for ever, hold up only their own request."""

import threading
import time
from dataclasses import replace

import pytest

from engine.constraints import states
from engine.constraints.matchers import FixedMatcher
from engine.constraints.states import Grammars, Move
from engine.masks import mask_of
from engine.messages import Constraint
from harness.engine.driving import request

PLAIN, HEAVY = 0, 1


class Matcher(FixedMatcher):
    def __init__(self, work):
        super().__init__(mask_of([0], 2))
        self._work = work

    def consume(self, token):
        if token == HEAVY:
            self._work()


def grammars_that(work):
    grammars = Grammars([b"a", b"b"])
    grammars._compiler.matchers = lambda _: [Matcher(work)]
    return grammars


def until_ready(grammars, waiting):
    deadline = time.monotonic() + 20
    while not all(state.ready for state in waiting):
        assert time.monotonic() < deadline
        grammars.collect(idle=True)
    return waiting


def begin(grammars, first_id, n, prompts=1):
    message = request([0], 9, n, constraint=Constraint(), owner=first_id)
    parts = (replace(message, first_id=first_id + n * at) for at in range(prompts))
    return until_ready(grammars, [one for part in parts for one in grammars.begin(part).values()])


def advance(grammars, some, token):
    grammars.advance([Move(state, (0,), (token,)) for state in some])
    return some


@pytest.mark.parametrize(("n", "prompts"), [(64, 1), (1, 64)])
def test_a_request_whose_masks_hang_takes_one_thread(n, prompts):
    release, threads = threading.Event(), set()
    grammars = grammars_that(lambda: (threads.add(threading.get_ident()), release.wait(30)))
    heavy, plain = begin(grammars, 0, n, prompts), begin(grammars, 100, 1)
    try:
        for state in heavy:
            advance(grammars, [state], HEAVY)
            until_ready(grammars, advance(grammars, plain, PLAIN))
        assert len(threads) == 1
    finally:
        release.set()
    until_ready(grammars, heavy)


def test_any_number_of_slow_requests_leave_the_quick_threads_free():
    release, stage = threading.Event(), {"work": lambda: time.sleep(0.03)}
    grammars = grammars_that(lambda: stage["work"]())
    heavy = [state for owner in range(20) for state in begin(grammars, owner, 1)]
    until_ready(grammars, advance(grammars, heavy, HEAVY))
    stage["work"] = lambda: release.wait(30)
    try:
        advance(grammars, heavy, HEAVY)
        until_ready(grammars, advance(grammars, begin(grammars, 100, 1), PLAIN))
        assert not any(state.ready for state in heavy)
    finally:
        release.set()
    until_ready(grammars, heavy)


def test_a_sequence_whose_masks_stay_too_slow_fails(monkeypatch):
    def spin():
        end = time.thread_time() + 0.03
        while time.thread_time() < end:
            pass

    monkeypatch.setattr(states, "_MOST_MASK_S", 0.01)
    grammars = grammars_that(spin)
    [state] = some = begin(grammars, 0, 1)
    for _ in range(2):
        assert not state.failed
        until_ready(grammars, advance(grammars, some, HEAVY))
    assert state.failed
