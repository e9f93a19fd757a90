"""What other clients feel of each heavy request: python -m perf.neighbours [WORD...]

Beside it run one stream, and newcomers of two tokens each, of which every other has a grammar.
With words, only the rows whose names have one of them run.
"""

import contextlib
import http.client
import json
import resource
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import psutil

from harness.inputs.limits import over_the_limits
from harness.models.text import save_servable
from harness.serving import paced
from harness.serving.server import Server
from perf.heavy_requests import CONTEXT, HEAVY, Heavy


@contextlib.contextmanager
def posted(server: Server, route: str, body: bytes, timeout: float = 300) -> Iterator:
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=timeout)
    with contextlib.closing(connection):
        connection.request("POST", route, body)
        yield connection.getresponse()


def longest_gap(server: Server, over: threading.Event) -> float:
    body = {"prompt": [5], "max_tokens": 16000, "ignore_eos": True, "return_token_ids": True}
    longest = 0.0
    while not over.is_set():
        with posted(
            server, "/v1/completions", json.dumps(body | {"stream": True}).encode()
        ) as reply:
            assert reply.readline().startswith(b"data")
            last = time.monotonic()
            while not over.is_set() and (line := reply.readline()):
                assert not line.startswith(b'data: {"error"'), line
                longest, last = max(longest, time.monotonic() - last), time.monotonic()
    return longest


def slowest_newcomer(server: Server, over: threading.Event) -> float:
    slowest, turns = 0.0, count()
    while not over.wait(0.1):
        body = {
            "prompt": [6, 7],
            "max_tokens": 1,
            "guided_regex": "a+" if next(turns) % 2 else None,
        }
        began = time.monotonic()
        with posted(server, "/v1/completions", json.dumps(body).encode()) as reply:
            assert reply.status == 200, reply.read()
        slowest = max(slowest, time.monotonic() - began)
    return slowest


def most_growth(ingress: psutil.Process, over: threading.Event) -> int:
    """Of the replica and its readers. A reader counts by what it has beyond its template."""
    [template] = ingress.children()

    def memory() -> int:
        total, shared = ingress.memory_info().rss, template.memory_info().rss
        for reader in template.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += max(reader.memory_info().rss - shared, 0)
        return total

    rest = most = memory()
    while not over.wait(0.05):
        most = max(most, memory())
    return most - rest


def send(server: Server, route: str, body: bytes, seconds: float | None = None) -> str:
    with contextlib.suppress(TimeoutError), posted(server, route, body, seconds or 300) as reply:
        size = sum(map(len, iter(partial(reply.read, 2**20), b"")))
        return f"{reply.status}, {size / 2**20:.0f} MiB" if size > 2**20 else str(reply.status)
    return "hung up"


def hold_connections(server: Server, how_many: int, sent: bytes) -> str:
    with contextlib.ExitStack() as connections:
        for _ in range(how_many):
            connection = socket.create_connection(("127.0.0.1", server.port))
            connections.enter_context(connection)
            with contextlib.suppress(ConnectionError):
                connection.sendall(sent)
        time.sleep(12)
    return "held"


def timed(action: Callable[[], str]) -> tuple[str, float]:
    began = time.monotonic()
    return action(), time.monotonic() - began


def measure(server: Server, action: Callable[[], str]) -> tuple[str, float, str]:
    [ingress], over = server.descendants("rayloom:Ingress"), threading.Event()
    with ThreadPoolExecutor(3) as threads:
        gap, newcomer = (
            threads.submit(one, server, over) for one in (longest_gap, slowest_newcomer)
        )
        growth = threads.submit(most_growth, ingress, over)
        try:
            time.sleep(0.5)
            answer, seconds = timed(action)
            time.sleep(0.5)
        finally:
            over.set()
    felt = f"{gap.result():.2f} | {newcomer.result():.2f} | {growth.result() / 2**20:.0f}"
    return answer, seconds, felt


def report(server: Server, name: str, heavy: Heavy) -> None:
    def at(part: float) -> tuple[str, float, str]:
        return measure(server, partial(send, server, heavy.route, heavy.body(part), heavy.seconds))

    tenth = None if heavy.seconds else at(0.1)
    answer, seconds, felt = at(1)
    ratio = f"{seconds / tenth[1]:.1f}" if tenth else ""
    print(f"| {name} | {answer} | {seconds:.1f} | {ratio} | {felt} |", flush=True)


def main() -> None:
    def is_wanted(name: str) -> bool:
        return any(word in name for word in sys.argv[1:] or [""])

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    upload = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 33000000\r\n\r\n"
    with tempfile.TemporaryDirectory() as folder, Server(show_log=False) as server:
        # Or the tiny model's stream alone would take both of a small machine's cores.
        server.run_in_every_process(paced)
        server.serve_run(
            model=save_servable(Path(folder)).name,
            hf_overrides={"max_position_embeddings": CONTEXT},
            engine_threads=1,
        )
        print("| Request | Answer | Seconds | Against a tenth | Gap, s | Newcomer, s | MiB |")
        print("|---" * 7 + "|")
        others = {
            "none": partial(send, server, "/v1/completions", b'{"prompt": "a"}'),
            "6,000 silent connections": partial(hold_connections, server, 6000, b""),
            "6,700 silent connections": partial(hold_connections, server, 6700, b""),
            "60 stalled uploads": partial(hold_connections, server, 60, upload + bytes(30 * 10**6)),
        } | {
            f"over the limit: {name}": partial(send, server, route, body)
            for name, route, body, _ in over_the_limits()
        }
        for name in filter(is_wanted, HEAVY):
            report(server, name, HEAVY[name])
        for name in filter(is_wanted, others):
            answer, seconds, felt = measure(server, others[name])
            print(f"| {name} | {answer} | {seconds:.1f} | | {felt} |", flush=True)


if __name__ == "__main__":
    main()
