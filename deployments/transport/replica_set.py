"""An ingress replica's view of one deployment: its live actors, and which to use next."""

import asyncio
import contextlib
import time
from functools import partial
from typing import Literal, Protocol

from ray.exceptions import RayTaskError

from deployments.log import log
from deployments.metrics.ledger import Loss, why_dead
from deployments.transport.contents import Holdings
from deployments.transport.directory import Directory
from deployments.transport.endpoint import (
    CALL_TIMEOUT_S,
    ActorStatus,
    HolderStatus,
    Identity,
    new_address,
)
from deployments.transport.line import Claim, Commitments
from deployments.transport.link import Consume, Link, Loop
from deployments.transport.routing import Backlog, Needs, Route, choose
from engine.snapshot import EngineCapacity

_RELEASE_TIMEOUT_S = 1.0
# As in an engine, a prompt passes only those that are so many times as long.
_MUCH_LONGER = 4


class ReplicaLink(Link):
    def __init__(self, address: int, bit: int) -> None:
        super().__init__(address)
        self.bit = bit
        # It is new for each link, so that a call left over from an earlier one takes nothing.
        self.reply_to = new_address()
        self.accepting = False
        # When it last said that it takes work.
        self.open_until = 0.0
        self.is_draining = False
        self.num_slots = self._step_tokens = 0
        self.num_holders = 1
        # When it said how busy it had been: the last time, and the last that was passed on.
        self._busy = self._busy_before = 0.0, 0.0
        self._busy_share = 0.0
        self.capacity: EngineCapacity | None = None
        self.may_try_suspects = False
        self.open_sequences = 0
        self.short_context: int | None = None
        # The prompt tokens that requests of this ingress replica wait for it to compute.
        self.own_queued_tokens = 0
        # Requests on other engines that wait for pages from this one.
        self.num_borrowers = 0
        self._sequences_of_others = self._queued_tokens_of_others = 0
        # An engine's requests: those of this ingress replica, and those of the others.
        self.backlog, self._backlog_of_others = Commitments(), Backlog()
        self.prompts, self.beams = Commitments(), Commitments()

    @property
    def load(self) -> int:
        return self.open_sequences + self._sequences_of_others

    @property
    def queued_tokens(self) -> int:
        return self.own_queued_tokens + self._queued_tokens_of_others

    def load_ahead_of(self, sequences: int) -> int:
        return self.backlog.ahead_of(sequences) + self._backlog_of_others.ahead_of(sequences)

    def take_busy_share(self) -> float:
        """Since this was last called."""
        (then, before), (now, busy_s) = self._busy_before, self._busy
        if now > then:
            self._busy_before, self._busy_share = self._busy, (busy_s - before) / (now - then)
        return self._busy_share

    def has_room(self, claim: Claim) -> bool:
        """Whether it could start such a request soon."""
        sequences, tokens, beams = claim
        others, holders = self._backlog_of_others.ahead_of(sequences), self.num_holders
        most_beams = self.capacity.max_beams if self.capacity else 0
        return (
            self.backlog.has_room(sequences, self.num_slots, others, holders)
            and self.prompts.has_room(
                _MUCH_LONGER * tokens, 2 * self._step_tokens, self._queued_tokens_of_others, holders
            )
            and self.beams.has_room(beams, most_beams, 0, 1)
        )

    async def hold_until_drained(self, owner: "ReplicaSetOwner", holdings: Holdings) -> None:
        renewal, has_pages, contents_version = False, False, 0
        while (
            not renewal or self.accepting or self.open_sequences or self.num_borrowers or has_pages
        ):
            suspects = owner.has_suspects
            self.may_try_suspects &= suspects
            status = HolderStatus(
                holder=self.reply_to,
                renewal=renewal,
                sequences=self.open_sequences,
                backlog=Backlog(self.backlog),
                queued_tokens=self.own_queued_tokens,
                contents_version=contents_version,
                has_choice=owner.has_choice,
                has_suspects=suspects,
            )
            async with asyncio.timeout(CALL_TIMEOUT_S):
                report: ActorStatus = await self.actor.hold.remote(status)
            renewal, has_pages = True, report.has_pages_to_give
            self.accepting, self.is_draining = not report.draining, report.draining
            self.num_holders, self._busy = report.num_holders, (time.monotonic(), report.busy_s)
            if not self._busy_before[0]:
                self._busy_before = self._busy
            self._step_tokens = report.step_tokens
            self.num_slots, self.capacity = report.num_slots, report.capacity
            self.may_try_suspects = report.may_try_suspects
            self._sequences_of_others = report.sequences_of_others
            self._backlog_of_others = report.backlog_of_others
            self._queued_tokens_of_others = report.queued_tokens_of_others
            self.short_context = report.short_context
            if report.contents:
                holdings.update(self.bit, report.contents)
                contents_version = report.contents.version
            if self.accepting:
                self.open_until = time.monotonic()
            owner.on_report(self, report)


