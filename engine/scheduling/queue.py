"""A queue of sequences: the lowest priority value first, and within a priority by owner.

An owner is one client request, which may have many sequences. Each owner has one place in the
queue, so the scheduler can look past it without walking through all of its sequences.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator

from engine.scheduling.sequence import Sequence

_SequencesById = OrderedDict[int, Sequence]


class Queue:
    def __init__(self) -> None:
        self._by_priority: dict[int, OrderedDict[int, _SequencesById]] = defaultdict(OrderedDict)
        self._length = 0
        # The tokens that wait to be prefilled. The samples of one prompt share one array and one
        # prefill, so each array counts once.
        self.num_tokens = 0
        self._users_by_array: Counter[int] = Counter()

    def __len__(self) -> int:
        return self._length

    def heads(self) -> Iterator[Sequence]:
        """The first sequence of each owner. The queue must not change while this is in use."""
        for priority in sorted(self._by_priority):
            for sequences in self._by_priority[priority].values():
                yield next(iter(sequences.values()))

    def head_with_owner_of(self, sequence: Sequence) -> Sequence | None:
        owners = self._by_priority.get(sequence.priority)
        sequences = owners.get(sequence.owner) if owners else None
        return next(iter(sequences.values())) if sequences else None

    def count_with_owner_of(self, sequence: Sequence) -> int:
        return len(self._by_priority[sequence.priority][sequence.owner])

    def add(self, sequence: Sequence, first: bool) -> None:
        owners = self._by_priority[sequence.priority]
        sequences = owners.setdefault(sequence.owner, OrderedDict())
        sequences[sequence.id] = sequence
        if first:
            owners.move_to_end(sequence.owner, last=False)
            sequences.move_to_end(sequence.id, last=False)
        self._length += 1
        array = id(sequence.tokens)
        if array not in self._users_by_array:
            self.num_tokens += len(sequence.tokens)
        self._users_by_array[array] += 1

    def send_to_back(self, sequence: Sequence) -> None:
        """Its owner goes behind the others of its priority."""
        self._by_priority[sequence.priority].move_to_end(sequence.owner)

    def remove(self, sequence: Sequence) -> None:
        owners = self._by_priority[sequence.priority]
        del owners[sequence.owner][sequence.id]
        if not owners[sequence.owner]:
            del owners[sequence.owner]
        if not owners:
            del self._by_priority[sequence.priority]
        self._length -= 1
        array = id(sequence.tokens)
        self._users_by_array[array] -= 1
        if not self._users_by_array[array]:
            del self._users_by_array[array]
            self.num_tokens -= len(sequence.tokens)
