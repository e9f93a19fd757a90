"""Limits across ingress replicas, with the real ledger and reporters in simulated time."""

import asyncio
import time
from contextlib import asynccontextmanager
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from deployments.api.exchange import Exchange
from deployments.api.keys import Key
from deployments.api.quotas import Quotas
from deployments.metrics.demand import Demand
from deployments.metrics.ledger import Ledger
from deployments.metrics.reporter import Reporter
from preprocess.errors import RequestError
from tests.deployments.loops import in_simulated_time

each_count = pytest.mark.parametrize("replicas", [1, 2, 8])


class App:
    def __init__(self, **limits):
        self.key = Key(name="team", sha256=[], **limits)
        self.ledger, self.quotas, self.admitted_at = Ledger("app"), [], []
        self.open = self.most_open = self.refused = self.tokens = 0
        self._tasks = []

    def add_replica(self):
        reporter = Reporter("app")
        record = SimpleNamespace(remote=lambda report: self.ledger.record(report))
        reporter._ledger = SimpleNamespace(record=record)
        reporter.demand_sources.append(lambda: {"Ingress": Demand(loads={0: 1})})
        self.quotas.append(Quotas(reporter))

    async def send(self, per_s, seconds, lasting_s=0, to=None):
        """Each has a prompt of 10 tokens, and makes 10 more a second."""
        replicas = cycle(to or self.quotas)
        for _ in range(round(per_s * seconds)):
            self._tasks.append(asyncio.create_task(self._ask(next(replicas), lasting_s)))
            await asyncio.sleep(1 / per_s)

    async def _ask(self, quotas, lasting_s):
        exchange = Exchange(None, None, "", key=self.key)
        try:
            with quotas.admit(exchange):
                quotas.check_prompt(self.key, 10)
                quotas.charge(self.key, "prompt", 10)
                self.admitted_at.append(time.monotonic())
                self.open, self.tokens = self.open + 1, self.tokens + 10
                self.most_open = max(self.most_open, self.open)
                exchange.in_flight = SimpleNamespace(output_tokens=0)
                for _ in range(lasting_s):
                    await asyncio.sleep(1)
                    exchange.in_flight.output_tokens += 10
                    self.tokens += 10
                self.open -= 1
        except RequestError:
            self.refused += 1


@asynccontextmanager
async def app_of(replicas, **limits):
    now = asyncio.get_running_loop().time
    with (
        patch("time.monotonic", now),
        patch("deployments.metrics.usage.monotonic", now),
        patch.object(Ledger, "_check_shortfalls_forever", lambda _: asyncio.sleep(0)),
    ):
        app = App(**limits)
        for _ in range(replicas):
            app.add_replica()
            await asyncio.sleep(0.37)
        await asyncio.sleep(2)
        yield app


@each_count
@pytest.mark.parametrize("limit", [3, 600])
@pytest.mark.parametrize("to_one", [False, True], ids=["spread", "all to one"])
@in_simulated_time
async def test_a_flood_gets_a_minutes_worth_at_once_and_then_the_rate(replicas, limit, to_one):
    async with app_of(replicas, requests_per_minute=limit) as app:
        began, to = time.monotonic(), app.quotas[:1] if to_one else None
        await app.send(2000, 1, to=to)
        await app.send(40, 119, to=to)
    for count, at in enumerate(app.admitted_at, 1):
        assert count <= limit * (1 + (at - began) / 60) + replicas
    # It is always taken that the others may have spent as much.
    assert len(app.admitted_at) >= 3 * limit * (0.9 if to_one else 0.97) - 2


@each_count
@in_simulated_time
async def test_a_key_within_its_limits_is_never_refused(replicas):
    limits = {"requests_per_minute": 600, "tokens_per_minute": 24_000, "max_open_requests": 32}
    async with app_of(replicas, **limits) as app:
        await app.send(9.5, 100, lasting_s=3)
    assert app.refused == 0


@each_count
@in_simulated_time
async def test_output_past_the_limit_is_owed(replicas):
    async with app_of(replicas, tokens_per_minute=6000) as app:
        await app.send(20, 300, lasting_s=5)
    assert app.tokens == pytest.approx(6 * 6000, rel=0.03)


@each_count
@in_simulated_time
async def test_open_requests_are_counted_across_replicas(replicas):
    async with app_of(replicas, max_open_requests=16) as app:
        await app.send(100, 20, lasting_s=4)
        assert app.most_open == 16
        await asyncio.sleep(10)
        await app.send(20, 30, lasting_s=60, to=app.quotas[:1])
        assert app.open == 16
        await app.send(100, 5, lasting_s=60)
        assert app.open == 32 - 16 // replicas


@in_simulated_time
async def test_neither_a_new_ledger_nor_a_new_replica_forgets_what_was_used():
    async with app_of(2, requests_per_minute=60) as app:
        await app.send(100, 2)
        app.ledger = Ledger("app")
        await asyncio.sleep(2)
        app.add_replica()
        await app.send(100, 6)
    assert len(app.admitted_at) <= 60 + 10 + 3
