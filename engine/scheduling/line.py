"""The order in which waiting requests are served, under each `scheduling_policy`.

The lowest priority value goes first, and equals go in order of arrival. Any client may set a
priority, so under `fair` it cannot keep the others waiting for ever.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from engine.config import SchedulingPolicy

# Once the request that has waited longest was passed so often, the line goes by waiting time.
MOST_PASSES = 3

_Entry = TypeVar("_Entry")


class Line(Generic[_Entry]):
    """Holds one entry for each owner, which is a client's request."""

    def __init__(self, policy: SchedulingPolicy) -> None:
        self._policy = policy
        self._by_priority: dict[int, OrderedDict[int, _Entry]] = {}
        # The owner that has waited longest since it was last served comes first.
        self._priority_of: OrderedDict[int, int] = OrderedDict()
        self._passes = 0

    def __len__(self) -> int:
        return len(self._priority_of)

    def __contains__(self, owner: int) -> bool:
        return owner in self._priority_of

    def __getitem__(self, owner: int) -> _Entry:
        return self._by_priority[self._priority_of[owner]][owner]

    def __iter__(self) -> Iterator[_Entry]:
        """The line must not change while this is in use."""
        if self._passes >= MOST_PASSES:
            yield from map(self.__getitem__, self._priority_of)
        else:
            for priority in sorted(self._by_priority):
                yield from self._by_priority[priority].values()

    def add(self, owner: int, entry: _Entry, priority: int) -> None:
        self._by_priority.setdefault(priority, OrderedDict())[owner] = entry
        self._priority_of[owner] = priority

    def remove(self, owner: int) -> _Entry:
        priority = self._priority_of.pop(owner)
        entry = self._by_priority[priority].pop(owner)
        if not self._by_priority[priority]:
            del self._by_priority[priority]
        return entry

    def note_served(self, owner: int) -> None:
        longest_waiting, its_priority = next(iter(self._priority_of.items()))
        if owner == longest_waiting:
            self._passes = 0
        elif self._policy == "fair" and self._priority_of[owner] < its_priority:
            self._passes += 1
        self._priority_of.move_to_end(owner)

    def bring_to_front(self, owner: int) -> None:
        """It goes before the others of its priority."""
        self._by_priority[self._priority_of[owner]].move_to_end(owner, last=False)
        self._priority_of.move_to_end(owner, last=False)

    def send_to_back(self, owner: int, had_its_share: bool) -> None:
        """It goes behind its equals. Under `fair`, all are equal to one that had its share."""
        if self._policy == "fcfs":
            return
        loses_priority = had_its_share and self._policy == "fair"
        priority = max(self._by_priority) if loses_priority else self._priority_of[owner]
        self.add(owner, self.remove(owner), priority)
