"""Gives each server on a machine its own ports, in place of those that Ray has fixed."""

import contextlib
import socket
from collections.abc import Iterator

from engine.config import StartupError

# Above the ports of `ray start`'s workers, and below those that Linux hands out by itself.
_FIRST_PORT, _END_PORT = 20000, 32500
# Most are for ingress replicas, and Serve does not reuse such a port for a day.
_PORTS_PER_SERVER = 500
_SINGLE_PORTS = (
    "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT",
    "RAY_SERVE_HAPROXY_METRICS_PORT",
    "RAY_SERVE_HAPROXY_STATS_PORT",
    "AUTOSCALER_METRIC_PORT",
    "DASHBOARD_METRIC_PORT",
)


@contextlib.contextmanager
def own_ports() -> Iterator[dict[str, str]]:
    """Gives Ray's variables for a range of ports that no other server takes meanwhile."""
    for first in range(_FIRST_PORT, _END_PORT, _PORTS_PER_SERVER):
        singles = range(first + 1, first + 1 + len(_SINGLE_PORTS))
        # Whoever has a socket on a range's first port has the range, until it ends or is killed.
        with socket.socket() as lock:
            try:
                lock.bind(("127.0.0.1", first))
                for port in singles:
                    with socket.socket() as trial:
                        trial.bind(("127.0.0.1", port))
            except OSError:
                continue
            ports = dict(zip(_SINGLE_PORTS, singles, strict=True)) | {
                # A replica passes over any of these that another program has.
                "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": singles.stop,
                "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": first + _PORTS_PER_SERVER - 1,
            }
            yield {name: str(port) for name, port in ports.items()}
            return
    raise StartupError(f"other servers have all the ports from {_FIRST_PORT} to {_END_PORT}")
