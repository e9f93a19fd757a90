"""The status page's data, from real requests through a real ledger, and the pages' files."""

import asyncio
import hashlib
import re
import time
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml

from deployments.api import pages
from deployments.metrics.catalogue import METRICS, MetricValues
from deployments.metrics.demand import Demand
from deployments.metrics.ledger import Ledger, Loss, Report
from deployments.metrics.overview import FIRST_TOKEN, History, quantile
from deployments.metrics.reporter import Reporter
from deployments.metrics.shortfalls import Shortfalls
from harness.engine.actors import Handle, settle
from tests.deployments.loops import in_event_loop
from tests.deployments.test_routes import routes_of
from tests.pipeline import Pipeline, app_of, call


@pytest.fixture(autouse=True)
def no_serve(monkeypatch):
    monkeypatch.setattr(Shortfalls, "_deployments", lambda _: {})


@pytest.fixture(scope="module")
def pipelines(small_model, tmp_path_factory):
    """Each key's secret is its name."""
    terms = {"ops": {"admin": True}, "search": {"models": ["shared"]}, "ads": {}}
    keys = [
        {"name": name, "sha256": hashlib.sha256(name.encode()).hexdigest(), **own}
        for name, own in terms.items()
    ]
    (file := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(yaml.safe_dump(keys))
    settings = (
        {"served_model_name": name, "keys_file": str(file)} for name in ("shared", "hidden")
    )
    return [Pipeline(small_model.name, keys=keys) for keys in settings]


class App:
    def __init__(self, api, actors, reporter, ledger):
        self.api, self.actors, self.ledger, self._reporter = api, actors, ledger, reporter

    def complete(self, key, model="shared", **fields):
        body = {"model": model, "prompt": [5, 6, 7], "ignore_eos": True} | fields
        headers = {"x-api-key": key, "x-request-id": f"of-{key}"}
        return asyncio.create_task(call(self.api, "/v1/completions", body, headers))

    async def get(self, path, key):
        self._reporter.report_now()
        self._reporter._overview = None
        await settle()
        return await call(self.api, path, None, {"x-api-key": key})

    async def status(self, key):
        return (await self.get("/status", key)).json()


@asynccontextmanager
async def app_with_ledger(pipelines):
    ledger, reporter = Ledger("app"), Reporter("app")
    reporter._ledger, pipelines[0].metrics = Handle(ledger), reporter
    async with app_of(pipelines) as (api, actors):
        yield App(api, actors, reporter, ledger)


@in_event_loop
async def test_usage_is_what_the_replies_say_and_only_an_admin_sees_other_keys(pipelines):
    def totals(status):
        return {
            row["key"]: [row["total"][field] for field in ("requests", "prompt", "output")]
            for row in status["usage"]
        }

    async with app_with_ledger(pipelines) as app:
        expected = {}
        for key, max_tokens in ("search", 4), ("ads", 9):
            usage = (await app.actors[0].answer(app.complete(key, max_tokens=max_tokens))).json()[
                "usage"
            ]
            expected[key] = [1, usage["prompt_tokens"], usage["completion_tokens"]]
        assert totals(await app.status("ops")) == expected
        assert totals(await app.status("search")) == {"search": expected["search"]}
        assert (await app.get("/status", "wrong")).status == 401

        for key in "ops", "search", "wrong", "":
            scrape = await app.get("/metrics", key)
            assert b"vllm:generation_tokens_total{" in scrape.body
            assert (b'key="ads"' in scrape.body) == (key == "ops")


@in_event_loop
async def test_a_flood_does_not_hide_a_teams_own_request_and_phases_follow_it(pipelines):
    async def phases(key):
        return [(row["client_id"], row["phase"]) for row in (await app.status(key))["requests"]]

    async with app_with_ledger(pipelines) as app:
        flood = [app.complete("ads", max_tokens=6) for _ in range(12)]
        own = app.complete("search", max_tokens=6)
        await settle()
        assert await phases("ops") == [("of-ads", "queued or prefilling")] * 10
        assert await phases("search") == [("of-search", "queued or prefilling")]
        assert [row["open"] for row in (await app.status("ops"))["usage"]] == [12, 1]
        for _ in range(3):
            await app.actors[0].step()
        assert await phases("search") == [("of-search", "decoding")]

        await app.actors[0].kill_engine()
        late = app.complete("search", max_tokens=1)
        await settle()
        assert [phase for _, phase in await phases("search")] == [
            "moving to another replica",
            "waiting for an engine",
        ]
        [problem] = (await app.status("search"))["problems"]
        assert (problem["severity"], problem["text"].split()[0]) == ("critical", "shared")
        await app.actors[0].start_engine()
        for request in (*flood, own, late):
            assert (await app.actors[0].answer(request)).status == 200
        assert await phases("ops") == []


@in_event_loop
async def test_a_team_hears_nothing_of_other_models_or_of_causes(pipelines):
    async with app_with_ledger(pipelines) as app:
        losses = [Loss(-1, "Engine-hidden", "died", "why"), Loss(-2, "Postprocess", "froze", "why")]
        demands = {"Engine-hidden": Demand(model="hidden")}
        await app.ledger.record(Report(snapshots={}, address=1, demands=demands, losses=losses))
        await app.ledger.note_failed_start("Engine-hidden-too", "why")
        admin, team = [await app.get("/status", key) for key in ("ops", "search")]
    assert b"hidden" not in team.body
    assert b"why" not in team.body
    assert [problem["text"] for problem in team.json()["problems"]] == [
        "A replica of Postprocess froze in the last five minutes."
    ]
    caused = [event["kind"] for event in admin.json()["events"] if event["detail"] == "why"]
    assert caused == ["failed_start", "froze", "died"]


@in_event_loop
async def test_a_version_with_no_engine_is_a_warning_while_another_serves(small_model):
    keys = ({"served_model_name": "m", "model_version": version} for version in ("old", "new"))
    async with app_with_ledger([Pipeline(small_model.name, keys=one) for one in keys]) as app:
        seen = []
        for actors in app.actors:
            await actors.kill_engine()
            status = await app.status("")
            severities = {problem["severity"] for problem in status["problems"]}
            seen.append(([model["state"] for model in status["models"]], severities))
    assert seen == [(["no_engine", "serving"], {"warning"}), (["down", "down"], {"critical"})]


@pytest.mark.parametrize(
    ("per_second", "waiting", "words"),
    [
        ({}, 0, None),
        ({}, 3, "gives no output"),
        ({"vllm:generation_tokens": "", "rayloom:request_errors": "429"}, 0, None),
        ({"vllm:generation_tokens": "", "rayloom:request_errors": "429"}, 3, "refused with a 429"),
        ({"rayloom:request_errors": "400"}, 0, None),
        ({"rayloom:request_errors": "503"}, 0, "failed with a 5xx"),
        ({FIRST_TOKEN: METRICS[FIRST_TOKEN].bounds.index(5)}, 0, None),
        ({FIRST_TOKEN: METRICS[FIRST_TOKEN].bounds.index(10)}, 0, "is slow"),
    ],
)
@in_event_loop
async def test_the_verdict_on_a_minute_of_traffic(pipelines, per_second, waiting, words):
    async with app_with_ledger(pipelines) as app:
        for seconds in range(0, 61, 3):
            totals = {("shared", key): seconds for key in per_second.items()}
            totals["shared", ("vllm:num_requests_waiting", "")] = waiting
            app.ledger._history.add(time.monotonic() - 60 + seconds, totals)
        app.ledger._totals = lambda _: totals
        problems = (await app.status("ops"))["problems"]
    assert [words in problem["text"] for problem in problems] == [True] * bool(words)


@in_event_loop
async def test_a_replica_is_followed_from_its_start_to_its_end(monkeypatch):
    ledger, metrics, now = Ledger("app"), MetricValues(), time.monotonic()

    async def states(takes_work=None, after_s=0, loads=(7,)):
        monkeypatch.setattr(time, "monotonic", lambda: now + after_s)
        metrics.set("rayloom:replicas", takes_work, "Engine")
        snapshots = {} if takes_work is None else {7: metrics.snapshot().of_model("m")}
        demands = {"Engine": Demand(model="m", loads=dict.fromkeys(loads, 0.5))}
        for ingress in 1, 2:
            await ledger.record(Report(snapshots=snapshots, address=ingress, demands=demands))
        return [replica.state for replica in (await ledger.overview()).replicas]

    assert await states(True) == ["ready"]
    assert await states(after_s=10) == ["silent"]
    assert await states(True, after_s=11) == ["ready"]
    assert await states(False, after_s=12) == await states(False, after_s=13) == ["draining"]
    assert await states(after_s=14, loads=()) == []
    assert [event.kind for event in (await ledger.overview()).events] == ["ready", "removed"]


def test_the_history_has_rates_and_stays_bounded():
    history, tokens = History(), ("m", ("vllm:generation_tokens", ""))
    running, refused = ("m", ("vllm:num_requests_running", "")), ("rayloom:request_errors", "429")
    for now in range(0, 3000, 3):
        totals = {tokens: 40 * now, running: 7, (None, refused): 2 * now}
        history.add(now, totals)
    points = history.points["m"]
    assert {(one["output_tokens"], one["running"], one["refused"]) for one in points} == {
        (40, 7, 2)
    }
    assert 300 <= 3 * len(points) < 400
    assert history.last_minute(now, totals)[tokens] == 40 * 60
    assert len(history._totals) < 25


@pytest.mark.parametrize("share", [0.5, 0.95])
def test_a_quantile_is_near_numpys(share):
    metrics, seconds = MetricValues(), np.random.default_rng(0).uniform(0, 0.75, 5000)
    assert quantile({}, FIRST_TOKEN, share) is None
    for value in seconds:
        metrics.observe(FIRST_TOKEN, value)
    found = quantile(metrics.snapshot().counts, FIRST_TOKEN, share)
    assert found == pytest.approx(np.quantile(seconds, share), rel=0.02)


@in_event_loop
async def test_the_pages_need_no_key_and_name_only_their_own_files_by_relative_urls():
    api, waiting, seen = routes_of(api_key="secret"), ["/", "/docs"], set()
    while waiting:
        seen.add(path := waiting.pop())
        status, headers, body = await call(api, path)
        assert status == 200, path
        assert b"default-src 'none'" in dict(headers)[b"content-security-policy"]
        links = re.findall(r'(?:<link .*href|src)="(.*?)"', body.decode())
        links += [f"static/{name}" for name in re.findall(r'from "\./(.*?)"', body.decode())]
        waiting += {f"/{link}" for link in links} - seen
    files = {path.name for path in Path(pages.__file__).with_name("static").iterdir()}
    assert {Path(path).name for path in seen} - {"", "docs"} == files - {"index.html", "docs.html"}
    for path in "/static/pages.py", "/static/..", "/static/../pages.py":
        assert (await call(api, path)).status == 404
