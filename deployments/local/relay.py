"""The socket of a private server. It takes an `LLM`'s calls, and passes them on by handle.

So the `LLM`'s process needs no Ray. The socket is in the server's folder, which only its user can
open, and that is why its messages can be pickles.
"""

import asyncio
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rayloom.errors import AppError
from rayloom.transports import ByHandle, Transport, read_message, write_message


async def start_relay(socket: Path, handle: Any) -> asyncio.Server:
    return await asyncio.start_unix_server(partial(_serve_client, ByHandle(handle)), socket)


async def _serve_client(
    app: Transport, incoming: asyncio.StreamReader, outgoing: asyncio.StreamWriter
) -> None:
    calls: dict[int, asyncio.Task[None]] = {}

    async def pass_on(number: int, arguments: Any) -> None:
        end: Exception | None = None
        try:
            async with aclosing(app.call(*arguments)) as call:
                async for pieces in call:
                    write_message(outgoing, (number, pieces))
        except (AppError, ConnectionError) as error:
            end = error
        except Exception as error:  # The client may lack its class.
            end = AppError(repr(error))
        write_message(outgoing, (number, end))

    with suppress(EOFError, OSError):
        while True:
            number, arguments = await read_message(incoming)
            if arguments:
                calls[number] = asyncio.create_task(pass_on(number, arguments))
                calls[number].add_done_callback(partial(calls.pop, number))
            elif number in calls:
                calls[number].cancel()
    for task in calls.values():
        task.cancel()
    outgoing.close()
