"""The scheduler against a stand-in device whose cache holds token ids in place of KV."""

from collections import Counter, defaultdict, deque

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.messages import Finish
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.slots import Limits
from tests.engine.driving import request

STOP = 0
MAX_LENGTH = 32


def next_token(context, sequence_id):
    return hash((tuple(context), sequence_id % 3)) % 9


class Device:
    """Each cache cell holds its whole prefix, so any wrong sharing or copying shows."""

    def __init__(self, limits):
        self.limits = limits
        self.table = np.zeros((limits.max_sequences, limits.blocks_per_sequence), int)
        self.cache = defaultdict(lambda: [None] * limits.block_size)
        self.last_token, self.tenant = {}, {}

    def cell(self, slot, position):
        column, offset = divmod(position, self.limits.block_size)
        return self.cache[self.table[slot, column]], offset

    def context(self, slot, position):
        prefixes = [block[at] for block, at in (self.cell(slot, p) for p in range(position + 1))]
        assert all(prefix == prefixes[-1][: p + 1] for p, prefix in enumerate(prefixes))
        return prefixes[-1]

    def run(self, plan):
        assert 0 < len(plan.slots) <= self.limits.max_step_tokens
        self.table.ravel()[plan.table_cells] = plan.table_blocks
        for source, target in zip(plan.copy_sources, plan.copy_targets, strict=True):
            self.cache[target] = self.cache[source].copy()
        self.tenant |= {sequence.slot: sequence.id for sequence in plan.starting}
        tokens = [self.last_token[slot] for slot in plan.slots[: plan.num_decodes]]
        tokens += plan.chunk_token_ids.tolist()
        for slot, position, token in zip(plan.slots, plan.positions, tokens, strict=True):
            block, offset = self.cell(slot, position)
            block[offset] = (*(self.context(slot, position - 1) if position else ()), token)
        for row, slot in zip(plan.sample_rows, plan.sample_slots, strict=True):
            context = self.context(plan.slots[row], plan.positions[row])
            self.last_token[slot] = next_token(context, self.tenant[slot])
        return np.array([self.last_token[slot] for slot in plan.sample_slots], np.int32)


def audit(scheduler):
    running, pool = scheduler.running, scheduler.pool
    held = Counter(block for slot in running.sequences for block in running.blocks_of(slot))
    assert pool.references.tolist() == [held[block] for block in range(pool.capacity + 1)]
    assert pool.available == pool.capacity - len(held)
    assert len(scheduler.sequences) == len(running.sequences) + len(scheduler.waiting)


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
            in_flight.append((plan, device.run(plan)))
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
        scheduler.commit(plan, device.run(plan))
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
