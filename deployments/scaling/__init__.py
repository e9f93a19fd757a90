"""Rayloom's policy as Serve's autoscaler calls it. `deployments.scaling:by_load` is public.

Serve's own policy counts handle calls, and our work does not travel by those. Ours reads what the
ingress replicas tell the ledger, since work also waits there while there is no engine to ask.
"""

import time
from concurrent.futures import Future
from typing import Any

from ray.exceptions import RayError
from ray.serve.config import AutoscalingContext

from deployments.metrics.demand import Demand
from deployments.metrics.ledger import find_ledger
from deployments.scaling.policy import Decision, Fleet, Policy


class ServePolicy:
    """It runs in the loop of Serve's controller, so it never waits for the ledger."""

    def __init__(self, upscale_delay_s: float = 0, downscale_delay_s: float = 0) -> None:
        """With an operator's own `autoscaling_config` there are none, and Serve's apply."""
        self._policy = Policy(upscale_delay_s, downscale_delay_s)
        self._ledger: Any = None
        self._next_demand: Future[Demand | None] | None = None
        self._decision: Decision | None = None
        self._target = 0

    def __call__(self, context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
        fleet = Fleet(
            context.current_num_replicas,
            context.target_num_replicas,
            context.capacity_adjusted_min_replicas,
            context.capacity_adjusted_max_replicas,
        )
        self._policy.time_starts(time.monotonic(), fleet)
        try:
            self._ledger = self._ledger or find_ledger(context.app_name or "")
            self._follow(context.deployment_name, fleet)
        except (
            RayError,
            ValueError,
        ):  # Ray raises the second for a name whose actor has just died.
            self._ledger = self._next_demand = self._decision = None
        self._target = fleet.target
        return self._decision.replicas if self._decision else fleet.target, {}

    def _follow(self, name: str, fleet: Fleet) -> None:
        if (decision := self._decision) and fleet.target != self._target:
            line = f"{name} goes from {self._target} to {fleet.target} replicas. {decision.figures}"
            self._ledger.note_decision.remote(name, decision.cause, line)
        if self._next_demand is None or self._next_demand.done():
            if self._next_demand:
                demand, now = self._next_demand.result(), time.monotonic()
                self._decision = self._policy.decide(now, demand, fleet) if demand else None
            self._next_demand = self._ledger.next_demand.remote(name).future()


by_load = ServePolicy
