"""Counts what each key uses, and holds it to its limits.

News of the other ingress replicas comes with each report to the ledger, and is up to two reports
old. For that stretch, each of them is taken to have done as this one has.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.api.exchange import Exchange
from deployments.api.keys import Key
from deployments.metrics.ledger import Answer
from deployments.metrics.reporter import Reporter
from deployments.metrics.usage import Meter, MeterName, OwnUsage, SharedUsage, Spending
from preprocess.errors import RequestError


class _OwnMeter(Meter):
    # What this replica has spent since its last report, and in the stretch before.
    unreported = reported = 0.0

    def spend(self, amount: float) -> None:
        self.set(self.used + amount)
        self.unreported += amount


class Quotas:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._metrics = reporter, reporter.metrics_of(None)
        self._meters: dict[MeterName, _OwnMeter] = {}
        # By a key's name: its open requests, and the output tokens that each has been charged.
        self._open: dict[str, dict[Exchange, int]] = defaultdict(dict)
        self._open_at_reports: tuple[dict[str, int], dict[str, int]] = {}, {}
        self._shared = SharedUsage({}, {}, 0)
        reporter.usage_source = self._report
        reporter.listeners.append(self._hear)

    @contextmanager
    def admit(self, exchange: Exchange) -> Iterator[None]:
        """Before its body is read."""
        if not (key := exchange.key).name:
            yield
            return
        self._check_open_requests(key)
        self._check(key, "tokens", 1)
        if meter := self._check(key, "requests", 1):
            meter.spend(1)
        self._open[key.name][exchange] = 0
        try:
            yield
        finally:
            self._charge_output(exchange)
            del self._open[key.name][exchange]

    def check_prompt(self, key: Key, tokens: int) -> None:
        self._check(key, "tokens", tokens)

    def charge(self, key: Key, kind: str, tokens: int) -> None:
        if key.name and tokens:
            self._metrics.add("rayloom:key_tokens", tokens, f"{key.name},{kind}")
            if meter := self._meter(key, "tokens"):
                meter.spend(tokens)

    def count(self, exchange: Exchange) -> None:
        if name := exchange.key.name:
            self._metrics.add("rayloom:key_requests", label=f"{name},{exchange.status}")

    def headers(self, key: Key) -> dict[str, str]:
        """As OpenAI has them. A reset is the time until nothing of the limit is in use."""
        found: dict[str, str] = {}
        for unit in "requests", "tokens":
            if meter := self._meter(key, unit):
                limit, used = meter.per_minute, meter.used
                minutes, seconds = divmod(math.ceil(60 * used / limit), 60)
                found |= {
                    f"x-ratelimit-limit-{unit}": str(limit),
                    f"x-ratelimit-remaining-{unit}": str(max(int(limit - used), 0)),
                    f"x-ratelimit-reset-{unit}": f"{minutes}m" * bool(minutes) + f"{seconds}s",
                }
        return found

    def _meter(self, key: Key, unit: str) -> _OwnMeter | None:
        if not (limit := key.tokens_per_minute if unit == "tokens" else key.requests_per_minute):
            return None
        if (meter := self._meters.get(name := (key.name, unit))) is None:
            meter = self._meters[name] = _OwnMeter(limit, self._shared.used.get(name, 0))
        meter.per_minute = limit
        return meter

    def _check(self, key: Key, unit: str, amount: int) -> _OwnMeter | None:
        """An amount that is over the whole limit waits until nothing of that is in use."""
        if (meter := self._meter(key, unit)) is None:
            return None
        limit, unheard = meter.per_minute, meter.unreported + meter.reported
        excess = meter.used + min(amount, limit) - limit
        if excess + self._shared.num_others * unheard > 0:
            raise _refusal(key, f"{limit} {unit} a minute", 60 * excess / limit)
        return meter

    def _check_open_requests(self, key: Key) -> None:
        """A replica never refuses its own part of the limit, since the news may be stale."""
        limit, own, others = key.max_open_requests, len(self._open[key.name]), self._shared
        if limit is None or own < limit / (1 + others.num_others):
            return
        growth = own - min(then.get(key.name, 0) for then in self._open_at_reports)
        if own + max(others.open_elsewhere.get(key.name, 0), others.num_others * growth) >= limit:
            raise _refusal(key, f"{limit} open requests", 0)

    def _charge_output(self, exchange: Exchange) -> None:
        if in_flight := exchange.in_flight:
            charged = self._open[exchange.key.name]
            self.charge(exchange.key, "output", in_flight.output_tokens - charged[exchange])
            charged[exchange] = in_flight.output_tokens

    def _report(self) -> OwnUsage:
        for exchanges in self._open.values():
            for exchange in exchanges:
                self._charge_output(exchange)
        spent = {}
        for name, meter in self._meters.items():
            meter.reported, meter.unreported = meter.unreported, 0
            if meter.reported or meter.used:
                spent[name] = Spending(meter.per_minute, meter.reported, meter.used)
        counts = {name: len(exchanges) for name, exchanges in self._open.items() if exchanges}
        self._open_at_reports = self._open_at_reports[1], counts
        return OwnUsage(spent, counts)

    def _hear(self, answer: Answer) -> None:
        if answer.usage:
            self._shared = answer.usage
            for name, meter in self._meters.items():
                meter.set(answer.usage.used.get(name, 0) + meter.unreported)


def _refusal(key: Key, limit: str, wait_s: float) -> RequestError:
    seconds = max(math.ceil(wait_s), 1)
    problem = f"The key {key.name} is at its limit of {limit}. Try again in {seconds} s."
    error = RequestError(problem, status=429)
    error.headers["Retry-After"] = str(seconds)
    return error
