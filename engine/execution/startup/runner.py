"""The steps of a start, in order."""

import gc
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import NamedTuple

import numpy as np
import torch

from engine.config import EngineConfig, SpeculativeConfig, StartupError
from engine.execution.adapters import AdapterLoader
from engine.execution.outputs.pending import Milestone
from engine.execution.page_moves import HostPages
from engine.execution.rehearsal import rehearsal_plan
from engine.execution.runner import Runner, cache_layout
from engine.execution.startup.device import choose_device, choose_dtype
from engine.execution.startup.graphs import start_graphs
from engine.execution.startup.kernels import KernelChooser, first_kernels
from engine.execution.startup.memory import (
    check_weights_fit,
    free_bytes,
    size_caches,
    size_draft_cache,
)
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.gpu.attention.tasks import TaskPlanner
from engine.kernels.interface import Kernels, upload_together
from engine.kernels.quantized import FP8
from engine.kernels.reference.verification import Verdict
from engine.layers.decoder import Model
from engine.layers.shape import ModelShape
from engine.messages import VisionSpec
from engine.models.checkpoints.files import one_line
from engine.models.draft import draft_config
from engine.models.info import ModelInfo, read_info
from engine.models.loading import Loader
from engine.models.tower import VisionTower
from engine.sharding.ranks import ALONE, Ranks
from engine.step.limits import Capacity, DraftModel, ImageTileLimits, Limits, Speculation, StepCosts

_log = logging.getLogger("rayloom")

# Sequences and tokens per step. A CPU gains nothing from more, and its steps would only drag.
_DEFAULT_STEP = {"cuda": (512, 8192), "cpu": (128, 512)}
# In one step. The sampler has two rows of the vocabulary's size for each.
_MOST_DRAFT_TOKENS = 128
# Past the last of these, a step's time grows in proportion to its rows.
_TIMED_ROWS = {"cpu": (1, 2, 3, 4, 6, 8, 16, 32, 64), "cuda": (1, 2, 16, 64, 128, 256, 512, 1024)}
# The quickest counts, as other processes start at the same time.
_TIMINGS = 3
_TIMED_STATES = 4
# The most tokens that a draft model catches up on in one step. It bounds its graphs too.
_DRAFT_STEP_TOKENS = 1024


class Started(NamedTuple):
    runner: Runner
    capacity: Capacity
    # Of each Triton kernel that was tried, and of "page moves" and "graphs".
    verdicts: dict[str, Verdict]
    # The names among those that the runner does without.
    fallbacks: tuple[str, ...]
    weight_bytes: int


class _Loaded(NamedTuple):
    """A model on the device, and its kernels."""

    model: Model
    tower: VisionTower | None
    kernels: Kernels
    chooser: KernelChooser
    planner: TaskPlanner | None
    weight_bytes: int


@torch.inference_mode()
def start_runner(config: EngineConfig, vision: VisionSpec | None, ranks: Ranks = ALONE) -> Started:
    """Each of an engine's ranks calls this, and all end with the same caches."""
    assert ranks.shard.size == config.tensor_parallel_size
    info = read_info(config)
    for_draft = draft_config(config, info) if ranks.shard.rank == 0 else None
    try:
        model, tower, kernels, *_ = loaded = _load(config, info, vision, ranks)
        limits = _limits(config, kernels, info.max_model_len, model.shape, vision)
        # Before the served model's cache takes all the memory that is left.
        draft = _start_draft(for_draft, limits) if for_draft else None
        runner = Runner(model, tower, kernels, ranks, limits)
        capacity = size_caches(config, runner)
        if capacity.limits != limits:
            del runner  # Its tables are sized for the larger limits, and the new ones need room.
            gc.collect()
            runner = Runner(model, tower, kernels, ranks, capacity.limits)
        started = _make_ready(config, info, loaded, runner, capacity)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "too little memory on the GPU: lower gpu_memory_utilization, "
            f"{'max_loras, ' * config.takes_adapters}max_num_batched_tokens or max_num_seqs"
        ) from error

    if config.speculative_config:
        started = _with_speculation(config.speculative_config, started, draft)
    ranks.all_gather_object(None)  # The engine is ready only when its slowest rank is.
    return started


