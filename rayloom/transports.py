"""The three ways to the app's ingress: a Serve handle, a private server's socket, and HTTP.

All carry the bodies of the HTTP API. A call has many of them, and each message of its answer has
all that has piled up, so that messages do not grow with requests. Closing a call aborts the rest.
"""

import asyncio
import itertools
import os
import pickle
import struct
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

from rayloom.errors import AppError

# A piece of an answer has its body's place in the call, its status, bytes, and whether it ends.
Piece = tuple[int, int, bytes, bool]
Answers = AsyncGenerator[list[Piece], None]
# The ingress sends an empty message after a sixth of this.
LONGEST_SILENCE_S = 60.0
_LENGTH = struct.Struct("<Q")


class Transport(Protocol):
    def call(self, path: str, bodies: Sequence[bytes], key: str) -> Answers:
        """An empty body makes a GET. After a ConnectionError, it is worth another try."""

    async def close(self) -> None: ...


class ByHandle:
    def __init__(self, handle: Any) -> None:
        # Serve's other way, gRPC, takes no message over 4 MB.
        self._method = handle.options(method_name="answer", stream=True, _by_reference=True)

    async def call(self, path: str, bodies: Sequence[bytes], key: str) -> Answers:
        from ray.exceptions import RayError, RayTaskError
        from ray.serve.exceptions import RayServeException

        response = self._method.remote(path, bodies, key)
        try:
            while True:
                # Serve would wait for ever for a replica of an app that has been deleted.
                async with asyncio.timeout(LONGEST_SILENCE_S):
                    pieces = await anext(response, None)
                if pieces is None:
                    return
                yield pieces
        except BaseException as error:
            response.cancel()
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            if isinstance(error, RayTaskError):
                raise AppError(f"the call by handle failed: {error.cause}") from None
            if isinstance(error, RayError | RayServeException | TimeoutError):
                raise ConnectionError(str(error) or "no ingress replica answers") from None
            raise

    async def close(self) -> None:
        pass


def write_message(outgoing: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    outgoing.write(_LENGTH.pack(len(data)) + data)


async def read_message(incoming: asyncio.StreamReader) -> Any:
    [length] = _LENGTH.unpack(await incoming.readexactly(_LENGTH.size))
    return pickle.loads(await incoming.readexactly(length))


class BySocket:
    """`deployments/local/relay.py` is the other end, and passes each call on by handle.

    Each message has a call's number. With that go the call's arguments, or None to cancel it. Back
    come lists of pieces, and then None or an error.
    """

    def __init__(self, path: str) -> None:
        self._path, self._numbers = path, itertools.count()
        self._calls: dict[int, asyncio.Queue[list[Piece] | Exception | None]] = {}
        self._outgoing: asyncio.StreamWriter | None = None
        self._connecting = asyncio.Lock()

    async def call(self, path: str, bodies: Sequence[bytes], key: str) -> Answers:
        outgoing, number = await self._connection(), next(self._numbers)
        messages = self._calls[number] = asyncio.Queue()
        try:
            write_message(outgoing, (number, (path, bodies, key)))
            while isinstance(message := await messages.get(), list):
                yield message
        except BaseException:
            write_message(outgoing, (number, None))
            raise
        finally:
            del self._calls[number]
        if message:
            raise message

    async def close(self) -> None:
        if self._outgoing:
            self._outgoing.close()
            await self._reader

    async def _connection(self) -> asyncio.StreamWriter:
        async with self._connecting:
            if self._outgoing is None:
                try:
                    # Once the server has ended, another user could make a folder of the same name.
                    if os.lstat(os.path.dirname(self._path)).st_uid != os.getuid():
                        raise _server_has_ended()
                    incoming, self._outgoing = await asyncio.open_unix_connection(self._path)
                except OSError:
                    raise _server_has_ended() from None
                self._reader = asyncio.create_task(self._read(incoming))
            return self._outgoing

    async def _read(self, incoming: asyncio.StreamReader) -> None:
        try:
            while True:
                number, message = await read_message(incoming)
                if number in self._calls:
                    self._calls[number].put_nowait(message)
        except (EOFError, OSError):
            self._outgoing = None
            for messages in self._calls.values():
                messages.put_nowait(_server_has_ended())


def _server_has_ended() -> AppError:
    return AppError("the server has ended; if it has failed, its log on stderr has the cause")


class ByHttp:
    def __init__(self, url: str) -> None:
        import resource

        import aiohttp

        self._url = url.rstrip("/").removesuffix("/v1")
        # Each open request takes a file, and the program needs some for itself.
        most = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 0) // 2
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=most),
            timeout=aiohttp.ClientTimeout(total=24 * 3600, sock_connect=30),
        )

    async def call(self, path: str, bodies: Sequence[bytes], key: str) -> Answers:
        import aiohttp

        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        pieces: asyncio.Queue[Piece] = asyncio.Queue()

        async def ask(index: int, body: bytes) -> None:
            try:
                async with self._session.request(
                    "POST" if body else "GET", self._url + path, data=body or None, headers=headers
                ) as reply:
                    # Serve has HAProxy send this page in place of every 502, 503 and 504.
                    kind = reply.status, reply.headers.get("Content-Type")
                    status = 503 if kind == (500, "text/plain") else reply.status
                    async for data in reply.content.iter_any():
                        pieces.put_nowait((index, status, data, False))
                pieces.put_nowait((index, status, b"", True))
            except (aiohttp.ClientError, TimeoutError, RuntimeError) as error:
                pieces.put_nowait((index, 503, f"{self._url}: {error}".encode(), True))

        tasks = [asyncio.create_task(ask(*one)) for one in enumerate(bodies)]
        try:
            while not (pieces.empty() and all(task.done() for task in tasks)):
                yield [await pieces.get(), *(pieces.get_nowait() for _ in range(pieces.qsize()))]
        finally:
            for task in tasks:
                task.cancel()

    async def close(self) -> None:
        await self._session.close()
