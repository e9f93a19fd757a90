"""Finds the engine and pool actors, by their names in Ray.

Serve has no call that reaches every replica, and a call by its handle would wake a deployment that
has none. One listing finds them all, and finds each while it is still starting.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable

import ray
from ray.exceptions import RayError
from ray.util import list_named_actors

from deployments.transport import link
from deployments.transport.endpoint import NAMESPACE, Identity

_PERIOD_S = 1.0


async def list_addresses() -> set[int]:
    names = await asyncio.to_thread(list_named_actors, all_namespaces=True)
    return {int(one["name"], 16) for one in names if one["namespace"] == NAMESPACE}


class Directory:
    def __init__(self) -> None:
        # Each is told again and again of all the actors that have its identity and have started.
        self.followers: dict[Identity, list[Callable[[set[int]], None]]] = defaultdict(list)
        self._identities: dict[int, Identity] = {}
        self._questions: dict[int, asyncio.Task[None]] = {}
        self._task = asyncio.create_task(self._list_forever())

    def close(self) -> None:
        for task in (self._task, *self._questions.values()):
            task.cancel()

    async def end_unused(self, app_name: str, deployment: str) -> None:
        """Ends those of its actors that have other weights, and that no ingress replica holds."""
        for address, identity in list(self._identities.items()):
            if identity[:2] == (app_name, deployment) and identity not in self.followers:
                with contextlib.suppress(RayError, ValueError):
                    actor = await link.find_actor(address)
                    if not (await actor.stats.remote())["holds"]:
                        ray.kill(actor)

    async def _list_forever(self) -> None:
        while True:
            with contextlib.suppress(RayError):
                listed = await list_addresses()
                for address in self._questions.keys() - listed:
                    self._questions.pop(address).cancel()
                    self._identities.pop(address, None)
                for address in listed - self._questions.keys():
                    self._questions[address] = asyncio.create_task(self._identify(address))
                self._tell()
            await asyncio.sleep(_PERIOD_S)

    async def _identify(self, address: int) -> None:
        try:
            actor = await link.find_actor(address)
            self._identities[address] = await actor.identify.remote()
        except Exception:
            # It may have died, or be of another release. If it stays listed, it is asked again.
            await asyncio.sleep(5 * _PERIOD_S)
            del self._questions[address]
        else:
            self._tell()

    def _tell(self) -> None:
        for identity, followers in self.followers.items():
            addresses = {address for address, one in self._identities.items() if one == identity}
            for follower in followers:
                follower(addresses)
