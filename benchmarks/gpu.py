"""Rayloom beside vLLM on one GPU, with random weights: python -m benchmarks.gpu"""

import argparse
import json
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from benchmarks.measuring import GREEDY_IDS, measure
from benchmarks.shapes import SHAPES, save_shape
from tests.e2e.server import BIN, Server, wait_until

STOPS = json.dumps({"stop": ["\n\nUser:", "</answer>", "###", "Observation:"]})
SAMPLED_CHAT = f"--backend openai-chat --temperature 1 --top-p 0.9 --extra-body '{STOPS}'"
TOKENS, REQUESTS = "output_throughput", "request_throughput"
FIRST, SLOW_FIRST = "median_ttft_ms", "p99_ttft_ms"
PACE, WHOLE = "median_tpot_ms", "median_e2el_ms"


class Workload(NamedTuple):
    users: int
    requests: int
    tokens_in: int
    tokens_out: int
    # How many times better than the peer each figure should be. None: it is only shown.
    targets: dict[str, float | None]
    flags: str = GREEDY_IDS


def _search(width: int, users: int, requests: int, tokens: int, times: float) -> Workload:
    targets = {WHOLE if users == 1 else REQUESTS: times}
    return Workload(users, requests, 512, tokens, targets, f"{GREEDY_IDS} --beam-width {width}")


_SINGLE = Workload(1, 6, 220, 200, {PACE: 1, FIRST: None})
_BEAMS = {
    "beam30": _search(30, 1, 8, 8, times=5),
    "beam30-busy": _search(30, 16, 64, 8, times=10),
    "beam128": _search(128, 1, 4, 8, times=10),
    "beam4-long": _search(4, 16, 32, 64, times=5),
}
WORKLOADS = {
    "135m": {
        "high-qps": Workload(512, 6000, 220, 200, {TOKENS: 1.5}),
        "short": Workload(512, 10_000, 32, 16, {REQUESTS: 1.5}),
    },
    "1b": {
        "single": _SINGLE,
        "high-qps": Workload(512, 6000, 220, 200, {TOKENS: 1.2, SLOW_FIRST: 1}),
        "chat-sampled": Workload(512, 3000, 220, 200, {TOKENS: 1.2, SLOW_FIRST: 1}, SAMPLED_CHAT),
        **{
            f"{users} users": Workload(users, max(4 * users, 32), 220, 200, {TOKENS: None})
            for users in (8, 64, 2048)
        },
        **_BEAMS,
    },
    "8b": {
        "single": _SINGLE,
        "high-qps": Workload(256, 1024, 220, 200, {TOKENS: 1}),
        "long-prompt": Workload(128, 256, 1024, 256, {TOKENS: 1}),
        **_BEAMS,
    },
}


@contextmanager
def gpu_utilization() -> Iterator[list[int]]:
    """The percentage of each tenth of a second in which a kernel ran. Empty without a GPU."""
    samples: list[int] = []
    if not shutil.which("nvidia-smi"):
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
    flags = f"{load.flags} --num-processes 4 --num-warmups {min(users, 128)}"
    with gpu_utilization() as samples:
        result = measure(server, users, requests, load.tokens_in, load.tokens_out, flags, model)
    # The samples before these are from the making of prompts and the warm-up.
    during = samples[-max(int(result["duration"] * 10), 1) :]
    return result | {"busy": f"{mean(during):.0f}%" if during else "unknown"}


def serve_and_run(command: list[str], shape: str, model: str, share: float) -> dict[str, Any]:
    with Server(show_log=False) as server:
        server.environment["VLLM_NO_USAGE_STATS"] = "1"
        # vLLM's beam search asks its engine for twice the width in logprobs.
        flags = f"--load-format dummy --max-logprobs 256 --host 127.0.0.1 --port {server.port}"
        server.launch(*command, "serve", model, *flags.split())
        wait_until(server.is_healthy, seconds=900)
        return {name: run(server, model, load, share) for name, load in WORKLOADS[shape].items()}


def comparison(figure: str, ours: float, theirs: float, target: float | None) -> str:
    times = theirs / ours if figure.endswith("_ms") else ours / theirs
    verdict = f", {'meets' if times >= target else 'MISSES'} {target}" if target else ""
    return f"{figure} {ours:,.2f} against {theirs:,.2f}, {times:.2f} times as good{verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default="vllm", help="The program that takes `serve MODEL`.")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--share", type=float, default=1, help="Scales users and requests.")
    options = parser.parse_args()
    if not shutil.which((peer := shlex.split(options.peer))[0]):
        parser.error(f"{peer[0]} is not installed; give its path as --peer")
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            model = save_shape(shape, Path(folder))
            ours, theirs = (
                serve_and_run(command, shape, model, options.share)
                for command in ([str(BIN / "rayloom")], peer)
            )
        for name, load in WORKLOADS[shape].items():
            print(f"{shape} {name}: GPU busy {ours[name]['busy']} against {theirs[name]['busy']}")
            for figure, target in load.targets.items():
                print(" ", comparison(figure, ours[name][figure], theirs[name][figure], target))


if __name__ == "__main__":
    main()
