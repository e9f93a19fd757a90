"""A queue of sequences: the lowest priority value first, and within a priority in their order."""

from collections import Counter, OrderedDict, defaultdict

from engine.scheduling.sequence import Sequence


class Queue:
    def __init__(self) -> None:
        self._by_priority: dict[int, OrderedDict[int, Sequence]] = defaultdict(OrderedDict)
        # The tokens that wait to be prefilled. The samples of one prompt share one array and one
        # prefill, so each array counts once.
        self.num_tokens = 0
        self._users_by_array: Counter[int] = Counter()

    def __len__(self) -> int:
        return sum(map(len, self._by_priority.values()))

    @property
    def head(self) -> Sequence | None:
        lines = self._by_priority
        return next(iter(lines[min(lines)].values())) if lines else None

    def add(self, sequence: Sequence, first: bool) -> None:
        line = self._by_priority[sequence.request.priority]
        line[sequence.id] = sequence
        line.move_to_end(sequence.id, last=not first)
        array = id(sequence.tokens)
        if array not in self._users_by_array:
            self.num_tokens += len(sequence.tokens)
        self._users_by_array[array] += 1

    def remove(self, sequence: Sequence) -> None:
        line = self._by_priority[sequence.request.priority]
        del line[sequence.id]
        if not line:
            del self._by_priority[sequence.request.priority]
        array = id(sequence.tokens)
        self._users_by_array[array] -= 1
        if not self._users_by_array[array]:
            del self._users_by_array[array]
            self.num_tokens -= len(sequence.tokens)
