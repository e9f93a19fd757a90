"""A request in flight, with all that it takes to go on with it on other actors."""

import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from deployments.metrics.catalogue import MetricValues
from deployments.transport.endpoint import Mailbox
from deployments.transport.failures import Failure
from deployments.transport.line import Claim
from deployments.transport.replica_set import ReplicaLink
from deployments.transport.routing import Needs
from engine.messages import Team

_Update = TypeVar("_Update")


@dataclass(frozen=True, slots=True)
class Assignment:
    """One attempt. Its sequences are numbered from `first_id`, with ids that no other has."""

    first_id: int
    engine: ReplicaLink
    # Embeddings have none, since they need no text work.
    pool: ReplicaLink | None
    # The engine fetches the prefix that `source` has, and has `prefill` compute the rest.
    source: ReplicaLink | None = None
    prefill: ReplicaLink | None = None


@dataclass(slots=True)
class Attempt:
    """The times of one placement, for a trace."""

    began_at: float
    ended_at: float = 0.0
    # The engine tells these, for the first sequence that gives output.
    queue_s: float | None = None
    prefill_s: float | None = None


class InFlightRequest(Generic[_Update]):
    # Each attempt uses up so many sequence ids.
    num_ids: int
    num_prompts = 1
    priority: int
    team: Team | None = None

    def __init__(
        self, request_id: str, prompt_tokens: int, arrived_at: float, metrics: MetricValues
    ) -> None:
        self.request_id = request_id
        self.arrived_at = arrived_at
        # When it began to wait for its next attempt, or for its first.
        self.waiting_since = time.monotonic()
        self.assignment: Assignment | None = None
        self.prompt_tokens, self.output_tokens = prompt_tokens, 0
        self.has_started = False
        self.first_output_at: float | None = None
        self.finish_reasons: set[str] = set()
        self.attempts: list[Attempt] = []
        # The engine that it has been moved from, while that still has its KV.
        self.moved_from: ReplicaLink | None = None
        # Until its next output: where it has queued how many tokens, and whom it fetches from.
        self._queued: tuple[ReplicaLink, int] | None = None
        self._lenders: set[ReplicaLink] = set()
        self.losses = self.engine_losses = 0
        # This counts from when the reader last waited, since a burst is not the client's fault.
        self.buffered_bytes = 0
        self._reader_waits = False
        # The reader of a stream sets it. It sends an event at once, or returns False if it cannot.
        self.try_write: Callable[[bytes], bool] | None = None
        self._metrics = metrics
        self._inbox: Mailbox[_Update | Failure] = Mailbox()

    @property
    def load(self) -> int:
        """The work that is left, in the sequences that queue limits count. 0 once it is over."""
        raise NotImplementedError

    @property
    def claim(self) -> Claim:
        return Claim(self.load, self.prompt_tokens)

    @property
    def is_over(self) -> bool:
        """Whether its reader has been given all that there will be."""
        return not (self.load or self._inbox.items)

    def needs(self, block_size: int, short_context: int | None) -> Needs | None:
        return None

    def queue_at(self, engine: ReplicaLink, tokens: int) -> None:
        self._queued = engine, tokens
        engine.own_queued_tokens += tokens
        engine.prompts.resize(0, tokens if self.claim.prompt_tokens else 0)

    def borrow_from(self, engine: ReplicaLink) -> None:
        """If that engine is being removed, it waits."""
        engine.num_borrowers += engine not in self._lenders
        self._lenders.add(engine)

    def stop_waiting(self) -> None:
        """Undo `queue_at` and `borrow_from`."""
        if self._queued:
            engine, tokens = self._queued
            engine.own_queued_tokens -= tokens
            engine.prompts.resize(tokens if self.claim.prompt_tokens else 0, 0)
        for engine in self._lenders:
            engine.num_borrowers -= 1
        self._queued, self._lenders, self.moved_from = None, set(), None

    def start(self, assignment: Assignment) -> list[int]:
        """Ask for what is left. Returns the ids under which it will come."""
        raise NotImplementedError

    def withdraw(self) -> list[int]:
        """Abort the attempt, if there is one. Returns the ids that it still had."""
        raise NotImplementedError

    def fail(self, error: Failure) -> None:
        self._inbox.put(error)

    async def __aiter__(self) -> AsyncIterator[list[_Update]]:
        while not self.is_over:
            self._reader_waits = True
            items = await self._inbox.take()
            self.buffered_bytes, self._reader_waits = 0, False
            if updates := [item for item in items if not isinstance(item, Failure)]:
                yield updates
            if isinstance(items[-1], Failure):
                raise items[-1]

    def _count_load(self, assignment: Assignment, before: int, after: int) -> None:
        """Note a change in its load on these actors. That is 0 before an attempt, and after it."""
        if not before:
            self.attempts.append(Attempt(self.waiting_since))
        if not after:
            self.attempts[-1].ended_at = self.waiting_since = time.monotonic()
        assignment.engine.open_sequences += after - before
        assignment.engine.backlog.resize(before, after)
        if assignment.pool:
            assignment.pool.open_sequences += after - before
