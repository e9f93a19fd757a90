"""One process's metrics, as plain numbers that are cheap to update and can be added up."""

import time
from bisect import bisect_left
from collections import defaultdict
from typing import Any, NamedTuple

from deployments.metrics.catalogue import METRICS

# A metric's name, and then its label's value or, in a histogram, a bucket's index or SUM.
Key = tuple[str, str | int]
SUM = "sum"
# A key with the name of its model, or with None if it is of the whole app.
ModelKey = tuple[str | None, Key]


class Snapshot(NamedTuple):
    # On its source's clock, to order the copies that arrive by different ways.
    taken_at: float
    # Totals since the source started, so a snapshot that is lost or repeated does no harm.
    counts: dict[Any, float]
    levels: dict[Any, float]

    def of_model(self, name: str | None) -> "Snapshot":
        """With a `ModelKey` in place of each `Key`."""
        counts, levels = (
            {(name, key): value for key, value in part.items()}
            for part in (self.counts, self.levels)
        )
        return Snapshot(self.taken_at, counts, levels)


class Tally:
    def __init__(self) -> None:
        self._counts: dict[Key, float] = defaultdict(float)
        self._levels: dict[Key, float] = {}

    def add(self, name: str, amount: float = 1, label: str = "") -> None:
        self._counts[name, label] += amount

    def set(self, name: str, value: float, label: str = "") -> None:
        (self._levels if METRICS[name].kind == "gauge" else self._counts)[name, label] = value

    def observe(self, name: str, value: float) -> None:
        self._counts[name, bisect_left(METRICS[name].bounds, value)] += 1
        self._counts[name, SUM] += value

    def snapshot(self) -> Snapshot:
        return Snapshot(time.monotonic(), dict(self._counts), self._levels.copy())
