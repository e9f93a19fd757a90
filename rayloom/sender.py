"""Keeps the app busy with a bounded number of requests, and sends again what it did not take.

All of it runs on an event loop of its own, so that it works whether or not the caller has one.
"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import aclosing
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import orjson

from rayloom.errors import AppError, RequestError
from rayloom.outputs import Reply
from rayloom.transports import Transport

_Result = TypeVar("_Result")
# This is twice the slots of an engine on a GPU, so that its queue is never empty.
OPEN_PER_ENGINE = 1024
# A call has bodies of about this much load, and a body has one more for each so many bytes.
_LOAD_PER_CALL, _BYTES_PER_LOAD = 64, 2**16
# A request is given up when the app has refused it for so long, and has answered no other.
PATIENCE_S = 300.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
_BUSY_STATUSES = 408, 429, 502, 503, 504
_JSON_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """A fork has no threads of its parent's, so it gets another."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rayloom", daemon=True).start()
    return loop


def submit(work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
    return asyncio.run_coroutine_threadsafe(work, _loop_of(os.getpid()))


def wait_for(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Ctrl-C cancels the work."""
    future = submit(work)
    try:
        return future.result()
    finally:
        future.cancel()


class Request(NamedTuple):
    fields: dict[str, Any]
    # This is how many of an engine's slots it takes.
    load: int = 1


class _Encoded(NamedTuple):
    body: bytes
    load: int


class _Window:
    """The load that is open. Calls wait for room in order of arrival."""

    def __init__(self, size: int) -> None:
        self._size, self._used = size, 0
        self._turn, self._has_shrunk = asyncio.Lock(), asyncio.Event()

    async def take(self, load: int) -> None:
        async with self._turn:
            while self._used and self._used + load > self._size:
                self._has_shrunk.clear()
                await self._has_shrunk.wait()
            self._used += load

    def give_back(self, load: int) -> None:
        self._used -= load
        self._has_shrunk.set()


class Sender:
    def __init__(self, connect: Callable[[], Transport], key: str, max_concurrency: int) -> None:
        if max_concurrency < 1:
            raise ValueError("max_concurrency must be at least 1")
        self.connect, self.key, self.max_concurrency = connect, key, max_concurrency
        self._by_process: dict[int, tuple[Transport, _Window]] = {}
        self._work: set[asyncio.Task[Any]] = set()
        self._last_answer_at, self._is_closed = 0.0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Sender, (self.connect, self.key, self.max_concurrency)

    async def ask_all(
        self,
        path: str,
        count: int,
        request_at: Callable[[int], Request],
        settle: Callable[[int, Reply | RequestError], None],
    ) -> None:
        """Makes each request when there is room for it. If `settle` raises, the rest is aborted."""
        work = self._until_closed(self._ask_all, path, count, request_at, settle)
        await asyncio.wrap_future(submit(work))

    async def ask(self, path: str, fields: dict[str, Any] | None = None) -> Reply:
        """Without fields, it is a GET."""
        answers: list[Reply | RequestError] = []
        request = Request(fields or {})
        await self.ask_all(path, 1, lambda _: request, lambda _, answer: answers.append(answer))
        if isinstance(answer := answers[0], RequestError):
            raise answer
        return answer

    async def stream(self, path: str, fields: dict[str, Any]) -> AsyncIterator[Reply]:
        events: asyncio.Queue[Reply | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(event: Reply) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        work = submit(self._until_closed(self._stream, path, _encoded(Request(fields)), deliver))
        outcome = asyncio.wrap_future(work)
        outcome.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            await outcome
        finally:
            work.cancel()

    async def check(self) -> None:
        """Finds a wrong address or key at once, which any other call would wait out."""
        async with aclosing(self._own()[0].call("/v1/models", [b""], self.key)) as call:
            pieces = [piece async for pieces in call for piece in pieces]
        if (status := pieces[-1][1]) != 200:
            raise AppError(_error(status, b"".join(piece[2] for piece in pieces)).cause)

    async def close(self) -> None:
        self._is_closed = True
        for task in self._work:
            task.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)
        if own := self._by_process.pop(os.getpid(), None):
            await own[0].close()

    def _own(self) -> tuple[Transport, _Window]:
        if (process := os.getpid()) not in self._by_process:
            self._by_process[process] = self.connect(), _Window(self.max_concurrency)
        return self._by_process[process]

    async def _until_closed(self, work: Callable[..., Any], *arguments: object) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._work.add(task)
        try:
            if not self._is_closed:
                return await work(*arguments)
        except asyncio.CancelledError:
            if not self._is_closed:
                raise
        finally:
            self._work.remove(task)
        raise AppError("this LLM has been closed")

    async def _ask_all(
        self,
        path: str,
        count: int,
        request_at: Callable[[int], Request],
        settle: Callable[[int, Reply | RequestError], None],
    ) -> None:
        _, window = self._own()

        def give_back(unanswered: dict[int, _Encoded], _: object) -> None:
            window.give_back(sum(one.load for one in unanswered.values()))

        try:
            async with asyncio.TaskGroup() as tasks:
                for call in self._calls(count, request_at, settle):
                    await window.take(sum(one.load for one in call.values()))
                    task = tasks.create_task(self._settle_all(path, call, settle))
                    task.add_done_callback(partial(give_back, call))
                    await asyncio.sleep(0)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _calls(
        self,
        count: int,
        request_at: Callable[[int], Request],
        settle: Callable[[int, RequestError], None],
    ) -> Iterator[dict[int, _Encoded]]:
        call: dict[int, _Encoded] = {}
        load = 0
        for index in range(count):
            try:
                call[index] = _encoded(request_at(index))
            except RequestError as error:
                settle(index, error)
                continue
            if (load := load + call[index].load) >= min(_LOAD_PER_CALL, self.max_concurrency / 4):
                yield call
                call, load = {}, 0
        if call:
            yield call

    async def _settle_all(
        self,
        path: str,
        unanswered: dict[int, _Encoded],
        settle: Callable[[int, Reply | RequestError], None],
    ) -> None:
        transport, window = self._own()
        patience = _Patience()
        while True:
            indices, bodies = list(unanswered), [one.body for one in unanswered.values()]
            parts: list[list[bytes]] = [[] for _ in indices]
            try:
                async with aclosing(transport.call(path, bodies, self.key)) as call:
                    async for pieces in call:
                        for at, status, data, is_last in pieces:
                            if status in _BUSY_STATUSES:
                                patience.note(status, data)
                                continue
                            parts[at].append(data)
                            if is_last:
                                self._last_answer_at = time.monotonic()
                                window.give_back(unanswered.pop(indices[at]).load)
                                settle(indices[at], _reply(status, b"".join(parts[at])))
                                parts[at].clear()
            except ConnectionError as error:
                patience.trouble = str(error)
            if not unanswered:
                return
            await patience.pause(self._last_answer_at)

    async def _stream(self, path: str, request: _Encoded, deliver: Callable[[Reply], Any]) -> None:
        """It is sent again only if none of it has been delivered."""
        patience, has_begun = _Patience(), False
        while True:
            rest, is_whole = b"", False
            try:
                async with aclosing(self._own()[0].call(path, [request.body], self.key)) as call:
                    async for pieces in call:
                        for _, status, data, is_last in pieces:
                            if status in _BUSY_STATUSES:
                                patience.note(status, data)
                            elif status == 200:
                                *events, rest = (rest + data).split(b"\n\n")
                                is_whole = is_last
                                for event in events:
                                    if event.startswith(b"data: {"):
                                        has_begun = True
                                        deliver(_event(event.removeprefix(b"data: ")))
                            elif is_last:
                                raise _error(status, rest + data)
                            else:
                                rest += data
                if is_whole:
                    return
            except ConnectionError as error:
                patience.trouble = str(error)
            if has_begun:
                raise AppError(f"the stream broke off: {patience.trouble}")
            await patience.pause(self._last_answer_at)


class _Patience:
    """The pauses between the tries of one call."""

    def __init__(self) -> None:
        self.trouble, self._pause_s, self._refused_at = "", _FIRST_PAUSE_S, 0.0

    def note(self, status: int, data: bytes) -> None:
        if data:
            self.trouble = _error(status, data).cause

    async def pause(self, last_answer_at: float) -> None:
        self._refused_at = self._refused_at or time.monotonic()
        if time.monotonic() - max(self._refused_at, last_answer_at) > PATIENCE_S:
            raise AppError(f"the app has taken no request for {PATIENCE_S:g} s: {self.trouble}")
        await asyncio.sleep(self._pause_s)
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)


def _encoded(request: Request) -> _Encoded:
    try:
        body = orjson.dumps(request.fields, option=_JSON_OPTIONS) if request.fields else b""
    except TypeError as error:
        raise RequestError(f"it cannot be sent as JSON: {error}") from None
    return _Encoded(body, request.load + len(body) // _BYTES_PER_LOAD)


def _reply(status: int, data: bytes) -> Reply | RequestError:
    return orjson.loads(data) if status == 200 else _error(status, data)


def _event(data: bytes) -> Reply:
    if "error" in (event := orjson.loads(data)):
        code = event["error"]["code"]
        raise _error(code if isinstance(code, int) else 400, data)
    return event


def _error(status: int, data: bytes) -> RequestError:
    if status == 401:
        raise AppError("the app needs a valid api_key")
    try:
        problem = orjson.loads(data)["error"]
        return RequestError(problem["message"], problem["param"], status)
    except (KeyError, TypeError, ValueError):  # It may be a proxy's own page.
        return RequestError(
            data[-400:].decode(errors="replace") or f"status {status}", None, status
        )
