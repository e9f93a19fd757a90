"""Result files. Users keep them, so every later release must read each format version."""

import json
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from bench import BenchError

FORMAT_VERSION = 1


def check_destination(options: Namespace) -> None:
    """It is called before the run, so that a wrong path does not cost its figures."""
    if wants_file(options):
        path = options.result_dir / (options.result_filename or "result")
        path.parent.mkdir(parents=True, exist_ok=True)
        if options.result_filename and path.is_dir():
            raise BenchError(f"--result-filename {path} is a folder")


def wants_file(options: Namespace) -> bool:
    switches = options.save_result, options.save_detailed, options.append_result
    return any((*switches, options.plot_timeline, options.result_filename))


def save(result: dict[str, Any], options: Namespace, load: str) -> Path:
    words = options.label or options.backend, load, Path(result["model_id"]).name, result["date"]
    name = options.result_filename or re.sub(r"[^\w.-]", "_", "-".join(words)) + ".json"
    path = options.result_dir / name
    line = json.dumps({"format_version": FORMAT_VERSION} | result, allow_nan=False)
    with path.open("a" if options.append_result else "w") as file:
        # vLLM does not end its last line.
        is_open = options.append_result and path.read_bytes()[-1:] not in (b"", b"\n")
        file.write("\n" * is_open + line + "\n")
    return path


def load(path: Path) -> dict[str, Any]:
    """A run or a sweep. Results that were appended to one file read as the runs of one."""
    text = path.read_bytes()
    lines = [line for line in text.splitlines() if line.strip()]
    is_appended = len(lines) > 1 and all(line.startswith(b'{"') for line in lines)
    results = [_checked(one, path) for one in (lines if is_appended else [text])]
    if not is_appended:
        return results[0]
    runs = [run for result in results for run in result.get("runs", [result])]
    return {"label": results[-1].get("label"), "runs": runs}


def _checked(text: bytes, path: Path) -> dict[str, Any]:
    """A result of `vllm bench serve` has no version, and reads as a run."""
    try:
        result = json.loads(text)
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
