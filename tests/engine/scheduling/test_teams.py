"""Shares among teams, on the stand-in device."""

import random
from collections import Counter
from itertools import count

import pytest

from engine.messages import SearchParams, Team
from tests.engine.scheduling.test_fairness import run_of

HEAVY, OTHER, LIGHT = Team("heavy", 3), Team("other", 1), Team("light", 1)
# What a flood runs out of: an engine's sizes, and a request's prompt, output and samples.
SHORTAGES = {
    "slots": ({}, 2, 20, 1),
    "slots, by samples": ({}, 2, 20, 6),
    "blocks": ({"slots": 64, "blocks": 160}, 20, 16, 1),
    "steps": ({"step_tokens": 16}, 24, 1, 1),
}
each_shortage = pytest.mark.parametrize("shortage", SHORTAGES)


class Flood:
    """Keeps many requests of each team waiting. No two share a prefix."""

    def __init__(self, shortage, *teams, **settings):
        sizes, self._prompt, self._output, self._n = SHORTAGES[shortage]
        self.run, self._teams, self._numbers = run_of(**sizes | settings), teams, count(1)

    def add(self, team, **fields):
        prompt = [next(self._numbers)] * self._prompt
        return self.run.add(prompt, self._output, team=team, **{"n": self._n} | fields)

    def step(self, times):
        for _ in range(times):
            sequences = self.run.scheduler.sequences.values()
            waiting = Counter(one.request.team for one in sequences if one.is_queued)
            for team in self._teams:
                for _ in range(waiting[team], 24, self._n):
                    self.add(team, priority=-5)
            self.run.step()

    def tokens(self):
        tokens, outputs = Counter(), self.run.outputs
        for one in self.run.sent:
            tokens[one.team] += sum(len(outputs[one.first_id + at]) for at in range(one.n))
        return tokens


@each_shortage
@pytest.mark.parametrize("floods", [(HEAVY,), (HEAVY, OTHER)], ids=["one flood", "two"])
def test_a_light_team_waits_two_steps_more_than_alone_at_most(shortage, floods):
    def steps_to_first_token(flood):
        flood.step(11)
        number = flood.add(LIGHT, n=1)
        return next(steps for steps in count(1) if flood.step(1) or flood.run.outputs[number])

    alone, flood = steps_to_first_token(Flood(shortage)), Flood(shortage, *floods)
    assert max(steps_to_first_token(flood) for _ in range(8)) <= alone + 2
    flood.run.finish_rightly()


@each_shortage
def test_floods_get_tokens_by_weight_even_if_one_came_first(shortage):
    flood = Flood(shortage, OTHER)
    flood.step(50)
    flood._teams = HEAVY, OTHER
    flood.step(30)
    before = flood.tokens()
    flood.step(200)
    tokens = flood.tokens() - before
    assert tokens[HEAVY] / tokens[OTHER] == pytest.approx(3, rel=0.1)
    flood.run.finish_rightly()


def test_spare_slots_go_to_whoever_wants_them_and_settled_shares_preempt_nobody():
    flood = Flood("slots", HEAVY, OTHER)
    flood.run.add([1], 300, team=Team("idle", 100))
    flood.step(30)
    counters = flood.run.scheduler.lifecycle.counters
    preemptions, before = counters.preemptions, flood.tokens()
    flood.step(100)
    tokens = flood.tokens() - before
    assert (tokens.total(), counters.preemptions) == (1600, preemptions)
    assert (tokens[HEAVY], tokens[OTHER]) == (1100, 400)


def test_a_teams_one_large_request_keeps_its_share_beside_anothers_many():
    flood = Flood("slots", OTHER)
    large = flood.run.add([1], 100, n=30, team=LIGHT)
    flood.step(40)
    assert flood.run.slots()[large] == 8


@pytest.mark.parametrize("policy", ["priority", "fcfs"])
def test_the_other_policies_know_no_teams(policy):
    flood = Flood("slots", HEAVY, policy=policy)
    flood.step(5)
    number = flood.add(LIGHT)
    flood.step(5)
    assert not flood.run.outputs[number]


@pytest.mark.parametrize("seed", range(12))
def test_random_teams_all_get_right_tokens_and_leave_nothing(seed):
    rng = random.Random(seed)
    sizes = {"slots": rng.choice([1, 3, 8]), "blocks": rng.choice([14, 40, 200])}
    run = run_of(**sizes, step_tokens=16, length=50, beams=4, ahead=0)
    teams = [None, *(Team(str(one), rng.choice([0.01, 1, 2, 500])) for one in range(5))]
    for _ in range(60):
        kind = rng.choice([{}, {}, {"n": 5}, {"search": SearchParams(2)}])
        prompt, output = rng.choices(range(1, 9), k=rng.randint(1, 20)), rng.randint(1, 12)
        run.add(prompt, output, team=rng.choice(teams), priority=rng.randint(-1, 1), **kind)
        run.step(rng.randrange(3))
    run.finish_rightly()
    assert not run.scheduler.lifecycle.teams.active
