"""What the ingress replicas tell the autoscaler of a deployment."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    # The model that the deployment runs, or None if all models share it.
    model: str | None = None
    # How full each replica is, by its address. One that is being removed counts too.
    loads: dict[int, float] = field(default_factory=dict)
    # How full a replica should be, unless there is a promise for the first token.
    target_load: float = 1.0
    target_ttft_s: float | None = None
    # The rest is for engines. These requests have not ended, or have ended since the last report.
    requests: int = 0
    # These count sequences: those in the ingress's line, and those a second that come and start.
    waiting: int = 0
    arrival_rate: float = 0.0
    start_rate: float = 0.0
    can_sleep: bool = False
    # The ledger sets these: whether a replica has failed to start in the last few seconds, and
    # whether another model needs its room.
    has_failed: bool = False
    must_yield: bool = False

    @property
    def load(self) -> float:
        return sum(self.loads.values())


def total(demands: Sequence[Demand]) -> Demand:
    """Ingress replicas have requests of their own, but they all see the same engines."""
    return replace(
        demands[-1],
        loads={address: load for one in demands for address, load in one.loads.items()},
        requests=sum(one.requests for one in demands),
        waiting=sum(one.waiting for one in demands),
        arrival_rate=sum(one.arrival_rate for one in demands),
        start_rate=sum(one.start_rate for one in demands),
    )
