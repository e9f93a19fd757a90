"""Cleans a request's headers before Ray Serve reads them.

`rayloom.edge.middlewares` is a public import path, for Serve's
RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH. Serve calls it in its proxies and in the ingress replicas
of every app, which may have a `deployments` of their own.
"""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

# With this one, Serve would not tell us when the client has gone.
_DISCONNECT_DISABLED = b"x-request-disconnect-disabled"


def middlewares() -> list[Middleware]:
    return [Middleware(CleanHeaders)]


class CleanHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # HTTP allows any bytes in a value, but Serve answers 500 unless they are UTF-8.
        scope["headers"] = [
            (name, value if value.isascii() else value.decode(errors="replace").encode())
            for name, value in scope["headers"]
            if name != _DISCONNECT_DISABLED
        ]
        await self._app(scope, receive, send)
