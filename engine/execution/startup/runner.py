"""The steps of a start, in order."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch

from engine.config import EngineConfig, StartupError
from engine.execution.runner import Runner
from engine.execution.startup.device import choose_device, choose_dtype
from engine.execution.startup.kernels import adopt_triton, first_kernels, observe
from engine.execution.startup.memory import check_weights_fit, count_kv_blocks, fit_context
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.gpu.tasks import TaskPlanner
from engine.kernels.twins.backend import TorchKernels
from engine.kernels.twins.trials import Verdict
from engine.messages import VisionSpec
from engine.models.files import one_line
from engine.models.info import read_info
from engine.models.loading import Loader
from engine.step.limits import Limits

_log = logging.getLogger("rayloom")

# Sequences and tokens per step. A CPU gains nothing from more, and its steps would only drag.
_DEFAULT_STEP = {"cuda": (512, 8192), "cpu": (128, 512)}


class Started(NamedTuple):
    runner: Runner
    num_blocks: int
    # Of each Triton kernel that was tried, and of "graphs" if their capture failed.
    verdicts: dict[str, Verdict]
    # The names among those that the runner does without.
    fallbacks: tuple[str, ...]


def start_runner(config: EngineConfig, vision: VisionSpec | None) -> Started:
    info, device = read_info(config), choose_device(config)
    loader = Loader(config, info, vision)
    dtype = choose_dtype(config, device, info.source.get_text_config().model_type)
    check_weights_fit(config, device, dtype, loader.count_parameters())
    try:
        kernels = first_kernels(device, dtype)
        limits = _limits(config, device, info.max_model_len)
        model, tower = loader.load(kernels, dtype)
        runner = Runner(model, tower, kernels, limits)
        verdicts, planner = _choose_kernels(config, runner)
        num_blocks = count_kv_blocks(config, runner)
        if (context := fit_context(config, runner, num_blocks)) < limits.max_model_len:
            del runner  # Its tables are sized for the longer context, and the new ones need room.
            runner = Runner(model, tower, kernels, replace(limits, max_model_len=context))
        runner.allocate_kv_cache(num_blocks)
        _warm_up(runner)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "too little memory on the GPU: lower gpu_memory_utilization, "
            "max_num_batched_tokens or max_num_seqs"
        ) from error

    forced = config.gpu_kernels == "triton"
    fallbacks = [name for name, verdict in verdicts.items() if not (verdict.passed or forced)]
    is_native = info.native is not None
    if not config.enforce_eager and (failure := _capture_graphs(runner, planner, is_native)):
        verdicts["graphs"] = Verdict(False, failure)
        fallbacks.append("graphs")
    return Started(runner, num_blocks, verdicts, tuple(fallbacks))


def _limits(config: EngineConfig, device: torch.device, max_model_len: int) -> Limits:
    sequences, tokens = _DEFAULT_STEP["cpu" if device.type == "cpu" else "cuda"]
    tokens = config.max_num_batched_tokens or max(tokens, config.max_num_seqs or 0)
    return Limits(
        max_model_len=max_model_len,
        max_sequences=min(config.max_num_seqs or sequences, tokens),
        max_step_tokens=tokens,
        block_size=config.block_size,
        max_beams=config.max_num_beams,
    )


def _choose_kernels(
    config: EngineConfig, runner: Runner
) -> tuple[dict[str, Verdict], TaskPlanner | None]:
    """There is a planner only with Triton's attention, without which there are no CUDA graphs."""
    kernels, shape = runner.kernels, runner.model.shape
    if not isinstance(kernels, TorchKernels) or config.gpu_kernels == "torch":
        return {}, None
    workload = observe(runner.model, kernels, config.block_size)
    triton, verdicts = adopt_triton(config, kernels, workload)
    if triton is None or kernels.paged_attention is not triton.paged_attention:
        return verdicts, None
    return verdicts, triton.tiles.planner(shape.group_size, shape.num_kv_heads, config.block_size)


def _warm_up(runner: Runner) -> None:
    """Run each kind of step once, so that no request waits for a kernel to compile."""
    tokens = min(runner.limits.max_model_len, 32)
    runner.rehearse(decodes=1, prefill_tokens=tokens, samples=1, beams=1)
    if runner.device.type != "cpu":
        rows = runner.limits.max_sequences
        runner.rehearse(decodes=rows, prefill_tokens=0, samples=rows, beams=runner.limits.max_beams)


def _capture_graphs(runner: Runner, planner: TaskPlanner | None, is_native: bool) -> str | None:
    """Returns why they failed, if they did."""
    if isinstance(runner.kernels, CpuKernels) and is_native:
        runner.capture_cpu_graph()
    if planner is None or runner.device.type == "cpu":
        return None
    if not is_native and runner.decode_waits_for_the_device():
        return None
    try:
        runner.capture_graphs(planner)
    except RuntimeError as error:  # also for too little memory
        failure = f"cannot be captured: {one_line(error)}"
    else:
        return None
    _log.warning("CUDA graphs %s. Going on without them, which makes small steps slower.", failure)
    torch.cuda.empty_cache()
    return failure
