from collections import defaultdict, deque
from itertools import product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.messages import Constraint, Finish, SearchParams, Survivors
from engine.scheduling.searches import longest_search
from harness.engine.catalogues import allowed_items
from harness.engine.driving import request
from tests.engine.scheduling.device import (
    Device,
    audit,
    cache_kinds,
    cramped_scheduler,
    limits_of,
    logprobs_after,
    scheduler_of,
)

STOP, MAX_LENGTH, MAX_BEAMS = 0, 32, 8


def best_scores(message, codes):
    """The scores of each step's `width` best candidates."""
    live, steps, width = [((), 0)], [], message.width
    starts = {code[:end] for code in codes for end in range(1, len(code) + 1)}
    while live and len(steps) < message.sampling.max_tokens:
        used = {one[-1] for one in starts if len(one) == len(steps) + 1}
        is_free = len(used) == 1 and message.items.is_normalized
        candidates = [
            ((*tokens, token), score + logprob * (not is_free))
            for tokens, score in live
            for token, logprob in enumerate(logprobs_after([*message.prompt.tolist(), *tokens]))
            if not codes or (*tokens, token) in starts
        ]
        candidates.sort(key=lambda one: -one[1])
        steps.append([score for _, score in candidates[:width]])
        going_on = (one for one in candidates[: 2 * width] if one[0] not in codes)
        live = [one for one in going_on if one[0][-1] != STOP][:width]
    return steps


def catalogue_of(fanouts, is_normalized):
    """Its codes, and the fields of a request that chooses among them."""
    codes = set(product(*(range(1, 1 + count) for count in fanouts)))
    return codes, {
        "constraint": Constraint(items=allowed_items(codes, is_normalized=is_normalized))
    }


# A prompt, max_tokens, the width (0 samples instead), and whether the pool chooses. Then the tokens
# that each level of a catalogue has, if there is one, and whether its scores are normalized.
arrivals = st.tuples(
    st.lists(st.integers(1, 2), min_size=1, max_size=16),
    st.integers(1, 16),
    st.integers(0, 5),
    st.booleans(),
    st.just([]) | st.lists(st.sampled_from([1, 1, 3]), max_size=6),
    st.booleans(),
)


@settings(max_examples=400)
@given(
    events=st.lists(st.one_of(arrivals, st.integers(0, 9), st.none()), min_size=8, max_size=40),
    block_size=st.sampled_from([1, 2, 4, 8]),
    sequences=st.integers(1, 4),
    spare_tokens=st.integers(0, 20),
    spare_blocks=st.integers(0, 12),
    caching=st.booleans(),
    ahead=st.integers(0, 1),
    caches=cache_kinds,
)
def test_random_searches_samples_and_aborts_get_right_candidates_and_leak_nothing(
    events, block_size, sequences, spare_tokens, spare_blocks, caching, ahead, caches
):
    windows, spare_states = caches
    limits = limits_of(
        MAX_LENGTH, sequences, sequences + spare_tokens, block_size, MAX_BEAMS, windows=windows
    )
    scheduler, device = (
        cramped_scheduler(limits, spare_blocks, spare_states, caching),
        Device(limits),
    )
    capacity = scheduler.lifecycle.take_snapshot().kv_blocks
    sent, aborted, seen, in_flight, replies = [], set(), defaultdict(list), deque(), []

    codes = defaultdict(set)

    def record(batches):
        for batch in batches.values():
            for one in batch.beams or ():
                assert one.sequence_id not in aborted
                params = sent[one.sequence_id].search
                assert one.length in (1, len(seen[one.sequence_id]) + 1)
                scores = one.candidates["score"][: params.width].tolist()
                seen[one.sequence_id][one.length - 1 :] = [scores]
                ranks = np.flatnonzero(one.candidates["finish"] == 0)[: params.width]
                marked = np.flatnonzero(one.candidates["survives"]).tolist()
                assert marked == ([] if params.pool_chooses else ranks.tolist())
                if params.pool_chooses and len(ranks):
                    replies.append(Survivors(one.sequence_id, one.attempt, ranks))
            aborted.update(batch.sequence_ids[batch.finishes == Finish.ABORTED])

    def step():
        scheduler.poll()
        if scheduled := scheduler.schedule():
            in_flight.append((scheduled, device.run(scheduled.plan)))
        while replies:
            scheduler.searches.keep(replies.pop())
        if len(in_flight) > (ahead if scheduled else 0):
            record(scheduler.commit(*in_flight.popleft()))
        audit(scheduler)

    for event in events:
        if isinstance(event, tuple):
            prompt, max_tokens, width, pool_chooses, fanouts, is_normalized = event
            params = SearchParams(width, pool_chooses=pool_chooses) if width else None
            longest = longest_search(len(prompt), width or 1, capacity, block_size)
            sampling = {"max_tokens": min(max_tokens, longest), "stop_token_ids": (STOP,)}
            if width and fanouts:
                codes[len(sent)], fields = catalogue_of(fanouts, is_normalized)
                sampling |= fields | {"max_tokens": min(len(fanouts), longest)}
            sent.append(request(prompt, first_id=len(sent), search=params, **sampling))
            assert not scheduler.add(sent[-1])
        elif event is not None:
            record(scheduler.abort([event]))
        step()
    for _ in range(70 * len(sent)):
        if scheduler.sequences or in_flight:
            step()

    assert (scheduler.sequences, scheduler.kv.num_used) == ({}, 0)
    assert scheduler.lifecycle.beam_budget.num_vacant == MAX_BEAMS
    for number, message in enumerate(sent):
        if message.search:
            expected = best_scores(message, codes[number])
            assert seen[number] == (
                expected[: len(seen[number])] if number in aborted else expected
            )


def test_searches_that_wait_for_beams_hold_up_no_sampling():
    limits = limits_of(64, 4, 64, 4, max_beams=6)
    scheduler, device = scheduler_of(limits, 200, prefix_caching=False), Device(limits)
    for number in range(5):
        scheduler.add(request([1, 2], 20, first_id=number, search=SearchParams(6)))
    scheduler.add(request([3], 20, first_id=5))
    shapes = []
    for _ in range(3):
        scheduler.poll()
        step = scheduler.schedule()
        scheduler.commit(step, device.run(step.plan))
        shapes.append((len(step.plan.slots), len(step.plan.sample_slots)))
    assert shapes == [(2 + 1, 1), (6 + 1, 1), (6 + 1, 1)]
