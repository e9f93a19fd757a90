"""How much memory the weights may take, and how much is left for the KV cache."""

import logging
from dataclasses import replace

import torch

from engine.config import EngineConfig, StartupError
from engine.container import free_memory
from engine.execution.page_moves import GPU_PIECE_BYTES
from engine.execution.runner import Runner
from engine.progress import gib
from engine.sharding.ranks import Ranks
from engine.step.limits import Capacity, Limits

_log = logging.getLogger("rayloom")

# The host's memory is shared with the other deployments, and often with a desktop.
_HOST_KV_SHARE = 0.25
# By default, each rank's pages in host memory take this share of what is free, up to a size that
# is pinned in a few seconds. A machine may have eight ranks, which all start at once.
_HOST_TIER_SHARE, _HOST_TIER_BYTES = 1 / 16, 16 * 2**30
# Each page costs some hundred bytes to keep track of, here and in every ingress replica.
_MOST_DEFAULT_HOST_PAGES = 2**17
# The most of the caches' memory that the states of linear attention take.
_STATE_SHARE = 0.5
# A draft model's KV cache, as a share of the memory that there is for the served model's.
_DRAFT_KV_SHARE = 0.125
# A sequence has a state of its own, and leaves a checkpoint of its prompt and one of its answer.
_STATES_PER_SEQUENCE = 3
_MOST_DRAFT_STATES = 256
# What a process takes on a GPU beside torch's tensors: CUDA's context and its libraries' code.
_CONTEXT_BYTES = 768 * 2**20
# The driver's own copy of all the graphs, for each layer of the model.
_GRAPH_BYTES_PER_LAYER = 16 * 2**20
# What stays free on a card that others fill, for code that CUDA loads only when it is first used.
_SPARE_BYTES = 512 * 2**20


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return free_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _free_to_rank(config: EngineConfig, device: torch.device) -> int:
    """Ranks on CPUs share one memory."""
    return free_bytes(device) // (config.tensor_parallel_size if device.type == "cpu" else 1)


def _room_left(config: EngineConfig, device: torch.device) -> int:
    """What this rank may still allocate. Other processes count only by what they leave free."""
    free = _free_to_rank(config, device)
    if device.type == "cpu":
        return free
    share = int(torch.cuda.mem_get_info()[1] * config.gpu_memory_utilization)
    return min(share - torch.cuda.memory_reserved() - _CONTEXT_BYTES, free - _SPARE_BYTES)


def check_weights_fit(
    config: EngineConfig, device: torch.device, ranks: Ranks, weight_bytes: int
) -> None:
    room = min(ranks.all_gather_object(_room_left(config, device)))
    refuse_weights_over(room, weight_bytes, device, per_rank=ranks.shard.size > 1)


def refuse_weights_over(
    room: float, weight_bytes: int, device: torch.device, per_rank: bool = False
) -> None:
    if weight_bytes > room:
        each = " on each rank" if per_rank else ""
        remedy = (
            ". tensor_parallel_size spreads them over more GPUs" if device.type != "cpu" else ""
        )
        raise StartupError(
            f"too little memory: the weights take {gib(weight_bytes)}{each}, "
            f"and the {device.type} device has {gib(max(room, 0))} to give{remedy}"
        )


