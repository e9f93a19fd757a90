"""Under load, the traffic moves between two tiny models and towards a broken one."""

import json

import pytest

from harness.serving import paced
from harness.serving.cluster import TITLES
from harness.serving.server import BIN, Server, wait_until
from tests.e2e.rolling_out import (
    CONVERSATIONS,
    LENGTH,
    PROMPTS,
    Load,
    entry,
    set_shares,
    wait_for_shares,
)


def version_of_each(server):
    bodies = ({"prompt": [5], "max_tokens": 1, "user": one} for one in CONVERSATIONS)
    return [server.send("/v1/completions", body)[1]["x-rayloom-version"] for body in bodies]


def pids(server, title):
    return {one.pid for one in server.descendants(TITLES[title])}


@pytest.fixture(scope="module")
def server(small_model, retrained_model, broken_model):
    folders = {"v1": small_model.name, "v2": retrained_model.name, "bad": broken_model}
    with Server() as server:
        server.run_in_every_process(paced)
        server.launch(
            *(BIN / "rayloom", "serve", f"--port={server.port}", "--device=cpu", "--dtype=float32"),
            *("--ingress-replicas=2", "--engine-threads=1", "--enable-log-requests"),
            f"--models={json.dumps([entry(*one) for one in folders.items()])}",
        )
        wait_until(lambda: server.is_healthy() and "Serving chat at" in server.log, 300)
        yield server


@pytest.fixture
def load(server, small_model, retrained_model):
    assert small_model.greedy(PROMPTS[0], LENGTH) != retrained_model.greedy(PROMPTS[0], LENGTH)
    with Load(server, {"v1": small_model, "v2": retrained_model}).running() as load:
        yield load
        set_shares(server)


def test_a_rollout_goes_to_a_tenth_to_all_and_back_and_restarts_nothing(server, load):
    before = pids(server, "engine actor"), pids(server, "ingress")
    assert load.next_answers().keys() == {"v1"}
    set_shares(server, v2=10)
    versions = version_of_each(server)
    assert 1 <= versions.count("v2") <= 9
    assert version_of_each(server) == versions
    wait_until(lambda: load.next_answers()["v2"])
    set_shares(server, v2=100)
    assert load.next_answers().keys() == {"v2"}
    set_shares(server, v2=0)
    assert load.next_answers().keys() == {"v1"}
    assert (pids(server, "engine actor"), pids(server, "ingress")) == before
    assert server.metric("rayloom:version_request_success_total", version="v2") >= 12
    assert "model 'chat', version v2," in server.log


def test_a_rollout_to_a_broken_checkpoint_leaves_the_old_version_serving(server, load):
    for share in (10, 100, 0):
        set_shares(server, bad=share)
        assert load.next_answers().keys() == {"v1"}
    status, _, body = server.send("/v1/completions", {"prompt": [5]}, {"x-rayloom-version": "bad"})
    assert (status, b"`bad` of `chat` is not ready" in body) == (503, True)


@pytest.mark.long
def test_shares_outlive_the_ledger_and_then_every_ingress_replica(server):
    expected = {"v1": 25, "v2": 75, "bad": 0}
    set_shares(server, v2=75)
    for title in ("ledger", "ingress"):
        victims = server.descendants(TITLES[title])
        for victim in victims:
            victim.kill()
        wait_until(lambda: len(pids(server, title) - {one.pid for one in victims}) == len(victims))  # noqa: B023
        wait_until(lambda: server.is_healthy() and server.replicas()["Ingress"] == 2, 180)
        wait_for_shares(server, expected)
    set_shares(server)
