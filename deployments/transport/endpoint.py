"""The receiving side of a link: what the engine actor and the pool actor have in common."""

import asyncio
import os
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")

NAMESPACE = "rayloom"
# A fetch that finds nothing returns after this long, so a peer that lives keeps calling.
_POLL_S = 2.0
# A peer that has not called for this long is taken for dead.
PEER_TIMEOUT_S = 30.0


def new_address() -> int:
    return secrets.randbits(62)


def actor_name(address: int) -> str:
    return f"{address:016x}"


@dataclass
class Mailbox(Generic[Item]):
    items: list[Item] = field(default_factory=list)
    last_seen: float = field(default_factory=time.monotonic)
    _filled: asyncio.Event = field(default_factory=asyncio.Event)

    def put(self, *items: Item) -> None:
        self.items += items
        self._filled.set()

    async def take(self, patience_s: float | None = None) -> list[Item]:
        """All that has piled up, as soon as there is anything. Empty if patience runs out."""
        self.last_seen = time.monotonic()
        if not self.items:
            self._filled.clear()
            try:
                async with asyncio.timeout(patience_s):
                    await self._filled.wait()
            except TimeoutError:
                pass
        items, self.items = self.items, []
        return items


class Endpoint(Generic[Item]):
    """An actor that takes messages in batches and keeps a mailbox for each peer to fetch from.

    An ingress holds an actor for as long as it might send it work, and `drain` waits for all
    holds to end. A hold that comes after the drain began is told so, and sends nothing.
    """

    def __init__(self) -> None:
        self._mailboxes: dict[int, Mailbox[Item]] = defaultdict(Mailbox)
        self._holds: dict[int, float] = {}
        self._draining = False

    async def start(self) -> None:
        self._sweeper = asyncio.create_task(self._sweep_forever())

    async def check_health(self) -> None:
        if self._sweeper.done():
            self._sweeper.result()

    async def hold(self, holder: int, renewal: bool) -> bool:
        """Take or renew a hold. Returns whether the actor is draining."""
        await self.check_health()
        if renewal and holder not in self._holds:
            raise TimeoutError("the hold has expired, and its requests were dropped")
        self._holds[holder] = time.monotonic()
        return self._draining

    async def release(self, holder: int) -> None:
        self._holds.pop(holder, None)

    async def drain(self) -> None:
        self._draining = True
        while self._holds:  # noqa: ASYNC110 (holds also end by expiring)
            await asyncio.sleep(0.1)

    async def stats(self) -> dict[str, Any]:
        return {"pid": os.getpid(), "holds": len(self._holds), "draining": self._draining}

    async def _take(self, receiver: int) -> list[Item]:
        return await self._mailboxes[receiver].take(_POLL_S)

    def _forget(self, receiver: int) -> None:
        """Free what is kept for a peer that has stopped fetching."""
        raise NotImplementedError

    def _sweep(self, before: float) -> None:
        self._holds = {holder: seen for holder, seen in self._holds.items() if seen >= before}
        for receiver in [key for key, box in self._mailboxes.items() if box.last_seen < before]:
            self._forget(receiver)
            del self._mailboxes[receiver]
            self._holds.pop(receiver, None)

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            self._sweep(time.monotonic() - PEER_TIMEOUT_S)