def size_caches(config: EngineConfig, runner: Runner) -> Capacity:
    """How many blocks and states there is memory for, and the limits shrunk to those.

    A block has one number on every rank, so the rank with least memory decides for all.
    """
    limits, block_bytes = runner.limits, runner.cache_layout.block_bytes
    activations = _activation_bytes(runner)
    own_budget = _kv_budget(config, runner, activations)
    budget = max(min(runner.ranks.all_gather_object(own_budget)), 0)
    free = max(
        min(runner.ranks.all_gather_object(_free_to_rank(config, runner.device) - activations)), 0
    )
    num_states = states_bytes = 0
    if state_bytes := runner.cache_layout.state_bytes:
        limits, num_states = _fit_states(limits, budget, state_bytes)
        states_bytes = num_states * state_bytes
    groups = len(limits.windows)
    whole_blocks = (
        config.num_gpu_blocks_override or (budget - states_bytes) // block_bytes // groups
    )
    # Kernels number the cache's tokens in 32 bits.
    whole_blocks = min(whole_blocks, (2**31 // limits.block_size - 1) // groups)
    needed = whole_blocks * groups * block_bytes + states_bytes
    if needed > free:
        raise StartupError(
            f"too little memory: the KV cache asked for takes {gib(needed)}, "
            f"and {gib(free)} is free"
        )
    limits = _fit_context(config, limits, whole_blocks * groups, block_bytes, states_bytes)
    capacity = Capacity(limits=limits, num_blocks=whole_blocks * groups, num_states=num_states)
    return _with_host_tier(config, runner, capacity)


def _with_host_tier(config: EngineConfig, runner: Runner, capacity: Capacity) -> Capacity:
    """Blocks and states share it as they share the device, up to the same limit for states."""
    ranks, layout = runner.ranks.shard.size, runner.cache_layout
    free = min(runner.ranks.all_gather_object(free_memory()))
    page_bytes = layout.block_bytes * ranks, layout.state_bytes * ranks
    if config.kv_offloading_size is None:
        size = min(free * _HOST_TIER_SHARE, _HOST_TIER_BYTES) * ranks
    elif (size := config.kv_offloading_size * 2**30) > free:
        raise StartupError(
            f"too little memory: kv_offloading_size is {gib(size)}, and {gib(free)} is free"
        )
    of_blocks, of_states = capacity.num_blocks * page_bytes[0], capacity.num_states * page_bytes[1]
    for_states = size * min(of_states / (of_blocks + of_states), _STATE_SHARE)
    blocks = round((size - for_states) / page_bytes[0])
    if config.kv_offloading_size is None:
        blocks = min(blocks, _MOST_DEFAULT_HOST_PAGES)
    states = round(for_states / max(page_bytes[1], 1))
    pages = (blocks, states) if config.has_host_tier else (0, 0)
    return replace(capacity, host_pages=pages, page_bytes=page_bytes)


def size_draft_cache(config: EngineConfig, runner: Runner) -> Capacity:
    """A sequence that finds no room in it has no drafts, so any size will do."""
    budget = _kv_budget(config, runner, _activation_bytes(runner))
    limits, groups = runner.limits, len(runner.limits.windows)
    affordable = int(max(budget, 0) * _DRAFT_KV_SHARE) // runner.cache_layout.block_bytes // groups
    return Capacity(
        limits=limits, num_blocks=(config.num_gpu_blocks_override or affordable) * groups
    )


def _fit_states(limits: Limits, budget: int, state_bytes: int) -> tuple[Limits, int]:
    """Every slot is sure of a state. Those that no slot is using hold checkpoints."""
    # Two steps' drafts may hold one for each row. These are enough for a few sequences.
    for_drafts = min(4 * limits.max_draft_tokens, _MOST_DRAFT_STATES)
    wanted = _STATES_PER_SEQUENCE * limits.max_sequences + limits.max_beams + for_drafts
    count = min(wanted, int(budget * _STATE_SHARE) // state_bytes)
    if count < _STATES_PER_SEQUENCE:
        least = gib(_STATES_PER_SEQUENCE * state_bytes / _STATE_SHARE)
        raise StartupError(
            f"too little memory: linear attention needs a KV cache of {least} at least, "
            f"and it has {gib(budget)}"
        )
    sequences = min(limits.max_sequences, count // 2)
    beams = min(limits.max_beams, count - sequences - max(sequences // 2, 1))
    if (sequences, beams) != (limits.max_sequences, limits.max_beams):
        _log.warning(
            "A step has at most %d sequences and %d beams, since each needs a state of %s. "
            "kv_cache_memory_bytes can give room for more.",
            sequences,
            beams,
            gib(state_bytes),
        )
    for_drafts = min(for_drafts, (count - sequences - beams) * 3 // 4)
    limits = replace(limits, max_sequences=sequences, max_beams=beams, max_draft_states=for_drafts)
    return limits, count


def _fit_context(
    config: EngineConfig, limits: Limits, num_blocks: int, block_bytes: int, states_bytes: int
) -> Limits:
    """The context shrinks to the cache unless the config gives a number."""
    if (held := limits.longest_sequence(num_blocks)) == limits.max_model_len:
        return limits
    needed = gib(limits.blocks_in_all_groups(limits.max_model_len) * block_bytes + states_bytes)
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
    return replace(limits, max_model_len=held)


def _kv_budget(config: EngineConfig, runner: Runner, activations: int) -> int:
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes
    if runner.device.type == "cpu":
        return int(_free_to_rank(config, runner.device) * _HOST_KV_SHARE)
    # Graphs keep their activations in memory of their own.
    graphs = activations + len(runner.model.shape.caches) * _GRAPH_BYTES_PER_LAYER
    # A piece of a run may be made before the last one is freed.
    others = activations + (0 if config.enforce_eager else graphs) + 2 * GPU_PIECE_BYTES
    return _room_left(config, runner.device) - others


def _activation_bytes(runner: Runner) -> int:
    """What a GPU's steps need beyond weights and KV, from a rehearsal of the largest."""
    if runner.device.type == "cpu":
        return 0
    torch.cuda.reset_peak_memory_stats()
    limits = runner.limits
    runner.rehearse(0, limits.max_step_tokens, limits.max_samples, limits.max_beams)
    if runner.tower:
        runner.tower.rehearse()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
