"""What a cache holds, told in batches to those who keep a copy of the list."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

# One who has missed more changes than this is told everything again.
_CHANGES_KEPT = 2**16
# An engine is taken to have a prompt that was sent to it, for at least so long.
_EXPECTED_S = 2.0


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


class Holdings:
    """An ingress replica's copy of all its engines' prefix hashes and adapters' digests.

    Each engine is a bit, and each key has the bits of those that hold it. One pass over a prompt
    thus tells of every engine, however many there are.
    """

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._keys_of: dict[int, set[bytes]] = defaultdict(set)
        self._expected: tuple[dict[bytes, int], dict[bytes, int]] = {}, {}
        self._turned_at = time.monotonic()

    def update(self, bit: int, changes: Changes) -> None:
        holders, keys = self._holders, self._keys_of[bit]
        for key in keys if changes.lost is None else keys.intersection(changes.lost):
            if others := holders.pop(key) & ~bit:
                holders[key] = others
        changes.apply_to(keys)
        _mark(holders, changes.gained, bit)
        if (now := time.monotonic()) - self._turned_at > _EXPECTED_S:
            self._expected, self._turned_at = ({}, self._expected[0]), now

    def forget(self, bit: int) -> None:
        self.update(bit, Changes(0, [], None))

    def expect(self, bit: int, keys: Iterable[bytes]) -> None:
        _mark(self._expected[0], keys, bit)

    def longest(self, hashes: Sequence[bytes]) -> dict[int, int]:
        """By bit. It looks from the end, since a window or a state needs no page of the start."""
        counts, seen = {}, 0
        held, newer, older = (one.get for one in (self._holders, *self._expected))
        for count, key in zip(range(len(hashes), 0, -1), reversed(hashes), strict=True):
            new = (held(key, 0) | newer(key, 0) | older(key, 0)) & ~seen
            seen |= new
            while new:
                counts[lowest := new & -new] = count
                new ^= lowest
        return counts


def _mark(holders: dict[bytes, int], keys: Iterable[bytes], bit: int) -> None:
    for key in keys:
        # Most keys have one holder, and then they all share the one number.
        holders[key] = holders[key] | bit if key in holders else bit
