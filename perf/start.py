"""What `rayloom serve` takes to start and to rest. Each figure is the median of three starts.

python -m perf.start [flags of `rayloom serve`]
"""

import contextlib
import statistics
import sys
import time

import psutil

from harness.models.text import SMOLLM
from harness.serving.server import BIN, Server

STARTS = 3
SETTLING_S, RESTING_S = 5, 20


def cpu_seconds(processes: list[psutil.Process]) -> dict[psutil.Process, float]:
    seconds = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds[process] = sum(process.cpu_times()[:2])
    return seconds


def start_and_rest(flags: list[str]) -> dict[str, float]:
    with Server(show_log=False) as server:
        began = time.monotonic()
        server.launch(BIN / "rayloom", "serve", SMOLLM, "--port", str(server.port), *flags)
        server.wait_until_healthy()
        to_healthy = time.monotonic() - began
        time.sleep(SETTLING_S)
        family = [psutil.Process(server.process.pid), *server.descendants()]
        before = cpu_seconds(family)
        time.sleep(RESTING_S)
        after = cpu_seconds(family)
        return {
            "seconds to healthy": to_healthy,
            "processes": len(after),
            "MiB, as the sum of PSS": sum(one.memory_full_info().pss for one in after) >> 20,
            "cores when idle": sum(after[one] - before[one] for one in after) / RESTING_S,
        }


def main() -> None:
    runs = [start_and_rest(sys.argv[1:]) for _ in range(STARTS)]
    for name in runs[0]:
        figures = [run[name] for run in runs]
        each = ", ".join(f"{figure:.4g}" for figure in figures)
        print(f"{statistics.median(figures):.4g} {name} ({each})")


if __name__ == "__main__":
    main()
