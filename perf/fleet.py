"""Simulates up to 64 H100s behind the real router, line and policy: python -m perf.fleet --help"""

import argparse
import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np

from bench.results.plot import draw_timeline
from bench.workload.traces import read_trace
from deployments.transport.dispatcher import Dispatcher
from deployments.transport.replica_set import ReplicaLink
from harness.fleet.actors import Hardware
from harness.fleet.app import SimulatedApp

# NVIDIA's figures for an H100 SXM are 3.35 TB/s and 989 TFLOP/s in bfloat16. It is assumed that an
# engine reaches 70% of the first and 50% of the second.
BYTES_PER_S, FLOPS = 0.7 * 3.35e12, 0.5 * 989e12
# Mistral Small 3 in bfloat16, with the engine's default limits and 90% of 80 GB.
PARAMETERS, KV_BYTES = 23.6e9, 160 * 2**10
H100 = Hardware(
    slots=512,
    step_tokens=8192,
    kv_tokens=int((72e9 - 2 * PARAMETERS) / KV_BYTES),
    weights_s=2 * PARAMETERS / BYTES_PER_S,
    token_s=2 * PARAMETERS / FLOPS,
    context_token_s=KV_BYTES / BYTES_PER_S,
)
PROMISE_S, BIN_S = 2.0, 10
# No request is refused, so that a late one counts as late.
UNLIMITED = {"max_open_choices": 10**9, "max_queue_length": 10**9}


class SummedLoadPolicy:
    """The baseline: Serve's delays and timers, on the sum of the engines' slots or KV in use."""

    def __init__(self, target_load: float) -> None:
        self.app: SimulatedApp
        self._target_load, self._loads = target_load, deque(maxlen=24)
        self._needed, self._ticks, self._direction, self._since = 0, 0, 0, 0.0

    def __call__(self, context):
        """It averages over 12 s, hears every 10 s, and waits 10 s to add and 300 s to remove."""
        self._loads.append(sum(one.snapshot.demand for one in self.app.engines))
        if self._ticks % 20 == 0:
            self._needed = math.ceil(fmean(self._loads) / self._target_load)
        self._ticks += 1
        target, now = context.target_num_replicas, time.monotonic()
        if (direction := np.sign(self._needed - target)) != self._direction:
            self._direction, self._since = direction, now
        if now - self._since < (10 if direction > 0 else 300):
            return target, {}
        self._direction = 0
        return self._needed, {}


