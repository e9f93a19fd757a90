"""Several replicas of each deployment, coming and going under load."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.e2e.server import Server, wait_until
from tests.engine.driving import random_prompts

PROMPTS = random_prompts([3, 9, 20, 40, 5, 17], vocabulary=49152)
ENDLESS = 16000


@pytest.fixture(scope="module")
def server(small_model):
    with Server() as server:
        server.serve_run(
            model=small_model.name, ingress_replicas=2, engine_replicas=2, engine_cpus=0.25
        )
        wait_until(lambda: [engine["holds"] for engine in server.engines()] == [2, 2], 180)
        yield server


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


@pytest.mark.parametrize(
    ("deployment", "actors", "work"),
    [("Postprocess", Server.pool, "opened"), ("Engine", Server.engines, "prefilled_tokens")],
    ids=["Postprocess", "Engine"],
)
def test_going_to_two_replicas_and_back_breaks_no_stream(
    server, small_model, deployment, actors, work
):
    def wait_until_each_gets_work(count):
        wait_until(lambda: len(actors(server)) == count, 180)
        before = {actor["pid"]: actor[work] for actor in actors(server)}
        wait_until(lambda: all(one[work] > before[one["pid"]] + 5 for one in actors(server)))

    with steady_load(server, small_model):
        server.scale(deployment, 2)
        wait_until_each_gets_work(2)

        # Whichever replica Serve removes has streams that outlast the order to stop.
        finish = threading.Event()
        with ThreadPoolExecutor(8) as threads:
            readers = [threads.submit(read_until, server, finish) for _ in range(8)]
            try:
                server.scale(deployment, 1)
                wait_until(lambda: any(actor["draining"] for actor in actors(server)))
                time.sleep(5)
                assert len(actors(server)) == 2
            finally:
                finish.set()
        assert all(reader.result() for reader in readers)
        wait_until_each_gets_work(1)
    server.wait_until_idle()


def read_until(server, finish):
    """Whether one stream kept flowing until it was told to stop."""
    with server.complete([5], ENDLESS, stream=True) as stream:
        return any(finish.is_set() for _ in stream)


@pytest.mark.parametrize("actors", [Server.pool, Server.engines], ids=["pool", "engine"])
def test_a_dead_actor_ends_its_requests_with_an_error_and_is_replaced(server, small_model, actors):
    stream = server.complete([5], ENDLESS, stream=True)
    next(stream)
    with ThreadPoolExecutor(1) as thread:
        whole = thread.submit(server.complete, [6], ENDLESS)
        wait_until(lambda: server.total("running") == server.total("streams") == 2)
        for actor in actors(server):
            psutil.Process(actor["pid"]).kill()
        with pytest.raises(openai.APIError, match="was lost"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="was lost"):
            whole.result()
    assert server.send("/health")[0] == 503
    server.wait_until_idle()
    wait_until(lambda: actors(server) and all(one["holds"] == 2 for one in actors(server)), 180)
    assert server.complete(PROMPTS[0], 60).choices[0].token_ids == small_model.greedy(
        PROMPTS[0], 60
    )


def test_a_dead_ingress_leaves_nothing_running(server):
    with server.complete([5], ENDLESS, stream=True, n=64, temperature=1) as stream:
        next(stream)
        for replica in server.descendants("rayloom:Ingress"):
            replica.kill()
        server.wait_until_idle(seconds=60)
