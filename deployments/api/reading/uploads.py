"""Receives request bodies, each within its deadline and all within one budget of memory.

Serve reads a body as fast as it comes, whether we take it or not. So a body cannot be made to wait
for room. When the budget is spent, the body that is most to blame is refused.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.requests import Request

from deployments.api.errors import ApiError
from deployments.api.open_requests import OpenRequest
from deployments.config import Config

# Past `body_timeout_s`, a body must have come at this many bytes a second on average.
_SLOWEST_RATE = 2**14
# An unfinished upload counts as this much more than it has sent. That bounds their number too.
_CONNECTION_BYTES = 2**17


@dataclass(slots=True, eq=False)
class _Upload:
    request: OpenRequest
    began: float
    charged_bytes: int = 0
    # Whether it is neither still coming nor waiting for its model.
    is_moving_on: bool = False

    def blame(self, now: float) -> float:
        """Its size, and more for each second that it has kept us waiting."""
        return self.charged_bytes * (1 if self.is_moving_on else 1 + now - self.began)


class Uploads:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._uploads: dict[OpenRequest, _Upload] = {}
        self.bytes_in_flight = 0

    def blame_for_waiting(self, request: OpenRequest) -> None:
        """For a body whose model has no engine, so that it crowds out no other model's."""
        if upload := self._uploads.get(request):
            upload.is_moving_on = False

    @asynccontextmanager
    async def body_of(self, http: Request, request: OpenRequest) -> AsyncIterator[bytes]:
        """The body counts against the budget until the block is left."""
        upload = self._uploads[request] = _Upload(request, began=_now())
        try:
            yield await self._receive(http, upload)
        finally:
            self._drop(upload)

    async def _receive(self, http: Request, upload: _Upload) -> bytes:
        patience, chunks, size = self.config.body_timeout_s, [], 0
        self._check_size(declared := int(http.headers.get("content-length", 0)))
        self._charge(upload, _CONNECTION_BYTES)
        try:
            async with asyncio.timeout(patience) as deadline:
                async for chunk in http.stream():
                    chunks.append(chunk)
                    self._check_size(size := size + len(chunk))
                    self._charge(upload, len(chunk))
                    if size == declared:
                        continue
                    now = _now()
                    overdue = now - upload.began - size / _SLOWEST_RATE
                    deadline.reschedule(now + patience - max(overdue, 0))
        except TimeoutError:
            problem = f"The request body paused for {patience:g} s, or came too slowly."
            raise _closing(ApiError(problem, status=408)) from None
        upload.is_moving_on = True
        self._charge(upload, -_CONNECTION_BYTES)
        return b"".join(chunks)

    def _check_size(self, size: int) -> None:
        if size > (limit := self.config.max_body_bytes):
            raise ApiError(f"The request body is over the limit of {limit} bytes.", status=413)

    def _charge(self, upload: _Upload, size: int) -> None:
        if upload.request not in self._uploads:
            return
        upload.charged_bytes += size
        self.bytes_in_flight += size
        # Any one body must fit.
        largest = self.config.max_body_bytes + _CONNECTION_BYTES
        while self.bytes_in_flight > max(self.config.max_body_bytes_in_flight, largest):
            now = _now()
            victim = max(self._uploads.values(), key=lambda one: (one.blame(now), one.began))
            problem = "The server is receiving too many request bodies. Try again shortly."
            victim.request.interrupt(_closing(ApiError(problem, status=429)))
            self._drop(victim)

    def _drop(self, upload: _Upload) -> None:
        if self._uploads.pop(upload.request, None):
            self.bytes_in_flight -= upload.charged_bytes


def _now() -> float:
    """By the clock that the deadlines are on."""
    return asyncio.get_running_loop().time()


def _closing(error: ApiError) -> ApiError:
    """Or the connection would stay open for the rest of its body."""
    error.headers["Connection"] = "close"
    return error
