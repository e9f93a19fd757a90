"""Which LoRA adapters are on the device, and whose turn it is for a slot there.

A sequence holds its adapter's slot from when it is granted until the sequence finishes. An
adapter that has no slot takes one that nobody holds. If all are held, one is closed to newcomers,
and comes free when its holders finish. So no running sequence is stopped, and none waits for ever.
"""

import logging
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass

from engine.messages import Adapter, Finish
from engine.scheduling.sequence import Sequence
from engine.scheduling.waits import Outcomes, Wait

_log = logging.getLogger("rayloom")

# An idle engine waits so long for a load, and then looks at its messages again.
_PAUSE_S = 0.002

# As `Executor.load_adapter`.
LoadAdapter = Callable[[int, Adapter], futures.Future[None]]


@dataclass(slots=True, eq=False, kw_only=True)
class _Slot:
    index: int
    adapter: Adapter | None = None
    loading: futures.Future[None] | None = None
    num_holders: int = 0
    is_closed: bool = False
    released_at: float = 0.0


class AdapterSlots(Wait):
    def __init__(self, num_slots: int, load: LoadAdapter | None) -> None:
        self._load = load
        self._slots = [_Slot(index=index) for index in range(num_slots)]
        # The sequences of each adapter by id. The adapter that has waited longest comes first.
        self._waiting: dict[Adapter, dict[int, Sequence]] = {}
        self._has_changed = False
        self._loads: list[futures.Future[None]] = []

    @property
    def is_busy(self) -> bool:
        return self._has_changed or bool(self._loads)

    @property
    def digests(self) -> set[bytes]:
        """Of the adapters on the device. Any thread may ask."""
        return {adapter.digest for slot in self._slots if (adapter := slot.adapter)}

    def request(self, sequence: Sequence) -> bool:
        if not (adapter := sequence.request.adapter) or sequence.adapter_slot is not None:
            return False
        self._waiting.setdefault(adapter, {})[sequence.id] = sequence
        self._has_changed = True
        return True

    def release(self, sequence: Sequence) -> None:
        self._has_changed |= bool(adapter := sequence.request.adapter)
        if sequence.adapter_slot is not None:
            slot = self._slots[sequence.adapter_slot]
            slot.num_holders, slot.released_at = slot.num_holders - 1, time.monotonic()
        elif adapter in self._waiting:
            self._waiting[adapter].pop(sequence.id, None)
            if not self._waiting[adapter]:
                del self._waiting[adapter]

    def poll(self, idle: bool) -> Outcomes:
        if idle and not self._has_changed:
            futures.wait(self._loads, _PAUSE_S, futures.FIRST_COMPLETED)
        if not (self._has_changed or any(load.done() for load in self._loads)):
            return []
        failed = [
            (one, Finish.NO_ADAPTER) for slot in self._slots for one in self._finish_load(slot)
        ]
        # First, so that an adapter that has just come is not put out before it is used.
        granted = self._grant()
        self._find_room()
        self._loads = [slot.loading for slot in self._slots if slot.loading]
        self._has_changed = False
        return [(one, Finish.RUNNING) for one in granted + self._grant()] + failed

    def _finish_load(self, slot: _Slot) -> list[Sequence]:
        """Returns those that waited in vain."""
        if not (slot.adapter and slot.loading and slot.loading.done()):
            return []
        adapter, load, slot.loading = slot.adapter, slot.loading, None
        if (error := load.exception()) is None:
            return []
        _log.error("The adapter %r cannot be loaded: %s", adapter.name, error)
        slot.adapter, slot.released_at = None, 0.0
        return list(self._waiting.pop(adapter, {}).values())

    def _grant(self) -> list[Sequence]:
        granted = []
        for slot in self._slots:
            if slot.adapter and not (slot.loading or slot.is_closed):
                for sequence in self._waiting.pop(slot.adapter, {}).values():
                    sequence.adapter_slot = slot.index
                    slot.num_holders += 1
                    granted.append(sequence)
        return granted

    def _find_room(self) -> None:
        """Load into the slots that nobody holds, and close a slot for each adapter that is left."""
        ready = [slot for slot in self._slots if not slot.loading]
        free = [slot for slot in ready if not slot.num_holders]
        for slot in sorted(free, key=lambda slot: slot.released_at):
            slot.is_closed = False
            if homeless := self._homeless():
                assert self._load is not None
                slot.adapter = min(homeless, key=self._best_priority)
                slot.loading = self._load(slot.index, slot.adapter)
        held = [slot for slot in ready if slot.num_holders]
        # One that is closed stays so, or slots could take turns at being closed and never empty.
        held.sort(key=lambda slot: (not slot.is_closed, slot.num_holders))
        wanted = len(self._homeless())
        for place, slot in enumerate(held):
            slot.is_closed = place < wanted

    def _homeless(self) -> list[Adapter]:
        housed = {slot.adapter for slot in self._slots}
        return [adapter for adapter in self._waiting if adapter not in housed]

    def _best_priority(self, adapter: Adapter) -> int:
        return min(sequence.priority for sequence in self._waiting[adapter].values())
