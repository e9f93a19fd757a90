"""Several replicas of each deployment, coming and going under load."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import repeat

import pytest

from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY
from harness.serving import paced
from harness.serving.load import completion, in_background, run_users
from harness.serving.server import Server, wait_until, write_keys
from tests.e2e.recovering import busiest, in_mid_stream, undisturbed_answers

PROMPTS = random_prompts([3, 9, 20, 40, 5, 17], vocabulary=SERVABLE_VOCABULARY)
ENDLESS = 16000
DRAIN_S = 8
ITEMS = {f"item-{a}-{b}": [a, b] for a in (5, 6) for b in (7, 8, 9)}


TEAMS = {
    "tests": {"secret": "none", "admin": True},
    "heavy": {"weight": 3},
    "other": {},
    "limited": {"requests_per_minute": 10},
}


@pytest.fixture(scope="module")
def shared_server(small_model):
    with Server() as server:
        server.run_in_every_process(paced)
        (items := server.home / "items.json").write_text(json.dumps(ITEMS))
        server.serve_run(
            model=small_model.name,
            dtype="float32",
            keys_file=str(write_keys(server.home / "keys", **TEAMS)),
            catalogues={"items": {"path": str(items), "updatable": True}},
            ingress_replicas=2,
            engine_replicas=2,
            engine_cpus=0.25,
            max_num_seqs=16,
            max_queue_length=8,
            max_stream_buffer_bytes=200_000,
            drain_s=DRAIN_S,
            # It is in every chunk, so a stream that nobody reads soon fills the sockets.
            served_model_name="m" * 2000,
        )
        wait_until(lambda: server.each("holds") == [2, 2, 2], 180)
        yield server


def with_replicas(server, engines):
    """With this many engines and one pool replica, whatever an earlier test has left."""
    for deployment, actors, count in (
        ("Engine", server.engines, engines),
        ("Postprocess", server.pool, 1),
    ):
        if len(actors()) != count:
            server.scale(deployment, count)
    wait_until(lambda: server.each("holds") == [2] * (engines + 1), 180)
    return server


@pytest.fixture
def server(shared_server):
    return with_replicas(shared_server, engines=2)


@contextlib.contextmanager
def steady_load(server, reference):
    """Users who stream again and again. Any wrong or broken stream fails the block."""
    done = threading.Event()

    def user(prompt, expected):
        text = reference.tokenizer.decode(expected, skip_special_tokens=True)
        for _ in range(5000):
            choices = [chunk.choices[0] for chunk in server.complete(prompt, 60, stream=True)]
            assert [token for choice in choices for token in choice.token_ids] == expected
            assert "".join(choice.text for choice in choices) == text
            assert choices[-1].finish_reason == "length"
            if done.is_set():
                break

    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        expected = [reference.greedy(prompt, 60) for prompt in PROMPTS]
        users = threads.map(user, PROMPTS, expected)
        try:
            yield
        finally:
            done.set()
        list(users)


def test_every_engine_gets_work_and_answers_rightly(server, small_model):
    with steady_load(server, small_model):
        wait_until(lambda: all(engine["generated_tokens"] > 300 for engine in server.engines()))
    server.wait_until_idle()


def test_metrics_are_the_whole_apps_whichever_ingress_answers(server):
    def totals():
        return {one.name: one.value for one in server.samples() if len(one.labels) == 2}

    time.sleep(3)  # for the last reports of earlier requests
    before, stopped = totals(), server.metric("vllm:request_success_total", finished_reason="stop")
    bodies = [completion([7, 8, 9], 10), completion([7, 8, 9], 900, stop=list("aeiou"))] * 10
    outcomes = run_users(server.url, bodies, users=6)
    expected = {
        "vllm:prompt_tokens_total": 60,
        "vllm:prefix_cache_queries_total": 60,
        "vllm:generation_tokens_total": sum(one.tokens for one in outcomes),
        "vllm:request_generation_tokens_sum": sum(one.tokens for one in outcomes),
        "vllm:time_to_first_token_seconds_count": 20,
        "vllm:e2e_request_latency_seconds_count": 20,
        "vllm:request_queue_time_seconds_count": 20,
        "vllm:num_requests_running": 0,
        "vllm:kv_cache_usage_perc": 0,
    }

    def gains():
        now = totals()
        return {name: now[name] - before[name] for name in expected}

    wait_until(lambda: gains() == expected, 20)
    assert all(gains() == expected for _ in range(10))
    assert server.metric("vllm:request_success_total", finished_reason="stop") == stopped + 10
    assert totals()["rayloom:dropped_tokens_total"] > before["rayloom:dropped_tokens_total"]
    assert totals()["rayloom:pool_lag_seconds_count"] > before["rayloom:pool_lag_seconds_count"]
    assert server.replicas() == {"Ingress": 2, "Engine": 2, "Postprocess": 1}


def test_at_ten_times_capacity_each_request_gets_its_answer_or_a_429(server, small_model):
    body = completion(PROMPTS[0], 60, return_token_ids=True)
    outcomes = run_users(server.url, [body] * 1500, users=10 * 2 * (16 + 8))
    assert {one.status for one in outcomes} == {200, 429}
    answers = {(one.error, *one.token_ids[0]) for one in outcomes if one.status == 200}
    assert answers == {(None, *small_model.greedy(PROMPTS[0], 60))}
    server.wait_until_idle()


def test_flooding_teams_get_tokens_by_weight_and_a_light_one_is_never_refused(server, small_model):
    def flood(team):
        body = completion(PROMPTS[0], 40, api_key=f"{team}-secret", stream=False)
        return in_background(server.url, repeat(body), users=48, refused_wait_s=0.2)

    def tokens():
        counts = {one.labels.get("key"): one.value for one in server.samples() if is_output(one)}
        return counts.get("heavy", 0), counts.get("other", 0)

    def is_output(sample):
        return sample.name == "rayloom:key_tokens_total" and sample.labels["kind"] == "output"

    paced.set_shortest_step(server, 0.02)
    try:
        with flood("other"), flood("heavy"):
            wait_until(lambda: tokens()[0] > 2000, 120)
            before = tokens()
            while tokens()[0] < before[0] + 8000:
                answer = server.complete(PROMPTS[1], 2).choices[0].token_ids
                assert answer == small_model.greedy(PROMPTS[1], 2)
                time.sleep(0.5)
            heavy, other = (now - then for now, then in zip(tokens(), before, strict=True))
    finally:
        paced.set_shortest_step(server, 0.004)
    assert heavy / other == pytest.approx(3, rel=0.2)


def test_a_limit_and_a_revocation_hold_on_every_ingress_replica(server):
    def statuses(count):
        bodies = [completion([5], 1, api_key="limited-secret")] * count
        return [one.status for one in run_users(server.url, bodies, users=4)]

    began, found = time.monotonic(), statuses(60)
    assert 5 <= found.count(200) <= 10 * (1 + (time.monotonic() - began) / 60) + 2
    assert {*found} == {200, 429}
    write_keys(server.home / "keys", **TEAMS | {"limited": {"secret": "another"}})
    wait_until(lambda: statuses(12) == [401] * 12)
    write_keys(server.home / "keys", **TEAMS)
    _, headers, body = server.send("/v1/completions", {"n": 0}, {"x-request-id": "mine"})
    assert (headers["x-request-id"], b'"request_id":"mine"' in body) == ("mine", True)
    assert "-secret" not in f"{server.log} {server.samples()}"


def test_a_change_to_a_catalogue_holds_everywhere_at_once_and_outlives_its_keeper(server):
    def search(_):
        body = {"prompt": [5], "n": 6, "use_beam_search": True}
        status, _, reply = server.send("/v1/completions", body | {"structured_outputs": wanted})
        assert status == 200, reply
        reply = json.loads(reply)
        return reply["catalogue_version"], {one["item_ids"][0] for one in reply["choices"]}

    def update(**change):
        status, _, reply = server.send("/v1/update_catalogue", {"name": "items"} | change)
        assert status in (200, 503), reply
        return status == 200 and json.loads(reply)["data"][0]["version"]

    wanted, left = {"catalogue": "items"}, set(ITEMS)
    with ThreadPoolExecutor(8) as users:
        for number in range(3):
            version = wait_until(partial(update, remove=[left.pop()]))
            if number == 1:
                [keeper] = server.descendants("ray::CatalogueKeeper")
                keeper.kill()
            assert list(users.map(search, range(16))) == [(version, left)] * 16
    assert update(reload=True)


def test_a_client_that_stops_reading_is_cut_off_while_others_go_on(server, small_model):
    body = completion([5], ENDLESS, n=8, temperature=1)
    stalled = server.begin(body, {"x-api-key": "none"})
    with steady_load(server, small_model):
        before = server.total("generated_tokens")
        wait_until(lambda: server.total("generated_tokens") > before + 2000)
    server.wait_until_idle(seconds=180)
    *chunks, error, done = stalled.getresponse().read().strip().split(b"\n\n")
    assert (b"too slowly" in error, done) == (True, b"data: [DONE]")
    assert len(chunks) < ENDLESS
    stalled.close()


def test_an_engine_actor_and_the_pool_actor_die_at_once_and_no_answer_changes(server, small_model):
    with in_mid_stream(server, undisturbed_answers(server, small_model, users=6)):
        for victim in (busiest(server.engines(), "running"), busiest(server.pool(), "streams")):
            victim.kill()
    wait_until(lambda: server.each("holds") == [2, 2, 2], 180)


@pytest.mark.long
def test_going_to_two_pool_replicas_and_back_breaks_no_stream(server, small_model):
    go_to_two_replicas_and_back(
        server, small_model, "Postprocess", Server.pool, "opened", "streams"
    )


def hit_rate_over_conversations(server, seed):
    [system] = random_prompts([48], vocabulary=SERVABLE_VOCABULARY, seed=seed)

    def converse(number):
        history = system
        for turn in random_prompts([60] * 6, vocabulary=SERVABLE_VOCABULARY, seed=[seed, number]):
            history = history + turn + server.complete(history + turn, 24).choices[0].token_ids
            time.sleep(0.5)

    counters = ("prefix_cache_hits", "prefix_cache_queries")
    before = list(map(server.total, counters))
    with ThreadPoolExecutor(12) as users:
        list(users.map(converse, range(24)))
    hits, queries = (server.total(name) - old for name, old in zip(counters, before, strict=True))
    return hits / queries


@pytest.mark.long
def test_two_engines_hit_their_caches_about_as_often_as_one(server):
    before = {engine["pid"]: engine["prefix_cache_hits"] for engine in server.engines()}
    with_two = hit_rate_over_conversations(server, seed=1)
    assert all(one["prefix_cache_hits"] > before[one["pid"]] + 1000 for one in server.engines())
    server.scale("Engine", 1)
    wait_until(lambda: len(server.engines()) == 1)
    with_one = hit_rate_over_conversations(server, seed=2)
    print(f"hit rates: {with_two:.3f} with two engines, {with_one:.3f} with one")
    assert with_one > 0.7
    assert with_two >= with_one - 0.1


@pytest.mark.long
def test_going_to_two_engines_and_back_breaks_no_stream(shared_server, small_model):
    server = with_replicas(shared_server, engines=1)
    go_to_two_replicas_and_back(
        server, small_model, "Engine", Server.engines, "prefilled_tokens", "running"
    )


def go_to_two_replicas_and_back(server, small_model, deployment, actors, work, open_work):
    def wait_until_each_gets_work(count):
        wait_until(lambda: len(actors(server)) == count, 180)
        before = {actor["pid"]: actor[work] for actor in actors(server)}
        wait_until(lambda: all(one[work] > before[one["pid"]] + 5 for one in actors(server)))

    def recoveries(*causes):
        return sum(server.metric("rayloom:recoveries_total", cause=cause) for cause in causes)

    moved, lost = recoveries("drain"), recoveries("engine", "postprocess")
    with steady_load(server, small_model):
        server.scale(deployment, 2)
        wait_until_each_gets_work(2)
    server.wait_until_idle()

    finish = threading.Event()
    with ThreadPoolExecutor(8) as threads:
        readers = [threads.submit(read_until, server, finish) for _ in range(8)]
        try:
            # Whichever replica Serve removes must have streams that outlast its drain.
            wait_until(lambda: [bool(one[open_work]) for one in actors(server)] == [True, True])
            with steady_load(server, small_model):
                ordered_at = time.monotonic()
                server.scale(deployment, 1)
                wait_until(lambda: len(actors(server)) == 1)
                assert time.monotonic() - ordered_at > DRAIN_S
                wait_until_each_gets_work(1)
        finally:
            finish.set()
    assert all(reader.result() for reader in readers)
    wait_until(lambda: recoveries("drain") > moved, 20)
    assert recoveries("engine", "postprocess") == lost
    server.wait_until_idle()


def read_until(server, finish, **fields):
    """Whether one stream kept flowing until it was told to stop."""
    with server.complete([5], ENDLESS, stream=True, **fields) as stream:
        return any(finish.is_set() for _ in stream)


@pytest.mark.long
def test_a_redeploy_replaces_every_process_and_cuts_no_stream(server, small_model):
    def pids():
        return set(server.each("pid"))

    old_actors, old_ingresses = pids(), set(server.descendants("rayloom:Ingress"))
    moved = server.metric("rayloom:recoveries_total", cause="drain")
    finish = threading.Event()
    with steady_load(server, small_model), ThreadPoolExecutor(1) as thread:
        reader = thread.submit(read_until, server, finish, n=4, temperature=1)
        try:
            server.redeploy(max_prompts=7)
            wait_until(lambda: pids().isdisjoint(old_actors), 240)
            wait_until(lambda: server.metric("rayloom:recoveries_total", cause="drain") > moved, 10)
        finally:
            finish.set()
        assert reader.result()
        wait_until(lambda: not any(process.is_running() for process in old_ingresses), 120)
    assert server.send("/v1/completions", {"prompt": ["a"] * 8})[0] == 400
