"""SmolLM2 through `serve run`: its start, its memory, and 1 to 2,048 users.

python -m perf.serving
"""

import time

from harness.serving.server import Server
from perf.measuring import measure


def main() -> None:
    with Server(show_log=False) as server:
        began = time.monotonic()
        server.serve_run()
        print(f"start to healthy: {time.monotonic() - began:.0f} s")
        for users in (1, 8, 64, 512, 2048):
            result = measure(server, users, max(users, 16), 8, 8)
            rate, first = result["output_throughput"], result["median_ttft_ms"]
            print(f"{users} users, 8 in and 8 out: {rate:.0f} tokens/s, first in {first:.0f} ms")
            if users == 64:
                memory = sum(one.memory_full_info().pss for one in server.descendants())
                print(f"memory of all the server's processes: {memory / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
