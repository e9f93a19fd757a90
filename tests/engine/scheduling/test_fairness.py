"""Shares, priorities and passing, on the stand-in device."""

import random
from collections import Counter, defaultdict, deque

import numpy as np
import pytest

from engine.messages import Finish, Image, SearchParams, VisionSpec
from engine.scheduling.queue import MOST_PASSES
from engine.scheduling.scheduler import Scheduler
from engine.step.limits import Capacity, ImageTileLimits
from harness.engine.driving import request
from tests.engine.scheduling.device import Device, audit, limits_of, next_token, scheduler_of


class Run:
    def __init__(self, scheduler, ahead=0):
        self.scheduler, self._device, self._ahead = scheduler, Device(scheduler.limits), ahead
        self._in_flight = deque()
        self.sent, self.outputs, self.finished = [], defaultdict(list), set()
        self.beam_steps = Counter()

    def add(self, prompt, max_tokens, n=1, **fields):
        first_id = sum(one.n for one in self.sent)
        self.sent.append(request(prompt, max_tokens, n, first_id, **fields))
        assert self.scheduler.add(self.sent[-1]) == {}
        return first_id

    def step(self, times=1):
        for _ in range(times):
            assert not self.scheduler.poll()
            if scheduled := self.scheduler.schedule():
                self._in_flight.append((scheduled, self._device.run(scheduled.plan)))
            if len(self._in_flight) > (self._ahead if scheduled else 0):
                for batch in self.scheduler.commit(*self._in_flight.popleft()).values():
                    self._record(batch)
            audit(self.scheduler)

    def _record(self, batch):
        self.beam_steps.update(one.sequence_id for one in batch.beams or ())
        for row in zip(batch.sequence_ids, batch.token_ids, batch.finishes, strict=True):
            self.outputs[row[0]].append(row[1])
            if row[2] == Finish.LENGTH:
                self.finished.add(row[0])

    def slots(self):
        return Counter(one.request.first_id for one in self.scheduler.running.sequences.values())

    def finish_rightly(self, most_steps=5000):
        for _ in range(most_steps):
            if self.scheduler.sequences or self._in_flight:
                self.step()
        assert not self.scheduler.sequences
        assert self.scheduler.kv.num_used == 0
        for message in self.sent:
            for sample in range(0 if message.search else message.n):
                expected = []
                while len(expected) < message.sampling.max_tokens:
                    expected.append(next_token(message.prompt.tolist() + expected, sample))
                assert self.outputs[message.first_id + sample] == expected


def run_of(
    slots=16, step_tokens=32, blocks=1000, length=400, beams=0, ahead=0, caching=True, policy="fair"
):
    limits = limits_of(length, slots, step_tokens, 4, beams)
    return Run(scheduler_of(limits, blocks, caching, policy=policy), ahead)


@pytest.mark.parametrize("as_prompts", [False, True], ids=["samples", "prompts"])
def test_a_newcomer_gets_a_slot_from_a_request_that_has_them_all(as_prompts):
    run = run_of()
    for _ in range(40 if as_prompts else 1):
        run.add([1], 20, n=1 if as_prompts else 40, owner=999)
    run.step(3)
    assert run.slots().total() == 16
    newcomer = run.add([2, 3], 2)
    run.step(2)
    assert newcomer in run.finished
    run.finish_rightly()


def test_large_requests_get_equal_shares_and_keep_them():
    run = run_of()
    first = run.add([1], 30, n=20)
    run.step(2)
    second, small = run.add([2], 30, n=20), run.add([3], 30, n=2)
    run.step(3)
    shares, preemptions = run.slots(), run.scheduler.lifecycle.counters.preemptions
    assert (shares[small], shares.total()) == (2, 16)
    assert min(shares[first], shares[second]) >= 16 // 3
    run.step(10)
    assert run.scheduler.lifecycle.counters.preemptions == preemptions
    run.finish_rightly()


def test_ordinary_requests_run_whole_in_their_order_and_displace_nobody():
    run = run_of(slots=64, step_tokens=128)
    ids = [run.add([1, 2, 3], 5, n=4) for _ in range(40)]
    run.step(2)
    assert run.slots() == dict.fromkeys(ids[:16], 4)
    run.finish_rightly()
    assert run.scheduler.lifecycle.counters.preemptions == 0


