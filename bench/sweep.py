"""The search for the highest request rate that meets the latency targets."""

import math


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
