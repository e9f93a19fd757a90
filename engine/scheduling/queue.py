"""Sequences that wait: the lowest priority value first, and within one in their order."""

from collections import OrderedDict, defaultdict

from engine.scheduling.plan import Sequence


class Queue:
    def __init__(self) -> None:
        self.by_id: dict[int, Sequence] = {}
        self._lines: dict[int, OrderedDict[int, Sequence]] = defaultdict(OrderedDict)

    def __len__(self) -> int:
        return len(self.by_id)

    @property
    def head(self) -> Sequence | None:
        return next(iter(self._lines[min(self._lines)].values())) if self._lines else None

    def add(self, sequence: Sequence, first: bool) -> None:
        line = self._lines[sequence.request.priority]
        self.by_id[sequence.id] = line[sequence.id] = sequence
        line.move_to_end(sequence.id, last=not first)

    def discard(self, sequence_id: int) -> None:
        if sequence := self.by_id.pop(sequence_id, None):
            line = self._lines[sequence.request.priority]
            del line[sequence_id]
            if not line:
                del self._lines[sequence.request.priority]
