"""Has an ingress replica accept many connections in each turn of its event loop.

uvloop accepts one a turn from each listening socket, and a busy replica's turns are long. A crowd
of new clients could wait a minute, and HAProxy's health check would time out behind them.
"""

import socket

import uvicorn

ACCEPTS_PER_TURN = 64


class BurstServer(uvicorn.Server):
    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        # The copies share one queue of connections, and uvloop accepts from each of them.
        copies = [one.dup() for one in sockets or () for _ in range(ACCEPTS_PER_TURN - 1)]
        await super().serve(sockets and sockets + copies)


def accept_in_bursts() -> None:
    """Serve starts its `uvicorn.Server` after the replica's `__init__`, and takes no other."""
    uvicorn.Server = BurstServer  # type: ignore[misc]