def test_a_newcomer_gets_blocks_from_a_request_that_fills_the_cache():
    run = run_of(blocks=60)
    run.add([1], 60, n=8)
    run.step(30)
    newcomer = run.add([2] * 30, 2)
    run.step(4)
    assert newcomer in run.finished
    run.finish_rightly()


@pytest.mark.parametrize("scarce", [{"slots": 2}, {"blocks": 24}], ids=["slots", "blocks"])
def test_a_better_priority_preempts_and_an_equal_one_waits(scarce):
    run = run_of(**scarce, policy="priority")
    run.add([1] * 30, 40)
    run.add([2] * 30, 40)
    run.step(5)
    equal = run.add([3] * 24, 2)
    urgent = run.add([4] * 24, 2, priority=-1)
    run.step(2)
    assert run.finished == {urgent}
    assert equal not in run.outputs
    run.finish_rightly()


def test_a_better_priority_takes_the_beam_slots_of_a_search():
    run = run_of(beams=4, policy="priority")
    slow = run.add([1], 50, search=SearchParams(4))
    run.step(3)
    urgent = run.add([2], 3, search=SearchParams(3), priority=-1)
    run.step(4)
    assert (run.beam_steps[urgent], slow in run.scheduler.sequences) == (3, True)
    run.finish_rightly()


@pytest.mark.parametrize("scarce", [{"slots": 2}, {"blocks": 24}], ids=["slots", "blocks"])
def test_by_default_a_priority_goes_first_in_line_but_preempts_nobody(scarce):
    run = run_of(**scarce)
    run.add([1] * 30, 8)
    run.add([2] * 30, 12)
    run.step(3)
    equal = run.add([3] * 28, 2)
    urgent = run.add([4] * 28, 2, priority=-(2**31))
    run.finish_rightly()
    assert list(run.outputs)[2:] == [urgent, equal]
    assert run.scheduler.lifecycle.counters.preemptions == 0


@pytest.mark.parametrize("search", [None, SearchParams(4)], ids=["samples", "beams"])
def test_by_default_a_flood_of_better_priorities_starves_nobody(search):
    run = run_of(slots=1, beams=4)
    ordinary = [run.add([1], 1, search=search) for _ in range(3)]
    for number in range(3 * (MOST_PASSES + 1) + 1):
        for _ in range(2):
            run.add([2], 1, search=search, priority=-1 - number)
        run.step()
    assert not run.scheduler.sequences.keys() & ordinary


def test_by_default_a_priority_gets_no_more_than_its_share():
    run = run_of()
    greedy = run.add([1], 30, n=40, priority=-(2**31))
    run.step(2)
    other = run.add([2], 30, n=40)
    run.step(3)
    assert run.slots() == {greedy: 8, other: 8}
    run.finish_rightly()


def test_under_fcfs_nothing_starts_before_what_came_earlier():
    run = run_of(slots=4, step_tokens=16, policy="fcfs")
    run.add([1], 6, n=9)
    run.step(2)
    run.add([2] * 200, 1)
    run.add([3], 1)
    run.finish_rightly()
    assert list(run.outputs) == list(range(11))
    assert run.scheduler.lifecycle.counters.preemptions == 0


def test_a_search_need_not_wait_for_all_the_prompts_of_another():
    run = run_of(beams=4)
    for _ in range(10):
        run.add([1], 3, search=SearchParams(4), owner=999)
    run.step()
    other = run.add([2], 3, search=SearchParams(4))
    run.step(9)
    assert run.beam_steps[other] == 3


