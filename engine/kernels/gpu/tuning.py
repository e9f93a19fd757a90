"""Times the ways to do a job on the card itself, and remembers the fastest that is right.

Choices are kept in Triton's cache, so only the first start with a model's shapes pays for them.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import torch
import triton
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from engine.kernels.reference.verification import Verdict

_log = logging.getLogger("rayloom")

Candidate = TypeVar("Candidate")
Launch = Callable[[], object]
# Runs a candidate once. Gives how it did beside its reference, and what to time.
Trial = Callable[[Candidate], tuple[Verdict, Launch]]

_FILE = "choice"


def fastest(job: object, candidates: Sequence[Candidate], trial: Trial) -> Candidate | None:
    """None if none is right. The reprs of `job` and `candidates` say all that it depends on."""
    question = torch.cuda.get_device_name(), torch.__version__, triton.__version__, _source()
    stored = get_cache_manager(sha256(repr((question, job, candidates)).encode()).hexdigest())
    if path := stored.get_file(_FILE):
        return candidates[int(Path(path).read_text())]
    times = {}
    for index, candidate in enumerate(candidates):
        if launch := judged(candidate, trial):
            try:
                times[index] = time_launch(launch)
            except RuntimeError as error:  # such as that no CUDA graph can hold it
                _log.warning("Passing over %s, which cannot be timed: %s", candidate, error)
    if not times:
        return None
    best = min(times, key=times.__getitem__)
    stored.put(str(best), _FILE, binary=False)
    return candidates[best]


def judged(candidate: Candidate, trial: Trial) -> Launch | None:
    """What to time, unless the candidate fails or is wrong. That costs no other its chance."""
    try:
        verdict, launch = trial(candidate)
    except OutOfResources:  # It is meant for a larger card.
        return None
    except Exception as error:  # Triton, its compilers and CUDA each raise types of their own
        verdict = Verdict(False, f"fails with {type(error).__name__}: {str(error)[-200:]!r}")
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # It raises if CUDA is unusable now, which ends the tuning.
    if not verdict.passed:
        _log.warning("Passing over %s, which %s.", candidate, verdict.finding)
    return launch if verdict.passed else None


def time_launch(launch: Launch) -> float:
    """In milliseconds, and in a graph, since Python launches a small kernel slower than it runs."""
    launch()
    torch.cuda.synchronize()  # Triton times on a stream that would not wait for the inputs.
    # Other work on the card only ever adds time.
    return triton.testing.do_bench_cudagraph(launch, rep=2, return_mode="min")


@cache
def _source() -> list[str]:
    return [file.read_text() for file in sorted(Path(__file__).parent.rglob("*.py"))]
