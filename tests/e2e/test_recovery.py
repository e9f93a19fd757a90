"""Each kind of process dies in mid-stream, on a cluster with two replicas of everything."""

import re
from itertools import repeat

import openai
import psutil
import pytest

from harness.serving import paced
from harness.serving.cluster import Cluster
from harness.serving.load import completion, in_background
from harness.serving.poison import POISON
from harness.serving.server import wait_until
from tests.e2e import recovering
from tests.e2e.recovering import SECRET, busiest

# These take many minutes. CI has the kills of `test_cluster.py` and `test_replicas.py`.
pytestmark = pytest.mark.long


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
    return recovering.undisturbed_answers(cluster, small_model, users=1)


def in_mid_stream(cluster, undisturbed):
    cluster.wait_until_whole(2)
    return recovering.in_mid_stream(cluster, undisturbed)


def test_an_engine_actor_dies(cluster, undisturbed):
    with in_mid_stream(cluster, undisturbed):
        busiest(cluster.engines(), "running").kill()


def test_a_pool_actor_dies(cluster, undisturbed):
    with in_mid_stream(cluster, undisturbed):
        busiest(cluster.pool(), "streams").kill()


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


def test_a_frozen_engine_is_left_and_replaced(cluster, undisturbed):
    with in_mid_stream(cluster, undisturbed):
        frozen = busiest(cluster.engines(), "running")
        frozen.suspend()
        wait_until(lambda: not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE, 150)


def test_a_request_that_kills_engines_gets_an_error_and_its_neighbours_go_on(cluster, undisturbed):
    with in_mid_stream(cluster, undisturbed):
        patient = cluster.client.with_options(max_retries=2)
        with pytest.raises(openai.InternalServerError, match="given up after 3 attempts") as raised:
            patient.completions.create(model="", prompt=POISON)
    request_id = re.search(r"cmpl-\w+", raised.value.message)[0]
    wait_until(lambda: re.search(rf"Request {request_id} \(x-request-id \S+\) failed", cluster.log))
    assert cluster.metric("rayloom:request_errors_total", status="500") == 1
    assert SECRET not in cluster.log


def test_a_client_that_tries_the_nodes_in_turn_is_served_while_each_proxy_dies(
    cluster, small_model
):
    def served_more(count):
        wanted = len(outcomes) + count
        wait_until(lambda: len(outcomes) >= wanted)

    cluster.wait_until_whole(2)
    cluster.wait_for_every_proxy()
    assert len(cluster.urls) == 4
    bodies = repeat(completion([5, 6], 60, return_token_ids=True))
    with in_background(cluster.urls, bodies, users=8) as outcomes:
        for number, url in enumerate(cluster.urls):
            served_more(16)
            turned_away = sum(bool(one.earlier) for one in outcomes)
            proxy = cluster.proxy_at(url)
            # Every other time, the actor that Serve manages it through dies too.
            for victim in (proxy.parent(), proxy) if number % 2 else (proxy,):
                victim.kill()
            served_more(16)
            cluster.wait_for_every_proxy()
            assert sum(bool(one.earlier) for one in outcomes) > turned_away
    answers = {(one.error, *one.token_ids[0]) for one in outcomes}
    assert answers == {(None, *small_model.greedy([5, 6], 60))}
    cluster.wait_until_idle(seconds=60)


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
