"""A Serve replica that hosts an actor.

Serve cannot address one chosen replica, and its calls bypass the object store. So Serve starts,
scales and checks the replica, and the data goes to the actor by plain calls.
"""

import asyncio
import contextlib
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments import preload
from deployments.scaling import LOAD
from deployments.transport.endpoint import NAMESPACE, PEER_TIMEOUT_S, actor_name, new_address


class ActorHost:
    _actor: Any = None
    # The actor is forked from this template.
    _template = "ray"

    async def _launch(self, model_id: str, actor_class: type, *args: object) -> None:
        self._model_id = model_id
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
            runtime_env=preload.runtime_env(self._template),
        ).remote(self._address, *args)
        await self._actor.start.remote()

    async def locate(self) -> tuple[int, str]:
        return self._address, self._model_id

    async def check_health(self) -> None:
        try:
            await asyncio.wait_for(self._actor.check_health.remote(), PEER_TIMEOUT_S)
        except TimeoutError:
            # Its peers have left it by now, and Serve would wait out two more checks.
            ray.kill(self._actor)
            raise

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD: await self._actor.load.remote()}

    async def __del__(self) -> None:
        if self._actor is not None:
            # It makes many short calls, since a frozen actor would never end a long one.
            with contextlib.suppress(RayError, TimeoutError):
                while not await asyncio.wait_for(self._actor.drain.remote(), PEER_TIMEOUT_S):  # noqa: ASYNC110
                    await asyncio.sleep(0.2)
            ray.kill(self._actor)
