"""Where requests wait until some engine can start them soon, and what "soon" means.

An engine gets what its slots and its next two steps have room for, and what it gets through in a
moment on top. That keeps it busy while the news of a finish travels here and back. The rest stays
where an engine that joins, or that is quicker, can take it.
"""

import math
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

from deployments.transport.routing import Backlog
from engine.config import SchedulingPolicy
from engine.messages import Team
from engine.scheduling.queue import MOST_PASSES

# An engine's rate is averaged over about the second figure, as sequences often end in waves.
_MOMENT_S, _RATE_WINDOW_S = 0.25, 2.0


class Claim(NamedTuple):
    """What a request takes of an engine."""

    sequences: int
    # It takes these until its first output.
    prompt_tokens: int
    beams: int = 0


class Commitments(Backlog):
    """What one ingress replica has given one engine, in one of the units of a `Claim`."""

    _done, _done_at = 0.0, 0.0

    def resize(self, before: int, after: int) -> None:
        super().resize(before, after)
        if after < before:
            self._done, self._done_at = self._recently_done + before - after, time.monotonic()

    def has_room(self, size: int, limit: int, of_others: int, num_ingresses: int) -> bool:
        """Each ingress replica has its part, or one with a long line would keep every place."""
        allowed = max(limit - of_others, limit / num_ingresses)
        ahead = self.ahead_of(size)
        return (
            ahead <= allowed or ahead <= allowed + self._recently_done * _MOMENT_S / _RATE_WINDOW_S
        )

    @property
    def _recently_done(self) -> float:
        return self._done * math.exp((self._done_at - time.monotonic()) / _RATE_WINDOW_S)


class TeamCounts:
    """How much each team has of something that teams share by weight."""

    def __init__(self) -> None:
        self._counts: dict[Team | None, int] = {}
        self.total, self._total_weight = 0, 0.0

    def __getitem__(self, team: Team | None) -> int:
        return self._counts.get(team, 0)

    def add(self, team: Team | None, change: int) -> None:
        before = self._counts.pop(team, 0)
        if before + change:
            self._counts[team] = before + change
        if not (before and before + change):
            self._total_weight = sum(one.weight for one in self._counts if one)
        self.total += change

    def part_of(self, team: Team | None) -> float:
        """Among those that have any. It is 0 with no other team, from which to claim a part."""
        if team is None or None in self._counts or len(self._counts) == (team in self._counts):
            return 0
        return team.weight / (self._total_weight + team.weight * (team not in self._counts))

    def is_owed(self, team: Team | None, wanted: int, limit: float) -> bool:
        """Whether it may have so much more, though the others have used up the limit."""
        return _is_within(self[team], wanted, self.part_of(team) * limit)


def _is_within(held: int, wanted: int, share: float) -> bool:
    return share > 0 and (not held or held + wanted <= share)


class Waiter(Protocol):
    arrived_at: float
    team: Team | None
    priority: int

    @property
    def claim(self) -> Claim: ...


_Waiter = TypeVar("_Waiter", bound=Waiter)


class Line(Generic[_Waiter]):
    """Its order is that of an engine's queue: by team, by priority, and then by arrival.

    There may be room for a small request where there is none for a large one, since an engine
    shares itself between them. So requests of about one size have a lane, and may pass the others.
    """

    def __init__(self, policy: SchedulingPolicy) -> None:
        self._policy = policy
        self._lanes: dict[tuple[object, ...], OrderedDict[_Waiter, None]] = {}
        self._places: dict[_Waiter, tuple[tuple[object, ...], int]] = {}
        self._passes: Counter[Team | None] = Counter()
        self.backlog = Backlog()
        # The sequences of the requests that are open, and of those among them that wait here.
        self.open, self._waiting = TeamCounts(), TeamCounts()

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[_Waiter]:
        return iter(self._places)

    def add(self, request: _Waiter) -> None:
        claim = request.claim
        sizes = (size.bit_length() // 2 for size in claim) if self._policy != "fcfs" else ()
        key = request.team, request.priority, *sizes
        self._lanes.setdefault(key, OrderedDict())[request] = None
        self._places[request] = key, claim.sequences
        self.backlog.resize(0, claim.sequences)
        self._waiting.add(request.team, claim.sequences)

    def discard(self, request: _Waiter) -> None:
        if request in self._places:
            key, sequences = self._places.pop(request)
            del self._lanes[key][request]
            if not self._lanes[key]:
                del self._lanes[key]
            self.backlog.resize(sequences, 0)
            self._waiting.add(request.team, -sequences)

    def take(self, has_room: Callable[[_Waiter], bool], num_slots: float = 0) -> _Waiter | None:
        """Removes the first for which there is room. A team's share of the slots always is room."""
        by_team: dict[Team | None, list[_Waiter]] = defaultdict(list)
        for head in sorted((next(iter(lane)) for lane in self._lanes.values()), key=_arrival):
            by_team[head.team].append(head)
        for team in sorted(by_team, key=lambda one: self._placed(one) / one.weight if one else 0):
            heads, share = by_team[team], self.open.part_of(team) * num_slots
            # Any client may set a priority, so under `fair` it cannot keep others waiting for ever.
            in_order = heads if self._passes[team] >= MOST_PASSES else sorted(heads, key=_priority)
            for request in in_order:
                is_owed = _is_within(self._placed(team), request.claim.sequences, share)
                if is_owed or has_room(request):
                    if request is heads[0]:
                        self._passes[team] = 0
                    elif self._policy == "fair" and request.priority < heads[0].priority:
                        self._passes[team] += 1
                    self.discard(request)
                    return request
        return None

    def _placed(self, team: Team | None) -> int:
        return self.open[team] - self._waiting[team]


def _arrival(request: Waiter) -> float:
    return request.arrived_at


def _priority(request: Waiter) -> int:
    return request.priority
