"""The one queue of waiting sequences, and its order under each `scheduling_policy`.

An owner is one client request, which may have many sequences. Each owner has one place in its
team's line, and `teams.py` says which line goes first. Within it, the lowest priority value goes
first, and equals go in order of arrival. Any client may set a priority, so under `fair` it cannot
keep the others waiting for ever.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain

from engine.config import SchedulingPolicy
from engine.scheduling.sequence import Sequence
from engine.scheduling.teams import TeamAccount, Teams
from engine.scheduling.waits import Wait

# Once the request that has waited longest was passed so often, the line goes by waiting time.
MOST_PASSES = 3


class _Line:
    """The owners of one team."""

    def __init__(self) -> None:
        self.by_priority: dict[int, OrderedDict[int, None]] = {}
        # The owner that has waited longest since it was last served comes first.
        self.priority_of: OrderedDict[int, int] = OrderedDict()
        self._passes = 0

    def __iter__(self) -> Iterator[int]:
        if self._passes >= MOST_PASSES:
            return iter(self.priority_of)
        return chain.from_iterable(self.by_priority[one] for one in sorted(self.by_priority))

    def join(self, owner: int, priority: int) -> None:
        self.by_priority.setdefault(priority, OrderedDict())[owner] = None
        self.priority_of[owner] = priority

    def leave(self, owner: int) -> None:
        priority = self.priority_of.pop(owner)
        del self.by_priority[priority][owner]
        if not self.by_priority[priority]:
            del self.by_priority[priority]

    def move_to_front(self, owner: int) -> None:
        self.by_priority[self.priority_of[owner]].move_to_end(owner, last=False)
        self.priority_of.move_to_end(owner, last=False)

    def note_served(self, owner: int, counts_passes: bool) -> None:
        longest_waiting, its_priority = next(iter(self.priority_of.items()))
        if owner == longest_waiting:
            self._passes = 0
        elif counts_passes and self.priority_of[owner] < its_priority:
            self._passes += 1
        self.priority_of.move_to_end(owner)


class Queue:
    """It must not change while one of its iterators is in use."""

    def __init__(self, policy: SchedulingPolicy, teams: Teams) -> None:
        self.policy, self._teams = policy, teams
        # The sequences of each owner, by id.
        self._sequences: dict[int, OrderedDict[int, Sequence]] = {}
        self._lines: dict[TeamAccount, _Line] = {}
        self._length = 0
        self._with_needs: set[Sequence] = set()
        # The tokens that wait to be prefilled. The samples of one prompt share one array and one
        # prefill, so each array counts once.
        self.num_tokens = 0
        self._users_by_array: Counter[int] = Counter()

    def __len__(self) -> int:
        return self._length

    def by_owner(self) -> Iterator[Iterable[Sequence]]:
        lines = map(self._lines.__getitem__, sorted(self._lines, key=self._teams.rank))
        return (self._sequences[owner].values() for line in lines for owner in line)

    def heads(self) -> Iterator[Sequence]:
        """Of each owner, the first sequence that needs nothing but its turn."""
        # A long line of searches that all wait for room for beams is not walked in every step.
        any_is_ready = self._length > len(self._with_needs)
        return filter(None, map(_first_ready, self.by_owner() if any_is_ready else ()))

    def head_of(self, owner: int) -> Sequence | None:
        return _first_ready(self._sequences[owner].values()) if owner in self._sequences else None

    def count_ready(self, owner: int) -> int:
        sequences = self._sequences[owner].values()
        # An owner's needs are met in order, so the last sequence usually speaks for all.
        if not next(reversed(sequences)).needs:
            return len(sequences)
        return sum(not one.needs for one in sequences)

    def add(self, sequence: Sequence, first: bool) -> None:
        """With `first`, its owner goes before the others of its priority."""
        if (owner := sequence.owner) not in self._sequences:
            self._sequences[owner] = OrderedDict()
            self._lines.setdefault(sequence.team, _Line()).join(owner, sequence.request.priority)
        self._sequences[owner][sequence.id] = sequence
        if first:
            self._sequences[owner].move_to_end(sequence.id, last=False)
            self._lines[sequence.team].move_to_front(owner)
        self._length += 1
        array = id(sequence.tokens)
        if array not in self._users_by_array:
            self.num_tokens += len(sequence.tokens)
        self._users_by_array[array] += 1

    def set_needs(self, sequence: Sequence, needs: list[Wait]) -> None:
        sequence.needs = needs
        (self._with_needs.add if needs else self._with_needs.discard)(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.set_needs(sequence, [])
        line = self._lines[sequence.team]
        line.note_served(owner := sequence.owner, counts_passes=self.policy == "fair")
        del self._sequences[owner][sequence.id]
        if not self._sequences[owner]:
            del self._sequences[owner]
            line.leave(owner)
            if not line.priority_of:
                del self._lines[sequence.team]
        self._length -= 1
        array = id(sequence.tokens)
        self._users_by_array[array] -= 1
        if not self._users_by_array[array]:
            del self._users_by_array[array]
            self.num_tokens -= len(sequence.tokens)

    def send_to_back(self, sequence: Sequence, had_its_share: bool) -> None:
        """Its owner goes behind its equals. Under `fair`, all equal one that had its share."""
        if self.policy == "fcfs" or (owner := sequence.owner) not in self._sequences:
            return
        line, loses_priority = self._lines[sequence.team], had_its_share and self.policy == "fair"
        priority = max(line.by_priority) if loses_priority else line.priority_of[owner]
        line.leave(owner)
        line.join(owner, priority)


def _first_ready(sequences: Iterable[Sequence]) -> Sequence | None:
    for sequence in sequences:
        if not sequence.needs:
            return sequence
    return None
