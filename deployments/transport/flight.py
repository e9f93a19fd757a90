"""A request in flight, with all that it takes to go on with it on other actors."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from deployments.metrics.tally import Tally
from deployments.transport.endpoint import Mailbox
from deployments.transport.failures import Failure
from deployments.transport.fleet import Member
from engine.messages import TokenIds

_Update = TypeVar("_Update")


@dataclass(frozen=True, slots=True)
class Placement:
    """One attempt. Its sequences are numbered from `first_id`, with ids that no other has."""

    first_id: int
    engine: Member
    # None for embeddings, which need no text work.
    pool: Member | None


class Flight(Generic[_Update]):
    def __init__(self, request_id: str, arrived_at: float, tally: Tally) -> None:
        self.request_id = request_id
        self.arrived_at = arrived_at
        self.placement: Placement | None = None
        self.losses = self.engine_losses = 0
        # Of what has come since the reader last waited for more. A burst is not the client's fault.
        self.buffered_bytes = 0
        self._reader_waits = False
        self._tally = tally
        self._inbox: Mailbox[_Update | Failure] = Mailbox()

    @property
    def load(self) -> int:
        """The work that is left, in the sequences that queue limits count. 0 once it is over."""
        raise NotImplementedError

    @property
    def num_ids(self) -> int:
        raise NotImplementedError

    def fingerprint(self) -> TokenIds | None:
        """What an engine may have a cached prefix of."""
        return None

    def count_admission(self) -> None:
        raise NotImplementedError

    def start(self, placement: Placement) -> list[int]:
        """Ask for what is left. Returns the ids under which it will come."""
        raise NotImplementedError

    def withdraw(self) -> list[int]:
        """Abort the attempt, if there is one. Returns the ids that it still had."""
        raise NotImplementedError

    def fail(self, error: Failure) -> None:
        self._inbox.put(error)

    async def __aiter__(self) -> AsyncIterator[list[_Update]]:
        while self.load or self._inbox.items:
            self._reader_waits = True
            items = await self._inbox.take()
            self.buffered_bytes, self._reader_waits = 0, False
            if updates := [item for item in items if not isinstance(item, Failure)]:
                yield updates
            if isinstance(items[-1], Failure):
                raise items[-1]

    def _book(self, placement: Placement, before: int, after: int) -> None:
        placement.engine.open_sequences += after - before
        placement.engine.backlog.resize(before, after)
        if placement.pool:
            placement.pool.open_sequences += after - before
