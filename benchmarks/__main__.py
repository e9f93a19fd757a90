"""Runs every benchmark of speed, each in a process of its own: python -m benchmarks

With a GPU, `benchmarks.gpu` goes first, and gets this command's flags.
"""

import shutil
import subprocess
import sys

ON_THE_CPU = "serving host transport beams placeholders overload limits prompts"


def run(name: str, *flags: str) -> None:
    print(f"\n{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags], check=True)


if shutil.which("nvidia-smi"):
    run("gpu", *sys.argv[1:])
for name in ON_THE_CPU.split():
    run(name)
