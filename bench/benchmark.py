"""One measurement: requests made, sent and summed up as a result."""

import contextlib
import math
import secrets
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import BenchError
from bench.load.replicas import ReplicaSamples, watching_replicas
from bench.load.run import Run, arrival_times, run_load
from bench.load.target import find_target
from bench.results import stored
from bench.results.figures import (
    TimedRequest,
    details,
    failures,
    replicas_over_time,
    summarise,
    warnings,
)
from bench.workload.requests import Request, Workload


class Benchmark:
    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._target = target = find_target(options)
        self.workload = Workload(options, target.model, target.tokenizer, target.context)
        self._taken = 0

    def measure(self, rates: NDArray[np.float64], concurrency: int | None) -> dict[str, Any]:
        """A request for each rate. Every call draws new prompts."""
        options = self._options
        for_prompts, for_arrivals = np.random.default_rng([options.seed, self._taken]).spawn(2)
        warm_ups = 0 if self._taken else options.num_warmups
        self._taken += 1
        # An earlier run with this seed, or with this file, has left the same prompts in the cache.
        salt = {"cache_salt": secrets.token_hex(8)} if self._target.takes_salt else {}
        requests = self.workload.requests(warm_ups + len(rates), for_prompts, **salt)
        if warm_ups:
            self._warm_up(requests[len(rates) :], concurrency)
        requests = requests[: len(rates)]
        arrivals = self.workload.arrivals or arrival_times(rates, options.burstiness, for_arrivals)
        replicas: ReplicaSamples = {}
        with contextlib.ExitStack() as stack:
            # Only a file shows the replicas, and scraping costs the server a little.
            if stored.wants_file(options):
                stack.enter_context(watching_replicas(self._target, replicas))
            run = self._send(requests, arrivals, concurrency)
        timed = self._timed(run, requests)
        load = {
            "num_prompts": len(requests),
            "request_rate": _storable(len(rates) / arrivals[-1] if arrivals[-1] else math.inf),
            "burstiness": _storable(options.burstiness),
            "max_concurrency": concurrency,
            "interrupted": run.interrupted,
            "warnings": list(warnings(run, requests)),
            "failures": failures(run),
        }
        figures = summarise(timed, options.metric_percentiles, dict(options.goodput))
        if replicas and timed:
            figures["timeline"]["replicas"] = replicas_over_time(replicas, run.start)
        return self.heading() | load | figures | (details(timed) if options.save_detailed else {})

    def heading(self) -> dict[str, Any]:
        options = self._options
        heading = {
            "date": time.strftime("%Y%m%d-%H%M%S"),
            "backend": options.backend,
            "label": options.label,
            "model_id": options.model or self._target.model,
            "tokenizer_id": self._target.tokenizer,
            "dataset_name": options.dataset_name,
            "seed": options.seed,
            "targets_ms": dict(options.goodput),
        }
        if options.dataset_name == "timed_trace":
            heading["trace"] = {"file": options.dataset_path.name} | {
                name.removeprefix("timed_trace_"): value
                for name, value in vars(options).items()
                if name.startswith(("timed_trace_", "self_timed")) and value is not None
            }
        return heading

    def _warm_up(self, requests: list[Request], concurrency: int | None) -> None:
        run = self._send(requests, [0.0] * len(requests), concurrency)
        if run.interrupted:
            raise KeyboardInterrupt
        if all(answer.error for answer in run.answers):
            raise BenchError(f"every warm-up request failed: {run.answers[0].error!r}")

    def _send(self, requests: list[Request], arrivals: list[float], concurrency: int | None) -> Run:
        bodies, options = [request.body for request in requests], self._options
        return run_load(
            self._target, bodies, arrivals, concurrency, options.num_processes, options.disable_tqdm
        )

    def _timed(self, run: Run, requests: Sequence[Request]) -> list[TimedRequest]:
        timed = []
        for answer in run.answers:
            inputs = answer.input_tokens or requests[answer.index].input_tokens
            if (outputs := 0 if answer.error else answer.output_tokens) is None:
                [outputs] = self.workload.counter.lengths([answer.text])
            timed.append(TimedRequest(answer, run.start, inputs, outputs))
        return timed


def _storable(value: float) -> float | str:
    """JSON has no infinity, so vLLM writes it as text."""
    return "inf" if math.isinf(value) else float(f"{value:.9g}")
