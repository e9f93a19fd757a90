"""Two models that sleep, wake and scale by themselves, under a real `serve run`."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY
from harness.serving import paced
from harness.serving.load import completion, in_background
from harness.serving.server import Server, wait_until

[PREFIX] = random_prompts([161], SERVABLE_VOCABULARY, seed=1)


@pytest.fixture(scope="module")
def folder_of_other(small_model, tmp_path_factory):
    return shutil.copytree(small_model.name, tmp_path_factory.mktemp("models") / "other")


@pytest.fixture(scope="module")
def server(small_model, folder_of_other):
    with Server() as server:
        server.run_in_every_process(paced)
        server.serve_run(
            model=None,
            models=[
                {"model": small_model.name, "served_model_name": "main", "engine_max_replicas": 2},
                {"model": str(folder_of_other), "served_model_name": "other"},
            ],
            dtype="float32",
            engine_replicas=0,
            engine_max_replicas=1,
            engine_cpus=0.25,
            max_num_seqs=2,
            downscale_delay_s=3,
            drain_s=0,
        )
        yield server


def decisions(server, cause, model="main"):
    return server.metric("rayloom:scaling_decisions_total", cause=cause, model_name=model)


def wait_until_asleep(server):
    wait_until(lambda: not server.descendants("ray::EngineActor"))


def test_only_a_request_for_tokens_wakes_an_engine_and_it_finds_the_last_ones_prefix(
    server, small_model
):
    for _ in range(6):
        assert server.is_healthy("main")
        assert [model.id for model in server.client.models.list()] == ["main", "other"]
        assert server.send("/tokenize", {"prompt": "loom"})[0] == 200
        time.sleep(0.5)
    assert server.metric("rayloom:scaling_decisions_total") == 0
    assert not server.descendants("Engine")

    for cached in 0, 160:
        reply = server.complete(PREFIX, 4)
        assert reply.choices[0].token_ids == small_model.greedy(PREFIX, 4)
        assert reply.usage.prompt_tokens_details.cached_tokens == cached
        wait_until_asleep(server)
        assert server.is_healthy("main")
    assert (decisions(server, "wake"), decisions(server, "idle")) == (2, 2)
    assert server.metric("rayloom:scaling_decisions_total", model_name="other") == 0
    wait_until(lambda: server.log.count("Engine-main goes from 1 to 0 replicas") == 2, 10)
    assert server.log.count("Engine-main goes from 0 to 1 replicas") == 2
    assert server.metric("rayloom:restarts_total") == 0


def test_an_engine_that_joins_takes_its_share_of_the_backlog_in_order(server, small_model):
    server.complete([5], 1)
    [first] = server.engines()
    # No request ends until the second engine is there, however long that takes to start.
    paced.set_shortest_step(server, 1)
    bodies = [completion([5, 6], 200, return_token_ids=True)] * 24
    with in_background(server.url, bodies, users=24) as outcomes:
        wait_until(lambda: server.each("running") == [2, 2])
        assert max(server.each("waiting")) <= 2
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 20, 10)
        paced.set_shortest_step(server, 0.002)
        wait_until(lambda: sum(bool(one.ended) for one in outcomes) >= 20)
        assert min(server.each("generated_tokens")) > 6 * 200
    assert {(one.error, *one.token_ids[0]) for one in outcomes} == {
        (None, *small_model.greedy([5, 6], 200))
    }
    assert first["pid"] in server.each("pid")
    assert server.metric("vllm:request_queue_time_seconds_sum") > 20


def test_scaling_down_cuts_no_stream_and_leaves_the_engine_that_is_needed(server, small_model):
    paced.set_shortest_step(server, 0.1)
    burst = [completion([5], 20)] * 16
    with ThreadPoolExecutor(1) as thread:
        with in_background(server.url, burst, users=16):
            wait_until(lambda: len(server.engines()) == 2)
            long = thread.submit(list, server.complete([5, 6], 600, stream=True))
        lowered = decisions(server, "idle")
        wait_until(lambda: len(server.engines()) == 1)
        time.sleep(5)
        assert (long.done(), decisions(server, "idle")) == (False, lowered)
        paced.set_shortest_step(server, 0)
    tokens = [token for chunk in long.result() for token in chunk.choices[0].token_ids]
    assert tokens == small_model.greedy([5, 6], 600)


def test_an_engine_waits_for_a_pool_that_stalls_and_no_token_is_lost(server, small_model):
    paced.set_shortest_step(server, 0.002)
    [pool] = server.descendants("ray::PostprocessActor")
    chunks = [next(stream := server.complete([5, 6], 600, stream=True))]
    pool.suspend()
    try:
        wait_until(lambda: server.metric("rayloom:engine_paused_seconds_total") > 0.1, 12)
    finally:
        pool.resume()
    tokens = [token for chunk in (*chunks, *stream) for token in chunk.choices[0].token_ids]
    assert tokens == small_model.greedy([5, 6], 600)


@pytest.mark.long
def test_an_idle_model_makes_room_for_one_that_wakes(small_model):
    with Server() as server:
        server.environment["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 2}'
        server.serve_run(
            model=None,
            models=[{"model": small_model.name, "served_model_name": name} for name in "ab"],
            engine_replicas=0,
            engine_max_replicas=1,
            # With the ingress and the pool, there is room for one engine.
            engine_cpus=1,
        )
        for name in "aba":
            reply = server.client.completions.create(model=name, prompt=[5], max_tokens=2)
            assert reply.usage.completion_tokens == 2
            assert len(server.engines()) == 1
        assert (decisions(server, "yield", "a"), decisions(server, "yield", "b")) == (1, 1)


def test_a_wake_that_fails_names_its_cause_and_a_later_one_succeeds(server, folder_of_other):
    def ask():
        return server.client.completions.create(model="other", prompt=[5], max_tokens=2)

    config = folder_of_other / "config.json"
    intact = config.read_text()
    config.write_text(intact.replace("{", '{"changed": 1,', 1))
    # That is more failures than Serve allows a deployment that has never run.
    for attempt in range(1, 5):
        with pytest.raises(openai.InternalServerError, match=r"cannot start.*changed") as raised:
            ask()
        assert raised.value.status_code == 503
        wait_until(lambda done=attempt: decisions(server, "failed_start", "other") >= done, 30)
    assert server.metric("rayloom:restarts_total", cause="failed_start", model_name="other") >= 4
    assert server.is_healthy("other")
    config.write_text(intact)
    time.sleep(3)
    assert ask().usage.completion_tokens == 2


@pytest.mark.parametrize("deployment", ["Postprocess", "Ingress"])
def test_a_death_has_one_line_and_one_count(server, deployment):
    [victim] = server.descendants(f"rayloom:{deployment}")
    victim.kill()
    line = f"A replica of {deployment} died"
    wait_until(lambda: line in server.log and server.is_healthy())
    assert server.metric("rayloom:restarts_total", deployment=deployment, cause="died") == 1
    assert server.log.count(line) == 1


@pytest.mark.long
@pytest.mark.parametrize("title", ["rayloom:Ingress", "ray::PostprocessActor"])
def test_a_starved_process_is_left_alone_and_a_frozen_one_is_replaced(server, title):
    [process] = server.descendants(title)
    # It gets a moment of CPU now and then, which is too little to answer in time.
    deadline = time.monotonic() + 50
    while time.monotonic() < deadline:
        process.suspend()
        time.sleep(12)
        process.resume()
    assert process.is_running()
    wait_until(server.is_healthy)
    process.suspend()
    wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE, 60)
    wait_until(server.is_healthy)
    assert server.complete([5], 3).usage.completion_tokens == 3
