"""Drafts on the stand-in device, and the choice of how many tokens to draft."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.config import SpeculativeConfig
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.speculation.proposers import find_continuations
from engine.step.limits import Capacity, DraftModel, Speculation, StepCosts
from engine.step.plan import no_indices
from harness.engine.driving import FLAT_COSTS, request
from tests.engine.scheduling.device import (
    STOP,
    VOCABULARY,
    Device,
    Transcript,
    arrivals,
    audit,
    audit_blocks,
    expected_output,
    limits_of,
    next_token,
)

# Eight rows take as long as one, and each further row takes an eighth of that.
COSTS = StepCosts((1, 8), (0.08, 0.08))


class Run(Transcript):
    def __init__(self, capacity, right, draft=None, costs=FLAT_COSTS, caching=True, **config):
        """`draft` is "head" or a draft model's capacity. It is right with a chance of `right`."""
        super().__init__()
        rng, self.right = np.random.default_rng(0), right

        def draw_as_draft(*context):
            return (next_token(*context) + (rng.random() >= self.right)) % VOCABULARY

        cheap = costs._replace(timings=tuple(one / 10 for one in costs.timings))
        fields, device = {}, None
        if draft == "head":
            fields, config = {"head_costs": cheap}, config | {"method": "mtp"}
            capacity = replace(capacity, limits=replace(capacity.limits, max_tokens_ahead=5))
        elif draft:
            fields = {"draft": DraftModel(capacity=draft, costs=cheap, vocab_size=VOCABULARY)}
            device, config = Device(draft.limits, draw_as_draft), config | {"model": "draft"}
        speculation = Speculation(config=SpeculativeConfig(**config), costs=costs, **fields)
        capacity = replace(capacity, speculation=speculation)
        self.scheduler = Scheduler(capacity, caching)
        self.device = Device(capacity.limits, draft=device, head=draw_as_draft)
        # With a head, a step is committed only after the next has been planned.
        self.runs_ahead, self.in_flight = draft == "head", []
        self.counters = self.scheduler.speculator.counters

    def step(self, aborted_meanwhile=()):
        step = self.scheduler.schedule()
        self.record(self.scheduler.abort(aborted_meanwhile))
        if step:
            self.in_flight.append((step, self.device.run(step.plan)))
        if len(self.in_flight) > bool(self.runs_ahead and step):
            self.record(self.scheduler.commit(*self.in_flight.pop(0)))
        lent = [
            plan.states.checkpoints[plan.sample_rows[sample]]
            for plan, drafts in ((one.plan, one.drafts) for one, _ in self.in_flight)
            for draft in (drafts if plan.states else ())
            for sample in (draft.first_sample, *draft.samples)
        ]
        audit(self.scheduler, lent)
        running, kv = self.scheduler.running, self.scheduler.kv
        for slot in np.flatnonzero(running.can_decode):
            blocks = self.scheduler.limits.blocks_for(running.num_computed[slot])
            assert all(group._end[slot] == blocks for group in kv.groups), "a draft has left one"
        if draft_kv := getattr(self.scheduler.speculator.proposer, "kv", None):
            audit_blocks(draft_kv, running.sequences)


@settings(max_examples=250)
@given(
    events=st.lists(st.one_of(arrivals, st.integers(0, 20), st.none()), min_size=8, max_size=30),
    sizes=st.tuples(st.integers(1, 6), st.integers(0, 20), st.sampled_from([1, 2, 4])),
    windows=st.sampled_from([(0,), (3,), (5, 0, 5)]),
    draft_states=st.sampled_from([0, 0, 5, 20]),
    spare_blocks=st.integers(0, 8),
    caching=st.booleans(),
    adaptive=st.booleans(),
    right=st.sampled_from([0, 0.5, 0.9, 1]),
    draft=st.none()
    | st.just("head")
    | st.tuples(st.integers(8, 32), st.integers(0, 8), st.integers(2, 60)),
)
def test_right_and_wrong_drafts_change_no_token_and_leak_no_block(
    events, sizes, windows, draft_states, spare_blocks, caching, adaptive, right, draft
):
    sequences, spare_tokens, block_size = sizes
    limits = limits_of(32, sequences, sequences + spare_tokens, block_size, max_draft_tokens=7)
    if isinstance(draft, tuple):
        context, spare_tokens, blocks = draft
        own = replace(limits, max_model_len=context, max_step_tokens=sequences + spare_tokens)
        draft = Capacity(limits=own, num_blocks=blocks)
    limits = replace(limits, windows=windows, max_draft_states=draft_states)
    capacity = Capacity(
        limits=limits,
        num_blocks=limits.blocks_in_all_groups(32) + spare_blocks,
        num_states=draft_states and sequences + draft_states + spare_blocks + 1,
    )
    run = Run(capacity, right, draft, caching=caching, adaptive=adaptive, prompt_lookup_min=1)
    expected, prompts = [], {}
    for event in events:
        if isinstance(event, tuple):
            message = request(*event, first_id=len(expected), stop_token_ids=(STOP,))
            run.scheduler.add(message)
            prompts[len(expected)] = event[0]
            expected += [expected_output(message, i) for i in range(message.n)]
        elif event is None and (done := [one for one in run.finishes if one in prompts]):
            # A next turn, which finds the blocks and the checkpoints that drafts have left.
            prompt = [*prompts.pop(done[0]), *run.outputs[done[0]], 1][:28]
            run.scheduler.add(
                message := request(prompt, 4, first_id=len(expected), stop_token_ids=(STOP,))
            )
            expected.append(expected_output(message, 0))
        run.step([event] if isinstance(event, int) else [])
    for _ in range(50 * len(expected)):
        if run.scheduler.sequences or run.in_flight:
            run.step()
    run.assert_equals(expected)
    assert run.scheduler.kv.num_used == 0
    if draft and right in (0, 1):
        assert run.counters.accepted_tokens == right * run.counters.draft_tokens


