"""Compares a back end's kernels with their references, at one model's shapes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels import recurrence
from engine.kernels import sampling as column
from engine.kernels.adapters import NOTHING, RANK_MULTIPLE, count_groups, group_rows
from engine.kernels.experts import RouterSpec, Routing
from engine.kernels.interface import SILU, BatchLayout, Kernels, SharedPrefix, as_gating, upload
from engine.kernels.quantized import FP8
from engine.kernels.recurrence import Decays, Runs
from engine.kernels.reference.backend import TorchKernels
from engine.kernels.reference.layers import gated_activation, sort_pairs
from engine.kernels.reference.products import PlainProduct, Product
from engine.kernels.reference.workload import KernelWorkload, random_values
from engine.kernels.sampling import OUTPUT_UNIT, SamplingTables
from engine.masks import mask_of

# The most that a row may differ from its reference's, relative to its size.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# What is rounded to FP8 may differ more, since FP8's steps are an eighth of a value.
FP8_TOLERANCE = 8e-2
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
    # This completes a sentence that starts with the kernel's name.
    finding: str


def kernels_used(workload: KernelWorkload) -> list[str]:
    unused = ["sample" if workload.is_sharded else "draw"]
    if not workload.intermediate_size:
        unused += "add_rms_norm", "gated_activation"
    if not workload.router:
        unused += "route", "mix_experts"
    if not any(one.latents for one in workload.attentions):
        unused.append("store_latents")
    if not any(one.rotations for one in workload.attentions):
        unused.append("rotate_and_store")
    if not workload.adapters:
        unused.append("add_adapters")
    rule = workload.states and workload.states.rule
    if not rule:
        unused += "convolve", "gated_rms_norm"
    if rule != "delta_rule":
        unused += "delta_rule", "sigmoid_multiply"
    if rule != "selective_scan":
        unused.append("selective_scan")
    return [kernel for kernel in _TRIALS if kernel not in unused]


def verify_kernel(kernel: str, backend: Kernels, workload: KernelWorkload) -> Verdict:
    reference = TorchKernels(workload.device, backend.dtype, workload.block_format.dtype)
    outputs = [_TRIALS[kernel](one, workload) for one in (backend, reference)]
    pairs = list(zip(*outputs, strict=True))
    if kernel in ("sample", "draw"):
        [(tokens, expected)] = pairs
        # A token on the very edge of a filter may fall either way.
        wrong = int((tokens != expected).sum())
        return Verdict(wrong <= 1, f"differs from its reference in {wrong} of {len(tokens)} draws")
    writes_fp8 = "store" in kernel and workload.block_format.dtype == FP8
    return compare(pairs, FP8_TOLERANCE if writes_fp8 else TOLERANCES[backend.dtype])


def product_inputs(
    shape: tuple[int, ...], rows: int, backend: Kernels, seed: int = 0
) -> tuple[Tensor, Routing | None]:
    """For a weight of this shape. If it is a stack, each row has one random expert."""
    x = random_values((rows, shape[-1]), backend.device, seed).to(backend.dtype)
    if len(shape) == 2:
        return x, None
    choices = random_values((rows, shape[0]), backend.device, seed).argmax(1, keepdim=True).int()
    return x, sort_pairs(choices, choices.float(), RouterSpec(num_experts=shape[0], top_k=1))


def verify_product(
    product: Product, reference: PlainProduct, rows: int, rounds_inputs: bool, backend: Kernels
) -> Verdict:
    x, routing = product_inputs(reference.weight.shape, rows, backend)
    spread = backend.spread_to_experts(x, routing) if routing else x
    results = product.multiply(spread, routing)
    pairs, gating = [(results, reference.multiply(spread, routing))], as_gating(product)
    if gating and (gated := gating.multiply_gated(x, SILU, routing)) is not None:
        # The activation would magnify what the rounding of weights and inputs has changed.
        pairs.append((gated, gated_activation(results)))
    return compare(pairs, FP8_TOLERANCE if rounds_inputs else TOLERANCES[backend.dtype])


def compare(pairs: list[tuple[Tensor, Tensor]], tolerance: float) -> Verdict:
    """Each pair is an output of a kernel, and its reference's."""
    error = float(torch.stack([_worst_row(*pair) for pair in pairs]).max())
    return Verdict(
        error <= tolerance, f"differs from its reference by {error:.1e} (limit {tolerance:g})"
    )


