"""Real engine actors and a real store in the test's process. A future stands for a Ray object."""

import asyncio
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from ray.exceptions import RayActorError

from deployments.config.replicas import StoreConfig
from deployments.engines.cache import Membership
from deployments.engines.rank import FollowerActor
from deployments.kv.store import KVStore
from engine.messages import Finish
from harness.engine.actors import Handle, SteppedEngineActor, network
from harness.engine.driving import request, start
from tests.engine.sharding.threads import sharded
from tests.pipeline import MetricsByModel

_numbers = count(1000, 100)


class _RayHandle(Handle):
    """Its calls start at once, and take the values of the references among their arguments."""

    def __getattr__(self, method):
        call = super().__getattr__(method).remote

        async def resolved(*arguments):
            try:
                return await call(
                    *[await one if asyncio.isfuture(one) else one for one in arguments]
                )
            except ConnectionError:
                raise RayActorError from None

        return SimpleNamespace(remote=lambda *given: asyncio.ensure_future(resolved(*given)))


class KVCluster:
    def __init__(self, network, stack, store_bytes):
        self._network, self._stack, self._loop = network, stack, asyncio.get_running_loop()
        self._config = StoreConfig(kv_store_size=store_bytes / 2**30)
        self.actors = []
        for name, stand_in in {
            "ray.put": self._put,
            "ray.kill": lambda handle: handle.kill(),
            "deployments.kv.store._capacity": lambda _: store_bytes,
            "deployments.kv.store.Reporter": lambda _: MetricsByModel(),
            "deployments.kv.store_client.find_store": lambda *_: self.store_handle,
            "deployments.kv.store_client._RETRY_S": 0.01,
        }.items():
            stack.enter_context(patch(name, stand_in))
        self.new_store()

    def new_store(self):
        self.store = KVStore("app")
        self.store_handle = _RayHandle(self.store)

    async def add(self, model, ranks=1, model_id="m", vision=None, **settings):
        runners, followers = [], []
        if ranks == 1:
            engine = start(model, vision, **settings)
        else:
            engine = self._stack.enter_context(
                sharded(model, ranks, prepare=runners.append, **settings)
            )
        for runner in sorted(runners, key=lambda one: one.ranks.shard.rank)[1:]:
            (follower := FollowerActor())._pages = runner.host_pages.arrays
            followers.append(_RayHandle(follower))
        member = Membership("app", model_id, self._config, followers)
        actor = SteppedEngineActor(address := next(_numbers), engine, member)
        await actor.start()
        actor.address, actor.life, actor.is_frozen = address, engine.scheduler.lifecycle, False
        self._network.handles[address] = _RayHandle(actor)
        self.actors.append(actor)
        if self._config.kv_store_size and actor.life.kv.has_host_tier:
            await self.until(lambda: actor.life.fetches.cluster.store)
        return actor

    def kill(self, actor):
        self._network.handles[actor.address].kill()
        self.actors.remove(actor)

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                for actor in self.actors:
                    if not actor.is_frozen:
                        actor.turn()
                await asyncio.sleep(0.001)

    async def during(self, call):
        await self.until((task := asyncio.ensure_future(call)).done)
        return task.result()

    async def send(self, actor, kv_source=None, prefill_engine=None, **job):
        """Returns the sequence's id."""
        number = next(_numbers)
        others = {"kv_source": kv_source, "prefill_engine": prefill_engine}
        addresses = {name: one.address for name, one in others.items() if one}
        message = replace(request(first_id=number, **job), destination=number, **addresses)
        # The pixels are not behind a reference, so this goes past `deliver`.
        actor._commands.put([lambda: actor._engine.receive(message)])
        return number

    @staticmethod
    def output(actor, number):
        batches = [batch for _, batch in actor._mailboxes[number].items]
        tokens = [
            int(one)
            for batch in batches
            for one in batch.token_ids[batch.finishes < Finish.ABORTED]
        ]
        return tokens, any(batch.finishes.any() for batch in batches)

    async def ask(self, actor, **job):
        """The output, and how many tokens the engine has computed before its first."""
        before, number = actor.life.counters.prefilled_tokens, await self.send(actor, **job)
        await self.until(lambda: self.output(actor, number)[1])
        return self.output(actor, number)[0], actor.life.counters.prefilled_tokens - before

    async def remove(self, actor):
        while not await actor.drain():
            await self.during(asyncio.sleep(0.01))
        self.kill(actor)

    def _put(self, value):
        (reference := self._loop.create_future()).set_result(value.copy())
        return reference


@asynccontextmanager
async def kv_cluster(store_bytes=2**24):
    """Every engine that is left must end with no page held."""
    async with network() as shared:
        with ExitStack() as stack:
            yield (cluster := KVCluster(shared, stack, store_bytes))
            for actor in cluster.actors:
                actor.is_frozen, kv = False, actor.life.kv
                every = *kv.allocators, *kv.moves.host.allocators
                await cluster.until(
                    lambda every=every: not any(one.references.any() for one in every)
                )
                assert not actor.life.sequences
