"""An ingress replica's view of one deployment: its live actors, and which to use next."""

import asyncio
import contextlib
import time
from functools import partial
from typing import Any, NamedTuple, Protocol

from ray.serve.handle import DeploymentHandle

from deployments.log import log
from deployments.transport.endpoint import CALL_TIMEOUT_S, ActorStatus, HolderStatus, new_address
from deployments.transport.link import Consume, Link, Loop
from deployments.transport.routing import Backlog, KnownContents, Needs, Route, choose
from engine.snapshot import EngineCapacity

_REFRESH_S = 1.0


class ReplicaLink(Link):
    def __init__(self, address: int) -> None:
        super().__init__(address)
        # It is new for each link, so that a call left over from an earlier one takes nothing.
        self.reply_to = new_address()
        self.accepting = False
        # When it last said that it takes work.
        self.open_until = 0.0
        self.num_slots = 0
        self.capacity: EngineCapacity | None = None
        self.may_try_suspects = False
        self.open_sequences = 0
        self.contents = KnownContents()
        self.short_context: int | None = None
        # The prompt tokens that requests of this ingress replica wait for it to compute.
        self.own_queued_tokens = 0
        # Requests on other engines that wait for pages from this one.
        self.num_borrowers = 0
        self._sequences_of_others = self._queued_tokens_of_others = 0
        # An engine's requests: those of this ingress replica, and those of the others.
        self.backlog, self._backlog_of_others = Backlog(), Backlog()

    @property
    def load(self) -> int:
        return self.open_sequences + self._sequences_of_others

    @property
    def queued_tokens(self) -> int:
        return self.own_queued_tokens + self._queued_tokens_of_others

    def load_ahead_of(self, sequences: int) -> int:
        return self.backlog.ahead_of(sequences) + self._backlog_of_others.ahead_of(sequences)

    async def hold_until_drained(self, owner: "ReplicaSetOwner") -> None:
        renewal, has_pages = False, False
        while (
            not renewal or self.accepting or self.open_sequences or self.num_borrowers or has_pages
        ):
            suspects = owner.has_suspects
            self.may_try_suspects &= suspects
            status = HolderStatus(
                holder=self.reply_to,
                renewal=renewal,
                sequences=self.open_sequences,
                backlog=self.backlog,
                queued_tokens=self.own_queued_tokens,
                contents_version=self.contents.version,
                has_choice=owner.has_choice,
                has_suspects=suspects,
            )
            async with asyncio.timeout(CALL_TIMEOUT_S):
                report: ActorStatus = await self.actor.hold.remote(status)
            renewal, has_pages = True, report.has_pages_to_give
            self.accepting = not report.draining
            self.num_slots, self.capacity = report.num_slots, report.capacity
            self.may_try_suspects = report.may_try_suspects
            self._sequences_of_others = report.sequences_of_others
            self._backlog_of_others = report.backlog_of_others
            self._queued_tokens_of_others = report.queued_tokens_of_others
            self.short_context = report.short_context
            if report.contents:
                self.contents.update(report.contents)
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


class DeploymentRef(NamedTuple):
    handle: DeploymentHandle
    # What its replicas say that they serve.
    model_id: str


class ReplicaSet:
    def __init__(
        self, deployment: DeploymentRef, owner: ReplicaSetOwner, on_fetched: Consume | None = None
    ) -> None:
        self._handle, self._model_id = deployment
        self._owner = owner
        self._on_fetched = on_fetched
        self._replicas: dict[int, ReplicaLink] = {}
        self._tasks = {asyncio.create_task(self._discover_forever())}

    def __contains__(self, replica: ReplicaLink) -> bool:
        return replica.address in self._replicas

    @property
    def count(self) -> int:
        return len(self._replicas)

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
        route = choose(candidates, needs, list(self._replicas.values()) if can_fetch else ())
        chosen = route.engine
        self._replicas[chosen.address] = self._replicas.pop(chosen.address)
        chosen.contents.expect([*needs.adapters, *needs.prefix_hashes])
        return route

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _discover_forever(self) -> None:
        # Serve sends each call to a replica of its choice. Asking more often than there are
        # known replicas finds a new one within a few rounds.
        while True:
            calls = [self._locate() for _ in range(len(self._replicas) + 1)]
            await asyncio.gather(*calls, return_exceptions=True)
            await asyncio.sleep(_REFRESH_S)

    async def _locate(self) -> None:
        async with asyncio.timeout(CALL_TIMEOUT_S):
            call: Any = self._handle.locate.remote()
            address, model_id = await call
        # During a redeploy, some replicas may serve another model.
        if model_id == self._model_id and address not in self._replicas:
            replica = self._replicas[address] = ReplicaLink(address)
            task = asyncio.create_task(self._keep(replica))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _keep(self, replica: ReplicaLink) -> None:
        loops: list[Loop] = [partial(replica.hold_until_drained, self._owner)]
        if self._on_fetched is not None:
            loops.append(partial(replica.fetch_forever, replica.reply_to, self._on_fetched))
        try:
            await replica.run(*loops)
        except Exception as error:
            if replica.accepting or replica.open_sequences:
                log.warning("Lost an actor of %s: %r", self._handle.deployment_name, error)
        finally:
            del self._replicas[replica.address]
            self._owner.on_lost(replica)
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_REFRESH_S):
                    await replica.actor.release.remote(replica.reply_to)