def scaled_trace(file: Path, peak: int, spread_s: float) -> np.ndarray:
    """Copies each request, until the busiest 10 s fill 80% of `peak` engines with prompts.

    Each copy comes up to `spread_s` later. A minute keeps each minute's rate, and 0 each second's.
    """
    rows, random = np.array([one[:3] for one in read_trace(file)]), np.random.default_rng(0)

    def copied(copies: int) -> np.ndarray:
        many = rows.repeat(copies, axis=0)
        many[:, 0] += random.uniform(0, spread_s, len(many))
        return many[many[:, 0].argsort()]

    trial = copied(32)
    busiest = np.bincount((trial[:, 0] // BIN_S).astype(int), trial[:, 1]).max() / 32
    return copied(max(round(0.8 * peak * BIN_S / (busiest * H100.token_s)), 1))


def replay(trace: np.ndarray, fleet: str, peak: int, start_s: float) -> SimulatedApp:
    kind, _, figure = fleet.partition(":")
    scaled = {"engine_max_replicas": peak, "initial": peak}
    keys = {
        "fixed": lambda: {"engine_replicas": int(figure)},
        "load": lambda: scaled | {"engine_target_load": float(figure)},
        "ttft": lambda: scaled | {"target_ttft_s": float(figure)},
        "summed": lambda: scaled | {"policy": SummedLoadPolicy(float(figure))},
    }[kind]()
    app = SimulatedApp(H100, start_s, **keys, **UNLIMITED)
    with contextlib.ExitStack() as patches:
        if policy := keys.get("policy"):
            # It sees only what is in the engines, so they get each request at once.
            policy.app = app
            patches.enter_context(patch.object(ReplicaLink, "has_room", lambda *_: True))
        requests = ((at, int(prompt), int(output)) for at, prompt, output in trace.tolist())
        return app.run(lambda app: app.replay(requests))


def timeline(app: SimulatedApp) -> dict:
    sent_at, ttft_s, _ = np.array(sorted(app.outcomes)).T
    edges = np.arange(0, sent_at[-1] + BIN_S, BIN_S)
    bins = np.split(1e3 * ttft_s, sent_at.searchsorted(edges[1:-1]))
    seconds, _, running = np.array(app.replicas).T
    return {
        "seconds": edges[1:] - BIN_S / 2,
        "request_rate": [len(one) / BIN_S for one in bins],
        "median_ttft_ms": [np.median(one) if len(one) else None for one in bins],
        "p99_ttft_ms": [np.percentile(one, 99) if len(one) else None for one in bins],
        "replicas": {"seconds": seconds, "counts": {"Engine": running}},
    }


def compare_fleets(options: argparse.Namespace) -> None:
    trace, results = scaled_trace(options.file, options.peak, options.spread_s), {}
    print(f"{len(trace):,} requests. All figures are simulated.")
    for fleet in options.fleets:
        app = replay(trace, fleet, options.peak, options.start_s)
        ttft_s = np.array([one.ttft_s for one in app.outcomes])
        print(
            f"{fleet:12} {np.mean(ttft_s <= PROMISE_S):7.2%} within {PROMISE_S:g} s, "
            f"p99 {np.percentile(ttft_s, 99):5.2f} s, "
            f"{app.engine_seconds / 3600:5.1f} engine-hours",
            flush=True,
        )
        results[Path(fleet)] = {"label": f"{fleet}, simulated", "timeline": timeline(app)}
    if options.plot:
        draw_timeline(results).savefig(options.plot, dpi=80)


def saturate(engines: int, ingresses: int = 1, seconds: float = 30, users: int = 96) -> dict:
    """So many users for each engine send prompts of about 1,024 tokens, and stream about 64."""
    random, routing_s, route = np.random.default_rng(0), [], Dispatcher._route

    def timed_route(*arguments):
        began = time.process_time()
        chosen = route(*arguments)
        routing_s.append(time.process_time() - began)
        return chosen

    async def user(app):
        while time.monotonic() < seconds:
            await app.ask(int(random.integers(512, 1536)), int(random.integers(32, 96)))

    keys = {"engine_replicas": engines, "engine_max_replicas": None, "ingress_replicas": ingresses}
    app = SimulatedApp(H100, 0, streams=True, **keys, **UNLIMITED)
    with patch.object(Dispatcher, "_route", timed_route):
        app.run(lambda app: asyncio.gather(*(user(app) for _ in range(users * engines))))
    # The first third fills the engines.
    started = sum(seconds / 3 < sent + ttft_s <= seconds for sent, ttft_s, _ in app.outcomes)
    return {
        "rate": started / (seconds * 2 / 3),
        "calls": app.calls.total() / len(app.outcomes),
        "routing_s": np.median(routing_s),
    }


def compare_sizes(options: argparse.Namespace) -> None:
    print("Rates and calls are simulated. Routing is real CPU time.")
    one = saturate(1, seconds=600)["rate"]
    for engines in 1, 4, 16, 64:
        rate, calls, routing_s = saturate(engines, options.ingresses, 30 + 600 / engines).values()
        print(
            f"{engines:2} engines: {rate:6.1f} requests/s, {rate / one / engines:6.1%} of as many "
            f"alone; for each, {calls:4.1f} calls and {1e6 * routing_s:4.0f} µs of routing",
            flush=True,
        )


def main() -> None:
    commands = (parser := argparse.ArgumentParser("perf.fleet")).add_subparsers(required=True)
    sizes = commands.add_parser("sizes", help="throughput and overhead from 1 to 64 engines")
    sizes.add_argument("--ingresses", type=int, default=1)
    sizes.set_defaults(run=compare_sizes)
    trace = commands.add_parser("trace", help="first tokens and engine-hours on a trace")
    trace.add_argument("file", type=Path, help="In Azure's or Mooncake's format.")
    trace.add_argument(
        "fleets",
        nargs="+",
        help="fixed:ENGINES, load:ENGINE_TARGET_LOAD, ttft:TARGET_TTFT_S, or summed:TARGET for the "
        "baseline policy. Those that scale begin at the peak.",
    )
    trace.add_argument("--peak", type=int, default=64, help="The most engines.")
    trace.add_argument(
        "--start-s", type=float, default=30, help="How long an engine's start takes."
    )
    trace.add_argument("--spread-s", type=float, default=60, help="Of the copies of one request.")
    trace.add_argument("--plot", help="A PNG file.")
    trace.set_defaults(run=compare_fleets)
    logging.getLogger("rayloom").setLevel(logging.ERROR)
    (options := parser.parse_args()).run(options)


if __name__ == "__main__":
    main()
