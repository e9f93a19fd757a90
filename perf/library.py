"""The `rayloom` package. Each figure is a median, and each run has a process of its own.

python -m perf.library generate --peer "/path/to/vllms/python"
python -m perf.library data

The first times `LLM.generate` beside vLLM's on SmolLM2. The second sends rows through a tiny model
by Ray Data, kills the engine on the way, and compares that with `LLM.generate`.
"""

import argparse
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness.models.text import SMOLLM, save_servable
from harness.serving.programs import Program

PROGRAMS = Path(__file__).with_name("programs")
_MARK = "figures "


def run(command: list[str], file: str, *arguments: object) -> dict[str, float]:
    with Program(show_log=False) as program:
        program.environment |= {"VLLM_NO_USAGE_STATS": "1", "BEGAN_AT": str(time.time())}
        program.environment.pop("OMP_NUM_THREADS", None)
        program.start(PROGRAMS / file, *arguments, python=command)
        figures = json.loads(program.finish(3600).rpartition(_MARK)[2].splitlines()[0])
    print(" ", *arguments, {name: round(one, 2) for name, one in figures.items()}, flush=True)
    return figures


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: median(one[name] for one in runs) for name in runs[0]}


def beside_vllm(options: argparse.Namespace) -> None:
    pythons = {"rayloom": [sys.executable], "vllm": shlex.split(options.peer)}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in pythons if pythons[name]}
    for _ in range(options.rounds):
        for name, found in runs.items():
            found.append(run(pythons[name], "generate.py", name, SMOLLM, options.count or 2000))
    for name, found in runs.items():
        print(name, *(f"{one:.1f} {what}," for what, one in medians(found).items()))


def by_ray_data(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, rows = save_servable(Path(folder)).name, options.count or 100_000
        runs = [run([sys.executable], "dataset.py", model, rows) for _ in range(options.rounds)]
    for what, figure in medians(runs).items():
        print(f"{figure:.2f} {what}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("generate", "data"))
    parser.add_argument("--peer", default="", help="The command of a Python that has vLLM.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--count", type=int, help="Prompts, 2,000, or rows, 100,000.")
    options = parser.parse_args()
    (beside_vllm if options.what == "generate" else by_ray_data)(options)


if __name__ == "__main__":
    main()
