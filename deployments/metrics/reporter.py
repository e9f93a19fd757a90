"""The line to the ledger, from an ingress replica or from the KV store."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError

from deployments.metrics.catalogue import MetricsSnapshot, MetricValues, ModelKey
from deployments.metrics.demand import Demand
from deployments.metrics.handover import IngressState
from deployments.metrics.ledger import Answer, Loss, Report, ShareOrder, find_ledger
from deployments.metrics.overview import OpenRequestRow, Overview
from deployments.metrics.usage import OwnUsage

_PERIOD_S, _IDLE_PERIOD_S = 1.0, 3.0
_PATIENCE_S = 10.0


class Reporter:
    def __init__(self, app_name: str, ingress_actor: Any = None) -> None:
        self._app_name, self._actor, self.address = app_name, ingress_actor, secrets.randbits(62)
        # Each of these gives the demand on some deployments, by their names.
        self.demand_sources: list[Callable[[], dict[str, Demand]]] = []
        self.usage_source: Callable[[], OwnUsage | None] = lambda: None
        self.requests_source: Callable[[], list[OpenRequestRow]] = list
        self.listeners: list[Callable[[Answer], None]] = []
        self.state_source: Callable[[], IngressState | None] = lambda: None
        self.share_orders: dict[str, ShareOrder] = {}
        # Each model's values have the address that the ledger knows it by.
        self._metrics_by_model: dict[str | None, tuple[int, MetricValues]] = {
            None: (self.address, MetricValues())
        }
        self._unsent: dict[int, tuple[MetricsSnapshot, str | None]] = {}
        self._losses: list[Loss] = []
        self._ledger: Any = None
        self._overview: asyncio.Task[Overview | None] | None = None
        self._overview_asked_at = 0.0
        self.is_idle = False
        self._is_due = asyncio.Event()
        self._task = asyncio.create_task(self._report_forever())

    def metrics_of(self, model: str | None) -> MetricValues:
        """None is for what belongs to no one model."""
        if model not in self._metrics_by_model:
            self._metrics_by_model[model] = secrets.randbits(62), MetricValues()
        return self._metrics_by_model[model][1]

    def relay(self, source: int, snapshot: MetricsSnapshot, model: str | None) -> None:
        self._unsent[source] = snapshot, model

    def note_loss(self, loss: Loss) -> None:
        self._losses.append(loss)

    def report_now(self) -> None:
        self._is_due.set()

    async def totals(self) -> dict[ModelKey, float] | None:
        """The whole app's. None if the ledger did not answer."""
        answer = await self._record(Report(snapshots=self._snapshots(), wants_totals=True))
        return answer.totals if answer else None

    async def overview(self) -> Overview | None:
        """However many pages are open, the ledger is asked once a second at most."""
        now = time.monotonic()
        if not self._overview or (
            self._overview.done() and now - self._overview_asked_at > _PERIOD_S
        ):
            self._overview = asyncio.create_task(self._call("overview"))
            self._overview_asked_at = now
        return await asyncio.shield(self._overview)

    async def trade_orders(self, orders: dict[str, ShareOrder]) -> dict[str, ShareOrder] | None:
        return await self._call("trade_orders", orders)

    async def close(self) -> None:
        self._task.cancel()
        if self._ledger is not None:
            await self._record(Report(snapshots=self._snapshots(), address=self.address))

    async def _report_forever(self) -> None:
        while True:
            self._is_due.clear()
            demands = {name: one for read in self.demand_sources for name, one in read().items()}
            report = Report(
                snapshots=self._snapshots(),
                address=self.address,
                actor=self._actor,
                demands=demands,
                losses=self._losses.copy(),
                state=self.state_source(),
                share_orders=self.share_orders,
                usage=self.usage_source(),
                oldest_requests=self.requests_source(),
            )
            if answer := await self._record(report):
                del self._losses[: len(report.losses)]
                for listener in self.listeners:
                    listener(answer)
            self.is_idle = not any(one.requests or one.load for one in demands.values())
            with contextlib.suppress(TimeoutError):
                period_s = _IDLE_PERIOD_S if self.is_idle else _PERIOD_S
                await asyncio.wait_for(self._is_due.wait(), period_s)

    def _snapshots(self) -> dict[int, MetricsSnapshot]:
        for model, (address, metrics) in self._metrics_by_model.items():
            self.relay(address, metrics.snapshot(), model)
        unsent, self._unsent = self._unsent, {}
        return {source: one.of_model(model) for source, (one, model) in unsent.items()}

    async def _record(self, report: Report) -> Answer | None:
        return await self._call("record", report)

    async def _call(self, method: str, *arguments: object) -> Any:
        with contextlib.suppress(RayError, TimeoutError, ValueError):
            async with asyncio.timeout(_PATIENCE_S):
                ledger = self._ledger or await asyncio.to_thread(find_ledger, self._app_name)
                self._ledger = ledger
                return await getattr(ledger, method).remote(*arguments)
        self._ledger = None
        return None
