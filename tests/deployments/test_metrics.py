import re
import time
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.parser import text_string_to_metric_families

from deployments.metrics.catalogue import METRICS, MetricValues
from deployments.metrics.demand import Demand
from deployments.metrics.exposition import render
from deployments.metrics.ledger import Ledger, Loss, Report
from deployments.metrics.turns import Turns
from tests.deployments.loops import in_event_loop

TOKENS, RUNNING = "vllm:generation_tokens", "vllm:num_requests_running"


def samples(totals, model="m"):
    return samples_of({(model, key): value for key, value in totals.items()}, [model])


def samples_of(totals, models):
    families = text_string_to_metric_families(render(totals, models).decode())
    return [sample for family in families for sample in family.samples]


def snapshot(tokens, running):
    tally = MetricValues()
    tally.add(TOKENS, tokens)
    tally.set(RUNNING, running)
    return tally.snapshot().of_model("m")


def test_a_histogram_equals_prometheus_clients_own():
    name, tally, registry = "vllm:time_to_first_token_seconds", MetricValues(), CollectorRegistry()
    theirs = Histogram(name, "", buckets=METRICS[name].bounds, registry=registry)
    for value in (0, 0.001, 0.0011, 0.25, 3, 1e9):
        tally.observe(name, value)
        theirs.observe(value)
    ours = [one for one in samples(tally.snapshot().counts) if one.name.startswith(name)]
    expected = [one for one in next(registry.collect()).samples if "created" not in one.name]
    assert [(one.name, one.labels.get("le"), one.value) for one in ours] == [
        (one.name, one.labels.get("le"), one.value) for one in expected
    ]


def test_each_model_has_its_own_series_and_the_shared_ones_have_no_name_unless_it_is_alone():
    errors, open_requests = ("rayloom:request_errors", "401"), ("rayloom:open_requests", "")
    totals = {("a", (TOKENS, "")): 5, ("a", errors): 1, (None, errors): 2, (None, open_requests): 3}

    def by_model(name, models):
        named = [one for one in samples_of(totals, models) if one.name.startswith(name)]
        assert len({str(one.labels) for one in named}) == len(named)
        return {one.labels["model_name"]: one.value for one in named}

    assert by_model(TOKENS, ["a", "b"]) == {"a": 5, "b": 0}
    assert (by_model(errors[0], ["a", "b"]), by_model(errors[0], ["a"])) == (
        {"a": 1, "": 2},
        {"a": 3},
    )
    assert (by_model(open_requests[0], ["a", "b"]), by_model(open_requests[0], ["a"])) == (
        {"": 3},
        {"a": 3},
    )


def test_a_models_name_stays_text():
    model = 'a"} 1\nforged{x="\\'
    assert {sample.labels["model_name"] for sample in samples({}, model)} == {model}


@in_event_loop
async def test_a_silent_source_leaves_the_gauges_and_stays_in_the_counters(monkeypatch):
    async def record(snapshots):
        return (await ledger.record(Report(snapshots=snapshots, wants_totals=True))).totals

    ledger, older, newer = Ledger("app"), snapshot(5, 9), snapshot(7, 2)
    await record({1: newer})
    totals = await record({1: older, 2: snapshot(10, 1)})
    assert totals == {("m", (TOKENS, "")): 17, ("m", (RUNNING, "")): 3}
    now = time.monotonic()
    for later in (now + 10, now + 10_000):
        monkeypatch.setattr(time, "monotonic", lambda later=later: later)
        totals = await record({2: snapshot(10, 1)})
        assert totals == {("m", (TOKENS, "")): 17, ("m", (RUNNING, "")): 1}
    assert list(ledger._latest) == [2]


def test_the_manual_lists_every_metric():
    manual = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text()
    listed = {name.removesuffix("_total") for name in re.findall(r"`(\w+:\w+)`", manual)}
    assert listed == set(METRICS)


def test_only_the_model_that_has_been_idle_longest_yields_and_only_to_one_without_room():
    idle = Demand(loads={1: 0.0}, can_sleep=True)
    demands = {"fixed": Demand(loads={1: 0.0}), "older": idle, "newer": replace(idle, requests=1)}
    turns, clock = Turns(), count(1)

    def yielding(**changes):
        demands.update(changes)
        seconds = islice(clock, 8)
        return {
            name
            for now in seconds
            for name in demands
            if turns.must_yield(now, name, demands[name])
        }

    assert yielding() == yielding(newer=idle) == set()
    turns.placed.add("waking")
    assert yielding(waking=Demand(waiting=1, requests=1)) == set()
    turns.placed.clear()
    assert yielding() == {"older"}
    assert (
        yielding(older=Demand(can_sleep=True), waking=Demand(loads={2: 1.0}, requests=1)) == set()
    )


@in_event_loop
async def test_a_loss_that_every_ingress_tells_of_is_logged_and_counted_once(caplog):
    ledger, demands = Ledger("app"), {"Engine-chat": Demand(model="chat")}
    for address in 1, 2:
        losses = [Loss(7, "Engine-chat", "died", "It ran out of memory.")]
        report = Report(snapshots={}, address=address, demands=demands, losses=losses)
        totals = (await ledger.record(replace(report, wants_totals=True))).totals
    [sample] = [one for one in samples_of(totals, ["chat"]) if "restarts" in one.name]
    assert (sample.labels["deployment"], sample.labels["cause"], sample.value) == (
        "Engine",
        "died",
        1,
    )
    assert caplog.text.count("It ran out of memory.") == 1
