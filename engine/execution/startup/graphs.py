"""Captures the CUDA graphs, and keeps them only if they compute what eager steps do.

A graph repeats the addresses and the arguments that its launches had at capture, when every input
was zero. So the steps that try it have random tokens, positions, pages and seeds.

Both ways run each matrix product on the same number of rows, and so in the same kernel. A right
graph therefore differs only where sums have no fixed order, as in a collective.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.config import StartupError
from engine.execution.rehearsal import RandomSteps
from engine.execution.runner import LaunchedForward, Runner
from engine.kernels.gpu.attention.tasks import TaskPlanner
from engine.kernels.interface import upload
from engine.kernels.reference.verification import Verdict
from engine.models.checkpoints.files import one_line
from engine.sharding.ranks import ALONE
from engine.step.plan import StepPlan

_log = logging.getLogger("rayloom")

# How far a step's hidden states may be from the eager ones, relative to their size. Sums that are
# rounded another way in every layer give up to 0.5 in a deep model with experts and linear
# attention. A wrong token, position or page gives about 1.
_TOLERANCE = 0.6
# The share of draws that may differ, since two tokens can be as good as tied.
_DRAWS_TOLERANCE = 1 / 8
_DECODES_IN_MIXED_STEP = 4
# A top-k and a top-p that ask for each method of sampling. A lone rank has only the last.
_FILTERS = (0, 1.0), (20, 1.0), (0, 0.9)
# With these bits of each byte fixed, a page holds numbers below 2 in any float format.
_RANDOM_BITS, _SET_BITS = 0x83, 0x3C


class _Trial(NamedTuple):
    step: str
    error: float
    limit: float


def start_graphs(runner: Runner, planner: TaskPlanner | None, is_native: bool) -> Verdict:
    """All ranks get the same verdict. Unless it has passed, the runner is left without graphs."""
    if planner is None:
        verdict = Verdict(False, "cannot hold the reference kernels of attention")
    elif not is_native and runner.decode_waits_for_the_device():
        verdict = Verdict(False, "cannot hold this transformers class, which waits for the GPU")
    else:
        verdict = _capture_and_verify(runner, planner)
    verdict = min(runner.ranks.all_gather_object(verdict), key=lambda one: one.passed)
    if not verdict.passed:
        outcome = "Going on without them, which makes small steps slower"
        _log.warning("CUDA graphs %s. %s.", verdict.finding, outcome)
        runner.graphs = None
        torch.cuda.empty_cache()
    return verdict


def _capture_and_verify(runner: Runner, planner: TaskPlanner) -> Verdict:
    _log.info("Capturing CUDA graphs.")
    failure = "cannot be captured"
    try:
        runner.capture_graphs(planner)
        failure = "cannot be compared with eager steps"
        return verify_graphs(runner)
    except RuntimeError as error:  # also for too little memory
        failure += f": {one_line(error)}"
    if runner.ranks is not ALONE:
        # The other ranks may be waiting in a collective of the step that failed.
        raise StartupError(f"CUDA graphs {failure}. Set enforce_eager to run without them")
    return Verdict(False, failure)


def verify_graphs(runner: Runner) -> Verdict:
    """Tries the smallest, a middle and the largest graph of each kind that the cache can fill.

    It uses pages and slots as requests would, so no request may hold any.
    """
    # No rank stops at its first mismatch, since the others would wait for it in a collective.
    trials = [*_forward_trials(runner), *_beam_trials(runner), *_sampling_trials(runner)]
    for step, error, limit in trials:
        if not error <= limit:
            return Verdict(
                False, f"differ from eager steps by {error:.2g} in {step} (limit {limit})"
            )
    worst = max((trial.error for trial in trials), default=0)
    return Verdict(True, f"differ from {len(trials)} eager steps by at most {worst:.2g}")


def _forward_trials(runner: Runner) -> Iterator[_Trial]:
    assert runner.graphs is not None
    sequences = runner.limits.max_sequences
    for kind, sizes, decodes in (
        ("decode", runner.graphs.decode.sizes, sequences),
        ("mixed", runner.graphs.mixed.sizes, min(_DECODES_IN_MIXED_STEP, sequences - 1)),
    ):
        steps = _random_steps(runner, decodes)
        for size in _ends_and_middle([size for size in sizes if size <= steps.max_rows]):
            # The graph has padding in place of the last row, unless a smaller one would serve.
            rows = size if size - 1 in (0, *sizes) else size - 1
            with _launched(runner, steps, steps.plan(rows)) as forward:
                replayed = forward.hidden[:rows].clone()
            with runner.graphs_off(), _launched(runner, steps, steps.plan(size)) as forward:
                expected = forward.hidden[:rows]
            # A fault in a few decode rows must not be lost among the rows of chunks.
            parts = slice(decodes), slice(decodes, None)
            error = float(np.max([_distance(replayed[part], expected[part]) for part in parts]))
            yield _Trial(f"a {kind} step of size {size}", error, _TOLERANCE)


def _beam_trials(runner: Runner) -> Iterator[_Trial]:
    assert runner.graphs is not None
    limits, steps = runner.limits, _random_steps(runner, runner.limits.max_sequences)
    most = min(limits.max_sequences, limits.max_beams, steps.max_rows)
    if rows := min(most, runner.graphs.mixed.sizes[0]):
        with _launched(runner, steps, steps.beam_plan(rows)) as forward:
            replayed = forward.hidden[:rows].clone()
        with runner.graphs_off(), _launched(runner, steps, steps.beam_plan(rows)) as forward:
            error = _distance(replayed, forward.hidden[:rows])
        yield _Trial(f"a step of {rows} beams", error, _TOLERANCE)


def _sampling_trials(runner: Runner) -> Iterator[_Trial]:
    """Both ways draw from the same hidden states."""
    assert runner.graphs is not None
    steps, methods = _random_steps(runner, runner.limits.max_sequences), runner.graphs.sampling
    for graphs, filters in zip(methods, _FILTERS[-len(methods) :], strict=True):
        for size in _ends_and_middle(graphs.sizes if steps.max_rows else []):
            with _launched(runner, steps, steps.sampling_plan(size, *filters)) as forward:
                replayed = forward.finish(None).result().token_ids
                with runner.graphs_off():
                    expected = forward.finish(None).result().token_ids
            wrong = float(np.mean(replayed != expected))
            yield _Trial(f"a draw of size {size}", wrong, _DRAWS_TOLERANCE)


def _ends_and_middle(sizes: list[int]) -> list[int]:
    return sorted({*sizes[:1], *sizes[len(sizes) // 2 :][:1], *sizes[-1:]})


def _random_steps(runner: Runner, decodes: int) -> RandomSteps:
    assert runner.graphs is not None
    return RandomSteps(
        runner.limits,
        runner.model.shape,
        num_blocks=runner.kv_cache.pools[0].shape[1] - 1,
        decodes=decodes,
        max_rows=runner.graphs.max_rows,
    )


@contextmanager
def _launched(runner: Runner, steps: RandomSteps, plan: StepPlan) -> Iterator[LaunchedForward]:
    """The step's pages hold the same noise before each launch, and zeros once it is over."""
    counts = steps.count_pages(len(plan.slots))
    used = [
        pool[:, 1 : count + 1] for pool, count in zip(runner.kv_cache.pools, counts, strict=True)
    ]
    for pages in filter(torch.numel, used):
        _, count, words = pages.shape
        noise = np.frombuffer(np.random.default_rng(0).bytes(4 * (words + count - 1)), np.uint8)
        noise = (noise & _RANDOM_BITS | _SET_BITS).view(np.int32)
        # Each page starts one word further into the noise.
        pages.copy_(upload(noise, runner.device).unfold(0, words, 1))
    runner.set_last_tokens(*steps.last_tokens())
    try:
        yield runner.launch_forward(plan)
    finally:
        for pages in used:
            pages.zero_()


def _distance(actual: Tensor, expected: Tensor) -> float:
    """Where a model overflows on random inputs even in an eager step, nothing is compared."""
    is_finite = expected.isfinite()
    actual, expected = (one.float().where(is_finite, 0) for one in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
