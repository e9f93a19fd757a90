"""Kills the processes of a cluster under mixed load: python -m perf.soak

Its clients try the nodes in turn. It fails if one of them is not served, if an answer differs from
an undisturbed run's, or if anything is left afterwards.
"""

import random
import tempfile
import time
from collections import Counter
from itertools import cycle, filterfalse, islice
from pathlib import Path

import psutil

from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY, save_servable
from harness.serving.cluster import Cluster
from harness.serving.load import Outcome, completion, in_background, run_users
from harness.serving.server import wait_until

KILLS, REQUESTS, USERS = 24, 10_000, 12
# Those of one entry are killed at once.
VICTIMS = [
    ["engine actor"],
    ["pool actor"],
    ["ingress"],
    ["engine replica"],
    ["pool replica"],
    ["node"],
    ["proxy"],
    ["controller"],
    ["controller", "engine actor"],
    ["engine actor", "pool actor"],
    ["controller", "ingress"],
    ["ingress", "engine replica"],
]
WATCHED = ["engine actor", "pool actor", "ingress", "ledger"]
MOST_GROWTH = 1.05


def mixed_bodies(rng: random.Random) -> list[dict]:
    bodies = []
    for number in range(250):
        prompt = rng.choices(range(20, SERVABLE_VOCABULARY), k=rng.randint(1, 80))
        fields = {"stream": rng.random() < 0.8, "user": str(number)}
        if rng.random() < 0.2:
            fields |= {"use_beam_search": True, "n": rng.choice([2, 4, 8]), "ignore_eos": False}
        elif rng.random() < 0.6:
            fields |= {"temperature": 1, "seed": number, "n": rng.choice([1, 1, 2, 4])}
        if rng.random() < 0.4:
            fields["stop"] = rng.sample(["ing ", "e t", "tion", "s a", "er", "\n"], 2)
        bodies.append(completion(prompt, rng.randint(1, 48), **fields))
    return bodies


def kill(cluster: Cluster, kind: str) -> None:
    """Always the youngest, so that the eldest lives through the run and shows any growth."""
    processes = cluster.processes("engine actor" if kind == "node" else kind)
    # An actor is as old as its replica, so both kinds spare the same pair.
    youngest = max(processes, key=psutil.Process.create_time)
    if kind == "node":
        cluster.kill_node_of(youngest.pid)
        cluster.add_node("engine_worker")
    else:
        youngest.kill()


def wait_for_the_healing(cluster: Cluster) -> None:
    time.sleep(2)
    wait_until(lambda: cluster.processes("controller"))
    # The actors count a dead ingress among their holders for another half minute.
    wait_until(
        lambda: sum(one.port in cluster.replica_ports for one in cluster.listening()) == 2, 240
    )
    cluster.wait_until_whole(2)
    cluster.wait_for_every_proxy()


def accepted(outcomes: list[Outcome]) -> int:
    return sum(one.status == 200 for one in outcomes)


def main() -> None:
    rng = random.Random(0)
    bodies = mixed_bodies(rng)
    with tempfile.TemporaryDirectory() as folder, Cluster(show_log=False) as cluster:
        replicas = {f"{name}_replicas": 2 for name in ("ingress", "engine", "postprocess")}
        model = save_servable(Path(folder)).name
        cluster.start(engine_nodes=2, model=model, dtype="float32", **replicas)
        wait_for_the_healing(cluster)
        expected = {one.body["user"]: one.answer for one in run_users(cluster.url, bodies, 1)}
        run_users(cluster.url, bodies * 4, USERS)
        # The KV cache takes up memory only as it is written.
        filling = random_prompts([128] * 600, SERVABLE_VOCABULARY)
        run_users(cluster.url, [completion(prompt, 1) for prompt in filling], 2)
        time.sleep(3)
        objects = cluster.ask_probe("objects_of_actors")
        memory = {
            (kind, process): process.memory_info().rss
            for kind in WATCHED
            for process in cluster.processes(kind)
        }

        leaving = ({"hang_up_after": 2} if rng.random() < 0.1 else {} for _ in cycle([0]))
        traffic = map(dict.__or__, cycle(bodies), leaving)
        # When a kill may cut an answer off, and when a node may refuse connections.
        cutting, refusing = [], []
        with in_background(cluster.urls, traffic, USERS, pause_s=0.05) as outcomes:
            for kinds in islice(cycle(VICTIMS), KILLS):
                began = time.monotonic()
                for kind in kinds:
                    kill(cluster, kind)
                killed_at = time.monotonic()
                wait_for_the_healing(cluster)
                if {"proxy", "ingress", "node"}.intersection(kinds):  # A node has a proxy.
                    cutting.append((began, killed_at + 1))
                # Serve also stops the proxy of a node whose only replica has died.
                if {"proxy", "node", "engine actor", "engine replica"}.intersection(kinds):
                    refusing.append((began, time.monotonic()))
                sizes = [f"{one.memory_info().rss >> 20}" for _, one in memory if one.is_running()]
                print(f"killed: {kinds}; {accepted(outcomes)} requests; MiB:", *sizes, flush=True)
            # The deadline is for each hundred, so that it catches a stall on any machine.
            for count in range(100, REQUESTS + 1, 100):
                wait_until(lambda count=count: accepted(outcomes) >= count)

        def is_excused(attempt: Outcome) -> bool:
            periods = cutting if attempt.status else cutting + refusing
            return any(attempt.began < end and attempt.ended > start for start, end in periods)

        def verdict(one: Outcome) -> str:
            for attempt in filterfalse(is_excused, one.earlier):
                return f"FAILED: a node that was whole gave {attempt.error:.100}"
            if one.error:
                return f"FAILED: {one.error:.100}"
            if one.hung_up:
                return "hung up"
            if one.answer != expected[one.body["user"]]:
                return "FAILED: wrong"
            return "right, at a later node" if one.earlier else "right"

        verdicts = Counter(map(verdict, outcomes))
        print(dict(verdicts), "recoveries:", cluster.metric("rayloom:recoveries_total"))
        cluster.wait_until_idle(60)
        wait_until(lambda: not cluster.total("unclaimed") + cluster.metric("rayloom:open_requests"))
        growth = {
            kind: process.memory_info().rss / before
            for (kind, process), before in memory.items()
            if process.is_running()
        }
        print("memory of the survivors, after over before:", growth)
        print(
            "the actors' stored objects before and after:",
            objects,
            cluster.ask_probe("objects_of_actors"),
        )
        wait_until(lambda: cluster.ask_probe("objects_of_actors") <= objects, 30)
        assert not any(name.startswith("FAILED") for name in verdicts)
        assert growth.keys() == set(WATCHED)
        assert max(growth.values()) < MOST_GROWTH


if __name__ == "__main__":
    main()