def chatting(users, right, tokens=60, prompt=(1, 2)):
    limits = limits_of(512, 32, 64, 16, max_draft_tokens=64)
    capacity = Capacity(limits=limits, num_blocks=400)
    run = Run(capacity, right, capacity, COSTS)
    run.device.context = lambda slot, position: run.device.prefix_at(slot, 0, position)
    run.scheduler.add(request(prompt, tokens, n=users))
    return run


def finish(run):
    while run.scheduler.sequences or run.in_flight:
        run.step()
    return run.counters


def test_the_likelier_the_drafts_the_longer_they_get():
    poor, fair, good = (finish(chatting(1, right, 120)) for right in (0.3, 0.6, 0.95))
    depths = [one.draft_tokens / one.drafts for one in (poor, fair, good)]
    assert depths == sorted(depths)
    assert depths[0] < 2 < 4 < depths[2]


def test_a_busy_engine_never_runs_its_draft_model():
    run = chatting(32, right=1, tokens=10)
    assert (finish(run).drafts, run.device.draft.cache) == (0, {})


def seconds_of_a_crowd(costs, draft, right):
    """By the costs that the policy is given. The prompts take several steps, as in a burst."""
    capacity = Capacity(limits=limits_of(128, 32, 256, 16, max_draft_tokens=128), num_blocks=400)
    run = Run(
        capacity,
        right,
        capacity if draft == "model" else draft,
        costs,
        caching=False,
        **{"prompt_lookup_min": 1 if right else 32},
    )
    seconds = []
    for device, share in ((run.device, 1), (run.device.draft, 0.1)):
        if device:
            device.context = lambda slot, at, device=device: device.prefix_at(slot, 0, at)
            device.run = partial(timed, device.run, seconds, costs, share)
    for user in range(32):
        run.scheduler.add(request([1 + user % 8, 1 + user // 8] * 20, 24, first_id=user))
    finish(run)
    return sum(seconds)


def timed(run, seconds, costs, share, plan):
    of_head = plan.drafts.counts if plan.drafts and plan.drafts.tokens is None else no_indices()
    passes = [(of_head > depth).sum() for depth in range(of_head.max(initial=0))]
    seconds.append(share * costs.seconds(len(plan.slots)) + costs.seconds(passes).sum() / 10)
    return run(plan)


@pytest.mark.parametrize("free_rows", [16, 40])
def test_no_method_costs_a_crowd_over_5_percent(free_rows):
    costs = StepCosts((1, free_rows), (0.1, 0.1))
    without = seconds_of_a_crowd(costs, None, right=0)
    for draft, right in ((None, 1), *product(("model", "head"), (0.2, 0.7))):
        assert seconds_of_a_crowd(costs, draft, right) < 1.05 * without, (draft, right)


def test_a_useless_draft_model_is_seldom_tried_and_is_taken_up_again_once_it_is_right():
    run = chatting(1, right=0, tokens=400)
    for _ in range(200):
        run.step()
    # A draft token costs a tenth of a step.
    assert run.counters.draft_tokens / 10 < 0.03 * 200
    run.right = 1
    assert finish(run).accepted_tokens > 100


def test_a_long_prompt_is_not_read_by_the_draft_model_for_a_short_answer():
    short, long = (finish(chatting(1, 1, tokens, prompt=[1] * 400)) for tokens in (4, 60))
    assert (short.drafts, long.drafts > 0) == (0, True)


@pytest.mark.parametrize("seed", range(3))
def test_continuations_follow_the_longest_match(seed):
    rng = np.random.default_rng(seed)
    for _ in range(300):
        tokens = rng.integers(3, size=rng.integers(1, 20)).tolist()
        shortest, longest = sorted(rng.integers(1, 7, 2))
        matches = (
            [end for end in range(size, len(tokens)) if tokens[end - size : end] == tokens[-size:]]
            for size in range(longest, shortest - 1, -1)
        )
        found = find_continuations(np.array(tokens, np.int32), shortest, longest)
        assert found.tolist() == next(filter(None, matches), [])
