"""The production config on four nodes, with engines of two ranks, and every autoscaler on."""

import time
from itertools import count, repeat

import pytest

from harness.engine.driving import random_prompts
from harness.serving import paced
from harness.serving.cluster import Cluster
from harness.serving.load import completion, in_background
from harness.serving.server import living, wait_until
from tests.e2e import recovering

# The first test also waits for the cluster to start, which takes minutes on a slow machine.
pytestmark = pytest.mark.timeout(900)
DEPLOYMENTS = ("Postprocess", "Engine", "Ingress")


@pytest.fixture(scope="module")
def shared_cluster(small_model):
    with Cluster() as cluster:
        cluster.run_in_every_process(paced)
        cluster.start(
            engine_nodes=2,
            model=small_model.name,
            dtype="float32",
            tensor_parallel_size=2,
            inline_batch_bytes=0,
            ingress_target_requests=12,
            postprocess_target_busy=0.03,
            upscale_delay_s=0,
            downscale_delay_s=1,
            **{f"{name.lower()}_max_replicas": 2 for name in DEPLOYMENTS},
        )
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """It has one replica of each deployment again, whatever an earlier test's load has added."""
    shared_cluster.wait_until_whole(1)
    wait_until(lambda: shared_cluster.metric("rayloom:replicas") == 3)
    return shared_cluster


def loads_by_deployment(tokenizer):
    """For each deployment, the bodies and the number of users that weigh on it alone."""
    [dashes] = tokenizer.encode("-" * 8)
    near_misses = ["-" * 1023 + chr(0x4E00 + index) for index in range(64)]
    # Each step has many tokens, so that the pool is busy even where a step of two ranks is slow.
    much_text = completion(
        [5], 300, n=16, temperature=1, allowed_token_ids=[dashes], stop=near_misses
    )
    prefills = (completion(random_prompts([900] * 48, seed=seed), 1) for seed in count())
    return {
        "Postprocess": (repeat(much_text), 3),
        "Engine": (prefills, 2),
        "Ingress": (repeat(completion([5], 1, upload_s=5)), 24),
    }


def assert_each_engine_has_a_node_to_itself(cluster, engines):
    nodes = [set(of_ranks) for of_ranks in cluster.ask_probe("reservations").values()]
    assert list(map(len, nodes)) == [1] * engines
    assert len(set.union(*nodes)) == len(cluster.processes("follower")) == engines


def test_a_ramp_takes_each_deployment_up_and_back_by_itself(cluster, small_model):
    def wait_for_replicas(doubled, allowed):
        def reached():
            counts = cluster.replicas()
            assert all(counts[name] == 1 for name in DEPLOYMENTS if name not in allowed)
            return all(counts[name] == 1 + (name == doubled) for name in DEPLOYMENTS)

        wait_until(reached, 180)

    steady = repeat(completion([5, 6], 40, return_token_ids=True))
    ramps, previous = [], None
    with in_background(cluster.url, steady, users=1, pause_s=0.5) as witnessed:
        for name, (bodies, users) in loads_by_deployment(small_model.tokenizer).items():
            with in_background(cluster.url, bodies, users) as outcomes:
                wait_for_replicas(name, allowed=(previous, name))
                for work in ("opened", "prefilled_tokens"):
                    wait_until(lambda work=work: all(cluster.each(work)), 20)
                if name == "Engine":
                    assert_each_engine_has_a_node_to_itself(cluster, engines=2)
            ramps += outcomes
            previous = name
        wait_for_replicas(None, allowed=(previous,))

    assert {one.error for one in ramps + witnessed} == {None}
    assert {tuple(one.token_ids[0]) for one in witnessed} == {tuple(small_model.greedy([5, 6], 40))}
    wait_until(lambda: len(cluster.each("pid")) == 2)
    wait_until(lambda: len(cluster.ask_probe("reservations")) == 1)
    wait_until(lambda: len(cluster.processes("follower")) == 1)
    # The batches went from an engine's object store to the pool's, on another node.
    [engine], [pool] = cluster.engines(), cluster.pool()
    assert cluster.node_of(engine["pid"]) != cluster.node_of(pool["pid"])
    assert engine["stored_batches"] > 0 == engine["inline_batches"]


def test_streams_go_on_with_the_same_tokens_when_a_rank_and_the_pool_replica_die(
    cluster, small_model
):
    undisturbed = recovering.undisturbed_answers(cluster, small_model, users=6)
    # It is popular, so each rank's part of it goes to the store, which is on another node.
    [prefix] = random_prompts([161], seed=99)
    for _ in range(9):
        cluster.complete(prefix, 1)
    time.sleep(8)
    with recovering.in_mid_stream(cluster, undisturbed):
        ranks = cluster.processes("engine actor") + cluster.processes("follower")
        for victim in cluster.processes("follower") + cluster.processes("pool replica"):
            victim.kill()
        wait_until(lambda: not living(ranks), 60)
    # A replica that the autoscaler removes moves requests too, and those must not be counted.
    causes = "engine", "postprocess"
    lost = [cluster.metric("rayloom:recoveries_total", cause=cause) for cause in causes]
    assert sum(lost) >= len(undisturbed)
    assert_each_engine_has_a_node_to_itself(cluster, engines=1)
    reply = cluster.complete(prefix, 9)
    assert reply.choices[0].token_ids == small_model.greedy(prefix, 9)
    assert reply.usage.prompt_tokens_details.cached_tokens == 160
