"""What a check has found: lines for the terminal, and a JSON file to attach to a bug report."""

import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engine.config import EngineConfig
from engine.kernels.reference.verification import Verdict

_PACKAGES = "rayloom", "torch", "triton", "transformers", "llvmlite", "numpy", "ray"


class Timing(NamedTuple):
    """In seconds. There is no time with graphs where there are none."""

    floor: float
    graphs: float | None
    without: float


class Report:
    """The file is written anew after each finding, so that a crash leaves all before it."""

    def __init__(self, config: EngineConfig, file: Path | None) -> None:
        self.faults: list[str] = []
        self._file = file
        self._contents: dict[str, Any] = {
            "finished": False,
            "faults": self.faults,
            "versions": _versions(),
            # The server's other settings have its keys.
            "settings": config.model_dump(mode="json", include=set(EngineConfig.model_fields)),
            "verdicts": {},
            "timings_ms": {},
        }
        self._save()

    def add(self, name: str, verdict: Verdict) -> None:
        print(f"{'ok' if verdict.passed else 'FAULT':<6}{name:<29} {verdict.finding}", flush=True)
        self._contents["verdicts"][name] = verdict._asdict()
        if not verdict.passed:
            self.faults.append(name)
        self._save()

    def note(self, name: str, finding: str) -> None:
        self.add(name, Verdict(True, finding))

    def add_timing(self, name: str, timing: Timing) -> None:
        in_ms = {key: time and round(1e3 * time, 4) for key, time in timing._asdict().items()}
        self._contents["timings_ms"][name] = in_ms
        self._save()

    def finish(self) -> None:
        if timings := self._contents["timings_ms"]:
            print(f"\n{'In ms':<35}" + "".join(f"{column:>10}" for column in Timing._fields))
            for name, times in timings.items():
                cells = ("-" if time is None else f"{time:.3f}" for time in times.values())
                print(f"{name:<35}" + "".join(f"{cell:>10}" for cell in cells))
            print()
        print(f"Faults: {', '.join(self.faults)}." if self.faults else "No faults.", flush=True)
        self._contents["finished"] = True
        self._save()

    def _save(self) -> None:
        if self._file:
            self._file.write_text(json.dumps(self._contents, indent=2) + "\n")


def _versions() -> dict[str, str | None]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    system = {"python": platform.python_version(), "system": platform.platform()}
    packages = {name: one.version if one else None for name, one in installed.items()}
    return packages | system | {"cuda": torch.version.cuda}
