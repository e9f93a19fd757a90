"""The private folder through which a command that has started Ray and its replicas talk.

They do not use Ray for this, because it must work while Ray is starting or broken. The folder has
notes of the start, and a Unix socket for draining. Each ingress replica connects to that, and sends
the seconds that its requests may take. The command closes its half to ask for a drain. The replica
closes the other half when it has drained, or by dying.

`local/draining.py` runs this file inside `serve run`, so it imports only the standard library.
"""

import contextlib
import os
import selectors
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

SOCKET_VARIABLE = "RAYLOOM_DRAIN_SOCKET"
# The streams' last events get so long to be written, beyond the time that the replicas have.
_SLACK_S = 2.0
# HAProxy gets so long to pass those events on.
_FLUSH_S = 0.3
_HAPROXY_FILES = {
    "CONFIG_FILE_LOC": "haproxy.cfg",
    "SOCKET_PATH": "admin.sock",
    "EXPORTER_SOCKET_PATH": "export.sock",
    "METRICS_SOCKET_PATH": "metrics.sock",
    "SERVER_STATE_BASE": "",
    "SERVER_STATE_FILE": "server-state",
}


def private_folder() -> TemporaryDirectory[str]:
    """TMPDIR may be too long, since a socket's path has 107 bytes and Serve adds 70."""
    return TemporaryDirectory(prefix="rayloom-", dir="/tmp")


def haproxy_paths(folder: str) -> dict[str, str]:
    """Serve's variables for HAProxy's files.

    By default they go in /tmp/haproxy-serve. Only the user who first made that folder can write
    there, while every user can give commands to the sockets in it.
    """
    return {
        f"RAY_SERVE_HAPROXY_{name}": str(Path(folder, file))
        for name, file in _HAPROXY_FILES.items()
    }


@dataclass(frozen=True)
class ServerFolder:
    path: Path

    @property
    def failure_note(self) -> Path:
        """A replica that cannot start writes why here."""
        return self.path / "failure"

    @property
    def ready_note(self) -> Path:
        """The driver makes this file once every deployment is running."""
        return self.path / "ready"

    @property
    def refusal_note(self) -> Path:
        """The driver of a private server writes here why it has not started."""
        return self.path / "refusal"

    @property
    def relay_socket(self) -> Path:
        """A private server takes its calls on this Unix socket."""
        return self.path / "relay"

    @property
    def haproxy_socket(self) -> Path:
        """HAProxy takes commands on this Unix socket, which `haproxy.sh` names too."""
        return self.path / "haproxy"


def listen_in(folder: str | os.PathLike[str]) -> socket.socket:
    """The replicas of a Ray that this process starts from now on connect to it."""
    path = os.environ[SOCKET_VARIABLE] = os.path.join(folder, "drain")
    return socket.create_server(path, family=socket.AF_UNIX, backlog=4096)


def drain(listener: socket.socket) -> None:
    """A second call finds no replica left to ask, and so returns at once."""
    listener.setblocking(False)
    seconds = 0.0
    with selectors.DefaultSelector() as replicas:
        with contextlib.suppress(BlockingIOError):
            while True:
                connection, _ = listener.accept()
                replicas.register(connection, selectors.EVENT_READ)
                with contextlib.suppress(OSError, ValueError):
                    connection.shutdown(socket.SHUT_WR)
                    seconds = max(seconds, float(connection.recv(64, socket.MSG_DONTWAIT)))
        if not replicas.get_map():
            return
        note = f"Stopping. Open requests have {seconds:g} s to end. Signal again to stop at once."
        print(note, file=sys.stderr, flush=True)
        deadline = time.monotonic() + seconds + _SLACK_S
        while replicas.get_map() and (left := deadline - time.monotonic()) > 0:
            for drained, _ in replicas.select(left):
                replicas.unregister(drained.fileobj)
    time.sleep(_FLUSH_S)
