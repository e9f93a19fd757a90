"""The rate and the memory of `rayloom run-batch`, behind a model that does no work.

python -m perf.batch
"""

import subprocess
import time
from contextlib import suppress

import psutil

from harness.inputs.batches import command, line
from harness.serving.server import Server
from perf.transport import start_idle

CHAT = [{"role": "user", "content": "Some words of a question. " * 40}]


def main() -> None:
    with Server(show_log=False) as server:
        start_idle(server)
        for count in (1000, 10_000, 30_000):
            source, output = (server.home / f"{name}-{count}.jsonl" for name in ("in", "out"))
            with source.open("wb") as file:
                for number in range(count):
                    file.write(line(number, "/v1/chat/completions", messages=CHAT, max_tokens=16))
            began, peak = time.monotonic(), 0
            run = psutil.Popen(
                command(source, output, "--url", server.url), stderr=subprocess.DEVNULL
            )
            while run.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, run.memory_info().rss)
                time.sleep(0.05)
            rate = count / (time.monotonic() - began)
            assert output.read_bytes().count(b'"status_code": 200') == count
            served = sum(one.memory_full_info().pss for one in server.descendants())
            print(
                f"{count} lines: {rate:.0f} a second, the command {peak / 2**20:.0f} MiB at most, "
                f"the server {served / 2**20:.0f} MiB after"
            )


if __name__ == "__main__":
    main()
