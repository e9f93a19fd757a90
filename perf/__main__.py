"""Runs every benchmark of speed, each in a process of its own: python -m perf

`perf.peers` goes first if this command has flags, such as --peer, and gets them.
"""

import subprocess
import sys

ON_THE_CPU = (
    "steps start serving host transport beams overload neighbours embeddings speculation "
    "reranking adapters kv_cache teams catalogues hybrids"
)


def run(name: str, *flags: str) -> None:
    print(f"\n{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"perf.{name}", *flags], check=True)


if sys.argv[1:]:
    run("peers", *sys.argv[1:])
for name in ON_THE_CPU.split():
    run(name)