def _load(
    config: EngineConfig, info: ModelInfo, vision: VisionSpec | None, ranks: Ranks
) -> _Loaded:
    device, loader = choose_device(config), Loader(config, info, vision, ranks)
    model_type = info.source.get_text_config().model_type
    dtype = choose_dtype(config, device, model_type, info.format.encoding)
    check_weights_fit(config, device, ranks, sum(loader.weight_bytes(device, dtype)))
    _log.info("Loading the weights of %s.", config.model)
    kernels = first_kernels(device, dtype, FP8 if config.kv_cache_dtype == "fp8" else dtype)
    chooser = KernelChooser(config, kernels)
    model, tower = loader.load(kernels, dtype)
    # Counted again, since only the files tell whether the embedding is also the head.
    weight_bytes = sum(loader.weight_bytes(device, dtype))
    if tower and info.native:  # A transformers class has been counted whole.
        weight_bytes += tower.weight_bytes
    _log.info("Compiling the kernels. Later starts find them in a cache.")
    planner = chooser.adopt_kernels(model, ranks)
    return _Loaded(model, tower, kernels, chooser, planner, weight_bytes)


def _make_ready(
    config: EngineConfig, info: ModelInfo, loaded: _Loaded, runner: Runner, capacity: Capacity
) -> Started:
    runner.allocate_caches(capacity.num_blocks, capacity.num_states, capacity.host_pages)
    if store := loaded.model.adapters:
        free = partial(free_bytes, runner.device)
        runner.adapter_loader = AdapterLoader(config, store, runner.device, free)
    _warm_up(runner)
    if tower := loaded.tower:
        sizes = {"cache_tokens": len(tower.cache), "per_step": tower.tiles_per_step}
        capacity = replace(capacity, image_tiles=ImageTileLimits(spec=tower.spec, **sizes))
    verdicts, fallbacks = loaded.chooser.verdicts, loaded.chooser.fallbacks
    if any(capacity.host_pages) and runner.device.type != "cpu":
        verdict = verdicts["page moves"] = _start_page_moves(runner)
        if not verdict.passed:
            _log.warning("Going on with no KV in host memory, because %s.", verdict.finding)
            fallbacks.append("page moves")
            runner.host_pages = HostPages(runner.kv_cache.pools, none := (0, 0))
            capacity = replace(capacity, host_pages=none)
    is_native = info.native is not None
    if not config.enforce_eager and runner.device.type != "cpu":
        verdict = verdicts["graphs"] = start_graphs(runner, loaded.planner, is_native)
        fallbacks += [] if verdict.passed else ["graphs"]
    elif not config.enforce_eager and isinstance(runner.kernels, CpuKernels) and is_native:
        runner.capture_cpu_graph()
    return Started(runner, capacity, verdicts, tuple(fallbacks), loaded.weight_bytes)


def _start_page_moves(runner: Runner) -> Verdict:
    """The verdict of the worst rank."""
    try:
        runner.host_pages.pin()
        own = runner.host_pages.verify()
    except RuntimeError as error:
        own = Verdict(False, f"it cannot be pinned or copied: {one_line(error)}")
    return min(runner.ranks.all_gather_object(own), key=lambda verdict: verdict.passed)


def _start_draft(config: EngineConfig, target: Limits) -> Started:
    loaded = _load(config, info := read_info(config), None, ALONE)
    layout = cache_layout(loaded.model.shape, loaded.kernels, config.block_size)
    limits = _draft_limits(target, config, len(layout.groups))
    runner = Runner(loaded.model, None, loaded.kernels, ALONE, limits)
    return _make_ready(config, info, loaded, runner, size_draft_cache(config, runner))


def _with_speculation(config: SpeculativeConfig, target: Started, draft: Started | None) -> Started:
    _log.info("Timing some steps, to know when drafting pays.")
    runner = target.runner
    speculation = Speculation(
        config=config,
        costs=measure_costs(runner),
        head_costs=_measure_head(runner) if runner.drafter else None,
        state_copy_s=_time_state_copy(runner) if runner.limits.max_draft_states else 0.0,
    )
    if draft:
        vocab_size = min(one.runner.model.shape.vocab_size for one in (target, draft))
        costs = measure_costs(draft.runner)
        model = DraftModel(capacity=draft.capacity, costs=costs, vocab_size=vocab_size)
        speculation = replace(speculation, draft=model)
        target.runner.draft = draft.runner
        target = target._replace(
            verdicts=target.verdicts | {f"draft {key}": one for key, one in draft.verdicts.items()},
            fallbacks=(*target.fallbacks, *(f"draft {key}" for key in draft.fallbacks)),
        )
    return target._replace(capacity=replace(target.capacity, speculation=speculation))