def test_short_prompts_pass_long_prefills_which_still_get_half_the_steps():
    run = run_of(step_tokens=16, slots=8)
    long_ones = [run.add([first] + [1] * 319, 1) for first in (5, 6)]
    run.step()
    short = run.add([2, 3], 1)
    run.step(2)
    assert run.finished == {short}
    rng = random.Random(0)
    for _ in range(2 * 320 // 16):
        run.add(rng.choices(range(9), k=16), 1)
        run.step()
    assert long_ones[0] in run.finished
    run.finish_rightly()


def test_prompts_of_a_size_are_prefilled_one_after_another():
    run = run_of(step_tokens=16, slots=8)
    ids = [run.add([first] * 160, 1) for first in range(4)]
    run.step(10)
    assert run.finished == {ids[0]}


def test_a_long_conversation_that_is_cached_counts_as_short():
    run = run_of(step_tokens=16, slots=8)
    run.add([7] * 200, 1)
    run.finish_rightly()
    run.add([1] * 300, 1)
    run.step()
    next_turn = run.add([7] * 205, 1)
    run.step(2)
    assert next_turn in run.finished


def test_no_sample_passes_the_one_that_scores_their_cached_prompt():
    run = run_of(step_tokens=16, slots=8)
    run.add([7] * 200, 1)
    run.finish_rightly()
    scoring = run.add([7] * 200, 1, n=2, prompt_logprobs=0)
    run.step(5)
    assert scoring + 1 not in run.outputs
    run.finish_rightly()


def test_a_short_prompt_passes_one_that_waits_for_blocks():
    run = run_of(blocks=130, length=520, step_tokens=512)
    run.add([1] * 300, 30)
    waiting = run.add([2] * 300, 1)
    run.step(2)
    short = run.add([3, 4], 1)
    run.step()
    assert run.finished == {short}
    for _ in range(32):
        run.add([5] * 9, 9)
        run.step()
    assert waiting in run.finished
    run.finish_rightly()


def test_a_text_prompt_passes_a_large_image():
    spec = VisionSpec(patch_size=1, patch_tokens=2, max_patches=1, scale=1, mean=(), std=())
    tiles = ImageTileLimits(spec=spec, cache_tokens=64, per_step=1)
    capacity = Capacity(limits=limits_of(64, 4, 64, 4), num_blocks=99, image_tiles=tiles)
    run = Run(Scheduler(capacity, prefix_caching=True))
    positions = np.arange(24).reshape(12, 1, 1, 2)
    image = Image(np.zeros((12, 3, 1, 1)), [bytes([at]) for at in range(12)], positions)
    seeing = run.add([1] * 25, 1, images=(image,))
    run.step()
    text = run.add([2] * 30, 1)
    run.step()
    assert run.finished == {text}
    run.step(10)
    assert seeing in run.finished


def test_chunks_shrink_far_into_a_long_prompt():
    scheduler = scheduler_of(limits_of(2**17, 2, 512, 16), 2**13, prefix_caching=False)
    scheduler.add(request([1] * 100_000, 1))
    chunks = [step.plan.positions for step in iter(scheduler.schedule, None)]
    assert sum(map(len, chunks)) == 100_000
    assert len(chunks[0]) == 512
    assert max(len(chunk) * chunk[0] for chunk in chunks) <= 512 * 16384


@pytest.mark.parametrize("policy", ["fair", "priority", "fcfs"])
@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_owners_priorities_and_lengths_ends_rightly(seed, policy):
    rng = random.Random(seed)
    slots = rng.randint(1, 8)
    run = run_of(
        slots=slots,
        step_tokens=slots + rng.randint(0, 8),
        blocks=rng.choice([17, 30, 70]),
        length=64,
        beams=4,
        ahead=seed % 2,
        caching=rng.random() < 0.7,
        policy=policy,
    )
    for owner in range(12):
        fields = {"owner": -1 - owner, "priority": rng.choice([0, 0, 0, -1, 1])}
        for _ in range(rng.choice([1, 1, 3])):
            prompt = rng.choices([1, 2], k=rng.choice([1, 2, 5, 20, 50]))
            if rng.random() < 0.2:
                run.add(prompt[:20], 4, search=SearchParams(rng.randint(1, 4)), **fields)
            else:
                run.add(prompt, rng.randint(1, 12), rng.choice([1, 1, 2, 9]), **fields)
        run.step(rng.randint(0, 5))
    run.finish_rightly()


@pytest.mark.parametrize("case", ["behind a long prefill", "a priority that finds too few blocks"])
@pytest.mark.parametrize("policy", ["fair", "priority"])
def test_room_is_not_made_and_taken_back_in_every_step(case, policy):
    if case == "behind a long prefill":
        run = run_of(slots=8, step_tokens=16, policy=policy)
        run.add([1], 99, n=20)
        run.step()
        run.add([2] * 320, 1)
        run.step()
        run.add([3] * 320, 1)
    else:
        run = run_of(blocks=40, policy=policy)
        for first in range(3):
            run.add([first] * 80, 50, priority=-1, owner=999)
        run.add([5], 50)
    run.step(20)
    assert run.scheduler.lifecycle.counters.preemptions <= 2
    run.finish_rightly()
