from dataclasses import dataclass
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.transport.line import Claim, Commitments, Line
from engine.messages import Team
from engine.scheduling.queue import MOST_PASSES

_clock = count()


@dataclass(eq=False)
class Request:
    priority: int = 0
    claim: Claim = Claim(1, 10)  # noqa: RUF009 - it is a tuple
    team: Team | None = None

    def __post_init__(self):
        self.arrived_at = next(_clock)


def line_of(policy, requests):
    line = Line(policy)
    for request in requests:
        line.add(request)
    return line


@pytest.mark.parametrize("policy", ["fair", "priority"])
@given(st.lists(st.tuples(st.integers(-1, 1), st.integers(1, 99), st.integers(0, 9999))))
def test_equals_leave_in_order_of_arrival_and_only_priority_lets_one_be_passed_for_ever(
    policy, rows
):
    waiting = [Request(priority, Claim(*sizes)) for priority, *sizes in rows]
    line, passes = line_of(policy, waiting), 0
    while request := line.take(lambda _: True):
        assert request is next(one for one in waiting if one.priority == request.priority)
        passes = 0 if request is waiting[0] else passes + 1
        waiting.remove(request)
        if policy == "fair":
            assert passes <= MOST_PASSES
        else:
            assert all(request.priority <= one.priority for one in waiting)
    assert (waiting, len(line), line.backlog) == ([], 0, {})


@pytest.mark.parametrize("large", [Claim(500, 10), Claim(1, 9000), Claim(1, 0, 128)])
@pytest.mark.parametrize("policy", ["fair", "fcfs"])
def test_a_small_request_passes_one_that_an_engine_has_no_room_for_except_under_fcfs(policy, large):
    line = line_of(policy, [Request(claim=large), small := Request()])
    assert line.take(lambda one: one is small) is (small if policy == "fair" else None)


def test_an_engine_gets_one_more_than_it_holds_and_more_while_it_ends_many(monkeypatch):
    def fill():
        while given.has_room(1, 8, of_others=0, num_ingresses=1):
            given.resize(0, 1)
        return given.sequences

    given = Commitments()
    monkeypatch.setattr("time.monotonic", lambda: 100)
    assert fill() == 9
    for _ in range(40):
        given.resize(1, 0)
        fill()
    assert given.sequences == 9 + 40 * 0.25 / 2
    for _ in range(6):
        given.resize(1, 0)
    monkeypatch.setattr("time.monotonic", lambda: 110)
    assert fill() == 9
