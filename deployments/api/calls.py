"""Calls by Serve handle. Each body of a call enters the API as an HTTP request of its own would."""

import asyncio
import contextlib
from collections.abc import Sequence

from starlette.types import ASGIApp, Message

from deployments.log import log
from rayloom.transports import LONGEST_SILENCE_S, Answers, Piece


async def answer_call(app: ASGIApp, path: str, bodies: Sequence[bytes], key: str) -> Answers:
    """Yields all that has piled up since it was last asked. Closing it aborts the requests."""
    pieces: list[Piece] = []
    has_news = asyncio.Event()

    async def answer(index: int, body: bytes) -> None:
        status, has_ended = 500, False

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        async def send(message: Message) -> None:
            nonlocal status, has_ended
            if message["type"] == "http.response.start":
                status = message["status"]
                return
            has_ended = not message.get("more_body")
            if message["body"] or has_ended:
                pieces.append((index, status, message["body"], has_ended))
                has_news.set()

        headers = [(b"content-length", b"%d" % len(body)), (b"x-api-key", key.encode())]
        scope = {"type": "http", "method": "POST" if body else "GET", "path": path}
        try:
            await app(scope | {"query_string": b"", "headers": headers}, receive, send)
        except Exception:
            log.exception("A request by handle failed.")
        if not has_ended:
            pieces.append((index, 500, b"\nThe server failed; its log has the cause.", True))
            has_news.set()

    tasks = [asyncio.create_task(answer(*one)) for one in enumerate(bodies)]
    num_open = len(tasks)
    try:
        while num_open:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LONGEST_SILENCE_S / 6):
                    await has_news.wait()
            has_news.clear()
            taken, pieces[:] = pieces.copy(), []
            num_open -= sum(is_last for *_, is_last in taken)
            yield taken
    finally:
        # After its last piece, a request only has its accounts to close.
        if num_open:
            for task in tasks:
                task.cancel()
