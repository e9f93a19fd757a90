from collections import defaultdict, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from engine.messages import Finish
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.slots import Limits
from tests.engine.driving import request
from tests.engine.scheduling.device import Device, audit, next_token

STOP = 0
MAX_LENGTH = 32


def expected_output(message, sequence_id):
    output = []
    while len(output) < message.sampling.max_tokens and STOP not in output:
        output.append(next_token(message.prompt.tolist() + output, sequence_id))
    return output


arrivals = st.tuples(
    st.lists(st.integers(1, 2), min_size=1, max_size=16), st.integers(1, 16), st.integers(1, 5)
)


@settings(max_examples=500)
@given(
    events=st.lists(st.one_of(arrivals, st.integers(0, 20), st.none()), min_size=8, max_size=50),
    block_size=st.sampled_from([1, 2, 4, 8]),
    sequences=st.integers(1, 8),
    spare_tokens=st.integers(0, 20),
    spare_blocks=st.integers(0, 8),
    caching=st.booleans(),
    ahead=st.integers(0, 1),
)
def test_random_arrivals_and_aborts_get_right_tokens_and_leak_no_block(
    events, block_size, sequences, spare_tokens, spare_blocks, caching, ahead
):
    limits = Limits(MAX_LENGTH, sequences, sequences + spare_tokens, block_size)
    scheduler = Scheduler(limits, limits.blocks_per_sequence + spare_blocks, caching)
    device, in_flight = Device(limits), deque()
    expected, outputs, finishes = [], defaultdict(list), {}

    def record(batches):
        for batch in batches.values():
            rows = zip(batch.sequence_ids, batch.token_ids, batch.finishes, strict=True)
            for sequence_id, token, finish in rows:
                assert sequence_id not in finishes
                if finish != Finish.ABORTED:
                    outputs[sequence_id].append(token)
                if finish:
                    finishes[sequence_id] = finish

    def step():
        if plan := scheduler.schedule():
            in_flight.append((plan, *device.run(plan)))
        if len(in_flight) > (ahead if plan else 0):
            record(scheduler.commit(*in_flight.popleft()))
        audit(scheduler)

    for event in events:
        if isinstance(event, tuple):
            message = request(*event, first_id=len(expected), stop_token_ids=(STOP,))
            scheduler.add(message)
            expected += [expected_output(message, message.first_id + i) for i in range(message.n)]
        elif event is not None:
            record(scheduler.abort([event]))
        step()
    for _ in range(50 * len(expected)):
        if scheduler.sequences or in_flight:
            step()

    assert scheduler.pool.available == scheduler.pool.capacity
    assert len(finishes) == len(expected)
    for sequence_id, output in enumerate(expected):
        if finishes[sequence_id] == Finish.ABORTED:
            assert outputs[sequence_id] == output[: len(outputs[sequence_id])]
        else:
            assert outputs[sequence_id] == output
            assert finishes[sequence_id] == (Finish.STOP_TOKEN if STOP in output else Finish.LENGTH)


def test_forks_hold_the_prompt_once():
    limits = Limits(64, 8, 64, 4)
    scheduler, device = Scheduler(limits, 100, prefix_caching=False), Device(limits)
    scheduler.add(request([1] * 18, 9, n=8))
    used = []
    for _ in range(2):
        plan = scheduler.schedule()
        scheduler.commit(plan, *device.run(plan))
        used.append(100 - scheduler.pool.available)
    assert used == [5, 4 + 8]


def test_a_long_prompt_does_not_pause_running_sequences():
    limits = Limits(128, 4, 10, 4)
    scheduler = Scheduler(limits, 100, prefix_caching=False)
    scheduler.add(request([1], 50))
    scheduler.schedule()
    scheduler.add(request([2] * 20, 5, first_id=1))
    plans = [scheduler.schedule() for _ in range(3)]
    shapes = [(plan.num_decodes, plan.chunk_lengths.tolist()) for plan in plans]
    assert shapes == [(1, [9]), (1, [9]), (1, [2])]
