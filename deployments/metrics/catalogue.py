"""Every metric. The names are public, and those under `vllm:` mean what they do in vLLM."""

import os
import socket
import time
from bisect import bisect_left
from collections import defaultdict
from typing import Any, Literal, NamedTuple

# A metric's name, and then its label's value or, in a histogram, a bucket's index or SUM. A
# histogram with a label has a pair of the two.
Part = str | int | tuple[str, str | int]
Key = tuple[str, Part]
SUM = "sum"
# A key with the `label` of its model's config, or with None if it is of the whole app.
ModelKey = tuple[str | None, Key]


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    meaning: str
    # Several have commas between them, and so have their values.
    label: str | None = None
    bounds: tuple[float, ...] = ()


def _bounds(steps: tuple[float, ...], decades: range) -> tuple[float, ...]:
    return tuple(float(f"{step}e{decade}") for decade in decades for step in steps)


def _seconds(meaning: str, label: str | None = None) -> Metric:
    return Metric("histogram", meaning, label, _bounds((1, 1.5, 2.5, 5, 7.5), range(-3, 4)))


def _tokens(meaning: str) -> Metric:
    return Metric("histogram", meaning, bounds=_bounds((1, 2, 5), range(6)))


METRICS = {
    "vllm:num_requests_running": Metric("gauge", "Choices in the engines' batches."),
    "vllm:num_requests_waiting": Metric("gauge", "Choices that wait for an engine, or in one."),
    "vllm:kv_cache_usage_perc": Metric("gauge", "The share of KV blocks in use, from 0 to 1."),
    "vllm:prompt_tokens": Metric("counter", "Prompt tokens of the requests admitted."),
    "vllm:generation_tokens": Metric("counter", "Tokens delivered."),
    "vllm:request_success": Metric("counter", "Choices finished.", "finished_reason"),
    "vllm:num_preemptions": Metric("counter", "Choices that gave up their KV blocks."),
    "vllm:prefix_cache_queries": Metric("counter", "Tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits": Metric("counter", "Tokens found in the prefix cache."),
    "vllm:spec_decode_num_drafts": Metric("counter", "Drafts that were verified."),
    "vllm:spec_decode_num_draft_tokens": Metric("counter", "Draft tokens proposed."),
    "vllm:spec_decode_num_accepted_tokens": Metric("counter", "Draft tokens accepted."),
    "vllm:time_to_first_token_seconds": _seconds("From arrival to a choice's first token."),
    "vllm:inter_token_latency_seconds": _seconds("Between a choice's deliveries."),
    "vllm:request_time_per_output_token_seconds": _seconds("A choice's mean, past its first."),
    "vllm:e2e_request_latency_seconds": _seconds("From arrival to a choice's end."),
    "vllm:request_queue_time_seconds": _seconds("Until an engine starts it."),
    "vllm:request_prefill_time_seconds": _seconds("From the queue to the first token."),
    "vllm:request_decode_time_seconds": _seconds("From the first token to the last."),
    "vllm:request_inference_time_seconds": _seconds("From the queue to the last token."),
    "vllm:request_prompt_tokens": _tokens("The prompt of a finished choice."),
    "vllm:request_generation_tokens": _tokens("The output of a finished choice."),
    "rayloom:replicas": Metric("gauge", "Replicas that take work.", "deployment"),
    "rayloom:scaling_decisions": Metric("counter", "Changes of a target.", "deployment,cause"),
    "rayloom:restarts": Metric("counter", "Replicas lost, or not started.", "deployment,cause"),
    "rayloom:short_of_replicas": Metric(
        "gauge", "1 while a replica is long overdue.", "deployment"
    ),
    "rayloom:open_requests": Metric("gauge", "HTTP requests being answered."),
    "rayloom:kv_blocks": Metric("gauge", "KV blocks in all engines."),
    "rayloom:kv_blocks_used": Metric("gauge", "KV blocks that running choices hold."),
    "rayloom:kv_hits": Metric("counter", "Tokens whose KV came from each tier.", "tier"),
    "rayloom:kv_load_seconds": _seconds("How long a choice waited for a tier's KV.", "tier"),
    "rayloom:kv_read_bytes": Metric("counter", "KV copied from each tier.", "tier"),
    "rayloom:kv_written_bytes": Metric("counter", "KV copied to each tier.", "tier"),
    "rayloom:kv_tier_bytes": Metric("gauge", "The KV that each tier holds.", "tier"),
    "rayloom:kv_tier_capacity_bytes": Metric("gauge", "The size of each tier.", "tier"),
    "rayloom:recomputed_tokens": Metric(
        "histogram",
        "What a choice that moved or was preempted computed again.",
        "cause",
        tuple(4**power for power in range(10)),
    ),
    "rayloom:queued_prompt_tokens": Metric(
        "gauge", "Uncached ones, until a first token.", "deployment"
    ),
    "rayloom:engine_fallbacks": Metric(
        "gauge", "Engines that do without a GPU kernel, or without graphs, as it failed.", "part"
    ),
    "rayloom:pool_lag_seconds": _seconds("How long a token batch waited for the pool."),
    "rayloom:engine_paused_seconds": Metric("counter", "How long engines waited for the pool."),
    "rayloom:pool_busy_seconds": Metric("counter", "The pool's time on text."),
    "rayloom:dropped_tokens": Metric("counter", "Tokens made after a stop string or disconnect."),
    "rayloom:recoveries": Metric("counter", "Requests that went on elsewhere.", "cause"),
    "rayloom:request_errors": Metric("counter", "Requests answered with an error.", "status"),
    "rayloom:key_requests": Metric("counter", "Each key's requests.", "key,status"),
    "rayloom:key_tokens": Metric("counter", "Each key's prompt and output tokens.", "key,kind"),
    "rayloom:version_share": Metric("gauge", "The percent of the traffic that is meant for it."),
}
# The metrics above add up a model's versions. These are the same again, for each version.
OF_EACH_VERSION = {
    f"rayloom:version_{name.partition(':')[2]}": name
    for name in (
        *("vllm:request_success", "rayloom:request_errors", "rayloom:replicas"),
        *("vllm:num_requests_running", "vllm:prompt_tokens", "vllm:generation_tokens"),
        *("vllm:time_to_first_token_seconds", "vllm:request_time_per_output_token_seconds"),
        "vllm:e2e_request_latency_seconds",
    )
}
METRICS |= {name: METRICS[summed] for name, summed in OF_EACH_VERSION.items()}
# These are of the ingress and the pool, which all models share.
OF_THE_WHOLE_APP = "rayloom:open_requests", "rayloom:pool_busy_seconds", "rayloom:dropped_tokens"
# These tell what each team does, so only an admin key is shown them.
OF_KEYS = {name for name, metric in METRICS.items() if "key" in (metric.label or "").split(",")}


class MetricsSnapshot(NamedTuple):
    # This is on its source's clock, and orders the copies that arrive by different ways.
    taken_at: float
    # They are totals since the source started, so a lost or repeated snapshot does no harm.
    counts: dict[Any, float]
    levels: dict[Any, float]
    # Where its source runs, for a person to find it.
    process: str = ""

    def of_model(self, name: str | None) -> "MetricsSnapshot":
        """Puts a `ModelKey` in place of each `Key`."""
        counts, levels = (
            {(name, key): value for key, value in part.items()}
            for part in (self.counts, self.levels)
        )
        return self._replace(counts=counts, levels=levels)


class MetricValues:
    """One process's metrics, as plain numbers that are cheap to update and can be added up."""

    def __init__(self) -> None:
        self._counts: dict[Key, float] = defaultdict(float)
        self._levels: dict[Key, float] = {}
        self._process = f"{os.getpid()} on {socket.gethostname()}"

    def add(self, name: str, amount: float = 1, label: str = "") -> None:
        self._counts[name, label] += amount

    def set(self, name: str, value: float, label: str = "") -> None:
        (self._levels if METRICS[name].kind == "gauge" else self._counts)[name, label] = value

    def observe(self, name: str, value: float, label: str = "", times: int = 1) -> None:
        bucket = bisect_left(METRICS[name].bounds, value)
        self._counts[name, (label, bucket) if label else bucket] += times
        self._counts[name, (label, SUM) if label else SUM] += value * times

    def snapshot(self) -> MetricsSnapshot:
        counts, levels = dict(self._counts), self._levels.copy()
        return MetricsSnapshot(time.monotonic(), counts, levels, self._process)
