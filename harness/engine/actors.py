"""The real engine and pool actors in the test's own process, with direct calls in place of Ray's.

Nothing here knows a message. An engine steps only when the test says so, and every task then runs
until it must wait, so that a test sees the same batches in every run.
"""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from deployments.config import Config
from deployments.config.replicas import StoreConfig
from deployments.engines.actor import EngineActor
from deployments.engines.cache import Membership
from deployments.postprocess import PostprocessActor
from deployments.transport import directory, link

_CONFIG = Config(model="any", inline_batch_bytes=sys.maxsize)
WITHOUT_A_STORE = Membership("any", "any", StoreConfig(kv_store_size=0), [])
_LONGEST_TICK_S, _MOST_SKIPS = 0.1, 100


class _WithoutSweeps:
    """Its peers cannot go silent, however long a busy machine makes the test stand still."""

    async def start(self):
        self._sweeper = asyncio.Future()


class SteppedEngineActor(_WithoutSweeps, EngineActor):
    """It has no thread. The test takes each turn of that thread's loop."""

    def __init__(self, address, engine, member=WITHOUT_A_STORE):
        super().__init__(address, _CONFIG, None, None, b"", None, member)
        self._engine = engine
        self._join_cluster()

    @property
    def has_work(self):
        return not (self._engine.idle and self._commands.empty())

    def turn(self):
        if self.has_work:
            self._turn(asyncio.get_running_loop())

    def abandon(self):
        """Empties the engine, so that it can stand for a new one after this actor's death."""
        for receiver in self._mailboxes:
            self._engine.abort_destination(receiver)


class PoolActor(_WithoutSweeps, PostprocessActor):
    def __init__(self, address, table):
        """It takes a table, since tests share one, whose vocabulary is slow to load."""
        super().__init__(address, [])
        self._table = table


class Handle:
    """Called as Ray's handle of an actor is."""

    def __init__(self, actor):
        self._actor, self._calls, self.is_dead = actor, set(), False
        # A caller takes a failed call for a death, which would hide the cause from the test.
        self.error = None

    def __getattr__(self, method):
        return SimpleNamespace(remote=partial(self._call, getattr(self._actor, method)))

    def kill(self):
        self.is_dead = True
        for call in self._calls:
            call.cancel()

    async def _call(self, method, *arguments):
        if not self.is_dead:
            self._calls.add(call := asyncio.create_task(method(*arguments)))
            try:
                await asyncio.wait([call])
            finally:
                self._calls.remove(call)
                call.cancel()
        if self.is_dead:
            raise ConnectionError("the actor has died")
        self.error = call.exception() or self.error
        return call.result()


class Network:
    """The actors by address, and the clock of their event loop."""

    def __init__(self):
        self.handles = {}
        self._now = self._read_at = time.monotonic()

    async def add(self, address, actor, identity=None):
        await actor.start()
        await actor.announce(identity)
        self.handles[address] = Handle(actor)
        return actor

    async def list_addresses(self):
        return {address for address, handle in self.handles.items() if not handle.is_dead}

    async def find_actor(self, address):
        return self.handles[address]

    def time(self):
        """A long step counts as a short one, so that no call times out because of it."""
        before, self._read_at = self._read_at, time.monotonic()
        self._now += min(self._read_at - before, _LONGEST_TICK_S)
        return self._now

    async def skip_until(self, condition):
        """Moves the clock on, past the periods at which actors are sought and held."""
        await settle()
        for _ in range(_MOST_SKIPS):
            if condition():
                return
            self._now += _LONGEST_TICK_S
            await settle()
        errors = (handle.error for handle in self.handles.values() if handle.error)
        raise TimeoutError("the actors never became ready") from next(errors, None)


@asynccontextmanager
async def network():
    made = Network()
    with (
        patch.object(link, "find_actor", made.find_actor),
        patch.object(directory, "list_addresses", made.list_addresses),
        patch.object(asyncio.get_running_loop(), "time", made.time),
    ):
        yield made


async def settle():
    """Returns once every other task waits for a timer, a thread or the next step."""
    loop = asyncio.get_running_loop()
    await asyncio.sleep(0)
    while loop._ready:  # noqa: ASYNC110 - asyncio has no signal for this
        await asyncio.sleep(0)
