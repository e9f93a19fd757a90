"""What the ledger tells the status page, and the few minutes of history behind its charts."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from deployments.metrics.catalogue import METRICS, Key, ModelKey

# It is a little under three reports of a busy ingress replica, or one of an idle one.
_PERIOD_S = 2.5
_CHARTED_S = 300.0
# A chart's point is of so many seconds, which evens out when each source happened to report.
_POINT_S, _MINUTE_S = 8.0, 60.0
FIRST_TOKEN = "vllm:time_to_first_token_seconds"
_BETWEEN_TOKENS = "vllm:inter_token_latency_seconds"
_ERRORS = "rayloom:request_errors"


class Event(NamedTuple):
    # Seconds since the epoch.
    at: float
    deployment: str
    # One of: ready, removed, scaled, short, died, froze, failed and failed_start.
    kind: str
    detail: str


class Replica(NamedTuple):
    deployment: str
    process: str
    # One of: ready, draining and silent.
    state: str
    # How full it is, where 1 is the whole replica.
    load: float
    levels: dict[Key, float]


class OpenRequestRow(NamedTuple):
    """It has nothing of the request's body."""

    id: str
    client_id: str | None
    key: str
    model: str | None
    phase: str
    age_s: float
    prompt_tokens: int | None
    output_tokens: int | None


class Overview(NamedTuple):
    at: float
    # When the ledger started, and so began to count.
    since: float
    totals: dict[ModelKey, float]
    # What the counters have gained in about the last minute.
    last_minute: dict[ModelKey, float]
    points: dict[str | None, list[dict[str, Any]]]
    replicas: list[Replica]
    # How many replicas of each deployment Serve is starting, and why some are overdue.
    starting: dict[str, int]
    troubles: dict[str, str]
    events: list[Event]
    # None for a deployment that all models share.
    model_of: dict[str, str | None]
    oldest_requests: list[OpenRequestRow]
    open_by_key: Counter[str]


class History:
    def __init__(self) -> None:
        self._totals: deque[tuple[float, Mapping[ModelKey, float]]] = deque()
        self.points: dict[str | None, deque[dict[str, Any]]] = defaultdict(
            lambda: deque(maxlen=int(_CHARTED_S / _PERIOD_S))
        )

    def is_due(self, now: float) -> bool:
        return not self._totals or now - self._totals[-1][0] >= _PERIOD_S

    def add(self, now: float, totals: Mapping[ModelKey, float]) -> None:
        if self._totals:
            then, before = self._before(now - _POINT_S)
            by_model: dict[str | None, dict[Key, float]] = defaultdict(lambda: defaultdict(float))
            for (model, key), value in _gains(before, totals).items():
                by_model[model][key] = value
            # A request may be refused before its model is known. Every model's chart shows that.
            early = {key: n for key, n in by_model.pop(None, {}).items() if key[0] == _ERRORS}
            for model, values in by_model.items():
                for key, count in early.items():
                    values[key] += count
                self.points[model].append(_point(values, now - then))
        self._totals.append((now, totals))
        while len(self._totals) > 1 and self._totals[1][0] <= now - _MINUTE_S:
            self._totals.popleft()

    def last_minute(self, now: float, totals: Mapping[ModelKey, float]) -> dict[ModelKey, float]:
        return _gains(self._before(now - _MINUTE_S)[1] if self._totals else totals, totals)

    def _before(self, moment: float) -> tuple[float, Mapping[ModelKey, float]]:
        """The last totals from before it, or else the oldest."""
        return next((one for one in reversed(self._totals) if one[0] <= moment), self._totals[0])


def _gains(
    before: Mapping[ModelKey, float], after: Mapping[ModelKey, float]
) -> dict[ModelKey, float]:
    """A gauge keeps its later value. A newer release's sources may send unknown metrics."""
    return {
        key: value - (0 if metric.kind == "gauge" else before.get(key, 0))
        for key, value in after.items()
        if (metric := METRICS.get(key[1][0]))
    }


def _point(values: Mapping[Key, float], seconds: float) -> dict[str, Any]:
    def rate(name: str, label_start: str = "") -> float:
        named = ((str(label), n) for (metric, label), n in values.items() if metric == name)
        return sum(n for label, n in named if label.startswith(label_start)) / seconds

    blocks = values["rayloom:kv_blocks", ""]
    return {
        "at": time.time(),
        "requests": rate("vllm:request_success"),
        "failed": rate(_ERRORS, "5"),
        "refused": rate(_ERRORS, "429"),
        "prompt_tokens": rate("vllm:prompt_tokens"),
        "output_tokens": rate("vllm:generation_tokens"),
        "first_token_p50": quantile(values, FIRST_TOKEN, 0.5),
        "first_token_p95": quantile(values, FIRST_TOKEN, 0.95),
        "between_tokens_p50": quantile(values, _BETWEEN_TOKENS, 0.5),
        "between_tokens_p95": quantile(values, _BETWEEN_TOKENS, 0.95),
        "running": values["vllm:num_requests_running", ""],
        "waiting": values["vllm:num_requests_waiting", ""],
        "kv_used": values["rayloom:kv_blocks_used", ""] / blocks if blocks else None,
    }


def quantile(values: Mapping[Key, float], histogram: str, share: float) -> float | None:
    """It is estimated as Prometheus does, on a straight line through its bucket."""
    bounds = METRICS[histogram].bounds
    counts = [values.get((histogram, bucket), 0) for bucket in range(len(bounds) + 1)]
    if not (rank := share * sum(counts)):
        return None
    for low, high, count, so_far in zip(
        (0, *bounds), bounds, counts, accumulate(counts), strict=False
    ):
        if so_far >= rank:
            return high - (high - low) * (so_far - rank) / count
    return bounds[-1]
