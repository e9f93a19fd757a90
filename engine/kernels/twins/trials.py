"""Compares a back end's kernels with their twins, at one model's shapes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels import sampling as column
from engine.kernels.interface import Kernels, SharedPrefix, upload
from engine.kernels.sampling import OUTPUT_UNIT, SamplingTables
from engine.kernels.twins.backend import TorchKernels
from engine.kernels.twins.workload import Workload
from engine.masks import mask_of

# The most that a row may differ from its twin's, relative to its size.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_ROWS = 5
_LONG_CONTEXT, _LONGEST_CONTEXT = 1100, 10_000
_SAMPLING_SETTINGS: list[dict[int, float]] = [
    {column.TEMPERATURE: 0},
    {},
    {column.TOP_K: 20},
    {column.TOP_P: 0.3},
    {column.MIN_P: 0.2},
    {column.TOP_K: 100, column.TOP_P: 0.7, column.TEMPERATURE: 0.6},
    {column.MASKED: 1, column.TOP_P: 0.9},
    {column.ADJUSTED: 1, column.MIN_LENGTH: 10},
]
_DRAWS_OF_EACH = 4


class Verdict(NamedTuple):
    passed: bool
    # Completes a sentence that starts with the kernel's name.
    finding: str


def kernels_used(workload: Workload) -> list[str]:
    unused = () if workload.intermediate_size else ("add_rms_norm", "silu_multiply")
    return [kernel for kernel in _TRIALS if kernel not in unused]


def judge(kernel: str, backend: Kernels, workload: Workload) -> Verdict:
    twins = TorchKernels(workload.device, workload.cache.dtype)
    outputs = [_TRIALS[kernel](one, workload) for one in (backend, twins)]
    pairs = list(zip(*outputs, strict=True))
    if kernel == "sample":
        [(tokens, expected)] = pairs
        # A token on the very edge of a filter may fall either way.
        wrong = int((tokens != expected).sum())
        return Verdict(wrong <= 1, f"differs from its twin in {wrong} of {len(tokens)} draws")
    error = float(torch.stack([_worst_row(*pair) for pair in pairs]).max())
    tolerance = _TOLERANCES[workload.cache.dtype]
    return Verdict(
        error <= tolerance, f"differs from its twin by {error:.1e} (limit {tolerance:g})"
    )


def _worst_row(actual: Tensor, expected: Tensor) -> Tensor:
    """NaN if either has one."""
    actual, expected = actual.float(), expected.float()
    difference = torch.where(actual == expected, 0, actual - expected)
    size = expected.nan_to_num(neginf=0).norm(dim=-1).clamp(min=1e-30)
    return (difference.norm(dim=-1) / size).max()


def _add_rms_norm(kernels: Kernels, workload: Workload) -> list[Tensor]:
    residual, update = (workload.random(_ROWS, workload.hidden_size, seed=seed) for seed in (1, 2))
    weight = workload.random(workload.hidden_size).float()
    normed = [kernels.add_rms_norm(residual, added, weight, 1e-5) for added in (None, update)]
    return [*normed, residual]


def _silu_multiply(kernels: Kernels, workload: Workload) -> list[Tensor]:
    assert workload.intermediate_size is not None
    return [kernels.silu_multiply(workload.random(_ROWS, 2 * workload.intermediate_size))]


def _rotate_and_store(kernels: Kernels, workload: Workload) -> list[Tensor]:
    outputs, spec = [], workload.cache
    for rope_table, norms in workload.rotations:
        end = _LONG_CONTEXT if rope_table is None else min(len(rope_table), _LONG_CONTEXT)
        layout, num_blocks = workload.layout([0, end - 1], [range(min(end, 20))])
        [cache] = workload.random_cache(num_blocks, kernels.transposed_keys).layers
        all_heads = workload.num_heads + 2 * spec.num_kv_heads
        heads = workload.random(len(layout.slots), all_heads, spec.head_dim)
        attention = kernels.attention(layout, *workload.heads)
        outputs.append(attention.rotate_and_store(heads, rope_table, norms, cache))
        outputs += [cache.keys.mT if kernels.transposed_keys else cache.keys, cache.values]
    return outputs


def _paged_attention(kernels: Kernels, workload: Workload) -> list[Tensor]:
    """Short and split contexts, beams on a shared prompt, and first and later chunks."""
    outputs = []
    for spec in workload.attention_specs:
        long = min(_LONG_CONTEXT + spec.window, _LONGEST_CONTEXT)
        layout, num_blocks = workload.layout(
            decodes=[0, 70, long, 150, 150, 150],
            chunks=[range(50), range(long - 5, long)],
            shared=[SharedPrefix(first_row=3, rows=3, tokens=140)],
        )
        [cache] = workload.random_cache(num_blocks, kernels.transposed_keys).layers
        queries = workload.random(len(layout.slots), workload.num_heads, workload.cache.head_dim)
        attention = kernels.attention(layout, *workload.heads)
        # Twice, as the layers of a step share what was prepared for it.
        outputs += [attention.attend(some, cache, spec) for some in (queries, -queries)]
    return outputs


def _copy_blocks(kernels: Kernels, workload: Workload) -> list[Tensor]:
    memory = workload.random_cache(6, transposed_keys=False, num_layers=2).memory
    sources, targets = (upload(np.array(one), workload.device) for one in ([0, 0, 5], [3, 1, 2]))
    kernels.copy_blocks(memory, sources, targets)
    return [memory]


def _sampling_inputs(workload: Workload) -> tuple[Tensor, SamplingTables, Tensor, Tensor]:
    rng, vocabulary = np.random.default_rng(0), workload.vocabulary
    settings = np.zeros((num_slots := len(_SAMPLING_SETTINGS), column.NUM_SETTINGS))
    settings[:, [column.TEMPERATURE, column.TOP_P]] = 1
    settings[:, [column.SEED_LOW, column.SEED_HIGH]] = rng.integers(2**32, size=(num_slots, 2))
    penalties = [column.REPETITION_PENALTY, column.PRESENCE_PENALTY, column.FREQUENCY_PENALTY]
    settings[:, penalties] = 1.3, 0.4, 0.2
    for row, changes in zip(settings, _SAMPLING_SETTINGS, strict=True):
        row[list(changes)] = list(changes.values())
    settings[settings[:, column.TOP_K] >= vocabulary, column.TOP_K] = 0
    history = rng.integers(3 * OUTPUT_UNIT, size=(num_slots, vocabulary), dtype=np.int32)
    allowed = rng.integers(vocabulary, size=(num_slots, vocabulary // 8 + 1))
    masks = np.stack([mask_of(tokens, vocabulary) for tokens in allowed])
    rows = np.arange(num_slots * _DRAWS_OF_EACH)

    def placed(array: np.ndarray) -> Tensor:
        return upload(array, workload.device)

    bias = workload.random(num_slots, vocabulary, seed=1).float()
    tables = SamplingTables(placed(settings), bias, placed(history), placed(masks))
    return (
        2 * workload.random(len(rows), vocabulary),
        tables,
        placed(rows % num_slots),
        placed(rows),
    )


def _adjust_scores(kernels: Kernels, workload: Workload) -> list[Tensor]:
    logits, tables, slots, positions = _sampling_inputs(workload)
    kernels.adjust_scores(scores := logits.float(), tables, slots, positions)
    return [scores]


def _sample(kernels: Kernels, workload: Workload) -> list[Tensor]:
    return [kernels.sample(*_sampling_inputs(workload))]


_TRIALS: dict[str, Callable[[Kernels, Workload], list[Tensor]]] = {
    "add_rms_norm": _add_rms_norm,
    "silu_multiply": _silu_multiply,
    "rotate_and_store": _rotate_and_store,
    "paged_attention": _paged_attention,
    "copy_blocks": _copy_blocks,
    "adjust_scores": _adjust_scores,
    "sample": _sample,
}
