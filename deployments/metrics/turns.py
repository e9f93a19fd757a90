"""Which idle model goes to sleep early, because another finds no room to wake."""

from deployments.metrics.demand import Demand

# Ray places a replica at once if it has room. A model counts as idle after as long.
_PATIENCE_S = 5.0


class Turns:
    def __init__(self) -> None:
        # Since when each that has engines, and may do without, has had no request.
        self._idle_since: dict[str, float] = {}
        # Since when each has had requests and no engine, and those of them that Ray has placed.
        self._waiting_since: dict[str, float] = {}
        self.placed: set[str] = set()

    def must_yield(self, now: float, deployment: str, demand: Demand) -> bool:
        """Call with each new demand. One yields at a time: the one that has been idle longest."""
        if demand.loads or demand.has_failed:
            self.placed.discard(deployment)
        if demand.waiting and not demand.loads:
            self._waiting_since.setdefault(deployment, now)
        else:
            self._waiting_since.pop(deployment, None)
        if demand.can_sleep and demand.loads and not demand.requests:
            self._idle_since.setdefault(deployment, now)
        elif self._idle_since.pop(deployment, None) and not demand.loads:
            # Its room may be enough, which takes a moment to show.
            self._waiting_since = dict.fromkeys(self._waiting_since, now)
        waits = (at for name, at in self._waiting_since.items() if name not in self.placed)
        longest_idle = min(self._idle_since, key=self._idle_since.__getitem__, default=None)
        return (
            deployment == longest_idle
            and max(self._idle_since[deployment], min(waits, default=now)) <= now - _PATIENCE_S
        )
