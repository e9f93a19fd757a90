"""The tiers of the KV cache through real servers: python -m perf.kv_cache [PART ...]

Each figure is the median of three runs.
"""

import contextlib
import json
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

from harness.engine.driving import random_prompts
from harness.models.text import SMOLLM
from harness.serving import paced
from harness.serving.cluster import Cluster
from harness.serving.load import completion, in_background, run_users
from harness.serving.server import Server, wait_until
from perf.measuring import GREEDY_IDS, measure
from perf.shapes import save_shape

RUNS, VOCABULARY = 3, 49_000
_seeds = count()


def new_prompt(length: int) -> list[int]:
    return random_prompts([length], VOCABULARY, next(_seeds))[0]


def first_token_s(server: Server, prefix: list[int], cached: int) -> float:
    began = time.monotonic()
    usage = server.complete(prefix + new_prompt(1), 1).usage
    assert usage.prompt_tokens_details.cached_tokens == cached
    return time.monotonic() - began


def first_token(_: str) -> None:
    """A prefix of 4,000 tokens on SmolLM2-135M."""
    with Server(show_log=False) as server:
        # The device has room for one such prefix.
        server.serve_run(model=SMOLLM, num_gpu_blocks_override=260, kv_offloading_size=2)
        prefixes = [new_prompt(4000) for _ in range(RUNS)]
        computed = median(first_token_s(server, one, 0) for one in prefixes)
        loaded = median(first_token_s(server, one, 4000) for one in prefixes)
    print(f"computed: {computed:.2f} s; from host memory: {loaded:.3f} s, {computed / loaded:.0f}x")
    with Cluster(show_log=False) as cluster:
        cluster.start(engine_nodes=2, model=SMOLLM, engine_replicas=2, kv_store_size=0)
        wait_until(lambda: cluster.each("holds") == [1, 1, 1], 240)
        fetched = median(first_token_after_spreading(cluster) for _ in range(RUNS))
        time.sleep(2)
        assert cluster.metric("rayloom:kv_hits_total", tier="engine") == RUNS * 4000
        for tier in "engine", "host":
            waited = cluster.metric("rayloom:kv_load_seconds_sum", tier=tier) / RUNS
            print(f"mean wait for the {tier} tier: {waited:.2f} s")
    print(f"from a busy engine on another node: {fetched:.3f} s, {computed / fetched:.0f}x")


def first_token_after_spreading(cluster: Cluster) -> float:
    """Streams on one prefix pile up at its engine, until the next goes to the other."""
    first_token_s(cluster, prefix := new_prompt(4000), 0)
    with contextlib.ExitStack() as streams:
        while sum(map(bool, cluster.each("running"))) < 2:
            began = time.monotonic()
            stream = cluster.complete(prefix + new_prompt(1), 2000, stream=True)
            next(iter(streams.enter_context(stream)))
            seconds = time.monotonic() - began
    cluster.wait_until_idle()
    return seconds


def no_reuse(one_layer: str) -> None:
    """Two servers take turns. Their devices are small, so each new page pushes out another."""
    for model, blocks, users, requests, length in [
        (SMOLLM, 300, 4, 8, 512),
        (one_layer, 2000, 64, 512, 256),
    ]:
        settings = {"model": model, "load_format": "dummy", "num_gpu_blocks_override": blocks}
        with Server(show_log=False) as off, Server(show_log=False) as on:
            off.serve_run(**settings, kv_offloading_size=0)
            on.serve_run(**settings, kv_offloading_size=0.25, kv_store_size=0.5)
            rate = partial(requests_per_s, users=users, requests=requests, length=length)
            for _ in range(2):
                rate(off), rate(on)
            for phase, pairs in ("while the tiers fill", 3), ("in between", 2), ("after", 9):
                ratios = [rate(on) / rate(off) for _ in range(pairs)]
                print(f"{Path(model).name}, {phase}: {median(ratios):.3f} of the rate with none")


