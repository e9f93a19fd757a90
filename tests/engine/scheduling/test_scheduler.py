from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.messages import Finish, SearchParams
from engine.scheduling.sequence import Status
from harness.engine.driving import request
from tests.engine.scheduling.device import (
    STOP,
    Device,
    Transcript,
    arrivals,
    audit,
    cache_kinds,
    cramped_scheduler,
    expected_output,
    limits_of,
    scheduler_of,
)

MAX_LENGTH = 32


@settings(max_examples=700)
@given(
    events=st.lists(st.one_of(arrivals, st.integers(0, 20), st.none()), min_size=8, max_size=50),
    block_size=st.sampled_from([1, 2, 4, 8]),
    sequences=st.integers(1, 8),
    spare_tokens=st.integers(0, 20),
    spare_blocks=st.integers(0, 8),
    caching=st.booleans(),
    ahead=st.integers(0, 1),
    caches=cache_kinds,
)
def test_random_arrivals_and_aborts_get_right_tokens_and_leak_no_block(
    events, block_size, sequences, spare_tokens, spare_blocks, caching, ahead, caches
):
    windows, spare_states = caches
    limits = limits_of(MAX_LENGTH, sequences, sequences + spare_tokens, block_size, windows=windows)
    scheduler = cramped_scheduler(limits, spare_blocks, spare_states, caching)
    device, in_flight = Device(limits), deque()
    expected, transcript = [], Transcript()

    def step():
        if scheduled := scheduler.schedule():
            in_flight.append((scheduled, device.run(scheduled.plan)))
        if len(in_flight) > (ahead if scheduled else 0):
            transcript.record(scheduler.commit(*in_flight.popleft()))
        audit(scheduler)

    for event in events:
        if isinstance(event, tuple):
            message = request(*event, first_id=len(expected), stop_token_ids=(STOP,))
            scheduler.add(message)
            expected += [expected_output(message, i) for i in range(message.n)]
        elif event is not None:
            transcript.record(scheduler.abort([event]))
        step()
    for _ in range(50 * len(expected)):
        if scheduler.sequences or in_flight:
            step()

    assert scheduler.kv.num_free == scheduler.kv.capacity
    transcript.assert_equals(expected)


def test_forks_hold_the_prompt_once():
    limits = limits_of(64, 8, 64, 4)
    scheduler, device = scheduler_of(limits, 100, prefix_caching=False), Device(limits)
    scheduler.add(request([1] * 18, 9, n=8))
    used = []
    for _ in range(2):
        step = scheduler.schedule()
        scheduler.commit(step, device.run(step.plan))
        used.append(100 - scheduler.kv.num_free)
    assert used == [5, 4 + 8]


def test_a_long_prompt_does_not_pause_running_sequences():
    limits = limits_of(128, 4, 10, 4)
    scheduler = scheduler_of(limits, 100, prefix_caching=False)
    scheduler.add(request([1], 50))
    scheduler.schedule()
    scheduler.add(request([2] * 20, 5, first_id=1))
    plans = [scheduler.schedule().plan for _ in range(3)]
    shapes = [(plan.num_decodes, plan.chunk_lengths.tolist()) for plan in plans]
    assert shapes == [(1, [9]), (1, [9]), (1, [2])]


def statuses_over_time(scheduler):
    """For each sequence, the statuses that it has between steps."""
    device = Device(scheduler.limits)
    histories = {sequence: [sequence.status] for sequence in scheduler.sequences.values()}
    while step := scheduler.poll() or scheduler.schedule():
        scheduler.commit(step, device.run(step.plan))
        for sequence, history in histories.items():
            if sequence.status is not history[-1]:
                history.append(sequence.status)
    return list(histories.values())


def test_the_statuses_of_a_sequence_that_is_preempted():
    scheduler = scheduler_of(limits_of(32, 2, 4, 2), 12, prefix_caching=False)
    scheduler.add(request([1], 20))
    scheduler.add(request([2] * 6, 12, first_id=1))
    older, younger = statuses_over_time(scheduler)
    running = [Status.PREFILLING, Status.DECODING]
    assert older == [Status.WAITING, Status.DECODING, Status.FINISHED]
    assert younger == [Status.WAITING, *running, Status.PREEMPTED, *running, Status.FINISHED]


def test_the_statuses_of_a_search():
    scheduler = scheduler_of(limits_of(32, 2, 4, 2, max_beams=3), 40, prefix_caching=False)
    scheduler.add(request([1] * 6, 4, search=SearchParams(3)))
    assert statuses_over_time(scheduler) == [
        [Status.WAITING, Status.PREFILLING, Status.SEARCHING, Status.FINISHED]
    ]


@pytest.mark.parametrize(
    ("blocks", "job", "dropped"),
    [
        (4, {"prompt": [1] * 17, "max_tokens": 1, "n": 2}, [5, 6]),
        (4, {"prompt": [1] * 2, "max_tokens": 16}, [5]),
        (4, {"prompt": [1] * 2, "max_tokens": 16, "n": 3, "outputs": {2: [1]}}, [7]),
        (4, {"prompt": [1] * 24, "max_tokens": 1, "search": SearchParams(width=2)}, [5]),
        (99, {"prompt": [1] * 2, "max_tokens": MAX_LENGTH - 1}, [5]),
    ],
    ids=["its prompt", "its output", "resumed", "a search", "past the context"],
)
def test_a_request_that_can_never_fit_is_dropped_and_holds_up_no_other(blocks, job, dropped):
    scheduler = scheduler_of(limits_of(MAX_LENGTH, 4, 32, 4, max_beams=2), blocks, True)
    [batch] = scheduler.add(request(first_id=5, **job)).values()
    assert batch.sequence_ids.tolist() == dropped
    assert set(batch.finishes) == {Finish.ABORTED}

    assert scheduler.add(request([2] * 16, 1)) == {}
    assert len(scheduler.schedule().plan.slots) == 16
    audit(scheduler)
