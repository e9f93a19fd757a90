"""Sends a reply to its client in parts, and lets the event loop serve others between them."""

import asyncio
import time
from collections.abc import Iterable

from starlette.responses import Response
from starlette.types import Send

_PART_BYTES = 2**18
# After so long at work, a writer rests. A mere yield would give the others one turn of the loop,
# and a token needs many.
_WORK_S, _REST_S = 0.005, 0.001
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class ReplyWriter:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._has_begun = self.is_streaming = self._is_inside_event = False

    async def json(self, pieces: Iterable[bytes]) -> None:
        remainder = await self._send_full_parts(pieces)
        if not self._has_begun:
            await self._begin([*_JSON_HEADERS, (b"content-length", b"%d" % len(remainder))])
        await self._finish(remainder)

    async def begin_stream(self) -> None:
        self.is_streaming = True
        await self._begin(_STREAM_HEADERS)

    async def events(self, pieces: Iterable[bytes]) -> None:
        if remainder := await self._send_full_parts(pieces):
            await self._send({"type": "http.response.body", "body": remainder, "more_body": True})
        self._is_inside_event = False

    async def end(self, pieces: Iterable[bytes]) -> None:
        await self._finish(await self._send_full_parts(pieces))

    async def break_off(self, last_events: bytes) -> None:
        await self._finish(b"\n\n" * self._is_inside_event + last_events)

    async def refuse(self, response: Response) -> None:
        """A JSON body that has begun is left unfinished, which breaks its connection."""
        if not self._has_begun:
            await self._begin(response.raw_headers, response.status_code)
            await self._finish(bytes(response.body))

    async def _finish(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body})

    async def _begin(self, headers: list[tuple[bytes, bytes]], status: int = 200) -> None:
        self._has_begun = True
        # A copy, since Serve adds to it.
        await self._send({"type": "http.response.start", "status": status, "headers": [*headers]})

    async def _send_full_parts(self, pieces: Iterable[bytes]) -> bytes:
        """Returns the remainder, which is less than a part."""
        gathered, size, rest_at = [], 0, time.monotonic() + _WORK_S
        for piece in pieces:
            gathered.append(piece)
            if (size := size + len(piece)) >= _PART_BYTES:
                if not self._has_begun:
                    await self._begin(_JSON_HEADERS)
                body, self._is_inside_event = b"".join(gathered), True
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
                gathered, size = [], 0
            if time.monotonic() > rest_at:
                await asyncio.sleep(_REST_S)
                rest_at = time.monotonic() + _WORK_S
        return b"".join(gathered)
