"""A Serve replica that hosts an actor.

Serve cannot address one chosen replica, and its calls bypass the object store. So Serve starts,
scales and checks the replica, and the data goes to the actor by plain calls.
"""

import asyncio
import contextlib
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments import preload
from deployments.liveness import LONGEST_SILENCE_S, ThreadWatch
from deployments.redeploy import wait_for_successor
from deployments.transport.endpoint import (
    NAMESPACE,
    PEER_TIMEOUT_S,
    Identity,
    actor_name,
    new_address,
)

_LOOK_PERIOD_S = 2.0


class ActorHost:
    _actor: Any = None
    _address = _thread_id = 0
    # The actor is forked from this template.
    _template = "ray"

    async def _launch(self, actor_class: type, *args: object) -> None:
        self._address = address = new_address()
        node = ray.get_runtime_context().get_node_id()
        # The replica reserves the resources, so Serve's usual options size the pair.
        remote_class: Any = ray.remote(actor_class)
        self._actor = remote_class.options(
            name=actor_name(address),
            namespace=NAMESPACE,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            enable_task_events=False,
            runtime_env=preload.runtime_env(self._template),
        ).remote(address, *args)
        await self._actor.start.remote()

    async def _announce(self, model_id: str) -> None:
        """From now on, the ingress replicas send it work."""
        context = serve.get_replica_context()
        identity = Identity(context.app_name, context.deployment, model_id)
        self._thread_id = await self._actor.announce.remote(identity)

    async def check_health(self) -> None:
        await self._answer_to(self._actor.check_health.remote())

    async def _answer_to(self, call: Any) -> Any:
        """Waits while the actor is busy, and ends it if it has frozen."""
        answer, watch = asyncio.ensure_future(call), ThreadWatch(self._thread_id)
        for _ in range(int(LONGEST_SILENCE_S / _LOOK_PERIOD_S)):
            await asyncio.wait([answer], timeout=_LOOK_PERIOD_S)
            if answer.done():
                return answer.result()
            if watch.still_for_s() > PEER_TIMEOUT_S - 2 * _LOOK_PERIOD_S:
                break
        # Its peers have left it by now, and Serve would wait out two more checks.
        ray.kill(self._actor)
        answer.cancel()
        raise TimeoutError("the actor has frozen")

    async def __del__(self) -> None:
        if self._thread_id:
            await wait_for_successor(self._address, self.check_health)
            # It makes many short calls, since a frozen actor would never end a long one.
            with contextlib.suppress(RayError, TimeoutError):
                while not await self._answer_to(self._actor.drain.remote()):  # noqa: ASYNC110
                    await asyncio.sleep(0.2)
        if self._actor is not None:
            ray.kill(self._actor)
