"""A run's figures, by the definitions of `vllm bench serve`, and the reasons to doubt them.

Only completed requests count.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.load.client import Answer
from bench.load.replicas import ReplicaSamples
from bench.load.run import Run
from bench.workload.requests import Request

METRICS = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2el": "End-to-end latency",
    "client_queue_time": "Wait in the client",
    "e2el_including_client_queue": "End-to-end, with that wait",
}
_MOST_BINS = 120

_MOST_BUSY, _MOST_LATE = 0.85, 0.1
_VARYING = re.compile(r"(?<!HTTP )\b\w*\d\w*")


@dataclass(frozen=True, slots=True)
class TimedRequest:
    """A request that has ended. Times are seconds from the run's start."""

    answer: Answer
    start: float
    input_tokens: int
    output_tokens: int

    @property
    def sent(self) -> float:
        return self.answer.sent - self.start

    @property
    def chunks(self) -> np.ndarray:
        return np.array(self.answer.chunks) - self.start

    def seconds(self, metric: str) -> list[float]:
        """Its samples of a metric. It has several of ITL, and may have none."""
        answer = self.answer
        if answer.error:
            return []
        first, last = answer.chunks[0], answer.chunks[-1]
        if metric == "itl":
            return np.diff(answer.chunks).tolist()
        if metric == "tpot":
            paced = answer.streamed and self.output_tokens > 1
            return [(last - first) / (self.output_tokens - 1)] if paced else []
        if metric == "client_queue_time":
            return [answer.queue_time]
        if metric == "e2el_including_client_queue":
            return [answer.queue_time + last - answer.sent]
        return [(first if metric == "ttft" else last) - answer.sent]

    def meets(self, targets_ms: dict[str, float]) -> bool:
        samples = ((one, ms) for name, ms in targets_ms.items() for one in self.seconds(name))
        return not self.answer.error and all(one * 1e3 <= ms for one, ms in samples)


def percentile_key(percentile: float, metric: str) -> str:
    return f"p{percentile:g}_{metric}_ms"


def summarise(
    requests: list[TimedRequest], percentiles: Iterable[float], targets_ms: dict[str, float]
) -> dict[str, Any]:
    done = [one for one in requests if not one.answer.error]
    duration = max((one.answer.ended - one.start for one in requests), default=0.0)
    inputs, outputs = sum(one.input_tokens for one in done), sum(one.output_tokens for one in done)
    good = sum(one.meets(targets_ms) for one in done)
    per_second = 1 / duration if duration else 0.0
    figures: dict[str, Any] = {
        "duration": duration,
        "completed": len(done),
        "failed": len(requests) - len(done),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(done) * per_second,
        "request_goodput": good * per_second if targets_ms else None,
        "attainment": good / len(requests) if targets_ms and requests else None,
        "output_throughput": outputs * per_second,
        "total_token_throughput": (inputs + outputs) * per_second,
        "max_output_tokens_per_s": float(_tokens_by_bin(done, 1, int(duration) + 1).max()),
        "max_concurrent_requests": _most_at_once(done),
    }
    for metric in METRICS:
        ms = 1e3 * np.array([sample for one in done for sample in one.seconds(metric)])
        for name, statistic in (("mean", np.mean), ("median", np.median), ("std", np.std)):
            figures[f"{name}_{metric}_ms"] = float(statistic(ms)) if len(ms) else None
        for percentile in sorted({*percentiles, 99}):
            figures[percentile_key(percentile, metric)] = _percentile(ms, percentile)
    return figures | {
        "latencies": [_only(one.seconds("e2el")) for one in requests],
        "queue_times": [one.answer.queue_time for one in requests],
        "timeline": _timeline(requests, done, duration, targets_ms),
    }


def details(requests: list[TimedRequest]) -> dict[str, list[Any]]:
    return {
        "input_lens": [one.input_tokens for one in requests],
        "output_lens": [one.output_tokens for one in requests],
        "start_times": [one.sent for one in requests],
        "ttfts": [_only(one.seconds("ttft")) for one in requests],
        "itls": [one.seconds("itl") for one in requests],
        "generated_texts": [one.answer.text for one in requests],
        "errors": [one.answer.error for one in requests],
    }


