"""The requests that an ingress replica is working on, and how it ends them when it must stop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from deployments.api.errors import ApiError
from deployments.metrics.tally import Tally
from deployments.transport.failures import QueueFull


class OpenRequest:
    def __init__(self, timeout: asyncio.Timeout) -> None:
        self._timeout = timeout
        self.error: ApiError | None = None

    def interrupt(self, error: ApiError) -> None:
        """Raise this error in the request's task, wherever that is waiting."""
        if self.error is None:
            self.error = error
            self._timeout.reschedule(0)


class OpenRequests:
    def __init__(self, limit: int, tally: Tally) -> None:
        self.limit = limit
        self._tally = tally
        self._open: set[OpenRequest] = set()
        self.stopping = False

    def __len__(self) -> int:
        return len(self._open)

    @contextlib.asynccontextmanager
    async def admit(self) -> AsyncIterator[OpenRequest]:
        if self.stopping:
            raise _shutting_down()
        if len(self._open) >= self.limit:
            raise QueueFull
        request = OpenRequest(timeout := asyncio.timeout(None))
        self._open.add(request)
        self._tally.set("rayloom:open_requests", len(self._open))
        try:
            async with timeout:
                yield request
        except TimeoutError:
            if request.error is None:
                raise
            raise request.error from None
        finally:
            self._open.remove(request)
            self._tally.set("rayloom:open_requests", len(self._open))

    async def drain(self, seconds: float) -> None:
        """Admit no more, give those that are open this long, and end the rest with an error."""
        self.stopping = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._until_none_is_open()
        for request in self._open:
            request.interrupt(_shutting_down())
        await self._until_none_is_open()

    async def _until_none_is_open(self) -> None:
        while self._open:  # noqa: ASYNC110 - an event would cost every request, for one use
            await asyncio.sleep(0.05)


def _shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", status=503)
