"""Engines of two ranks on several nodes: they fail, heal and scale as one."""

import time
from itertools import count, repeat

import psutil
import pytest

from harness.engine.driving import random_prompts
from harness.serving.cluster import Cluster
from harness.serving.load import completion, in_background
from harness.serving.server import living, wait_until
from tests.e2e import recovering

pytestmark = pytest.mark.long
SHARDED = {"dtype": "float32", "tensor_parallel_size": 2}


def group_on_node_of(cluster, pid):
    """Rank 0, rank 1 and their replica."""
    node = cluster.node_of(pid)
    kinds = map(cluster.processes, ("engine actor", "follower", "engine replica"))
    return [next(one for one in kind if cluster.node_of(one.pid) == node) for kind in kinds]


def test_a_group_ends_with_any_of_its_processes_and_its_streams_go_on(small_model):
    with Cluster() as cluster:
        replicas = {f"{name}_replicas": 2 for name in ("ingress", "engine", "postprocess")}
        cluster.start(engine_nodes=2, model=small_model.name, **SHARDED, **replicas)
        cluster.wait_until_whole(2)
        undisturbed = recovering.undisturbed_answers(cluster, small_model, users=6)
        kill, freeze = psutil.Process.kill, psutil.Process.suspend
        for member, harm in [(1, kill), (0, kill), (1, freeze), (0, freeze), (2, kill)]:
            reservations = cluster.ask_probe("reservations").keys()
            with recovering.in_mid_stream(cluster, undisturbed):
                busiest = recovering.busiest(cluster.engines(), "running")
                group, began = group_on_node_of(cluster, busiest.pid), time.monotonic()
                harm(group[member])
                wait_until(lambda group=group: not living(group[:2]), 60)
                print(f"{harm.__name__} {member}: ranks end in {time.monotonic() - began:.1f} s")
            cluster.wait_until_whole(2)
            assert not living(group)
            after = cluster.ask_probe("reservations").keys()
            assert (len(after), len(after & reservations)) == (2, 1)
            assert len(cluster.processes("follower")) == 2


def test_such_engines_scale_to_two_and_back_with_no_failed_request(small_model):
    with Cluster() as cluster:
        scaling = {"engine_max_replicas": 2, "upscale_delay_s": 0, "downscale_delay_s": 1}
        cluster.start(engine_nodes=2, model=small_model.name, max_num_seqs=32, **SHARDED, **scaling)
        cluster.wait_until_whole(1)
        steady = repeat(completion([5, 6], 40, return_token_ids=True))
        prefills = (completion(random_prompts([900] * 48, seed=seed), 1) for seed in count())
        with in_background(cluster.url, steady, users=1, pause_s=0.5) as witnessed:
            with in_background(cluster.url, prefills, users=2) as ramp:
                wait_until(lambda: list(map(bool, cluster.each("prefilled_tokens"))) == [1, 1], 240)
                nodes = list(cluster.ask_probe("reservations").values())
                assert sorted(len(set(one)) for one in [*nodes, nodes[0] + nodes[1]]) == [1, 1, 2]
            wait_until(lambda: len(cluster.ask_probe("reservations")) == 1, 180)
            wait_until(lambda: len(cluster.processes("follower")) == len(cluster.engines()) == 1)
        assert {one.error for one in ramp + witnessed} == {None}
        expected = tuple(small_model.greedy([5, 6], 40))
        assert {tuple(one.token_ids[0]) for one in witnessed} == {expected}
