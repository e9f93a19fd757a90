"""Plots replicas and latency as users come and go: python -m perf.ramp docs/ramp.png"""

import contextlib
import sys
import tempfile
import time
from itertools import repeat
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from harness.models.text import save_servable
from harness.serving.cluster import Cluster
from harness.serving.load import Outcome, completion, in_background

DEPLOYMENTS = {"Ingress": ":", "Engine": "-", "Postprocess": "--"}
# Users, and for how many seconds.
STAGES = [(2, 30), (10, 80), (28, 100), (10, 60), (2, 70)]
BIN_S = 5


def plot(rows: list[dict], outcomes: list[Outcome], start: float, file: str) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    users, replicas, latency = figure.subplots(3, sharex=True, height_ratios=[1, 1.3, 2])
    seconds = [row["at"] - start for row in rows]
    users.step(seconds, [row["users"] for row in rows], where="post", color="black")
    users.set(ylabel="users", ylim=(0, None))
    for name, style in DEPLOYMENTS.items():
        replicas.step(seconds, [row[name] for row in rows], style, where="post", label=name)
    replicas.set(ylabel="replicas", yticks=[1, 2, 3])
    replicas.legend()

    bins = np.array([(one.began - start) // BIN_S for one in outcomes])
    waits = np.array([one.first_at - one.began for one in outcomes])
    filled = np.unique(bins)
    for percentile in (50, 99):
        heights = [1e3 * np.percentile(waits[bins == one], percentile) for one in filled]
        latency.plot((filled + 0.5) * BIN_S, heights, label=f"p{percentile}")
    latency.set(xlabel="seconds", ylabel="time to first token, ms", yscale="log")
    latency.legend()
    figure.savefig(file, dpi=100)


def main(file: str) -> None:
    bodies = repeat(completion([5] * 32, 200))
    rows, all_outcomes, crowds = [], [], []
    with tempfile.TemporaryDirectory() as folder, Cluster(show_log=False) as cluster:
        cluster.start(
            engine_nodes=3,
            model=save_servable(Path(folder)).name,
            dtype="float32",
            max_num_seqs=10,
            engine_max_replicas=3,
            ingress_max_replicas=2,
            ingress_target_requests=16,
            postprocess_max_replicas=2,
            postprocess_target_busy=0.05,
            upscale_delay_s=2,
            downscale_delay_s=10,
        )
        start = time.monotonic()
        for users, seconds in STAGES:
            while sum(size for size, _ in crowds) > users:
                crowds.pop()[1].close()
            if more := users - sum(size for size, _ in crowds):
                crowds.append((more, crowd := contextlib.ExitStack()))
                all_outcomes.append(crowd.enter_context(in_background(cluster.url, bodies, more)))
            end = time.monotonic() + seconds
            while (now := time.monotonic()) < end:
                rows.append({"at": now, "users": users, **cluster.replicas()})
                time.sleep(1)
        crowds.pop()[1].close()
    outcomes = [one for crowd in all_outcomes for one in crowd]
    print(len(outcomes), "requests,", sum(bool(one.error) for one in outcomes), "failed")
    plot(rows, [one for one in outcomes if not one.error], start, file)


if __name__ == "__main__":
    main(sys.argv[1])
