"""How many replicas a deployment needs, by the time that new ones could be at work.

Work is reckoned in replicas: a load of 2.5 would keep two and a half of them full.
"""

import math
from collections import deque
from itertools import takewhile
from statistics import fmean, median_low, pstdev
from typing import Generic, Literal, NamedTuple, TypeVar

from deployments.metrics.demand import Demand

Cause = Literal["wake", "load", "queue", "trend", "low_load", "idle", "yield", "failed_start"]
_Value = TypeVar("_Value")

# A start is taken to last so long until one has been timed. One that takes longer than the second
# figure has waited for a machine, which says little of the next.
_FIRST_START_S, _LONGEST_START_S = 30.0, 300.0
# Loads are averaged over this part of a start, or over these seconds at least.
_WINDOW_PART, _SHORTEST_WINDOW_S = 1 / 6, 5.0
# What a sequence costs is averaged over so long.
_COST_WINDOW_S = 60.0
# New replicas are to clear the queue in as long as they take to start, or in this long at least.
_CLEARING_S = 10.0
# A queue that would be no longer than this by then needs none.
_TOLERATED_WAIT_S = 1.0
# A replica goes only if the others would have had this much of one to spare.
_SPARE = 0.25
# The share of the requests that may miss `target_ttft_s`, and its place in a normal distribution.
_MISSED, _MISSED_SIGMAS = 0.01, 2.33
# A burst is quicker than a start, so a promise is kept by engines that are there already. The
# highest need is therefore remembered, and halves in so many downscale delays.
_PEAK_HALF_LIFE = 3
# After so long without a report, nothing is known of the time between.
_GAP_S = 10.0


class Fleet(NamedTuple):
    running: int
    # How many have been asked for.
    target: int
    fewest: int
    most: int

    def allowed(self, replicas: float) -> int:
        return min(max(math.ceil(replicas), self.fewest), self.most)


class Decision(NamedTuple):
    replicas: float
    cause: Cause
    # Sentences for the log.
    figures: str


class _History(deque[tuple[float, _Value]], Generic[_Value]):
    def add(self, now: float, value: _Value, kept_s: float) -> None:
        """It keeps one value that is older than that, to show that it goes back so far."""
        if self and now - self[-1][0] > _GAP_S:
            self.clear()
        self.append((now, value))
        while len(self) > 1 and self[1][0] <= now - kept_s:
            self.popleft()

    def between(self, start: float, end: float) -> list[_Value]:
        return [value for at, value in self if start < at <= end]

    def all_since(self, start: float) -> list[_Value]:
        """With the one that held at that time. None if it does not go back so far."""
        before = [value for at, value in self if at <= start]
        return before and [before[-1], *self.between(start, math.inf)]