class ReplicaSetOwner(Protocol):
    @property
    def has_suspects(self) -> bool: ...

    @property
    def has_choice(self) -> bool: ...

    def on_report(self, replica: ReplicaLink, report: ActorStatus) -> None: ...

    def on_lost(self, replica: ReplicaLink) -> None: ...

    def on_death(self, loss: Loss) -> None: ...


class ReplicaSet:
    def __init__(
        self,
        identity: Identity,
        directory: Directory,
        owner: ReplicaSetOwner,
        on_fetched: Consume | None = None,
    ) -> None:
        self.name = identity.deployment
        self._owner = owner
        self._on_fetched = on_fetched
        self._replicas: dict[int, ReplicaLink] = {}
        self._holdings = Holdings()
        # What went wrong with each of these first. Those that answer again were only slow.
        self._unreachable: dict[int, Loss] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        directory.followers[identity].append(self._link_to)

    def __contains__(self, replica: ReplicaLink) -> bool:
        return replica.address in self._replicas

    @property
    def count(self) -> int:
        return len(self._replicas)

    def take_loads(self) -> dict[int, float]:
        return {address: one.take_busy_share() for address, one in self._replicas.items()}

    def accepting(self, heard_since: float = 0.0) -> list[ReplicaLink]:
        replicas = self._replicas.values()
        return [one for one in replicas if one.accepting and one.open_until > heard_since]

    def own_load_ahead_of(self, sequences: int) -> int:
        return sum(one.backlog.ahead_of(sequences) for one in self._replicas.values())

    def pick(
        self, candidates: list[ReplicaLink], needs: Needs | None = None, can_fetch: bool = False
    ) -> Route[ReplicaLink]:
        """Ties go in turn. An engine that is being removed is still a source of pages."""
        if len(self._replicas) == 1 and not needs:
            return Route(candidates[0], None, 0)
        needs = needs or Needs()
        sources = list(self._replicas.values()) if can_fetch else ()
        route = choose(candidates, needs, self._holdings, sources)
        chosen = route.engine
        self._replicas[chosen.address] = self._replicas.pop(chosen.address)
        self._holdings.expect(chosen.bit, [*needs.adapters, *needs.prefix_hashes])
        return route

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _link_to(self, addresses: set[int]) -> None:
        for address, loss in list(self._unreachable.items()):
            if address not in addresses:
                self._owner.on_death(loss)
            elif not ((replica := self._replicas.get(address)) and replica.open_until):
                continue
            del self._unreachable[address]
        for address in addresses - self._replicas.keys():
            taken = sum(one.bit for one in self._replicas.values())
            lowest_free_bit = (taken + 1) & ~taken
            replica = self._replicas[address] = ReplicaLink(address, lowest_free_bit)
            task = asyncio.create_task(self._keep(replica))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _keep(self, replica: ReplicaLink) -> None:
        loops: list[Loop] = [partial(replica.hold_until_drained, self._owner, self._holdings)]
        if self._on_fetched is not None:
            loops.append(partial(replica.fetch_forever, replica.reply_to, self._on_fetched))
        try:
            await replica.run(*loops)
        except Exception as error:
            if replica.open_until and not replica.is_draining:
                loss = Loss(replica.address, self.name, *_cause_of(error))
                self._unreachable.setdefault(replica.address, loss)
                if loss.cause == "froze":
                    log.warning("Leaving a replica of %s for now, as %s.", self.name, loss.detail)
        finally:
            del self._replicas[replica.address]
            self._holdings.forget(replica.bit)
            self._owner.on_lost(replica)
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                    await replica.actor.release.remote(replica.reply_to)


def _cause_of(error: Exception) -> tuple[Literal["died", "froze", "failed"], str]:
    if isinstance(error, RayTaskError):
        return "failed", str(error.cause)
    if isinstance(error, TimeoutError):
        return "froze", f"it has not answered for {CALL_TIMEOUT_S:g} s"
    return "died", why_dead(error)
