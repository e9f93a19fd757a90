"""An ingress replica's line to the ledger, for its own metrics and those of its actors."""

import asyncio
import contextlib
from typing import Any

import ray
from ray.exceptions import RayError

from deployments.metrics.ledger import Ledger
from deployments.metrics.tally import ModelKey, Snapshot, Tally
from deployments.transport.endpoint import new_address

_PERIOD_S = 1.0
_PATIENCE_S = 10.0


class Reporter:
    def __init__(self, app_name: str) -> None:
        self._app_name = app_name
        # By model, each with the address that the ledger knows it by.
        self._tallies: dict[str | None, tuple[int, Tally]] = {}
        self.tally_of(None).set("rayloom:replicas", 1, "Ingress")
        self._unsent: dict[int, tuple[Snapshot, str | None]] = {}
        self._ledger: Any = None
        self._task = asyncio.create_task(self._report_forever())

    def tally_of(self, model: str | None) -> Tally:
        """None is for what belongs to no one model."""
        if model not in self._tallies:
            self._tallies[model] = new_address(), Tally()
        return self._tallies[model][1]

    def relay(self, source: int, snapshot: Snapshot, model: str | None) -> None:
        self._unsent[source] = snapshot, model

    async def report(self, read: bool = False) -> dict[ModelKey, float] | None:
        """The app's totals if `read` is set. None if the ledger did not answer."""
        for model, (address, tally) in self._tallies.items():
            self.relay(address, tally.snapshot(), model)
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
        self.tally_of(None).set("rayloom:replicas", 0, "Ingress")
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
            # A ledger outlives an upgrade, so a change to the form of its keys needs a new one.
            namespace="rayloom-metrics-by-model",
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            # On a worker it would die with the node, or keep the node from being given back.
            resources={"node:__internal_head__": 0.001},
            enable_task_events=False,
        ).remote()