def _limits(
    config: EngineConfig,
    kernels: Kernels,
    max_model_len: int,
    shape: ModelShape,
    vision: VisionSpec | None,
) -> Limits:
    sequences, tokens = _DEFAULT_STEP["cpu" if kernels.device.type == "cpu" else "cuda"]
    tokens = config.max_num_batched_tokens or max(tokens, config.max_num_seqs or 0)
    sequences = min(config.max_num_seqs or sequences, tokens)
    speculation = config.speculative_config
    per_draft = speculation.num_speculative_tokens if speculation else 0
    return Limits(
        max_model_len=max_model_len,
        max_sequences=sequences,
        max_step_tokens=tokens,
        block_size=config.block_size,
        max_beams=config.max_num_beams,
        windows=tuple(one.window for one in cache_layout(shape, kernels, config.block_size).groups),
        shortest_chunk=vision.max_patches * vision.patch_tokens if vision and vision.two_way else 1,
        has_rope_axes=bool(vision and vision.rope_axes),
        short_context=shape.short_context,
        max_draft_tokens=min(per_draft * sequences, _MOST_DRAFT_TOKENS),
        max_tokens_ahead=per_draft if speculation and speculation.has_head else 0,
        max_adapters=config.max_loras if config.takes_adapters else 0,
    )


def _warm_up(runner: Runner) -> None:
    """Run each kind of step once, so that no request waits for a kernel to compile."""
    tokens = min(runner.limits.max_model_len, runner.limits.max_step_tokens, 32)
    beams = min(runner.limits.max_beams, 1)
    runner.rehearse(decodes=1, prefill_tokens=tokens, samples=1, beams=beams)
    runner.rehearse_sampling()
    if runner.drafter:
        runner.rehearse_drafts(1)
    if runner.device.type != "cpu":
        rows = runner.limits.max_sequences
        runner.rehearse(decodes=rows, prefill_tokens=0, samples=rows, beams=runner.limits.max_beams)


def measure_costs(runner: Runner) -> StepCosts:
    limits, rng = runner.limits, np.random.default_rng(0)

    def step(rows: int) -> None:
        # Drafts are verified in a chunk, so every size but the first is timed as one.
        decodes = int(rows == 1)
        plan = rehearsal_plan(limits, decodes, rows - decodes, min(rows, limits.max_samples), 0)
        # Equal tokens would all go to the same experts.
        tokens = rng.integers(runner.model.shape.vocab_size, size=rows - decodes)
        runner.launch(replace(plan, chunk_token_ids=tokens)).result()

    return _time_sizes(step, max(limits.max_step_tokens, 2), runner.device)


def _measure_head(runner: Runner) -> StepCosts:
    return _time_sizes(runner.rehearse_drafts, runner.limits.max_drafts, runner.device)


def _time_sizes(run: Callable[[int], None], most: int, device: torch.device) -> StepCosts:
    wanted = _TIMED_ROWS["cpu" if device.type == "cpu" else "cuda"]
    sizes = sorted({min(rows, most) for rows in wanted})
    quickest = _quickest([partial(run, rows) for rows in sizes], device)
    # More rows never take less time, so where they seem to, the smaller step was disturbed.
    return StepCosts(tuple(sizes), tuple(np.minimum.accumulate(quickest[::-1])[::-1].tolist()))


def _time_state_copy(runner: Runner) -> float:
    states = runner.kv_cache.pools[1]
    sources = np.arange(min(states.shape[1] // 2, _TIMED_STATES))

    def copy() -> None:
        pages = upload_together(runner.device, sources, sources + len(sources))
        runner.kernels.copy_blocks(states, *pages)
        Milestone(runner.device).wait()

    return _quickest([copy], runner.device)[0] / len(sources)


def _quickest(jobs: list[Callable[[], None]], device: torch.device) -> list[float]:
    # On a CPU this thread works throughout, and its own time leaves out that of other processes.
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    rounds = [[timeit(job, timer=clock, number=1) for job in jobs] for _ in range(_TIMINGS)]
    return np.min(rounds, axis=0).tolist()


def _draft_limits(target: Limits, config: EngineConfig, num_groups: int) -> Limits:
    """It has the served model's slots. It keeps the blocks behind a window, which is simpler."""
    assert config.max_model_len is not None
    return Limits(
        max_model_len=config.max_model_len,
        max_sequences=target.max_sequences,
        max_step_tokens=min(target.max_step_tokens, _DRAFT_STEP_TOKENS),
        block_size=target.block_size,
        windows=(0,) * num_groups,
    )
