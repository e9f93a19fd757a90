"""The receiving side of a link: what the engine actor and the pool actor have in common."""

import asyncio
import os
import secrets
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from deployments.garbage import collect_rarely
from deployments.metrics.catalogue import MetricsSnapshot, MetricValues
from deployments.transport.contents import Changes
from deployments.transport.routing import Backlog
from engine.snapshot import EngineCapacity

Item = TypeVar("Item")

NAMESPACE = "rayloom"
# A fetch that finds nothing returns after this long, so a peer that lives keeps calling.
_POLL_S = 2.0
# A peer that has not called for this long is taken for dead.
PEER_TIMEOUT_S = 30.0
# A caller gives up on a silent actor before the actor can give up on the caller.
CALL_TIMEOUT_S = PEER_TIMEOUT_S / 2
# A hold is answered after one tick if there is news, and else after this many.
_TICK_S, _QUIET_TICKS = 0.25, 4
# An actor waits for a peer that has fallen behind, and looks so often whether it has caught up. A
# peer that has not fetched for the second figure has frozen or died, and holds up nobody.
CATCH_UP_TICK_S, _CATCH_UP_S = 0.002, 5.0


def new_address() -> int:
    return secrets.randbits(62)


def actor_name(address: int) -> str:
    return f"{address:016x}"


class Identity(NamedTuple):
    app_name: str
    deployment: str
    # What it serves. During a redeploy, the replicas of one deployment may differ in this.
    model_id: str


@dataclass
class Mailbox(Generic[Item]):
    items: list[Item] = field(default_factory=list)
    last_seen: float = field(default_factory=time.monotonic)
    _filled: asyncio.Event = field(default_factory=asyncio.Event)

    def put(self, *items: Item) -> None:
        self.items += items
        self.wake()

    def wake(self) -> None:
        self._filled.set()

    async def take(self, patience_s: float | None = None) -> list[Item]:
        """All that has piled up, as soon as there is anything. Empty if patience runs out."""
        self.last_seen = time.monotonic()
        with suppress(TimeoutError):
            # Items may be withdrawn between a wake and the turn that it gives this task.
            while not self.items:
                self._filled.clear()
                async with asyncio.timeout(patience_s):
                    await self._filled.wait()
        items, self.items = self.items, []
        return items


@dataclass(frozen=True, slots=True, kw_only=True)
class HolderStatus:
    """What an ingress replica tells each actor that it holds."""

    holder: int
    renewal: bool = False
    sequences: int = 0
    backlog: Backlog = field(default_factory=Backlog)
    queued_tokens: int = 0
    contents_version: int = 0
    # Whether it has other engines to route to, and so wants news of the contents at once.
    has_choice: bool = False
    has_suspects: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ActorStatus:
    """What an actor tells each ingress replica that holds it."""

    draining: bool
    sequences_of_others: int
    snapshot: MetricsSnapshot
    # For the autoscaler: the seconds of a whole replica that its work has taken so far.
    busy_s: float = 0.0
    num_holders: int = 1
    # The rest is an engine's alone.
    backlog_of_others: Backlog = field(default_factory=Backlog)
    num_slots: int = 0
    step_tokens: int = 0
    capacity: EngineCapacity | None = None
    may_try_suspects: bool = False
    queued_tokens_of_others: int = 0
    # The prefix hashes and the adapters that it has gained and lost.
    contents: Changes | None = None
    # As in the engine's `Limits`, since prefix hashes depend on it.
    short_context: int | None = None
    # Whether it has a cache that it has not handed over yet.
    has_pages_to_give: bool = False


class _Hold(NamedTuple):
    renewed_at: float
    status: HolderStatus


