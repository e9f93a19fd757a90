"""Pages that leave the device and come back, with copies that are slow and fetches that fail."""

import random
from collections import deque
from copy import copy
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.scheduling.fetches import Ask
from engine.scheduling.kv.pages import by_kind, is_state
from harness.engine.driving import request
from tests.engine.scheduling.device import (
    STOP,
    Device,
    Transcript,
    audit,
    cache_kinds,
    cramped_scheduler,
    expected_output,
    limits_of,
    scheduler_of,
)

MAX_LENGTH = 40
_rng = random.Random(0)
DOCUMENTS = [_rng.choices([1, 2], k=24) for _ in range(4)]
NEVER = 10**9


class Rig:
    """A scheduler and its device, in a cluster that keeps whatever leaves host memory."""

    def __init__(self, scheduler, ahead=0, lag=lambda: 0, has_store=False):
        self.scheduler, self.device = scheduler, Device(scheduler.limits, lag=lag)
        self.life, self.host = scheduler.lifecycle, scheduler.kv.moves.host
        self._ahead, self._in_flight = ahead, deque()
        self.transcript, self.expected = Transcript(), []
        self.stored, self.fetches = {}, []
        if has_store and scheduler.kv.has_host_tier:
            self.life.fetches.cluster, self.host.on_aging = self, self.keep
            scheduler.kv.moves.tier_bytes = NEVER
            self.host.announce_aging(self.host.capacity_bytes // 2, 1)

    def add(self, prompt, max_tokens, n=1, stops=(), **fields):
        message = request(prompt, max_tokens, n, len(self.expected), stop_token_ids=stops)
        self.scheduler.add(replace(message, **fields))
        self.expected += [expected_output(message, i) for i in range(n)]

    def step(self):
        scheduler = self.scheduler
        scheduler.poll()
        if scheduled := scheduler.schedule():
            self._in_flight.append((scheduled, self.device.run(scheduled.plan)))
        if len(self._in_flight) > (self._ahead if scheduled else 0):
            self.transcript.record(scheduler.commit(*self._in_flight.popleft()))
        audit(scheduler)

    def run(self, each_step=lambda: None):
        for _ in range(200 * len(self.expected) + 200):
            if not (self.scheduler.sequences or self._in_flight or self.scheduler.kv.moves.is_busy):
                return
            each_step()
            self.step()
        pytest.fail("it never ends")

    def keep(self, keys):
        found = self.host.sight(keys)
        for key, page in zip(found.keys, found.pages, strict=True):
            self.stored[key] = copy(self.device.host[is_state(key), page])

    def fetch(self, fetch):
        self.fetches.append(fetch)

    def answer(self, arrives=lambda: True):
        fetch = self.fetches.pop(0)
        wanted = fetch.keys or self.scheduler.kv.keys(fetch.ask.prefix_hashes)
        for keys in by_kind(key for key in wanted if key in self.stored):
            pages = self.host.reserve(keys)
            are_whole = [arrives() for _ in pages]
            for key, page, is_whole in zip(keys, pages, are_whole, strict=False):
                self.device.host[is_state(key), page] = copy(self.stored[key]) if is_whole else None
            self.host.fill(keys, pages, are_whole)
        self.life.fetches.finish(fetch)


# Which document a prompt starts with and how much of it, its own end, `max_tokens` and `n`.
arrivals = st.tuples(
    st.sampled_from(DOCUMENTS),
    st.integers(1, 24),
    st.lists(st.integers(1, 2), max_size=4),
    st.integers(1, 12),
    st.sampled_from([1, 1, 3]),
)


@settings(max_examples=400)
@given(
    events=st.lists(st.one_of(arrivals, arrivals, st.integers(0, 30)), min_size=10, max_size=30),
    block_size=st.sampled_from([1, 2, 4]),
    sequences=st.integers(1, 5),
    spare_blocks=st.integers(0, 16),
    host_pages=st.sampled_from([(1, 1), (12, 2), (40, 4), (500, 50)]),
    ahead=st.integers(0, 1),
    caches=cache_kinds,
    seed=st.integers(0, 999),
)
def test_evictions_aborts_and_late_or_failed_moves_get_right_tokens_and_leak_no_page(
    events, block_size, sequences, spare_blocks, host_pages, ahead, caches, seed
):
    (windows, spare_states), rng = caches, random.Random(seed)
    limits = limits_of(MAX_LENGTH, sequences, sequences + 9, block_size, windows=windows)
    scheduler = cramped_scheduler(limits, spare_blocks, spare_states, True, host_pages)
    rig = Rig(scheduler, ahead, lambda: rng.choice([0, 0, 1, 6]), has_store=True)
    journal = scheduler.kv.keep_journal()

    def disturb():
        if rig.fetches and rng.random() < 0.4:
            rig.answer(arrives=lambda: rng.random() < 0.95)
        if rig.stored and rng.random() < 0.05:
            del rig.stored[rng.choice(list(rig.stored))]
        if scheduler.sequences and rng.random() < 0.1:
            asked = rng.choice(list(scheduler.sequences.values())).prefix_hashes
            rig.life.fetches.offer(Ask(-1, asked, 0))

    for event in events:
        if isinstance(event, int):
            rig.transcript.record(scheduler.abort([event]))
        else:
            document, length, end, max_tokens, n = event
            rig.add(
                document[:length] + end, max_tokens, n, (STOP,), kv_source=rng.choice([None, 7])
            )
        for _ in range(rng.choice([1, 1, 12])):
            disturb()
            rig.step()
    rig.run(disturb)

    rig.transcript.assert_equals(rig.expected)
    allocators = *scheduler.kv.allocators, *rig.host.allocators
    assert [one.num_free for one in allocators] == [one.capacity for one in allocators]
    assert sum(change for _, change in journal) == sum(one.num_cached for one in allocators)
    assert not rig.life.fetches._waiters
    assert not rig.life.fetches._waiters_of


def rig_of(blocks=16, host_blocks=100, sequences=4, **options):
    limits = limits_of(MAX_LENGTH, sequences, 32, 2)
    return Rig(scheduler_of(limits, blocks, True, host_pages=(host_blocks, 0)), **options)


def computed_for(rig, prompt, **fields):
    before = rig.life.counters.prefilled_tokens
    rig.add(prompt, 1, **fields)
    rig.run(lambda: rig.fetches and rig.answer())
    return rig.life.counters.prefilled_tokens - before


def test_no_page_is_lost_when_a_prompt_takes_the_whole_device():
    rig = rig_of(blocks=13, lag=lambda: 3)
    assert [computed_for(rig, [*one, 3]) for one in DOCUMENTS * 2][4:] == [1] * 4
    assert rig.life.hits_by_tier["host"] > 80


def test_traffic_with_no_reuse_saves_little_until_reuse_begins():
    rig, rng = rig_of(host_blocks=200), random.Random(0)
    moves, prompts = rig.scheduler.kv.moves, [rng.choices(range(1, 9), k=25) for _ in range(410)]
    for prompt in prompts[:400]:
        computed_for(rig, prompt)
    assert 200 < moves.saved_bytes < 400 * 12 / 5
    rounds = [sum(computed_for(rig, prompt) for prompt in prompts[400:]) for _ in range(5)]
    assert rounds[-1] == 10


def test_a_prefix_of_a_few_blocks_is_computed_again():
    rig = rig_of(blocks=13)
    for document in DOCUMENTS[0], [3] * 24:
        computed_for(rig, [*document, 3])
    assert computed_for(rig, [*DOCUMENTS[0][:6], 4]) == 7
    assert computed_for(rig, [*DOCUMENTS[0][:14], 4]) == 1


def test_steps_go_on_and_others_pass_while_a_load_does_not_end():
    lag = 0
    rig = rig_of(blocks=40, lag=lambda: lag)
    for document in [DOCUMENTS[0], *([token] * 30 for token in (3, 4, 5))]:
        computed_for(rig, [*document, 3])
    rig.scheduler.kv.moves.save(rig.scheduler.kv.keys_by_age())
    rig.scheduler.kv.moves.make_room(40)
    rig.run()
    lag = NEVER
    rig.add([*DOCUMENTS[0], 4], 1)
    rig.add([6], 9)
    for _ in range(12):
        rig.step()
    assert ([*rig.scheduler.sequences], len(rig.transcript.outputs[5])) == ([4], 9)


def test_a_preempted_sequence_resumes_from_host_memory():
    def computed(host_blocks):
        rig = rig_of(blocks=26, host_blocks=host_blocks)
        rig.add([1] * 12, 28)
        rig.add([2] * 12, 28)
        rig.run()
        assert rig.life.counters.preemptions == 1
        return rig.life.counters.prefilled_tokens - 24

    assert computed(100) <= 2 * 2 < 12 <= computed(0)


def test_the_samples_of_a_prompt_share_one_fetch_and_an_abort_ends_it():
    rig = rig_of(has_store=True)
    rig.add(DOCUMENTS[0], 3, n=3, kv_source=7)
    rig.step()
    [fetch] = rig.fetches
    rig.scheduler.abort([0, 1])
    assert not fetch.is_over
    rig.scheduler.abort([2])
    assert fetch.is_over


def test_what_host_memory_loses_comes_back_from_the_store():
    rig = rig_of(blocks=13, host_blocks=30, has_store=True)
    for token in range(1, 7):
        computed_for(rig, [token] * 25)
    assert computed_for(rig, [1] * 25) == 1
    assert +rig.life.hits_by_tier == {"store": 24}
