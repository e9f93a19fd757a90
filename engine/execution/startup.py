"""From a config to a warm runner, with a KV cache that fills the memory there is."""

import psutil
import torch

from engine.config import EngineConfig, StartupError
from engine.execution.runner import Runner
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.compiler.target import host_target
from engine.kernels.interface import Kernels
from engine.messages import VisionSpec
from engine.models.info import read_info
from engine.models.loading import Loader
from engine.step.limits import Limits

# Sequences and tokens per step. A CPU gains nothing from more, and its steps would only drag.
_DEFAULT_STEP = {"cuda": (512, 8192), "cpu": (128, 512)}
# The host's memory is shared with the other deployments, and often with a desktop.
_HOST_KV_SHARE = 0.25


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    if config.device == "cuda" and not torch.cuda.is_available():
        raise StartupError(f"device is cuda, but torch {torch.__version__} finds no GPU")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        return CpuKernels(dtype, torch.get_num_threads())
    # Imported late, because a CPU build of torch comes without Triton.
    from engine.kernels.gpu.backend import TritonKernels

    return TritonKernels(device, dtype)


def start_runner(config: EngineConfig, vision: VisionSpec | None) -> tuple[Runner, int]:
    """The runner and the number of KV blocks that it holds."""
    info, device = read_info(config), choose_device(config)
    loader = Loader(config, info, vision)
    dtype = _choose_dtype(config, device)
    on_gpu = device.type == "cuda"
    sequences, tokens = _DEFAULT_STEP[device.type]
    tokens = config.max_num_batched_tokens or max(tokens, config.max_num_seqs or 0)
    sequences = min(config.max_num_seqs or sequences, tokens)
    limits = Limits(
        max_model_len=info.max_model_len,
        max_sequences=sequences,
        max_step_tokens=tokens,
        block_size=config.block_size,
        max_beams=config.max_num_beams,
    )

    free_at_start = allowance = _free_bytes(device)
    if on_gpu:
        total = torch.cuda.mem_get_info()[1]
        allowance = min(allowance, int(total * config.gpu_memory_utilization))
    parameters = loader.count_parameters()
    if (weight_bytes := parameters * dtype.itemsize) > allowance:
        raise StartupError(
            f"too little memory: the weights take {_gib(weight_bytes)} as {dtype}, "
            f"and the {device.type} device has {_gib(allowance)} to give"
        )

    try:
        kernels = choose_kernels(device, dtype)
        runner = Runner(*loader.load(kernels, dtype), kernels, limits)
        if on_gpu:
            headroom = _activation_bytes(runner)
            free = _free_bytes(device)
            budget = allowance - (free_at_start - free) - headroom
        else:
            free = _free_bytes(device)
            budget = int(free * _HOST_KV_SHARE)
        num_blocks = _count_blocks(config, runner, budget, free)
        runner.allocate_kv_cache(num_blocks)
        _warm_up(runner)
        if not config.enforce_eager:
            _capture_graphs(runner, kernels, is_native=info.native is not None)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "too little memory on the GPU: lower gpu_memory_utilization, "
            "max_num_batched_tokens or max_num_seqs"
        ) from error
    return runner, num_blocks


def _choose_dtype(config: EngineConfig, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.bfloat16 if host_target().bfloat16_dot else torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _activation_bytes(runner: Runner) -> int:
    """What steps need beyond weights and KV, from a rehearsal of the largest."""
    torch.cuda.reset_peak_memory_stats()
    limits = runner.limits
    runner.rehearse(0, limits.max_step_tokens, limits.max_sequences, limits.max_beams)
    if runner.tower:
        runner.tower.rehearse(runner.tower.tiles_per_step)
    # Twice, because CUDA graphs keep their activations in memory of their own.
    return 2 * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())


def _count_blocks(config: EngineConfig, runner: Runner, budget: int, free: int) -> int:
    block_bytes, limits = runner.kv_spec.block_bytes, runner.limits
    blocks = max(config.kv_cache_memory_bytes or budget, 0) // block_bytes
    blocks = config.num_gpu_blocks_override or blocks
    if blocks * block_bytes > free:
        raise StartupError(
            f"too little memory: the KV cache asked for takes {_gib(blocks * block_bytes)}, "
            f"and {_gib(free)} is free"
        )
    if blocks < limits.blocks_per_sequence:
        raise StartupError(
            f"too little memory: the KV cache holds {blocks * limits.block_size} tokens, and "
            f"max_model_len is {limits.max_model_len}. Lower that, or give the cache "
            f"{_gib(limits.blocks_per_sequence * block_bytes)} with kv_cache_memory_bytes"
        )
    return blocks


def _warm_up(runner: Runner) -> None:
    """Run each kind of step once, so that no request waits for a kernel to compile."""
    tokens = min(runner.limits.max_model_len, 32)
    runner.rehearse(decodes=1, prefill_tokens=tokens, samples=1, beams=1)
    if runner.device.type == "cuda":
        rows = runner.limits.max_sequences
        runner.rehearse(decodes=rows, prefill_tokens=0, samples=rows)


def _capture_graphs(runner: Runner, kernels: Kernels, is_native: bool) -> None:
    if runner.device.type == "cuda":
        if is_native or not runner.decode_waits_for_the_device():
            runner.capture_graphs()
    elif is_native and isinstance(kernels, CpuKernels):
        runner.capture_cpu_graph()


def _gib(size: int) -> str:
    return f"{size / 2**30:.3g} GiB"
