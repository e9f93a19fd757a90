"""How the ingress replicas agree on what each key has used of its limits.

Each spends from its own copy of the meters. With its report to the ledger, it trades what it has
spent for what all have.
"""

from collections import Counter
from time import monotonic
from typing import NamedTuple

# A key's name, and "requests" or "tokens".
MeterName = tuple[str, str]


class Meter:
    """What is in use of a limit for each minute. It drains evenly, and may pass the limit."""

    def __init__(self, per_minute: int, used: float = 0.0) -> None:
        self.per_minute = per_minute
        self.set(used)

    @property
    def used(self) -> float:
        return max(self._used - (monotonic() - self._set_at) * self.per_minute / 60, 0.0)

    def set(self, used: float) -> None:
        self._used, self._set_at = used, monotonic()


class Spending(NamedTuple):
    per_minute: int
    # Since the last report.
    amount: float
    # The replica's own reading, from which a new ledger starts.
    used: float


class OwnUsage(NamedTuple):
    spent: dict[MeterName, Spending]
    # Of each key that has a name.
    open_requests: dict[str, int]


class SharedUsage(NamedTuple):
    used: dict[MeterName, float]
    open_elsewhere: dict[str, int]
    num_others: int


class UsageBook:
    """The ledger's side."""

    def __init__(self) -> None:
        self._meters: dict[MeterName, Meter] = {}

    def trade(self, own: OwnUsage, others: list[OwnUsage]) -> SharedUsage:
        for name, (per_minute, amount, used) in own.spent.items():
            known = self._meters.get(name)
            self._meters[name] = Meter(per_minute, known.used + amount if known else used)
        self._meters = {name: meter for name, meter in self._meters.items() if meter.used}
        readings = {name: meter.used for name, meter in self._meters.items()}
        open_elsewhere = sum((Counter(one.open_requests) for one in others), Counter[str]())
        return SharedUsage(readings, open_elsewhere, len(others))
