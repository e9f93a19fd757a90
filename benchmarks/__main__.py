"""Runs every benchmark of speed, each in a process of its own: python -m benchmarks"""

import subprocess
import sys

for name in (
    "serving",
    "host",
    "transport",
    "beams",
    "placeholders",
    "overload",
    "limits",
    "prompts",
):
    print(f"\n{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
