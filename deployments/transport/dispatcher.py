"""The ingress's requests in flight: each is given an engine and a pool actor, and awaited."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ray.serve.handle import DeploymentHandle

from deployments.config import Config
from deployments.transport.endpoint import Mailbox, new_address
from deployments.transport.fleet import Fleet, Member
from engine.messages import Abort, Generate, SamplingParams, TokenIds
from postprocess.messages import Close, Delta, Open, TextParams

# About what a buffered delta takes in memory besides its text.
_DELTA_BYTES = 200


class Unavailable(Exception):
    """No engine or no pool actor can take the request."""


class QueueFull(Exception):
    pass


class GenerationFailed(Exception):
    """The request was accepted and cannot go on. The message is for the client."""


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: TokenIds
    tail: list[int]
    sampling: SamplingParams


@dataclass(frozen=True, slots=True)
class Job:
    """A validated request. Choice `i` is sample `i % n` of prompt `i // n`."""

    prompts: list[Prompt]
    n: int
    text: TextParams

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


class Generation:
    """A job in flight. Choice `i` is the sequence `first_id + i`."""

    def __init__(self, first_id: int, choices: int, engine: Member, pool: Member) -> None:
        self.first_id = first_id
        self.engine = engine
        self.pool = pool
        self.unfinished = set(range(first_id, first_id + choices))
        self.buffered_bytes = 0
        self.inbox: Mailbox[Delta | GenerationFailed] = Mailbox()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        while self.unfinished or self.inbox.items:
            items = await self.inbox.take()
            self.buffered_bytes = 0
            if deltas := [item for item in items if isinstance(item, Delta)]:
                yield deltas
            if isinstance(items[-1], GenerationFailed):
                raise items[-1]


class Dispatcher:
    def __init__(self, config: Config, engines: DeploymentHandle, pool: DeploymentHandle) -> None:
        self._config = config
        self._engines = Fleet(engines, self._fail_all_on)
        self._pool = Fleet(pool, self._fail_all_on, self._route)
        self._generation_of: dict[int, Generation] = {}
        # A random start keeps the ids of different ingress replicas apart.
        self._next_id = new_address()

    @property
    def ready(self) -> bool:
        return self._engines.ready and self._pool.ready

    def check_capacity(self) -> None:
        if not self.ready:
            raise Unavailable
        if len(self._generation_of) >= self._config.max_open_choices:
            raise QueueFull

    @contextmanager
    def run(self, job: Job) -> Iterator[Generation]:
        """Start a job. However the block is left, whatever remains of it is aborted."""
        self.check_capacity()
        engine, pool = self._engines.pick(), self._pool.pick()
        generation = Generation(self._next_id, job.choices, engine, pool)
        self._generation_of |= dict.fromkeys(generation.unfinished, generation)
        engine.open_sequences += job.choices
        pool.open_sequences += job.choices
        for prompt in job.prompts:
            first = self._next_id
            self._next_id += job.n
            engine.send(Generate(first, job.n, prompt.token_ids, prompt.sampling, pool.address))
            pool.send(Open(first, job.n, prompt.tail, job.text, engine.address, pool.local_address))
        try:
            yield generation
        finally:
            self._abort(generation)

    async def close(self) -> None:
        await asyncio.gather(self._engines.close(), self._pool.close())

    def _route(self, deltas: list[Delta]) -> None:
        buffer_limit = self._config.max_stream_buffer_bytes
        for delta in deltas:
            if (generation := self._generation_of.get(delta.sequence_id)) is None:
                continue
            if delta.finish_reason == "error":
                self._fail(generation, str(delta.stop_reason))
                continue
            generation.inbox.put(delta)
            generation.buffered_bytes += len(delta.text) + _DELTA_BYTES
            if delta.finish_reason:
                self._retire(generation, delta.sequence_id)
            elif generation.buffered_bytes > buffer_limit:
                self._fail(generation, "The client read the stream too slowly.")

    def _fail_all_on(self, member: Member) -> None:
        for generation in set(self._generation_of.values()):
            if member is generation.engine:
                self._fail(generation, "The engine that ran this request was lost.")
            elif member is generation.pool:
                self._fail(generation, "The postprocess actor of this request was lost.")

    def _fail(self, generation: Generation, cause: str) -> None:
        self._abort(generation)
        generation.inbox.put(GenerationFailed(cause))

    def _abort(self, generation: Generation) -> None:
        if sequence_ids := list(generation.unfinished):
            # Each follows its request down the same link, so it cannot arrive first.
            generation.engine.send(Abort(sequence_ids))
            generation.pool.send(Close(sequence_ids))
            for sequence_id in sequence_ids:
                self._retire(generation, sequence_id)

    def _retire(self, generation: Generation, sequence_id: int) -> None:
        del self._generation_of[sequence_id]
        generation.unfinished.remove(sequence_id)
        generation.engine.open_sequences -= 1
        generation.pool.open_sequences -= 1
