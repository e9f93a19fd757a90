"""What `rayloom bench serve`, `sweep` and `plot` do. Each returns its exit status."""

import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import BenchError
from bench.benchmark import Benchmark
from bench.load.run import RAMPS
from bench.results import stored
from bench.results.table import notes, number, row, table

INTERRUPTED = 130
_FEWEST_IN_A_STEP = 10
_SWEEP_COLUMNS = {
    "output_throughput": "tokens/s",
    "p99_ttft_ms": "p99 TTFT",
    "p99_tpot_ms": "p99 TPOT",
    "p99_e2el_ms": "p99 E2EL",
}


def serve(options: Namespace) -> int:
    rates_of = _rates(options)
    stored.check_destination(options)
    benchmark = Benchmark(options)
    count = benchmark.workload.count_for(options.num_prompts)
    result = benchmark.measure(rates_of(count), options.max_concurrency)
    print(*table(result, options.percentile_metrics, options.metric_percentiles), sep="\n")
    file = _save(result, options, f"{result['request_rate']}qps")
    if file and options.plot_timeline:
        _plot([file], file.with_suffix(".timeline.png"), over_time=True)
    return INTERRUPTED if result["interrupted"] else int(not result["completed"])


def sweep(options: Namespace) -> int:
    if not options.goodput:
        raise BenchError("a sweep needs latency targets, such as --goodput ttft:500 tpot:50")
    stored.check_destination(options)
    benchmark, runs, interrupted = Benchmark(options), [], False
    search = RateSearch(options.start_rate, options.min_rate, options.max_rate, options.precision)
    print(row("Requests/s", "met", *_SWEEP_COLUMNS.values()), flush=True)
    try:
        while rate := search.next_rate():
            count = max(math.ceil(rate * options.step_seconds), _FEWEST_IN_A_STEP)
            count = benchmark.workload.count_for(count)
            if (result := benchmark.measure(np.full(count, rate), None))["interrupted"]:
                raise KeyboardInterrupt
            runs.append(result | {"request_rate": rate})
            search.record(rate, passed := result["attainment"] >= options.attainment)
            title = f"{rate:<8g}{'passes' if passed else 'misses'}"
            cells = (number(result[key]) for key in _SWEEP_COLUMNS)
            line = row(title, f"{result['attainment']:.1%}", *cells)
            print(line, *notes(result), sep="\n", flush=True)
            if not result["completed"]:
                break
    except KeyboardInterrupt:
        interrupted = True
    print(f"{'Interrupted. ' * interrupted}{search.verdict()}")
    if runs:
        found = {"highest_rate": search.passed, "interrupted": interrupted, "runs": runs}
        _save(benchmark.heading() | found, options, "sweep")
    return INTERRUPTED if interrupted else int(not search.passed)


def plot(options: Namespace) -> int:
    _plot(options.results, options.output, options.plot_timeline)
    return 0


def _plot(files: list[Path], output: Path, over_time: bool) -> None:
    from bench.results import plot  # matplotlib is slow to load

    (plot.plot_timeline if over_time else plot.plot)(files, output)
    print(f"Drew {output}")


def _rates(options: Namespace) -> Callable[[int], np.ndarray]:
    """From a number of requests to the rate of each."""
    ends = options.ramp_up_start_rps, options.ramp_up_end_rps
    ramps = options.ramp_up_strategy or any(ends)
    if options.dataset_name == "timed_trace":
        has_rate = ramps or math.isfinite(options.request_rate) or options.burstiness != 1
        if options.self_timed is not False and has_rate:
            raise BenchError(
                "a trace has its own times; give --timed-trace-speedup to change its rate, or "
                "--no-self-timed to use --request-rate, --burstiness or a ramp"
            )
        if options.self_timed is False and options.timed_trace_speedup != 1:
            raise BenchError("--timed-trace-speedup needs the times that --no-self-timed ignores")
    if not ramps:
        return partial(np.full, fill_value=options.request_rate)
    if not all(ends) or math.isfinite(options.request_rate):
        raise BenchError("a ramp needs --ramp-up-start-rps and -end-rps, and no --request-rate")
    return partial(RAMPS[options.ramp_up_strategy or "linear"], *ends)


def _save(result: dict[str, Any], options: Namespace, load: str) -> Path | None:
    if not stored.wants_file(options):
        return None
    # What the run itself has recorded wins.
    file = stored.save(dict(options.metadata) | result, options, load)
    print(f"Saved {file}")
    return file


class RateSearch:
    """Doubles or halves until one rate passes and another fails, and then bisects."""

    def __init__(self, start: float, lowest: float, highest: float, precision: float) -> None:
        self._start, self._lowest, self._highest = start, lowest, highest
        self._precision = precision
        self.passed: float | None = None
        self.missed: float | None = None

    def next_rate(self) -> float | None:
        passed, missed = self.passed, self.missed
        if passed and missed:
            close = missed <= passed * (1 + self._precision)
            return None if close else float(f"{math.sqrt(passed * missed):.4g}")
        if passed:
            return min(2 * passed, self._highest) if passed < self._highest else None
        if missed:
            return max(missed / 2, self._lowest) if missed > self._lowest else None
        return min(max(self._start, self._lowest), self._highest)

    def record(self, rate: float, passed: bool) -> None:
        if passed:
            self.passed = rate
        else:
            self.missed = rate

    def verdict(self) -> str:
        if not self.passed:
            return "No rate that was tried meets the targets."
        above = f"{self.missed:g} does not" if self.missed else "no higher rate was tried"
        return f"{self.passed:g} requests/s meets the targets; {above}."
