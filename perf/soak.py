"""Kills the processes of a cluster under mixed load: python -m perf.soak

Its clients try the nodes in turn. It fails if one of them is not served, if an answer differs from
an undisturbed run's, or if anything is left afterwards.
"""

import math
import random
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple, get_args

import psutil

from engine.snapshot import Tier
from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY, save_servable
from harness.serving.cluster import TITLES, Cluster
from harness.serving.load import Outcome, completion, in_background, run_users
from harness.serving.server import wait_until

KILLS, REQUESTS, USERS = 30, 10_000, 12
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
    ["store"],
    ["prefill actor"],
    ["store", "prefill actor", "engine actor"],
    ["controller", "ingress"],
    ["ingress", "engine replica"],
]
WATCHED = ["engine actor", "pool actor", "ingress", "ledger"]
MOST_GROWTH = 1.05
# So small that the mixed requests overflow each tier.
TIERS = {"num_gpu_blocks_override": 400, "kv_offloading_size": 2**-8, "kv_store_size": 2**-6}
SPLIT = {"prefill_replicas": 1, "prefill_min_tokens": 200}


def mixed_bodies(rng: random.Random) -> list[dict]:
    bodies = []
    for number in range(250):
        prompt = rng.choices(
            range(20, SERVABLE_VOCABULARY), k=rng.randint(1, rng.choice([80, 80, 600]))
        )
        fields = {"stream": rng.random() < 0.8, "user": str(number)}
        if rng.random() < 0.2:
            fields |= {"use_beam_search": True, "n": rng.choice([2, 4, 8]), "ignore_eos": False}
        elif rng.random() < 0.6:
            fields |= {"temperature": 1, "seed": number, "n": rng.choice([1, 1, 2, 4])}
        if rng.random() < 0.4:
            fields["stop"] = rng.sample(["ing ", "e t", "tion", "s a", "er", "\n"], 2)
        bodies.append(completion(prompt, rng.randint(1, 48), **fields))
    return bodies


class Kill(NamedTuple):
    kinds: list[str]
    began: float
    dead_at: float
    healed_at: float

    def explains(self, attempt: Outcome) -> bool:
        """Whether it may have broken this attempt."""
        kinds, until = set(self.kinds), -math.inf
        if kinds & {"proxy", "ingress", "node"}:  # A node has a proxy.
            until = self.dead_at + 1
        # Serve also stops the proxy of a node whose only replica has died. A new proxy answers 404
        # until it has its routes.
        replaces_a_proxy = kinds & {"proxy", "node", "engine actor", "engine replica"}
        if replaces_a_proxy and attempt.status in (None, 404):
            until = self.healed_at
        return attempt.began < until and attempt.ended > self.began


def kill_and_heal(cluster: Cluster, kinds: list[str]) -> Kill:
    began = time.monotonic()
    # On a busy machine, a killed process can keep its sockets for seconds.
    psutil.wait_procs([kill(cluster, kind) for kind in kinds], timeout=10)
    dead_at = time.monotonic()
    wait_for_the_healing(cluster)
    return Kill(kinds, began, dead_at, healed_at=time.monotonic())


def kill(cluster: Cluster, kind: str) -> psutil.Process:
    """Always the youngest, so that the eldest lives through the run and shows any growth."""
    processes = cluster.processes("engine actor" if kind == "node" else kind)
    # An actor is as old as its replica, so both kinds spare the same pair.
    youngest = max(processes, key=psutil.Process.create_time)
    if kind == "node":
        cluster.kill_node_of(youngest.pid)
        cluster.add_node("engine_worker")
    else:
        youngest.kill()
    return youngest


def wait_for_the_healing(cluster: Cluster) -> None:
    def both_ingresses_listen() -> bool:
        time.sleep(1)  # Looking is costly, and takes the CPU from the replica that is starting.
        addresses = cluster.listening(TITLES["ingress"])
        return sum(one.port in cluster.replica_ports for one in addresses) == 2

    time.sleep(1)
    wait_until(lambda: cluster.processes("controller"))
    # The actors count a dead ingress among their holders for another half minute.
    wait_until(both_ingresses_listen, 240)
    cluster.wait_until_whole(2)
    cluster.wait_for_every_proxy()


