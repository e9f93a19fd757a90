"""Watches the memory of one launch in Triton's interpreter, for what would go wrong on a card.

The interpreter runs one program at a time, and all its threads as one, so it would hide races.
They are found by rule. A cell that the launch has written reads as junk, unless it is read

- by the same program, after a barrier, since another of its threads may have written it;
- by another program, if the writer passed a barrier and then an atomic that releases, and the
  reader has passed an atomic that acquires.
"""

from dataclasses import dataclass

import numpy as np

# Races are not looked for in larger storages, which tests map without touching.
_MOST_WATCHED_BYTES = 2**28


@dataclass
class _Phase:
    """What one program does between two barriers."""

    program: int
    is_released: bool = False


class LaunchMemory:
    def __init__(self, storages):
        self._extents = [(one.data_ptr(), one.data_ptr() + one.nbytes()) for one in storages]
        # For each storage that was written, the phase that last wrote each address. Zero is none.
        self._writers = {}
        self._phases = [_Phase(program=0)]
        self._has_acquired = False

    def start_program(self):
        self._phases.append(_Phase(self._phases[-1].program + 1))
        self._has_acquired = False

    def barrier(self):
        self._phases.append(_Phase(self._phases[-1].program))

    def atomic(self, addresses, acquires, releases):
        self._by_storage(addresses)
        self._has_acquired |= acquires
        for phase in reversed(self._phases[:-1] if releases else []):
            if phase.program != self._phases[-1].program:
                break
            phase.is_released = True

    def store(self, addresses):
        for (start, end), offsets in self._by_storage(addresses):
            if end - start <= _MOST_WATCHED_BYTES:
                if start not in self._writers:
                    self._writers[start] = np.zeros(end - start, np.int32)
                self._writers[start][offsets] = len(self._phases) - 1

    def races(self, addresses):
        """Those of the addresses that may not be read yet."""
        found = []
        for (start, _), offsets in self._by_storage(addresses):
            if start in self._writers:
                writers = self._writers[start][offsets]
                unsafe = [one for one in np.unique(writers) if one and not self._may_read(one)]
                found += (offsets[np.isin(writers, unsafe)] + np.uint64(start)).tolist()
        return found

    def _may_read(self, writer):
        then, now = self._phases[writer], self._phases[-1]
        if then.program == now.program:
            return then is not now
        return then.is_released and self._has_acquired

    def _by_storage(self, addresses):
        found = []
        while addresses.size:
            first = int(addresses.min())
            extent = next((one for one in self._extents if one[0] <= first < one[1]), None)
            assert extent, "an access outside the tensors that the kernel was given"
            is_inside = addresses < extent[1]
            found.append((extent, addresses[is_inside] - np.uint64(extent[0])))
            addresses = addresses[~is_inside]
        return found