def _worst_row(actual: Tensor, expected: Tensor) -> Tensor:
    """NaN if either has one."""
    actual, expected = actual.float(), expected.float()
    difference = torch.where(actual == expected, 0, actual - expected)
    size = expected.nan_to_num(neginf=0).norm(dim=-1).clamp(min=1e-30)
    return (difference.norm(dim=-1) / size).max()


def _add_rms_norm(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    residual, update = (workload.random(_ROWS, workload.hidden_size, seed=seed) for seed in (1, 2))
    weight = workload.random(workload.hidden_size).float()
    normed = [kernels.add_rms_norm(residual, added, weight, 1e-5) for added in (None, update)]
    return [*normed, kernels.add_rms_norm(residual, update, None, 0.0, 0.5), residual]


def _gated_activation(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    assert workload.intermediate_size is not None
    gate_up = 3 * workload.random(_ROWS, workload.activation.inputs * workload.intermediate_size)
    outputs = [kernels.gated_activation(gate_up, workload.activation)]
    if workload.has_separate_ups:
        ups = workload.random(_ROWS, 2, gate_up.shape[1], seed=1)[:, 1]
        outputs.append(kernels.gated_activation(gate_up, workload.activation, ups))
    return outputs


def _sigmoid_multiply(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    spec = workload.attentions[0].cache
    width = spec.num_heads * spec.head_dim
    return [kernels.sigmoid_multiply(*workload.random(2, _ROWS, width))]


def _routing(kernels: Kernels, workload: KernelWorkload, scales: Tensor | None = None) -> Routing:
    assert workload.router is not None
    # All differ, even in bfloat16, since a tie may fall either way.
    count = workload.router.num_experts
    ranks = np.random.default_rng(0).random((_ROWS, count)).argsort()
    logits = upload(-np.exp2(ranks / 16 - 2).astype(np.float32), workload.device)
    bias = workload.random(count).float() / 16 if workload.router.sigmoid else None
    return kernels.route(logits.to(workload.dtype), bias, workload.router, scales)


def _route(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    assert workload.router is not None
    scales = None, workload.random(workload.router.num_experts, seed=1).float()
    # Only the extents have a form that each back end chooses.
    return [part for one in scales for part in _routing(kernels, workload, one)[:-1]]


def _mix_experts(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    routing = _routing(TorchKernels(workload.device, workload.dtype), workload)
    pairs = workload.random(*routing.places.shape, workload.hidden_size)
    shared, gate = workload.random(_ROWS, workload.hidden_size), workload.random(_ROWS, 1)
    extras = (None, None), (shared, None), (shared, gate)
    return [kernels.mix_experts(pairs, routing, *extra) for extra in extras]


def _add_adapters(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    """Rows of two adapters, of which one has a lower rank, and a row without any."""
    slots, size, outputs = np.array([1, 0, NOTHING, 1, 1]), kernels.adapter_group_rows, []
    groups = upload(group_rows(slots, size, count_groups(_ROWS, size, 2)), workload.device)
    for real in workload.adapters:
        (_, experts, parts, rank, depth), by_head = real.a.shape, real.by_head
        ranks = np.array([[rank] * parts, [RANK_MULTIPLE] * parts], np.int32)
        matrices = real._replace(
            a=workload.random(2, *real.a.shape[1:], seed=1).div_(depth**0.5).to(real.a.dtype),
            b=workload.random(2, *real.b.shape[1:], seed=2).to(real.b.dtype),
            ranks=upload(ranks, workload.device),
        )
        reference = TorchKernels(workload.device, workload.dtype)
        routing = _routing(reference, workload) if experts > 1 and not by_head else None
        rows = routing.places.shape if routing else (_ROWS, experts) if by_head else (_ROWS,)
        outputs.append(output := workload.random(*rows, real.b.shape[3], seed=3))
        kernels.add_adapters(output, workload.random(*rows, depth), matrices, groups, routing)
    return outputs


def _runs(workload: KernelWorkload) -> Runs:
    """A decode row, two first chunks, and a later chunk that leaves a checkpoint in state 4.

    The last two are long enough for the GPU's matrix products, and the last needs several.
    """
    runs = range(70, 71), range(3), range(9), range(14, 74)
    lengths, positions = list(map(len, runs)), np.concatenate(runs)
    states, checkpoints = np.repeat([2, 1, 5, 3], lengths), np.where(positions == 31, 4, 0)
    table = recurrence.table_of_runs(lengths, positions, states, checkpoints)
    return Runs(upload(table, workload.device), table[:, recurrence.RUN_LENGTH])


def _convolve(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    spec = workload.states
    assert spec is not None
    runs, (rings, _) = _runs(workload), workload.random_cache(6, False).layers[-1]
    x = workload.random(len(runs.table), spec.channels, seed=1)
    weight = workload.random(spec.taps, spec.channels, seed=2).float()
    bias = None if spec.rule == "delta_rule" else workload.random(spec.channels, seed=3).float()
    return [kernels.convolve(x, weight, rings, runs, bias), rings]


def _scan(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    spec = workload.states
    assert spec is not None
    runs, (_, matrices) = _runs(workload), workload.random_cache(6, False).layers[-1]
    heads = workload.random(len(runs.table), spec.channels, seed=1)
    count = spec.num_value_heads
    rates, biases, skips = (workload.random(count, seed=seed).float() for seed in (3, 4, 5))
    # Most heads must forget slowly, or an error in what they carry along would not show.
    decays = Decays(rates**4 / 16, biases)
    if spec.rule == "delta_rule":
        gates = workload.random(len(heads), 2 * count, seed=2)
        return [kernels.delta_rule(heads, gates, decays, matrices, runs), matrices]
    gates = workload.random(len(heads), spec.values + count, seed=2)
    # One head's answer may nearly cancel, so whole rows are compared.
    output = kernels.selective_scan(heads, gates, decays, matrices, runs, skips)
    return [output.flatten(1), matrices]


def _gated_rms_norm(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    spec = workload.states
    assert spec is not None
    if spec.rule == "selective_scan":
        groups = workload.random(_ROWS + 1, spec.num_key_heads, spec.values // spec.num_key_heads)
        return [kernels.gated_rms_norm(groups[:-1], None, groups[-1].float(), 1e-5)]
    shape, weight = (_ROWS, spec.num_value_heads, spec.value_dim), workload.random(spec.value_dim)
    heads, gates = (workload.random(*shape, seed=seed) for seed in (1, 2))
    return [kernels.gated_rms_norm(heads, gates, weight.float(), 1e-5)]


def _step_to_store(workload: KernelWorkload, rope_table: Tensor | None) -> tuple[BatchLayout, int]:
    end = _LONG_CONTEXT if rope_table is None else min(len(rope_table), _LONG_CONTEXT)
    beams = [SharedPrefix(first_row=2, rows=2, tokens=end // 2)]
    return workload.layout([0, *[end - 1] * 3], [range(min(end, 20))], beams)


def _rotate_and_store(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    outputs = []
    for spec, rotations, *_ in workload.attentions:
        for rope_table, norms, all_heads in rotations:
            layout, num_blocks = _step_to_store(workload, rope_table)
            cache = workload.random_keys(spec, num_blocks, kernels.transposed_keys)
            heads = workload.random(len(layout.slots), all_heads, spec.head_dim)
            attention = kernels.attention(layout, spec)
            outputs.append(attention.rotate_and_store(heads, rope_table, norms, cache))
            outputs += [cache.keys.mT if kernels.transposed_keys else cache.keys, cache.values]
    return outputs


def _store_latents(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    spec, (rule, head_dim) = next(
        (one.cache, one.latents) for one in workload.attentions if one.latents
    )
    layout, num_blocks = _step_to_store(workload, rule.rope_table)
    rows, cache = len(layout.slots), workload.random_keys(spec, num_blocks)
    queries, latents = workload.random_queries(spec, rows), workload.random(rows, spec.head_dim)
    heads = workload.random(rows, spec.num_heads, head_dim, seed=1)
    kernels.attention(layout, spec).store_latents(latents, heads, queries, rule, cache)
    return [queries, cache.keys]


def _paged_attention(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    """Short and split contexts, beams on a shared prompt, and first and later chunks."""
    outputs = []
    for layers, spec in ((one, spec) for one in workload.attentions for spec in one.specs):
        long = min(_LONG_CONTEXT + spec.window, _LONGEST_CONTEXT)
        layout, num_blocks = workload.layout(
            decodes=[0, 70, long, 150, 150, 150],
            chunks=[range(50), range(long - 5, long)],
            shared=[SharedPrefix(first_row=3, rows=3, tokens=140)],
        )
        cache = workload.random_keys(layers.cache, num_blocks, kernels.transposed_keys)
        # Large scores would magnify each rounding, as with a scale of 1 and no norms.
        queries = workload.random_queries(layers.cache, len(layout.slots))
        queries *= min(layers.cache.head_dim**-0.5 / spec.scale, 1)
        attention = kernels.attention(layout, layers.cache)
        # It is called twice, as the layers of a step share what was prepared for it.
        outputs += [attention.attend(one, cache, spec, layers.sinks) for one in (queries, -queries)]
    return outputs


def _copy_blocks(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    cache = workload.random_cache(6, transposed_keys=False, num_layers=2)
    sources, targets = (upload(np.array(one), workload.device) for one in ([0, 0, 5], [3, 1, 2]))
    for memory in cache.pools[: 2 if workload.states else 1]:
        kernels.copy_blocks(memory, sources, targets)
    return [tensor for layer in cache.layers for tensor in layer]


def _sampling_inputs(workload: KernelWorkload) -> tuple[Tensor, SamplingTables, Tensor, Tensor]:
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
    logits = 2 * workload.random(len(rows), vocabulary)
    return logits, tables, placed(rows % num_slots), placed(rows)


def _adjust_scores(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    logits, tables, slots, positions = _sampling_inputs(workload)
    kernels.adjust_scores(scores := logits.float(), tables, slots, positions)
    return [scores]


def _sample(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    return [kernels.sample(*_sampling_inputs(workload))]


def _draw(kernels: Kernels, workload: KernelWorkload) -> list[Tensor]:
    logits, tables, slots, positions = _sampling_inputs(workload)
    token_ids = torch.arange(logits.numel(), dtype=torch.int32, device=logits.device)
    return [
        kernels.draw(logits.float(), tables.settings, slots, positions, token_ids.view_as(logits))
    ]


_TRIALS: dict[str, Callable[[Kernels, KernelWorkload], list[Tensor]]] = {
    "add_rms_norm": _add_rms_norm,
    "gated_activation": _gated_activation,
    "sigmoid_multiply": _sigmoid_multiply,
    "gated_rms_norm": _gated_rms_norm,
    "route": _route,
    "mix_experts": _mix_experts,
    "add_adapters": _add_adapters,
    "convolve": _convolve,
    "delta_rule": _scan,
    "selective_scan": _scan,
    "rotate_and_store": _rotate_and_store,
    "store_latents": _store_latents,
    "paged_attention": _paged_attention,
    "copy_blocks": _copy_blocks,
    "adjust_scores": _adjust_scores,
    "sample": _sample,
    "draw": _draw,
}
