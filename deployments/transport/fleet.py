"""An ingress replica's view of one deployment: its live actors, and which to use next."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.transport.endpoint import PEER_TIMEOUT_S, new_address
from deployments.transport.link import Link, Loop

_log = logging.getLogger("rayloom")

_REFRESH_S = 1.0
# The ingress gives up on a silent actor before the actor can give up on the ingress.
_CALL_TIMEOUT_S = PEER_TIMEOUT_S / 2


class Member(Link):
    def __init__(self, address: int) -> None:
        super().__init__(address)
        # New for each link, so that a call left over from an earlier one takes nothing from it.
        self.local_address = new_address()
        self.accepting = False
        self.open_sequences = 0

    async def hold_until_drained(self) -> None:
        renewal = False
        while self.accepting or self.open_sequences or not renewal:
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                self.accepting = not await self.actor.hold.remote(self.local_address, renewal)
            renewal = True
            await asyncio.sleep(_REFRESH_S)


class Fleet:
    def __init__(
        self,
        handle: DeploymentHandle,
        on_lost: Callable[[Member], None],
        on_fetched: Callable[[Any], None] | None = None,
    ) -> None:
        self._handle = handle
        self._on_lost = on_lost
        self._on_fetched = on_fetched
        self._members: dict[int, Member] = {}
        self._tasks = {asyncio.create_task(self._discover_forever())}

    @property
    def ready(self) -> bool:
        return any(member.accepting for member in self._members.values())

    def pick(self) -> Member:
        """The accepting actor with the least of this replica's work. Ties go in turn."""
        accepting = (member for member in self._members.values() if member.accepting)
        chosen = min(accepting, key=lambda member: member.open_sequences)
        self._members[chosen.address] = self._members.pop(chosen.address)
        return chosen

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _discover_forever(self) -> None:
        # Serve sends each call to a replica of its choice. Asking more often than there are
        # known replicas finds a new one within a few rounds.
        while True:
            calls = [self._locate() for _ in range(len(self._members) + 1)]
            await asyncio.gather(*calls, return_exceptions=True)
            await asyncio.sleep(_REFRESH_S)

    async def _locate(self) -> None:
        async with asyncio.timeout(_CALL_TIMEOUT_S):
            call: Any = self._handle.locate.remote()
            address = await call
        if address not in self._members:
            member = self._members[address] = Member(address)
            task = asyncio.create_task(self._keep(member))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _keep(self, member: Member) -> None:
        loops: list[Loop] = [member.hold_until_drained]
        if self._on_fetched is not None:
            loops.append(partial(member.fetch_forever, member.local_address, self._on_fetched))
        try:
            await member.run(*loops)
        except Exception as error:
            if member.accepting or member.open_sequences:
                _log.warning("Lost an actor of %s: %r", self._handle.deployment_name, error)
        finally:
            del self._members[member.address]
            self._on_lost(member)
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_REFRESH_S):
                    await member.actor.release.remote(member.local_address)
