"""Rayloom beside another server, on the GPU if there is one: python -m perf.peers"""

import argparse
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

from harness.serving.server import BIN, Server, wait_until
from perf.measuring import measure
from perf.shapes import SHAPES, save_shape
from perf.workloads import CPU_SUITES, GPU_SUITES, Suite, Workload

ON_GPU = shutil.which("nvidia-smi") is not None
SUITES = GPU_SUITES if ON_GPU else CPU_SUITES
# By workload, and then by figure.
Results = dict[str, dict[str, Any]]


@contextmanager
def gpu_utilization() -> Iterator[list[int]]:
    """The percentage of each tenth of a second in which a kernel ran. Empty without a GPU."""
    samples: list[int] = []
    if not ON_GPU:
        yield samples
        return
    query = "nvidia-smi -i 0 --query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 100"
    with subprocess.Popen(query.split(), stdout=subprocess.PIPE) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
        samples += map(int, sampler.communicate()[0].split())


def run(server: Server, model: str, load: Workload, share: float) -> dict[str, Any]:
    users, requests = (max(round(count * share), 1) for count in (load.users, load.requests))
    flags = load.flags
    if ON_GPU:
        flags += f" --num-processes 4 --num-warmups {min(users, 128)}"
    else:
        # The workload's own requests would take a CPU as long as the measurement does.
        measure(server, min(users, 4), min(users, 4), 48, 2, flags, model)
    with gpu_utilization() as samples:
        result = measure(server, users, requests, load.tokens_in, load.tokens_out, flags, model)
    # The samples before these are from the making of prompts and the warm-up.
    during = samples[-max(int(result["duration"] * 10), 1) :]
    return result | {"gpu_busy": mean(during) if during else None}


def command_line(program: str, suite: Suite, port: int) -> list[str]:
    if "{port}" in program:
        return shlex.split(program.replace("{port}", str(port)))
    # vLLM's beam search asks its engine for twice the width in logprobs.
    flags = f"{suite.flags} --max-logprobs 256 --host 127.0.0.1 --port {port}"
    return [*shlex.split(program), "serve", suite.model, *flags.split()]


def serve_and_run(program: str, suite: Suite, options: argparse.Namespace) -> list[Results]:
    runs: list[Results] = [{} for _ in range(options.runs)]
    with Server(show_log=False) as server:
        server.environment["VLLM_NO_USAGE_STATS"] = "1"
        began, command = time.monotonic(), command_line(program, suite, server.port)
        server.launch(*command)
        wait_until(server.is_healthy, seconds=1200)
        print(f"  {Path(command[0]).name} is healthy after {time.monotonic() - began:.0f} s")
        for results, (name, load) in product(runs, suite.workloads.items()):
            results[name] = result = run(server, suite.model, load, options.share)
            shown = (f"{figure} {result[figure]:,.3f}" for figure in load.targets)
            print(f"    {name}:", *shown, flush=True)
    return runs


def compare(name: str, load: Workload, ours: list[Results], theirs: list[Results]) -> None:
    def both(figure: str) -> list[float]:
        return [median(one[name][figure] for one in rounds) for rounds in (ours, theirs)]

    for figure, target in load.targets.items():
        our, their = both(figure)
        times = their / our if figure.endswith("_ms") else our / their
        verdict = f", {'meets' if times >= target else 'MISSES'} {target}" if target else ""
        print(f"  {name}: {figure} {our:,.3f} against {their:,.3f}, {times:.2f} times{verdict}")
    if ON_GPU:
        print("  {}: GPU busy {:.0f}% against {:.0f}%".format(name, *both("gpu_busy")))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer",
        default="vllm",
        help="A program that takes vLLM's `serve MODEL FLAGS`, or a whole command with {port}.",
    )
    parser.add_argument("--flags", default="", help="More flags for Rayloom alone.")
    parser.add_argument("--peer-flags", default="", help="More flags for the peer alone.")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--workloads", nargs="+", help="Only those of these names.")
    parser.add_argument("--rounds", type=int, default=1, help="Starts of each server, in turns.")
    parser.add_argument("--runs", type=int, default=3, help="Runs after each start, for medians.")
    parser.add_argument("--share", type=float, default=1, help="Scales users and requests.")
    options = parser.parse_args()
    if not shutil.which(program := shlex.split(options.peer)[0]):
        parser.error(f"{program} is not installed; give its path as --peer")
    known = {name for suite in options.suites for name in SUITES[suite].workloads}
    if unknown := set(options.workloads or ()) - known:
        parser.error(f"no workload is named {min(unknown)}; there are {', '.join(sorted(known))}")
    options.workloads = options.workloads or known
    return options


def main() -> None:
    options = parse_options()
    for title in options.suites:
        suite = SUITES[title]
        chosen = {name: load for name, load in suite.workloads.items() if name in options.workloads}
        if not chosen:
            continue
        print(title, flush=True)
        ours, theirs = [], []
        with tempfile.TemporaryDirectory() as folder:
            model = save_shape(suite.model, Path(folder)) if suite.model in SHAPES else suite.model
            suite = replace(suite, model=model, workloads=chosen)
            for_us, for_peer = (
                replace(suite, flags=f"{suite.flags} {more}")
                for more in (options.flags, options.peer_flags)
            )
            for _ in range(options.rounds):
                ours += serve_and_run(shlex.quote(str(BIN / "rayloom")), for_us, options)
                theirs += serve_and_run(options.peer, for_peer, options)
        for name, load in chosen.items():
            compare(name, load, ours, theirs)


if __name__ == "__main__":
    main()
