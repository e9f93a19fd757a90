"""A queue of sequences, by owner.

An owner is one client request, which may have many sequences. Each owner has one place in the
line, so the scheduler can look past it without walking through all of its sequences.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from engine.config import SchedulingPolicy
from engine.scheduling.line import Line
from engine.scheduling.sequence import Sequence


class Queue:
    def __init__(self, policy: SchedulingPolicy) -> None:
        self.policy = policy
        # Each owner's sequences, by id.
        self._line = Line[OrderedDict[int, Sequence]](policy)
        self._length = 0
        # The tokens that wait to be prefilled. The samples of one prompt share one array and one
        # prefill, so each array counts once.
        self.num_tokens = 0
        self._users_by_array: Counter[int] = Counter()

    def __len__(self) -> int:
        return self._length

    def heads(self) -> Iterator[Sequence]:
        """The first sequence of each owner. The queue must not change while this is in use."""
        return (next(iter(sequences.values())) for sequences in self._line)

    def head_with_owner_of(self, sequence: Sequence) -> Sequence | None:
        is_waiting = sequence.owner in self._line
        return next(iter(self._line[sequence.owner].values())) if is_waiting else None

    def count_with_owner_of(self, sequence: Sequence) -> int:
        return len(self._line[sequence.owner])

    def add(self, sequence: Sequence, first: bool) -> None:
        if sequence.owner not in self._line:
            self._line.add(sequence.owner, OrderedDict(), sequence.request.priority)
        sequences = self._line[sequence.owner]
        sequences[sequence.id] = sequence
        if first:
            self._line.bring_to_front(sequence.owner)
            sequences.move_to_end(sequence.id, last=False)
        self._length += 1
        array = id(sequence.tokens)
        if array not in self._users_by_array:
            self.num_tokens += len(sequence.tokens)
        self._users_by_array[array] += 1

    def send_to_back(self, sequence: Sequence) -> None:
        """Its owner has had its share."""
        if sequence.owner in self._line:
            self._line.send_to_back(sequence.owner, had_its_share=True)

    def remove(self, sequence: Sequence) -> None:
        self._line.note_served(sequence.owner)
        del self._line[sequence.owner][sequence.id]
        if not self._line[sequence.owner]:
            self._line.remove(sequence.owner)
        self._length -= 1
        array = id(sequence.tokens)
        self._users_by_array[array] -= 1
        if not self._users_by_array[array]:
            del self._users_by_array[array]
            self.num_tokens -= len(sequence.tokens)
