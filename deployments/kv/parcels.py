"""Packs runs of an engine's pages in host memory into Ray's objects, and unpacks others' there.

Each rank copies its own part, off the thread that runs its steps.
"""

import asyncio
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from deployments.kv.store import Parcel
from engine.scheduling.kv.host import HostTier
from engine.scheduling.kv.pages import Pages, by_kind, is_state

# A call costs about as much as copying a parcel of this size.
PARCEL_BYTES = 8 * 2**20

PageArray = NDArray[np.int32]


def write_pages(array: PageArray, pages: Pages, part: PageArray, rows: list[int]) -> None:
    array[pages] = part if len(rows) == len(part) else part[rows]


class Packer:
    def __init__(
        self,
        host: HostTier,
        arrays: Sequence[PageArray],
        followers: Sequence[Any],
        page_bytes: Sequence[int],
    ) -> None:
        """`arrays` are rank 0's, of blocks and of states."""
        self._host, self._arrays, self._followers = host, arrays, followers
        self._page_bytes = page_bytes

    def count_bytes(self, keys: Iterable[bytes]) -> int:
        return sum(self._page_bytes[is_state(key)] for key in keys)

    def runs(self, keys: Iterable[bytes], most_bytes: float = PARCEL_BYTES) -> list[list[bytes]]:
        runs = []
        for of_a_kind in by_kind(keys):
            length = max(int(most_bytes) // self.count_bytes(of_a_kind[:1]), 1)
            runs += [of_a_kind[at : at + length] for at in range(0, len(of_a_kind), length)]
        return runs

    async def pack(self, run: list[bytes]) -> list[Parcel]:
        """One parcel, or none if host memory has nothing of the run."""
        if not (found := self._host.sight(run)).keys:
            return []
        kind = is_state(run[0])
        others = [one.read_pages.remote(kind, found.pages) for one in self._followers]
        own = await asyncio.to_thread(lambda: ray.put(self._arrays[kind][found.pages]))
        await asyncio.gather(*others)
        pairs = zip(found.keys, self._host.are_unchanged(found), strict=True)
        return [Parcel([key if is_whole else b"" for key, is_whole in pairs], [own, *others])]

    async def unpack(self, parcel: Parcel, wanted: Container[bytes]) -> int:
        """Returns the bytes that it has taken. It must not be cancelled while it writes."""
        is_new = (key in wanted and key not in self._host for key in parcel.keys)
        if not (rows := np.flatnonzero(list(is_new)).tolist()):
            return 0
        keys = [parcel.keys[row] for row in rows]
        array, parts = self._arrays[kind := is_state(keys[0])], await asyncio.gather(*parcel.parts)
        shapes = [(len(parcel.keys), *array.shape[1:])] * (1 + len(self._followers))
        if [part.shape for part in parts] != shapes:
            return 0
        rows = rows[: len(pages := self._host.reserve(keys))]
        writes = [asyncio.to_thread(write_pages, array, pages, parts[0], rows)]
        for follower, part in zip(self._followers, parcel.parts[1:], strict=True):
            writes.append(follower.write_pages.remote(kind, pages, part, rows))
        is_whole = not any(await asyncio.gather(*writes, return_exceptions=True))
        self._host.fill(keys, pages, [is_whole] * len(pages))
        return is_whole * self.count_bytes(keys[: len(pages)])
