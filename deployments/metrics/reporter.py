"""The actor that adds up an app's metrics, and the line to it from an ingress or the KV store."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from typing import Any

import ray
from ray.exceptions import RayError

from deployments import preload
from deployments.metrics.catalogue import MetricsSnapshot, MetricValues, ModelKey

# A source that has been silent for this long no longer counts in gauges.
_FRESH_S = 5.0
# After this long it is taken for gone, and only its share of the totals is kept.
_GONE_S = 3600.0
_ABANDONED_S = 600.0
_PERIOD_S = 1.0
_PATIENCE_S = 10.0


class Abandonment:
    """Ends a detached actor that nobody calls, as nothing else does when the app is deleted."""

    _end: asyncio.TimerHandle | None = None

    def put_off(self) -> None:
        if self._end is not None:
            self._end.cancel()
        self._end = asyncio.get_running_loop().call_later(_ABANDONED_S, _end_this_actor)


class Ledger:
    """It outlives the replicas, so that no total falls when one ends. No request depends on it."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[float, MetricsSnapshot]] = {}
        self._of_the_gone: Counter[ModelKey] = Counter()
        self._abandonment = Abandonment()

    async def record(
        self, snapshots: dict[int, MetricsSnapshot], read: bool
    ) -> dict[ModelKey, float]:
        """Take snapshots by their source's address. Returns the totals if `read` is set."""
        now = time.monotonic()
        for source, snapshot in snapshots.items():
            if source not in self._latest or snapshot.taken_at > self._latest[source][1].taken_at:
                self._latest[source] = now, snapshot
        for source in [key for key, (heard, _) in self._latest.items() if now - heard > _GONE_S]:
            self._of_the_gone.update(self._latest.pop(source)[1].counts)
        self._abandonment.put_off()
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


class MetricsReporter:
    def __init__(self, app_name: str) -> None:
        self._app_name = app_name
        # Each model's values have the address that the ledger knows it by.
        self._metrics_by_model: dict[str | None, tuple[int, MetricValues]] = {}
        self._unsent: dict[int, tuple[MetricsSnapshot, str | None]] = {}
        self._ledger: Any = None
        self._task = asyncio.create_task(self._report_forever())

    def metrics_of(self, model: str | None) -> MetricValues:
        """None is for what belongs to no one model."""
        if model not in self._metrics_by_model:
            self._metrics_by_model[model] = secrets.randbits(62), MetricValues()
        return self._metrics_by_model[model][1]

    def relay(self, source: int, snapshot: MetricsSnapshot, model: str | None) -> None:
        self._unsent[source] = snapshot, model

    async def report(self, read: bool = False) -> dict[ModelKey, float] | None:
        """The app's totals if `read` is set. None if the ledger did not answer."""
        for model, (address, metrics) in self._metrics_by_model.items():
            self.relay(address, metrics.snapshot(), model)
        snapshots = {source: one.of_model(model) for source, (one, model) in self._unsent.items()}
        self._unsent = {}
        with contextlib.suppress(RayError, TimeoutError, ValueError):
            async with asyncio.timeout(_PATIENCE_S):
                ledger = self._ledger = self._ledger or await asyncio.to_thread(self._find_ledger)
                return await ledger.record.remote(snapshots, read)
        self._ledger = None
        return None

    async def close(self) -> None:
        self._task.cancel()
        if self._ledger is not None:
            await self.report()

    async def _report_forever(self) -> None:
        while True:
            await self.report()
            await asyncio.sleep(_PERIOD_S)

    def _find_ledger(self) -> Any:
        remote_class: Any = ray.remote(Ledger)
        return remote_class.options(
            name=self._app_name,
            # It outlives an upgrade, so a change to what it is sent needs a new namespace.
            namespace="rayloom-metric-snapshots",
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            # On a worker it would die with the node, or keep the node from being given back.
            resources={"node:__internal_head__": 0.001},
            enable_task_events=False,
            runtime_env=preload.runtime_env("ray"),
        ).remote()