def requests_per_s(server: Server, users: int, requests: int, length: int) -> float:
    bodies = [completion(new_prompt(length), 16) for _ in range(requests)]
    began = time.monotonic()
    assert not any(one.error for one in run_users(server.url, bodies, users))
    return requests / (time.monotonic() - began)


def scaling(one_layer: str) -> None:
    """24 users have chats of 8 turns, of which one engine's device holds about half."""
    with Server(show_log=False) as server:
        server.run_in_every_process(paced)
        settings = {"num_gpu_blocks_override": 1200, "engine_cpus": 0.1, "drain_s": 0.5}
        server.serve_run(model=one_layer, load_format="dummy", engine_replicas=3, **settings)
        paced.set_shortest_step(server, 0.01)
        fixed = median(hit_rate(server, [3] * 3) for _ in range(RUNS))
        scale_to(server, 1)
        elastic = median(hit_rate(server, [1, 3, 1]) for _ in range(RUNS))
        name = "rayloom:recomputed_tokens"
        moved = server.metric(f"{name}_count", cause="moved")
        within = server.metric(f"{name}_bucket", cause="moved", le="16")
    print(f"hit rate: {fixed:.3f} with three engines, {elastic:.3f} going from 1 to 3 to 1")
    print(f"{within:.0f} of {moved:.0f} moved requests computed one block again at most")


def scale_to(server: Server, engines: int) -> None:
    if len(server.engines()) != engines:
        server.scale("Engine", engines)
    wait_until(lambda: time.sleep(1) or server.each("holds") == [1] * (engines + 1), 180)


def hit_rate(server: Server, engine_counts: list[int]) -> float:
    system, is_over, usages = new_prompt(200), threading.Event(), []

    def user(number: int) -> None:
        rng, first_turn = random.Random(next(_seeds)), number % 8
        while not is_over.is_set():
            # The first chats are shorter, so that the users are not in step.
            history = system
            for _ in range(first_turn, 8):
                reply = server.complete(history := history + new_prompt(200), 100)
                history = history + reply.choices[0].token_ids
                usages.append(reply.usage)
                if is_over.wait(rng.uniform(0, 2)):
                    return
            first_turn = 0

    with ThreadPoolExecutor(24) as threads:
        users = threads.map(user, range(24))
        try:
            for engines in engine_counts:
                scale_to(server, engines)
                time.sleep(10)
        finally:
            is_over.set()
        list(users)
    cached = sum(one.prompt_tokens_details.cached_tokens for one in usages)
    return cached / sum(one.prompt_tokens for one in usages)


def split(one_layer: str) -> None:
    """16 streams beside prompts of 4,000 tokens, on engines that sleep as if they were GPUs."""
    settings = {"model": one_layer, "load_format": "dummy", "engine_cpus": 0.1}
    settings |= {"max_num_batched_tokens": 2048, "engine_threads": 1}
    for replicas in {"engine_replicas": 2}, {"engine_replicas": 1, "prefill_replicas": 1}:
        with Server(show_log=False) as server:
            server.run_in_every_process(paced)
            server.serve_run(**settings, **replicas)
            paced.set_shortest_step(server, 0.005, per_prompt_token=0.0001)
            wait_until(lambda server=server: server.each("holds") == [1, 1, 1])
            prompts = (completion(new_prompt(4000), 1) for _ in count())
            run_users(server.url, [next(prompts)] * 2, 1)
            with in_background(server.url, prompts, users=1, pause_s=0.5) as long:
                flags = f"{GREEDY_IDS} --metric-percentiles 99"
                runs = [measure(server, 16, 32, 32, 400, flags, one_layer) for _ in range(RUNS)]
        figures = {
            name: round(median(one[name] for one in runs), 1)
            for name in ("median_itl_ms", "p99_itl_ms", "output_throughput")
        }
        first = median(one.first_at - one.began for one in long)
        print(json.dumps(replicas), figures, f"a long prompt's first token: {first:.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (first_token, no_reuse, scaling, split)}
    with tempfile.TemporaryDirectory() as folder:
        shape = save_shape("one-layer", Path(folder) / "one-layer")
        for name in sys.argv[1:] or parts:
            parts[name](shape)