class Endpoint(Generic[Item]):
    """An actor that takes messages in batches and keeps a mailbox for each peer to fetch from.

    An ingress holds an actor for as long as it might send it work, and a drain lasts until all
    holds have ended. A hold that comes after the drain began is told so, and sends nothing.
    """

    deployment: str
    # A peer has fallen behind when so many items wait in its mailbox.
    most_unfetched: int

    def __init__(self) -> None:
        self._identity: Identity
        self._is_announced = asyncio.Event()
        self._mailboxes: dict[int, Mailbox[Item]] = defaultdict(Mailbox)
        self._holds: dict[int, _Hold] = {}
        self._draining = False
        self._busy_s = 0.0
        self._metrics = MetricValues()

    async def start(self) -> None:
        collect_rarely()
        self._sweeper = asyncio.create_task(self._sweep_forever())

    async def announce(self, identity: Identity) -> int:
        """Its replica has started. Returns the id of the thread that answers its calls."""
        self._identity = identity
        self._is_announced.set()
        return threading.get_native_id()

    async def identify(self) -> Identity:
        await self._is_announced.wait()
        return self._identity

    async def check_health(self) -> None:
        if self._sweeper.done():
            self._sweeper.result()

    async def hold(self, status: HolderStatus) -> ActorStatus:
        """Take or renew a hold. A renewal lingers, so that the holder sees a death at once."""
        await self.check_health()
        if status.renewal and status.holder not in self._holds:
            raise TimeoutError("the hold has expired, and its requests were dropped")
        self._holds[status.holder] = _Hold(time.monotonic(), status)
        for _ in range(_QUIET_TICKS if status.renewal else 0):
            await asyncio.sleep(_TICK_S)
            if self._draining or self._has_news(status):
                break
        return self._report(status)

    async def release(self, holder: int) -> None:
        self._holds.pop(holder, None)

    async def drain(self) -> bool:
        """Take no new work. Returns whether every hold has ended."""
        self._draining = True
        return not self._holds

    async def stats(self) -> dict[str, Any]:
        return {"pid": os.getpid(), "holds": len(self._holds), "draining": self._draining}

    @property
    def _is_backed_up(self) -> bool:
        """Any thread may ask."""
        recently = time.monotonic() - _CATCH_UP_S
        return any(
            len(box.items) >= self.most_unfetched and box.last_seen > recently
            for box in list(self._mailboxes.values())
        )

    @property
    def _queued_tokens(self) -> int:
        """As the ingress replicas count them, since they know of those still on their way here."""
        return sum(hold.status.queued_tokens for hold in self._holds.values())

    def _has_news(self, status: HolderStatus) -> bool:
        return bool(
            self._sequences_of_others(status) or (status.sequences and len(self._holds) > 1)
        )

    def _report(self, status: HolderStatus) -> ActorStatus:
        self._metrics.set("rayloom:replicas", int(not self._draining), self.deployment)
        others = Backlog()
        for holder in self._holds.keys() - {status.holder}:
            others.update(self._holds[holder].status.backlog)
        return ActorStatus(
            draining=self._draining,
            sequences_of_others=self._sequences_of_others(status),
            snapshot=self._metrics.snapshot(),
            busy_s=self._busy_s,
            num_holders=max(len(self._holds), 1),
            backlog_of_others=others,
            queued_tokens_of_others=self._queued_tokens - status.queued_tokens,
        )

    def _sequences_of_others(self, status: HolderStatus) -> int:
        return sum(
            hold.status.sequences for key, hold in self._holds.items() if key != status.holder
        )

    async def _take(self, receiver: int) -> list[Item]:
        return await self._mailboxes[receiver].take(_POLL_S)

    def _forget(self, receiver: int) -> None:
        """Free what is kept for a peer that has stopped fetching."""
        raise NotImplementedError

    def _sweep(self, before: float) -> None:
        self._holds = {key: hold for key, hold in self._holds.items() if hold.renewed_at >= before}
        for receiver in [key for key, box in self._mailboxes.items() if box.last_seen < before]:
            self._forget(receiver)
            del self._mailboxes[receiver]
            self._holds.pop(receiver, None)

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            self._sweep(time.monotonic() - PEER_TIMEOUT_S)
