"""What a cache holds, told in batches to those who keep a copy of the list."""

from collections import deque
from itertools import islice
from typing import NamedTuple

# One who has missed more changes than this is told everything again.
_CHANGES_KEPT = 2**16


class Changes(NamedTuple):
    version: int
    gained: list[bytes]
    # None if `gained` is all that there is.
    lost: list[bytes] | None

    def apply_to(self, copy: set[bytes]) -> None:
        if self.lost is None:
            copy.clear()
        copy.difference_update(self.lost or ())
        copy.update(self.gained)


class Contents:
    """A key is held for as long as it was gained more often than lost."""

    def __init__(self) -> None:
        self.version = 0
        self._counts: dict[bytes, int] = {}
        self._changed: deque[bytes] = deque(maxlen=_CHANGES_KEPT)

    def change(self, key: bytes, by: int) -> None:
        before = self._counts.pop(key, 0)
        if after := before + by:
            self._counts[key] = after
        if not (before and after):
            self._changed.append(key)
            self.version += 1

    def since(self, version: int) -> Changes:
        """The copy of version 0 is empty."""
        if (behind := self.version - version) > len(self._changed):
            return Changes(self.version, list(self._counts), None)
        changed = set(islice(reversed(self._changed), behind))
        gained = [key for key in changed if key in self._counts]
        return Changes(self.version, gained, list(changed.difference(gained)))
