"""The actor that adds up an app's metrics. No request depends on it."""

import asyncio
import time
from collections import Counter

import ray

from deployments.metrics.tally import ModelKey, Snapshot

# A source that has been silent for this long no longer counts in gauges.
_FRESH_S = 5.0
# After this long it is taken for gone, and only its share of the totals is kept.
_GONE_S = 3600.0
_ABANDONED_S = 600.0


class Ledger:
    """Outlives the replicas, so that a total does not fall when one of them ends."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[float, Snapshot]] = {}
        self._of_the_gone: Counter[ModelKey] = Counter()
        self._farewell: asyncio.TimerHandle | None = None

    async def record(self, snapshots: dict[int, Snapshot], read: bool) -> dict[ModelKey, float]:
        """Take snapshots by their source's address. Returns the totals if `read` is set."""
        now = time.monotonic()
        for source, snapshot in snapshots.items():
            if source not in self._latest or snapshot.taken_at > self._latest[source][1].taken_at:
                self._latest[source] = now, snapshot
        for source in [key for key, (heard, _) in self._latest.items() if now - heard > _GONE_S]:
            self._of_the_gone.update(self._latest.pop(source)[1].counts)

        # It is detached, so nothing else ends it when the app is deleted.
        if self._farewell is not None:
            self._farewell.cancel()
        self._farewell = asyncio.get_running_loop().call_later(_ABANDONED_S, _end_this_actor)
        return self._totals(now) if read else {}

    def _totals(self, now: float) -> dict[ModelKey, float]:
        totals = self._of_the_gone.copy()
        for heard, snapshot in self._latest.values():
            totals.update(snapshot.counts)
            if now - heard < _FRESH_S:
                totals.update(snapshot.levels)
        return dict(totals)


def _end_this_actor() -> None:
    ray.kill(ray.get_runtime_context().current_actor)
