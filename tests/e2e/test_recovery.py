"""Each kind of process dies in mid-stream, on a cluster with two replicas of everything."""

import contextlib
import re

import openai
import psutil
import pytest

from tests.e2e import paced
from tests.e2e.cluster import Cluster
from tests.e2e.load import completion, in_background, run_users
from tests.e2e.poison import POISON
from tests.e2e.server import wait_until

SECRET = "a prompt that must stay out of the log"
SEEDED = {"temperature": 1, "seed": 7}
# Random tokens often end inside a character, and often look like the start of these stops.
BODIES = [
    completion(SECRET, 900, return_token_ids=True),
    completion([9, 8, 7], 900, stop=[" the end", "e" * 9, "s t!"], min_tokens=20),
    completion([[5], [6, 7]], 900, n=2, return_token_ids=True, **SEEDED),
    completion([4], 900, allowed_token_ids=list(range(100, 260)), presence_penalty=1, **SEEDED),
    completion([3] * 40, 900, repetition_penalty=1.3, stream=False),
    completion([2, 3], 600, n=3, use_beam_search=True, return_token_ids=True),
]


@pytest.fixture(scope="module")
def cluster(small_model):
    with Cluster() as cluster:
        replicas = {f"{name}_replicas": 2 for name in ("ingress", "engine", "postprocess")}
        cluster.run_in_every_process(paced)
        cluster.start(
            engine_nodes=2, poisonous=True, model=small_model.name, dtype="float32", **replicas
        )
        cluster.wait_until_whole(2)
        yield cluster


@pytest.fixture(scope="module")
def undisturbed(cluster, small_model):
    cluster.wait_until_whole(2)
    outcomes = run_users(cluster.url, BODIES, users=1)
    assert [one.error for one in outcomes] == [None] * len(BODIES)
    assert outcomes[0].token_ids[0] == small_model.greedy(small_model.tokenizer.encode(SECRET), 900)
    return [one.answer for one in outcomes]


@contextlib.contextmanager
def in_mid_stream(cluster, undisturbed):
    """The streams are under way when the block runs, and must end as if nothing had happened."""
    cluster.wait_until_whole(2)
    recoveries = cluster.metric("rayloom:recoveries_total")
    with in_background(cluster.url, BODIES, len(BODIES)) as outcomes:
        wait_until(lambda: sum(len(one.texts.get(0, "")) > 20 for one in outcomes) == 4)
        yield
    assert [one.error for one in outcomes] == [None] * len(BODIES)
    assert [one.answer for one in outcomes] == undisturbed
    wait_until(lambda: cluster.metric("rayloom:recoveries_total") > recoveries, 10)
    cluster.wait_until_idle()


def busiest(actors, work):
    return psutil.Process(max(actors, key=lambda actor: actor[work])["pid"])


def test_an_engine_actor_dies(cluster, undisturbed):
    with in_mid_stream(cluster, undisturbed):
        busiest(cluster.engines(), "running").kill()


def test_a_pool_actor_dies(cluster, undisturbed):
    with in_mid_stream(cluster, undisturbed):
        busiest(cluster.pool(), "streams").kill()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["pool replica", "engine replica"])
def test_every_replica_of_a_kind_dies_and_requests_wait_for_new_ones(cluster, undisturbed, kind):
    with in_mid_stream(cluster, undisturbed):
        for process in cluster.processes(kind):
            process.kill()
        wait_until(lambda: cluster.send("/health")[0] == 503)
        assert cluster.complete([5], 3).usage.completion_tokens == 3


def test_a_worker_node_dies(cluster, undisturbed):
    with in_mid_stream(cluster, undisturbed):
        cluster.kill_node_of(busiest(cluster.engines(), "running").pid)
    cluster.add_node("engine_worker")


@pytest.mark.long
def test_a_frozen_engine_is_left_and_replaced(cluster, undisturbed):
    with in_mid_stream(cluster, undisturbed):
        frozen = busiest(cluster.engines(), "running")
        frozen.suspend()
        wait_until(lambda: not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE, 150)


@pytest.mark.long
def test_a_request_that_kills_engines_gets_an_error_and_its_neighbours_go_on(cluster, undisturbed):
    with in_mid_stream(cluster, undisturbed):
        patient = cluster.client.with_options(max_retries=2)
        with pytest.raises(openai.InternalServerError, match="given up after 3 attempts") as raised:
            patient.completions.create(model="", prompt=POISON)
    request_id = re.search(r"cmpl-\w+", raised.value.message)[0]
    wait_until(lambda: f"Request {request_id} failed" in cluster.log)
    assert cluster.metric("rayloom:request_errors_total", status="500") == 1
    assert SECRET not in cluster.log


@pytest.mark.long
@pytest.mark.parametrize("kind", ["proxy", "ingress"])
def test_a_dead_front_leaves_nothing_running_and_totals_do_not_fall(cluster, kind):
    cluster.wait_until_whole(2)
    delivered = cluster.metric("vllm:generation_tokens_total")
    endless = completion([5], 16000, n=500, temperature=1)
    with in_background(cluster.url, [endless], users=1) as outcomes:
        wait_until(lambda: outcomes and outcomes[0].texts)
        for process in cluster.processes(kind):
            process.kill()
    assert outcomes[0].broken
    cluster.wait_until_idle(seconds=60)
    cluster.wait_until_whole(2)
    assert cluster.complete([5], 3).usage.completion_tokens == 3
    wait_until(lambda: cluster.metric("vllm:generation_tokens_total") > delivered, 10)


def test_a_dead_ledger_disturbs_no_request_and_comes_back(cluster):
    cluster.wait_until_whole(2)
    [ledger] = cluster.processes("ledger")
    ledger.kill()
    assert cluster.complete([5], 3).usage.completion_tokens == 3
    wait_until(lambda: cluster.send("/metrics")[0] == 200)
    wait_until(lambda: cluster.metric("rayloom:replicas") == 6)