def verdict(outcome: Outcome, expected: dict[str, tuple], kills: list[Kill]) -> str:
    for attempt in outcome.earlier:
        if not any(one.explains(attempt) for one in kills):
            last = next((one for one in kills[::-1] if one.began < attempt.ended), kills[0])
            when = f"{attempt.began - last.dead_at:.1f} s after the death of {last.kinds}"
            return f"FAILED: an attempt that began {when} got {attempt.error:.100}"
    if outcome.error:
        return f"FAILED: {outcome.error:.100}"
    if outcome.hung_up:
        return "hung up"
    if outcome.answer != expected[outcome.body["user"]]:
        return "FAILED: wrong"
    return "right, at a later node" if outcome.earlier else "right"


def own_memory(process: psutil.Process) -> int:
    """Without the object store, of which a process comes to map all. Its objects are counted."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return process.memory_info().rss - 1024 * int(status.partition("RssShmem:")[2].split()[0])


def accepted(outcomes: list[Outcome]) -> int:
    return sum(one.status == 200 for one in outcomes)


def main() -> None:
    rng = random.Random(0)
    bodies = mixed_bodies(rng)
    with tempfile.TemporaryDirectory() as folder, Cluster(show_log=False) as cluster:
        replicas = {f"{name}_replicas": 2 for name in ("ingress", "engine", "postprocess")}
        model = save_servable(Path(folder)).name
        cluster.start(engine_nodes=2, model=model, dtype="float32", **replicas, **TIERS, **SPLIT)
        wait_for_the_healing(cluster)
        expected = {one.body["user"]: one.answer for one in run_users(cluster.url, bodies, 1)}
        run_users(cluster.url, bodies * 4, USERS)
        # The KV cache takes up memory only as it is written.
        filling = random_prompts([128] * 600, SERVABLE_VOCABULARY)
        run_users(cluster.url, [completion(prompt, 1) for prompt in filling], 2)
        time.sleep(3)
        objects = cluster.ask_probe("objects_of_actors")
        memory = {
            (kind, process): own_memory(process)
            for kind in WATCHED
            for process in cluster.processes(kind)
        }

        leaving = ({"hang_up_after": 2} if rng.random() < 0.1 else {} for _ in cycle([0]))
        traffic = map(dict.__or__, cycle(bodies), leaving)
        kills = []

        def judge() -> Counter[str]:
            return Counter(verdict(one, expected, kills) for one in outcomes if one.ended)

        with in_background(cluster.urls, traffic, USERS, pause_s=0.05) as outcomes:
            for kinds in islice(cycle(VICTIMS), KILLS):
                kills.append(kill_and_heal(cluster, kinds))
                sizes = [f"{own_memory(one) >> 20}" for _, one in memory if one.is_running()]
                print(f"killed: {kinds}; {dict(judge())}; MiB:", *sizes, flush=True)
            # The deadline is for each hundred, so that it catches a stall on any machine.
            for count in range(100, REQUESTS + 1, 100):
                wait_until(lambda count=count: accepted(outcomes) >= count)

        verdicts = judge()
        print(dict(verdicts), "recoveries:", cluster.metric("rayloom:recoveries_total"))
        cluster.wait_until_idle(60)
        wait_until(lambda: not cluster.total("unclaimed") + cluster.metric("rayloom:open_requests"))
        hits = {tier: cluster.metric("rayloom:kv_hits_total", tier=tier) for tier in get_args(Tier)}
        print("tokens from each tier:", hits)
        growth = {
            kind: own_memory(process) / before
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
        assert all(hits.values())
        assert growth.keys() == set(WATCHED)
        assert max(growth.values()) < MOST_GROWTH


if __name__ == "__main__":
    main()
