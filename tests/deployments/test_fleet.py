"""The line, the ledger and the policy together, in simulated time."""

import asyncio
import time
from itertools import pairwise

import numpy as np
import pytest

from harness.fleet.actors import Hardware
from harness.fleet.app import SimulatedApp

# A request of 50 tokens takes a second, so one engine answers four a second.
FOUR_SLOTS = Hardware(slots=4, step_tokens=512, kv_tokens=10**5, weights_s=0.02)
# Ten prompts of 1,000 tokens a second fill its steps, and leave its slots nearly empty.
SLOW_PROMPTS = Hardware(slots=512, step_tokens=2048, kv_tokens=10**6, weights_s=0.01, token_s=1e-4)


def arrivals(*stages, seed=None, prompt=32, output=50):
    """Each stage is a rate and its seconds. They come evenly, or at random if there is a seed."""
    times, start, random = [], 0, np.random.default_rng(seed)
    for rate, seconds in stages:
        count = round(rate * seconds)
        parts = np.arange(count) / max(count, 1) if seed is None else np.sort(random.random(count))
        times, start = [*times, *start + parts * seconds], start + seconds
    return [(at, prompt, output) for at in times]


def replayed(requests, hardware=FOUR_SLOTS, start_s=3, then_s=0, **keys):
    async def load(app):
        await app.replay(requests)
        await asyncio.sleep(then_s)

    return SimulatedApp(hardware, start_s, **keys).run(load)


def targets(app):
    return [app.replicas[0][1], *(b for (_, a, _), (_, b, _) in pairwise(app.replicas) if a != b)]


def test_a_jump_gets_all_that_it_needs_in_one_step_and_loses_no_more_than_it_can_spare():
    requests = arrivals((1, 10), (11, 40), (4, 80))
    app = replayed(requests, engine_max_replicas=16, downscale_delay_s=45)
    assert targets(app)[:2] in ([1, 4], [1, 5])
    assert (max(targets(app)), min(targets(app)[1:]), targets(app)[-1]) == (targets(app)[1], 2, 2)
    assert max(one.sent_at for one in app.outcomes if one.ttft_s > 1) < 10 + 15


@pytest.mark.parametrize("seed", range(3))
def test_a_steady_random_load_does_not_make_it_flap(seed):
    app = replayed(arrivals((3, 900), seed=seed, output=100), engine_max_replicas=16, start_s=20)
    turns = np.diff(np.sign(np.diff(targets(app))))
    assert np.count_nonzero(turns) <= 1
    assert 2 <= targets(app)[-1] <= 4


def test_a_slow_start_asks_for_more_and_a_crowd_that_came_once_is_not_expected_again():
    def most(requests, start_s):
        return max(targets(replayed([(0, 1, 1), *requests], start_s=start_s, **keys)))

    keys = {"engine_replicas": 0, "engine_max_replicas": 64}
    jump = arrivals((0, 50), (24, 30))
    assert 6 <= most(jump, 2) < most(jump, 40) <= 15
    assert most([(50, 32, 50)] * 60, 40) == 1


def test_a_ramp_is_met_ahead_of_time():
    ramp = [(rate, 1) for rate in np.linspace(40, 130, 90)]
    requests = arrivals((40, 20), *ramp, prompt=1000, output=2)
    app = replayed(requests, SLOW_PROMPTS, 20, engine_replicas=7, engine_max_replicas=32)
    assert max(one.ttft_s for one in app.outcomes) < 2


def test_a_tighter_promise_keeps_more_engines_and_each_is_kept():
    requests, hours = arrivals((12, 150), seed=0), []
    for promise in 0.5, 5:
        app = replayed(requests, engine_max_replicas=16, initial=4, target_ttft_s=promise)
        assert np.mean([one.ttft_s <= promise for one in app.outcomes]) >= 0.99
        hours.append(app.engine_seconds)
    assert hours[0] > 1.2 * hours[1]


def test_it_wakes_for_one_request_and_sleeps_only_once_that_has_ended():
    keys = {"engine_replicas": 0, "engine_max_replicas": 8, "downscale_delay_s": 5}
    app = replayed([(20, 32, 1000)], then_s=20, **keys)
    assert targets(app) == [0, 1, 0]
    [outcome] = app.outcomes
    assert outcome.ttft_s < 3 + 1.5
    assert max(at for at, target, _ in app.replicas if target) >= outcome.ended_at + 5


@pytest.mark.parametrize("ingresses", [1, 3])
def test_a_backlog_is_shared_in_order_of_arrival_and_no_slot_idles(ingresses):
    requests = arrivals((1000, 0.24))
    app = replayed(requests, engine_max_replicas=3, ingress_replicas=ingresses)
    sent_at, ttft_s, ended_at = np.array(sorted(app.outcomes)).T
    for of_one_ingress in (sent_at + ttft_s).reshape(-1, ingresses).T:
        assert (np.maximum.accumulate(of_one_ingress) - of_one_ingress).max() < 2.5
    engines_came = min(at for at, _, running in app.replicas if running == 3)
    assert ended_at.max() < engines_came + (240 - 4 * (engines_came - 2)) / 12 + 2


def test_an_ingress_with_a_long_line_does_not_keep_the_others_out():
    async def load(app):
        flooded, quiet = ([one] for one in app.dispatchers)
        app._next_ingress = iter(flooded * 400 + quiet)
        flood = asyncio.gather(*(app.ask(32, 50) for _ in range(400)))
        await asyncio.sleep(10)
        assert (await app.ask(32, 50)).ttft_s < 2.5
        await flood

    SimulatedApp(FOUR_SLOTS, 0, engine_replicas=2, ingress_replicas=2).run(load)


def test_what_waits_at_the_only_engine_moves_when_an_operator_adds_another():
    async def load(app):
        burst = asyncio.gather(*(app.ask(32, 50) for _ in range(80)))
        await asyncio.sleep(2)
        app._fewest = app._most = 2
        await burst
        assert time.monotonic() < 14

    SimulatedApp(FOUR_SLOTS, 0).run(load)