def _timeline(
    requests: list[TimedRequest],
    done: list[TimedRequest],
    duration: float,
    targets_ms: dict[str, float],
) -> dict[str, Any]:
    # A bin has about four requests at least, so that a percentile means something.
    bins = min(max(len(requests) // 4, 1), _MOST_BINS)
    width = (duration or 1) * (1 + 1e-9) / bins
    by_bin: list[list[TimedRequest]] = [[] for _ in range(bins)]
    for one in requests:
        by_bin[int(one.sent / width)].append(one)
    middles = (np.arange(bins) + 0.5) * width
    sent, ended = _sorted_spans(done)
    timeline = {
        "seconds": middles.tolist(),
        "request_rate": [len(part) / width for part in by_bin],
        "output_throughput": (_tokens_by_bin(done, width, bins) / width).tolist(),
        "in_flight": (sent.searchsorted(middles) - ended.searchsorted(middles)).tolist(),
        "failed": [sum(bool(one.answer.error) for one in part) for part in by_bin],
    }
    if targets_ms:
        good = (sum(one.meets(targets_ms) for one in part) for part in by_bin)
        timeline["request_goodput"] = [count / width for count in good]
    for metric in ("ttft", "tpot"):
        ms = [[1e3 * sample for one in part for sample in one.seconds(metric)] for part in by_bin]
        for name, percentile in (("median", 50), ("p99", 99)):
            timeline[f"{name}_{metric}_ms"] = [_percentile(one, percentile) for one in ms]
    return timeline


def replicas_over_time(samples: ReplicaSamples, start: float) -> dict[str, Any]:
    """A deployment that a sample does not list had no replica then."""
    names = sorted({name for counts in samples.values() for name in counts})
    return {
        # The first samples are taken while the client processes start.
        "seconds": [round(max(at - start, 0), 3) for at in samples],
        "counts": {name: [counts[name] for counts in samples.values()] for name in names},
    }


def _tokens_by_bin(done: list[TimedRequest], width: float, bins: int) -> np.ndarray:
    """A chunk does not say how many tokens it has, so a request's are spread over its chunks."""
    tokens = np.zeros(bins)
    for one in done:
        np.add.at(tokens, (one.chunks / width).astype(int), one.output_tokens / len(one.chunks))
    return tokens


def _most_at_once(done: list[TimedRequest]) -> int:
    sent, ended = _sorted_spans(done)
    return int((np.arange(1, len(sent) + 1) - ended.searchsorted(sent, "right")).max(initial=0))


def _sorted_spans(done: list[TimedRequest]) -> tuple[np.ndarray, np.ndarray]:
    return np.sort([one.sent for one in done]), np.sort([one.chunks[-1] for one in done])


def _percentile(values: Any, percentile: float) -> float | None:
    return float(np.percentile(values, percentile)) if len(values) else None


def _only(samples: list[float]) -> float | None:
    return samples[0] if samples else None


def warnings(run: Run, requests: list[Request]) -> Iterator[str]:
    if run.interrupted:
        yield (
            f"Interrupted after {len(run.answers)} of {len(requests)} requests. Those in flight "
            "are left out, so throughput and latency read low."
        )
    if run.client_loads:
        busy, late = map(max, zip(*run.client_loads, strict=True))
        if busy > _MOST_BUSY or late > _MOST_LATE:
            yield (
                f"The client may be the bottleneck: a process was busy for {busy:.0%} of the run "
                f"and late for {late:.0%}. Raise --num-processes, or give it cores of its own."
            )
    if repeats := len(requests) - len({request.body for request in requests}):
        yield f"{repeats} requests repeat another, which a prefix cache answers faster."

    done = [(answer, requests[answer.index]) for answer in run.answers if not answer.error]
    if uncounted := sum(answer.output_tokens is None for answer, _ in done):
        yield f"{uncounted} answers had no usage. Their text was tokenized to count it."
    for part, advice, pairs in (
        (
            "prompt",
            "Is --tokenizer the server's, with its chat template?",
            [(answer.input_tokens, request.expected_input) for answer, request in done],
        ),
        (
            "output",
            "Does it honour ignore_eos?",
            [(answer.output_tokens, request.expected_output) for answer, request in done],
        ),
    ):
        if off := [pair for pair in pairs if None not in pair and pair[0] != pair[1]]:
            yield (
                f"The server counted other {part} lengths than were asked for in {len(off)} "
                f"requests, such as {off[0][0]} for {off[0][1]}. {advice}"
            )


def failures(run: Run) -> list[dict[str, Any]]:
    """The commonest first. Errors that differ only in ids and numbers are one kind."""
    kinds = defaultdict(list)
    for answer in run.answers:
        if answer.error:
            kinds[_VARYING.sub("", answer.error)].append(answer.error)
    ranked = sorted(kinds.values(), key=len, reverse=True)
    return [{"count": len(errors), "example": errors[0]} for errors in ranked]
