"""Runs the product's dispatchers, ledger and policy, and plays Ray and Serve's controller for them.

The CPUs of the ingress and of the pool take no simulated time, so there are never too few of them.
"""

import asyncio
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import count, cycle
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from ray.exceptions import RayActorError

from deployments import scaling
from deployments.config import Config
from deployments.metrics.ledger import Ledger
from deployments.metrics.reporter import Reporter
from deployments.transport import directory, link
from deployments.transport.dispatcher import Deployments, Dispatcher
from deployments.transport.endpoint import Identity
from deployments.transport.failures import Failure, QueueFull
from engine.messages import SamplingParams
from harness.fleet.actors import SimulatedEngine, SimulatedPool
from harness.fleet.clock import SimulatedTimeLoop
from postprocess.messages import TextParams
from preprocess.job import Job, Prompt

_DEPLOYMENTS = Deployments(Identity("app", "Engine", ""), Identity("app", "Postprocess", ""))
_CALL_S, _CONTROL_LOOP_S = 0.001, 0.5


class Outcome(NamedTuple):
    sent_at: float
    # Both are infinite if it was refused, or failed.
    ttft_s: float
    ended_at: float


class _Call(asyncio.Task):
    def future(self):
        return self


class _Handle:
    def __init__(self, actor, calls):
        self.actor, self._calls, self.is_dead = actor, calls, False

    def __getattr__(self, method):
        made = SimpleNamespace(remote=partial(self._call, method))
        setattr(self, method, made)
        return made

    async def _call(self, method, *arguments):
        self._calls[method] += 1
        await asyncio.sleep(_CALL_S)
        if self.is_dead:
            raise RayActorError
        return await getattr(self.actor, method)(*arguments)


class _LedgerHandle(_Handle):
    def _call(self, method, *arguments):
        """The policy does not await its calls."""
        return _Call(super()._call(method, *arguments))


class _QuietLedger(Ledger):
    async def _check_shortfalls_forever(self):
        pass


