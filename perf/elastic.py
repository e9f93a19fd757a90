"""How fast real servers wake and scale, with default delays: python -m perf.elastic wake|burst|jump

`jump` also asks the simulator the same, and draws its last run in a file if one is named.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bench.workload.traces import read_trace
from harness.fleet.actors import Hardware
from harness.fleet.app import SimulatedApp
from harness.models.text import SMOLLM, save_servable
from harness.serving import paced
from harness.serving.load import completion, in_background, run_users
from harness.serving.server import BIN, Server, wait_until

RUNS = 3
# One paced engine answers about two requests a second, and the load jumps to three times that.
SLOTS, STEP_S, OUTPUT_TOKENS = 4, 0.04, 50
CALM_S, CALM_RATE, JUMP_S, JUMP_RATE, AFTER_S = 20, 0.5, 60, 6, 20


@contextmanager
def serving(model: str, flags: str, is_paced: bool = False) -> Iterator[Server]:
    with Server(show_log=False) as server:
        if is_paced:
            server.run_in_every_process(paced)
            # On the CPU, a step takes two calls of the engine: one to run it, and one to commit it.
            paced.set_shortest_step(server, STEP_S / 2)
        server.launch(BIN / "rayloom", "serve", model, f"--port={server.port}", *flags.split())
        server.wait_until_healthy()
        time.sleep(5)
        yield server


def wake() -> dict[str, float]:
    """The seconds to a first token: when no engine has run yet, and after one has gone to sleep."""
    flags = "--engine-replicas=0 --engine-max-replicas=1 --downscale-delay-s=3"
    with serving(SMOLLM, flags) as server:
        waits = {}
        for name in "first wake, s", "later wake, s":
            wait_until(lambda: not server.descendants("Engine"))
            time.sleep(3)
            [outcome] = run_users(server.url, [completion("The weaver set up her loom", 8)], 1)
            waits[name] = outcome.first_at - outcome.began
        return waits


def burst() -> dict[str, float]:
    """Sixty requests at once, on an engine of two slots."""
    with serving(SMOLLM, "--max-num-seqs=2 --engine-max-replicas=2") as server:
        bodies = [completion("The weaver set up her loom", 64)] * 60
        with in_background(server.url, bodies, 60) as outcomes:
            began = time.monotonic()
            wait_until(lambda: server.metric("vllm:num_requests_running") > 2)
        assert not any(one.error for one in outcomes)
        # The metrics lag, so the moment comes from the streams: the first time that three flowed.
        firsts, ends = (
            np.sort([getattr(one, at) for one in outcomes]) for at in ("first_at", "ended")
        )
        flowing = np.arange(1, 61) - ends.searchsorted(firsts + 0.2)
        return {
            "second engine at work, s": firsts[np.argmax(flowing > 2)] - began,
            "all answered, s": ends[-1] - began,
        }


def figures_of_a_jump(sent_at: np.ndarray, ttft_s: np.ndarray) -> dict[str, float]:
    """Recovery ends with the last request that waits over 1 s, which is stricter than a p95."""
    sent_at = sent_at - sent_at.min()
    return {
        "recovery, s": sent_at[ttft_s > 1].max() - CALM_S,
        "longest first token, s": ttft_s.max(),
        "requests over 1 s": (ttft_s > 1).sum(),
    }


def jump(plot: str | None = None) -> dict[str, float]:
    stages = (CALM_S, CALM_RATE), (JUMP_S, JUMP_RATE), (AFTER_S, CALM_RATE)
    gaps = [1 / rate for seconds, rate in stages for _ in range(round(seconds * rate))]
    with tempfile.TemporaryDirectory() as name:
        folder, sizes = Path(name), {"input_length": 32, "output_length": OUTPUT_TOKENS}
        rows = ({"timestamp": 1e3 * at} | sizes for at in np.cumsum([0, *gaps]))
        (trace := folder / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
        flags = f"--max-num-seqs={SLOTS} --engine-max-replicas=8 --dtype=float32"
        with serving(save_servable(folder / "model").name, flags, is_paced=True) as server:
            [lone] = run_users(server.url, [completion([5], 101)], 1)
            command = f"bench serve --port={server.port} --dataset-name=timed_trace --disable-tqdm"
            command += f" --dataset-path={trace} --result-filename={folder}/jump.json"
            command += " --save-detailed --plot-timeline --goodput=ttft:1000 --label=measured"
            subprocess.run([BIN / "rayloom", *command.split()], check=True, capture_output=True)
            engines, log = server.replicas()["Engine"], server.log
        result = json.loads((folder / "jump.json").read_text())
        assert not result["failed"]
        if plot:
            shutil.copy(folder / "jump.timeline.png", plot)
        requests = read_trace(trace)

    # It is given the real engines' step, and the time from the first decision to its engines.
    asked, *_ = seconds_of(log, "Engine goes from 1")
    count = int(re.findall(r"Engine goes from 1 to (\d+)", log)[0])
    start_s = np.mean(seconds_of(log, r"Engine \d+ .* is ready")[1:count]) - asked
    hardware = Hardware(SLOTS, 512, 10**5, weights_s=(lone.ended - lone.first_at) / 100)
    app = SimulatedApp(hardware, start_s, engine_max_replicas=8).run(
        lambda one: one.replay(requests)
    )
    real = figures_of_a_jump(np.array(result["start_times"]), np.array(result["ttfts"]))
    simulated = figures_of_a_jump(*np.array(app.outcomes).T[:2])
    return (
        real
        | {"engines": engines, "their start, s": start_s}
        | {f"simulated {name}": figure for name, figure in simulated.items()}
        | {"simulated engines": app.replicas[-1][1]}
    )


def seconds_of(log: str, pattern: str) -> list[float]:
    stamps = re.findall(rf"(\S+) (\S+),(\d+) rayloom -- {pattern}", log)
    return [np.datetime64("{}T{}.{}".format(*stamp)).astype(int) / 1e3 for stamp in stamps]


def main(name: str, *arguments: str) -> None:
    measure = {"wake": wake, "burst": burst, "jump": jump}[name]
    runs = [measure(*arguments) for _ in range(RUNS)]
    for figure in runs[0]:
        each = [run[figure] for run in runs]
        print(f"{figure}: {np.median(each):.3g}, of", *(f"{one:.3g}" for one in each))


if __name__ == "__main__":
    main(*sys.argv[1:])