class Policy:
    def __init__(self, upscale_delay_s: float, downscale_delay_s: float) -> None:
        self._upscale_delay_s, self._downscale_delay_s = upscale_delay_s, downscale_delay_s
        self.start_s = _FIRST_START_S
        # When the first of the replicas that are starting was asked for, and how many ran then.
        self._asked_at: float | None = None
        self._running_then: float = 0
        self._removed_at = -math.inf
        self._demands: _History[Demand] = _History()
        # What each report called for, before the delays.
        self._needs: _History[Decision] = _History()
        # The seconds of one whole replica that a sequence takes.
        self._cost_s = 0.0
        self._peak, self._peak_at = 0.0, 0.0

    def time_starts(self, now: float, fleet: Fleet) -> None:
        if self._asked_at is not None and fleet.running > self._running_then:
            self.start_s = min(now - self._asked_at, _LONGEST_START_S)
            # The others may have been asked for later.
            self._running_then = math.inf
        if fleet.running >= fleet.target:
            self._asked_at = None
        elif self._asked_at is None:
            self._asked_at, self._running_then = now, fleet.running

    def decide(self, now: float, demand: Demand, fleet: Fleet) -> Decision:
        self._demands.add(now, demand, max(3 * self._window_s, _COST_WINDOW_S))
        need = self._need(now, demand)
        self._needs.add(now, need, max(self._upscale_delay_s, self._downscale_delay_s))
        if demand.target_ttft_s and need.replicas > self._remembered_peak(now):
            self._peak, self._peak_at = min(need.replicas, fleet.most), now
        if not fleet.target and need.replicas:
            return Decision(fleet.allowed(need.replicas), "wake", need.figures)
        # Serve stops trying after three failures, until the target has been back at zero.
        gives_up = demand.has_failed and not (fleet.running or demand.requests)
        if (gives_up or demand.must_yield) and not fleet.fewest:
            self._needs.clear()
            self._demands.clear()
            if gives_up:
                return Decision(0, "failed_start", "None could start, and no request waits.")
            return Decision(0, "yield", "It is idle, and another model finds no room to wake.")
        rising = self._needs.all_since(now - self._upscale_delay_s)
        if rising and fleet.allowed(min(rising).replicas) > fleet.target:
            return need._replace(replicas=fleet.allowed(need.replicas))
        falling = self._needs.all_since(now - self._downscale_delay_s)
        # A load that has ended is left behind in one or two steps, and not in one for each report.
        if falling and now - self._removed_at >= min(self._downscale_delay_s, 2 * self._window_s):
            replicas, _, figures = max(falling)
            if replicas and (of_the_past := self._remembered_peak(now)) > replicas:
                replicas = of_the_past
                figures += f" An earlier peak still calls for {replicas:.2f}."
            if (fewer := fleet.allowed(replicas + _SPARE * (replicas > 1))) < fleet.target:
                self._removed_at = now
                figures = f"The peak of the last {self._downscale_delay_s:g} s: {figures}"
                return Decision(fewer, "low_load" if replicas else "idle", figures)
        return need._replace(replicas=fleet.target)

    @property
    def _window_s(self) -> float:
        return max(self.start_s * _WINDOW_PART, _SHORTEST_WINDOW_S)

    def _remembered_peak(self, now: float) -> float:
        half_life_s = max(_PEAK_HALF_LIFE * self._downscale_delay_s, 1)
        return self._peak * 0.5 ** ((now - self._peak_at) / half_life_s)

    def _need(self, now: float, demand: Demand) -> Decision:
        if started := sum(one.start_rate for _, one in self._demands):
            self._cost_s = sum(one.load for _, one in self._demands) / started or self._cost_s
        recent = self._demands.between(now - self._window_s, now)
        offered = fmean(map(self._offered, recent))
        full, to_clear = min(demand.load, len(demand.loads)), 0.0
        if queueing := list(takewhile(lambda one: one.waiting, reversed(recent))):
            # The queue's first report may have a crowd that came all at once, and will not again.
            rates = [one.arrival_rate for one in queueing[:-1]]
            offered = median_low(rates) * self._cost_s if rates else full
            wait_s = self.start_s - (0 if self._asked_at is None else now - self._asked_at)
            growth_s = (offered - full) * max(wait_s, 0)
            backlog_s = demand.waiting * self._cost_s + growth_s - full * _TOLERATED_WAIT_S
            to_clear = max(offered, full) + max(backlog_s, 0) / max(self.start_s, _CLEARING_S)
        ahead = offered + self._growth(now) * self.start_s
        needs: dict[Cause, float] = {
            "load": self._with_headroom(offered, demand),
            "queue": to_clear,
            "trend": self._with_headroom(ahead, demand),
        }
        cause = max(needs, key=needs.__getitem__)
        needed, figures = needs[cause], f"A load of {offered:.2f}"
        if demand.requests:
            # One request has no use for a second engine.
            useful = (
                demand.requests + max(demand.arrival_rate - demand.start_rate, 0) * self.start_s
            )
            needed = max(min(needed, useful), 1)
            figures += f", with {demand.arrival_rate:.0f} choices/s and {demand.waiting} waiting,"
        figures += f" calls for {needed:.2f}. A start takes {self.start_s:.0f} s."
        return Decision(needed, cause, figures)

    def _offered(self, demand: Demand) -> float:
        """Full replicas say nothing of how much more comes, but the queue's growth does."""
        return max(demand.load + (demand.arrival_rate - demand.start_rate) * self._cost_s, 0)

    def _growth(self, now: float) -> float:
        """Per second. It must last and stand out from the noise, since a jump has no sequel."""
        window_s = self._window_s
        ends = (now - back * window_s for back in (2, 1, 0))
        windows = [
            list(map(self._offered, self._demands.between(at - window_s, at))) for at in ends
        ]
        if not all(windows):
            return 0.0
        first, second, third = map(fmean, windows)
        return max(min(second - first, third - second) - max(map(pstdev, windows)), 0) / window_s

    def _with_headroom(self, load: float, demand: Demand) -> float:
        if demand.target_ttft_s is None:
            return load / demand.target_load
        # With s replicas to spare, the chance of waiting t seconds is under exp(-s t / cost). Half
        # of the promise is left for the prompt itself. Loads seldom pass the second bound at all.
        by_wait = -math.log(_MISSED) * self._cost_s / (demand.target_ttft_s / 2)
        return load + min(by_wait, _MISSED_SIGMAS * math.sqrt(load))