class SimulatedApp:
    def __init__(self, hardware, start_s, streams=False, policy=None, initial=None, **keys):
        """`keys` are the config's. `initial` engines are there at once, by default the fewest."""
        self.config = config = Config(model="simulated", **keys)
        self._hardware, self._start_s, self._streams = hardware, start_s, streams
        self._policy = policy or scaling.by_load(config.upscale_delay_s, config.downscale_delay_s)
        if not policy:
            # A real one has timed the start of the app's first engines.
            self._policy._policy.start_s = start_s
        self._fewest, self._most, _ = config.sizing("Engine")
        self._initial = self._fewest if initial is None else initial
        self.handles, self._addresses, self._salts = {}, count(1), count()
        # The replicas that Serve wants, oldest first, and the actors that it has not ended.
        self._wanted, self.engines = [], []
        self.outcomes, self.calls, self.engine_seconds = [], Counter(), 0.0
        # The time, the engines that have been asked for, and those that are at work.
        self.replicas = []

    def run(self, load):
        """`load` is an async function of this app. The clock starts near 0."""
        with asyncio.Runner(loop_factory=SimulatedTimeLoop) as runner, ExitStack() as patches:
            for owner, name, stand_in in (
                (time, "monotonic", runner.get_loop().time),
                (link, "find_actor", self._find_actor),
                (directory, "list_addresses", self._list_addresses),
                (scaling, "find_ledger", lambda _: self.ledger),
            ):
                patches.enter_context(patch.object(owner, name, stand_in))
            runner.run(self._run(load))
        return self

    async def replay(self, requests):
        """They are in order of time, and have the fields of a `TracedRequest`."""
        began = time.monotonic()
        async with asyncio.TaskGroup() as users:
            for at_s, prompt_tokens, output_tokens, *_ in requests:
                await asyncio.sleep(began + at_s - time.monotonic())
                users.create_task(self.ask(prompt_tokens, output_tokens))

    async def ask(self, prompt_tokens, output_tokens, priority=0):
        """No two prompts share a prefix. Requests take the ingress replicas in turn."""
        sampling = SamplingParams(max_tokens=output_tokens)
        prompt = Prompt(token_ids=np.zeros(prompt_tokens, np.int32), tail=[], sampling=sampling)
        salt, sent_at = b"%d" % next(self._salts), time.monotonic()
        job = Job(prompts=[prompt], n=1, text=TextParams(), salt=salt, priority=priority)
        try:
            async with next(self._next_ingress).run("simulated", job, sent_at) as request:
                async for _ in request:
                    pass
            assert request.output_tokens == output_tokens
            outcome = Outcome(sent_at, request.first_output_at - sent_at, time.monotonic())
        except (Failure, QueueFull):
            outcome = Outcome(sent_at, np.inf, np.inf)
        self.outcomes.append(outcome)
        return outcome

    async def _run(self, load):
        self.ledger = _LedgerHandle(_QuietLedger("app"), self.calls)
        self.dispatchers = []
        for _ in range(self.config.ingress_replicas or 1):
            (reporter := Reporter("app"))._ledger = self.ledger
            found = directory.Directory()
            self.dispatchers.append(Dispatcher(self.config, _DEPLOYMENTS, found, reporter))
        self._next_ingress = cycle(self.dispatchers)
        for _ in range(self.config.postprocess_replicas or 1):
            await self._add(SimulatedPool, _DEPLOYMENTS.pool)
        async with asyncio.TaskGroup() as self._serve:
            self._set_target(self._initial, start_s=0)
            await asyncio.sleep(1)
            self.engine_seconds = 0.0
            controller = self._serve.create_task(self._control_forever())
            await load(self)
            controller.cancel()
            self._set_target(0, 0)

    async def _control_forever(self):
        while True:
            running = sum(one.is_running for one in self._wanted)
            context = SimpleNamespace(
                app_name="app",
                deployment_name="Engine",
                current_num_replicas=running,
                target_num_replicas=len(self._wanted),
                capacity_adjusted_min_replicas=self._fewest,
                capacity_adjusted_max_replicas=self._most,
            )
            target = self._policy(context)[0] if self._most > self._fewest else self._most
            self.replicas.append((time.monotonic(), len(self._wanted), running))
            starting = len(self._wanted) - running
            self.engine_seconds += (starting + len(self.engines)) * _CONTROL_LOOP_S
            self._set_target(min(max(target, self._fewest), self._most), self._start_s)
            await asyncio.sleep(_CONTROL_LOOP_S)

    def _set_target(self, target, start_s):
        while len(self._wanted) > target:
            self._wanted.pop().is_removed.set()
        while len(self._wanted) < target:
            self._wanted.append(SimpleNamespace(is_running=False, is_removed=asyncio.Event()))
            self._serve.create_task(self._host_engine(self._wanted[-1], start_s))

    async def _host_engine(self, replica, start_s):
        await asyncio.sleep(start_s)
        if replica.is_removed.is_set():
            return
        settings = {"config": self.config, "hardware": self._hardware, "streams": self._streams}
        address = await self._add(partial(SimulatedEngine, **settings), _DEPLOYMENTS.engines)
        self.engines.append(engine := self.handles[address].actor)
        replica.is_running = True
        await replica.is_removed.wait()
        while not await engine.drain():  # noqa: ASYNC110 - as its replica does
            await asyncio.sleep(0.2)
        self.handles.pop(address).is_dead = True
        self.engines.remove(engine)
        engine._sweeper.cancel()

    async def _add(self, make_actor, identity):
        actor = make_actor(address := next(self._addresses))
        await actor.start()
        await actor.announce(identity)
        self.handles[address] = _Handle(actor, self.calls)
        return address

    async def _find_actor(self, address):
        return self.handles[address]

    async def _list_addresses(self):
        self.calls["list"] += 1
        return set(self.handles)
