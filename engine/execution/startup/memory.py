"""How much memory the weights may take, and how much is left for the KV cache."""

import logging

import psutil
import torch

from engine.config import EngineConfig, StartupError
from engine.execution.runner import Runner

_log = logging.getLogger("rayloom")

# The host's memory is shared with the other deployments, and often with a desktop.
_HOST_KV_SHARE = 0.25
# What a process takes on a GPU beside torch's tensors: CUDA's context and its libraries' code.
_CONTEXT_BYTES = 768 * 2**20
# The driver's own copy of all the graphs, for each layer of the model.
_GRAPH_BYTES_PER_LAYER = 16 * 2**20
# What stays free on a card that others fill, for code that CUDA loads only when it is first used.
_SPARE_BYTES = 512 * 2**20


def gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _room_left(config: EngineConfig, device: torch.device) -> int:
    """What this engine may still allocate. Other processes count only by what they leave free."""
    free = free_bytes(device)
    if device.type == "cpu":
        return free
    share = int(torch.cuda.mem_get_info()[1] * config.gpu_memory_utilization)
    return min(share - torch.cuda.memory_reserved() - _CONTEXT_BYTES, free - _SPARE_BYTES)


def check_weights_fit(
    config: EngineConfig, device: torch.device, dtype: torch.dtype, parameters: int
) -> None:
    if (weight_bytes := parameters * dtype.itemsize) > (room := _room_left(config, device)):
        raise StartupError(
            f"too little memory: the weights take {gib(weight_bytes)} as {dtype}, "
            f"and the {device.type} device has {gib(max(room, 0))} to give"
        )


def count_kv_blocks(config: EngineConfig, runner: Runner) -> int:
    block_bytes = runner.kv_spec.block_bytes
    activations = 0 if runner.device.type == "cpu" else _activation_bytes(runner)
    budget = config.kv_cache_memory_bytes or _kv_budget(config, runner, activations)
    blocks = config.num_gpu_blocks_override or max(budget, 0) // block_bytes
    if blocks * block_bytes > (free := max(free_bytes(runner.device) - activations, 0)):
        raise StartupError(
            f"too little memory: the KV cache asked for takes {gib(blocks * block_bytes)}, "
            f"and {gib(free)} is free"
        )
    return blocks


def fit_context(config: EngineConfig, runner: Runner, num_blocks: int) -> int:
    """The most tokens of one sequence. It shrinks to the cache unless the config gives a number."""
    limits = runner.limits
    if (held := num_blocks * limits.block_size) >= limits.max_model_len:
        return limits.max_model_len
    needed = gib(limits.blocks_per_sequence * runner.kv_spec.block_bytes)
    remedy = f"give the cache {needed} with kv_cache_memory_bytes"
    if config.max_model_len or not held:
        raise StartupError(
            f"too little memory: the KV cache holds {held} tokens, and "
            f"max_model_len is {limits.max_model_len}. Lower that, or {remedy}"
        )
    _log.warning(
        "The context is %d tokens, which is all that the KV cache holds. For the model's %d, %s.",
        held,
        limits.max_model_len,
        remedy,
    )
    return held


def _kv_budget(config: EngineConfig, runner: Runner, activations: int) -> int:
    if runner.device.type == "cpu":
        return int(free_bytes(runner.device) * _HOST_KV_SHARE)
    # Graphs keep their activations in memory of their own.
    graphs = activations + runner.model.shape.num_layers * _GRAPH_BYTES_PER_LAYER
    return _room_left(config, runner.device) - activations - (0 if config.enforce_eager else graphs)


def _activation_bytes(runner: Runner) -> int:
    """What steps need beyond weights and KV, from a rehearsal of the largest."""
    torch.cuda.reset_peak_memory_stats()
    limits = runner.limits
    runner.rehearse(0, limits.max_step_tokens, limits.max_sequences, limits.max_beams)
    if runner.tower:
        runner.tower.rehearse(runner.tower.tiles_per_step)
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
