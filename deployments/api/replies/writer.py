"""Sends a reply to its client in parts, and lets the event loop serve others between them."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.responses import Response
from starlette.types import Send

_PART_BYTES = 2**18
# After so long at work, a writer rests. A mere yield would give the others one turn of the loop,
# and a token needs many.
_WORK_S, _REST_S = 0.005, 0.001
# This is well under the 30 s after which the most impatient proxies give up.
_LONGEST_SILENCE_S = 10.0
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class ReplyWriter:
    _watcher: asyncio.TimerHandle | asyncio.Task[None]

    def __init__(self, send: Send, more_headers: Callable[[], dict[str, str]] = dict) -> None:
        """`more_headers` is called as the reply begins."""
        self._send, self._more_headers = send, more_headers
        self._has_begun = self.is_streaming = self._is_inside_event = False
        # A stream has two writers: its request's task, and the one that keeps it alive.
        self._turn = asyncio.Lock()
        self._wrote_at = time.monotonic()

    async def json(self, pieces: Iterable[bytes]) -> None:
        remainder = await self._send_full_parts(pieces)
        if not self._has_begun:
            await self._begin([*_JSON_HEADERS, (b"content-length", b"%d" % len(remainder))])
        await self._finish(remainder)

    async def events(self, pieces: Iterable[bytes], are_last: bool = False) -> None:
        """The first call begins the stream, even with no pieces."""
        async with self._turn:
            if not self.is_streaming:
                self.is_streaming = True
                await self._begin(_STREAM_HEADERS)
            if (body := await self._send_full_parts(pieces)) or are_last:
                self._wrote_at = time.monotonic()
                more = not are_last
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
            self._is_inside_event = False

    def try_write(self, events: bytes) -> bool:
        """Send events of a stream that has begun, from any task and without a wait.

        uvicorn waits for a slow client before it takes anything of a message. So a send that would
        wait is called off with nothing sent, and they are left to the stream's own task.
        """
        if self._turn.locked():
            return False
        if not events:
            return True
        sending: Any = self._send({"type": "http.response.body", "body": events, "more_body": True})
        try:
            sending.send(None)
        except StopIteration:
            self._wrote_at = time.monotonic()
            return True
        except Exception:  # It belongs in the stream's own task, which will meet it too.
            return False
        sending.close()
        return False

    @contextmanager
    def kept_alive(self, keep_alive: Callable[[], Iterable[bytes]]) -> Iterator[None]:
        """A request may wait long for an engine, for its turn and for its prompt's prefill."""
        self._watch_for_silence(keep_alive)
        try:
            yield
        finally:
            self._watcher.cancel()

    def _watch_for_silence(self, keep_alive: Callable[[], Iterable[bytes]]) -> None:
        """A timer watches until there is something to send, since a task costs much more."""

        def pieces() -> Iterator[bytes]:
            # This is a generator, so that they are made and numbered only when it is their turn.
            yield from keep_alive()

        async def break_silence() -> None:
            await self.events(pieces())
            self._watch_for_silence(keep_alive)

        if (remaining_s := self._wrote_at + _LONGEST_SILENCE_S - time.monotonic()) > 0:
            loop = asyncio.get_running_loop()
            self._watcher = loop.call_later(remaining_s, self._watch_for_silence, keep_alive)
        else:
            self._watcher = asyncio.create_task(break_silence())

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
        more = [(name.encode(), value.encode()) for name, value in self._more_headers().items()]
        await self._send(
            {"type": "http.response.start", "status": status, "headers": headers + more}
        )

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
