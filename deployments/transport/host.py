"""A Serve replica that hosts an actor.

Serve cannot address one chosen replica, and its calls bypass the object store. So Serve starts,
scales and checks the replica, and the data goes to the actor by plain calls.
"""

import contextlib
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments.transport.endpoint import NAMESPACE, actor_name, new_address


class ActorHost:
    _actor: Any = None

    async def _launch(self, actor_class: type, *args: object) -> None:
        self._address = new_address()
        node = ray.get_runtime_context().get_node_id()
        # The replica reserves the resources, so Serve's usual options size the pair.
        remote_class: Any = ray.remote(actor_class)
        self._actor = remote_class.options(
            name=actor_name(self._address),
            namespace=NAMESPACE,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            enable_task_events=False,
        ).remote(self._address, *args)
        await self._actor.start.remote()

    async def locate(self) -> int:
        return self._address

    async def check_health(self) -> None:
        await self._actor.check_health.remote()

    async def __del__(self) -> None:
        if self._actor is not None:
            with contextlib.suppress(RayError):
                await self._actor.drain.remote()
            ray.kill(self._actor)
