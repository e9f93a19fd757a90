"""How fast each limit refuses, and what another stream feels: python -m benchmarks.limits"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

from tests.e2e.limits import cap_memory, over_the_limits
from tests.e2e.server import Server
from tests.models import save_servable


def beside_a_stream(server: Server, route: str, body: object) -> str:
    def timed() -> tuple[int, float]:
        began = time.monotonic()
        return server.send(route, body)[0], time.monotonic() - began

    with server.complete([5], 16000, stream=True) as stream, ThreadPoolExecutor(1) as thread:
        next(stream)
        answer, times = thread.submit(timed), [time.monotonic()]
        while not answer.done() or len(times) < 50:
            next(stream)
            times.append(time.monotonic())
    status, seconds = answer.result()
    return f"{status} in {seconds * 1e3:.0f} ms; longest gap {np.diff(times).max() * 1e3:.0f} ms"


def main() -> None:
    items = [" ".join(map(str, numbers)) for numbers in product(range(100), range(1000))]
    schema = {"properties": {f"p{at}": {"pattern": f"^a{{{at}}}b"} for at in range(1000)}}
    costly = {
        "catalogue": {"choice": items},
        "same again": {"choice": items},
        "schema": {"json": schema},
    }
    with tempfile.TemporaryDirectory() as folder, Server(show_log=False) as server:
        server.serve_run(model=save_servable(Path(folder)).name, engine_threads=1)
        cap_memory(*server.descendants("rayloom:Ingress"))
        print("a plain request:", beside_a_stream(server, "/v1/completions", {"prompt": "a"}))
        for name, route, body, _ in over_the_limits():
            print(f"over, {name}:", beside_a_stream(server, route, body))
        for name, structure in costly.items():
            body = {"prompt": "a", "structured_outputs": structure}
            print(f"within, {name}:", beside_a_stream(server, "/v1/completions", body))


if __name__ == "__main__":
    main()
