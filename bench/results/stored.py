"""Result files. Users keep them, so every later release must read each format version."""

import json
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from bench.errors import BenchError

FORMAT_VERSION = 1


def check_destination(options: Namespace) -> None:
    """Before the run, so that a wrong path does not cost its figures."""
    if wants_file(options):
        path = options.result_dir / (options.result_filename or "result")
        path.parent.mkdir(parents=True, exist_ok=True)
        if options.result_filename and path.is_dir():
            raise BenchError(f"--result-filename {path} is a folder")


def wants_file(options: Namespace) -> bool:
    return bool(options.save_result or options.save_detailed or options.result_filename)


def save(result: dict[str, Any], options: Namespace, load: str) -> Path:
    words = options.label or options.backend, load, Path(result["model_id"]).name, result["date"]
    name = options.result_filename or re.sub(r"[^\w.-]", "_", "-".join(words)) + ".json"
    path = options.result_dir / name
    path.write_text(json.dumps({"format_version": FORMAT_VERSION} | result, allow_nan=False) + "\n")
    return path


def load(path: Path) -> dict[str, Any]:
    """A run or a sweep. A file of `vllm bench serve` has no version, and reads as a run."""
    try:
        result = json.loads(path.read_bytes())
    except ValueError as error:
        raise BenchError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(result, dict):
        raise BenchError(f"{path} is not a benchmark result")
    if (version := result.get("format_version", 1)) not in range(1, FORMAT_VERSION + 1):
        raise BenchError(f"{path} has format version {version!r:.20}; upgrade Rayloom to read it")
    runs = result.get("runs", [result])
    if not (runs and isinstance(runs, list)) or not all(
        isinstance(run, dict) and isinstance(run.get("output_throughput"), int | float)
        for run in runs
    ):
        raise BenchError(f"{path} is not a benchmark result")
    return result
