"""The calling side of a connection to one actor."""

import asyncio
import pickle
from collections.abc import Callable, Coroutine
from typing import Any

import ray

from deployments.transport.endpoint import NAMESPACE, Mailbox, actor_name

Loop = Callable[[], Coroutine[Any, Any, None]]
Consume = Callable[[Any], None]


async def find_actor(address: int) -> Any:
    return await asyncio.to_thread(ray.get_actor, actor_name(address), NAMESPACE)


def inline(parcel: object) -> bytes:
    """For the answer to a fetch. Ray passes bytes on at half the cost of any other object."""
    return pickle.dumps(parcel, pickle.HIGHEST_PROTOCOL)


class Link:
    """Keeps one call in flight each way, and whatever piles up meanwhile rides in the next.

    So messages stay in order, an idle link adds no delay and a busy one batches by itself.
    """

    actor: Any

    def __init__(self, address: int) -> None:
        self.address = address
        self._unsent: Mailbox[object] = Mailbox()

    def send(self, *messages: object) -> None:
        self._unsent.put(*messages)

    async def run(self, *loops: Loop) -> None:
        """Send messages beside these loops, until one of them returns or a call fails."""
        self.actor = await find_actor(self.address)
        tasks = [asyncio.create_task(loop()) for loop in (self._send_forever, *loops)]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def fetch_forever(self, receiver: int, consume: Consume) -> None:
        while True:
            await self.fetch(receiver, consume)

    async def fetch(self, receiver: int, consume: Consume) -> None:
        # In a call of its own, no local keeps a stored batch alive through the next wait.
        parcel = await self.actor.fetch.remote(receiver)
        if parcel := await parcel if isinstance(parcel, ray.ObjectRef) else pickle.loads(parcel):
            consume(parcel)

    async def _send_forever(self) -> None:
        while True:
            await self.actor.deliver.remote(await self._unsent.take())
