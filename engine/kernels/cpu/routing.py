"""The kernels that send rows to experts, and that mix the experts' answers."""

import math

import torch
from torch import Tensor

from engine.kernels.cpu.compiler.functions import (
    LOG2_E,
    exp2,
    maximum,
    minimum,
    multiply_add,
    sigmoid,
    vector,
    where,
)
from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import Value, Variable, loop, spans
from engine.kernels.cpu.launcher import Grid, Kernel, Launcher
from engine.kernels.cpu.products.blocks import TASK_ROWS
from engine.kernels.cpu.products.matrices import extent_word
from engine.kernels.cpu.threads import CpuTask
from engine.kernels.experts import RouterSpec, Routing


def _choose(
    task: CpuTask,
    logits: Pointer,
    bias: Pointer | None,
    scales: Pointer | None,
    choices: Pointer,
    weights: Pointer,
    *,
    spec: RouterSpec,
) -> None:
    count, top_k = spec.num_experts, spec.top_k
    scores, ranks = Pointer.on_stack(count), Pointer.on_stack(count)
    for row in loop(task.first_row, task.end_row):
        _score(logits + row * count, scores, spec)
        for span in spans(count):
            ranks[span] = scores[span] + bias[span] if bias else scores[span]
        if spec.top_groups < spec.num_groups:
            _drop_worst_groups(ranks, spec)
        total = Variable(1e-20)
        for at in loop(row * top_k, (row + 1) * top_k):
            # With NaN for scores it stays at 0, which is at least an expert that exists.
            best, highest = Variable(0), Variable(-math.inf)
            for expert in loop(0, count):
                best.set(where(ranks[expert] > highest, expert, best))
                highest.set(maximum(highest, ranks[expert]))
            choices[at], ranks[best] = best, -math.inf
            total += scores[best]
        scale = spec.scale / total if spec.renormalize else spec.scale
        for at in loop(row * top_k, (row + 1) * top_k):
            weights[at] = scores[choices[at]] * scale * (scales[choices[at]] if scales else 1.0)


def _drop_worst_groups(ranks: Pointer, spec: RouterSpec) -> None:
    size, sums = spec.num_experts // spec.num_groups, Pointer.on_stack(spec.num_groups)
    for group in loop(0, spec.num_groups):
        first, second = Variable(-math.inf), Variable(-math.inf)
        for expert in loop(group * size, (group + 1) * size):
            second.set(maximum(second, minimum(first, ranks[expert])))
            first.set(maximum(first, ranks[expert]))
        sums[group] = first + second
    for _ in loop(spec.top_groups, spec.num_groups):
        worst = Variable(0)
        for group in loop(1, spec.num_groups):
            worst.set(where(sums[group] <= sums[worst], group, worst))
        sums[worst] = math.inf
        for span in spans(size):
            (ranks + worst * size)[span] = vector(-math.inf)


def _score(logits: Pointer, scores: Pointer, spec: RouterSpec) -> None:
    count = spec.num_experts
    if spec.sigmoid:
        for span in spans(count):
            scores[span] = sigmoid(logits[span])
        return
    peak, total = Variable(-math.inf), Variable(0.0)
    for expert in loop(0, count):
        peak.set(maximum(peak, logits[expert]))
    for span in spans(count):
        scores[span] = exp2((logits[span] - peak) * LOG2_E)
    for expert in loop(0, count):
        total += scores[expert]
    for span in spans(count):
        scores[span] = scores[span] / total


def _sort(
    task: CpuTask,
    choices: Pointer,
    places: Pointer,
    experts: Pointer,
    sources: Pointer,
    extents: Pointer,
    most_extents: Value,
    *,
    spec: RouterSpec,
) -> None:
    """One task does it all, by counting."""
    pairs, next_place = task.end_row * spec.top_k, Pointer.on_stack(spec.num_experts, torch.int64)
    counts = Pointer.on_stack(spec.num_experts, torch.int64)
    for expert in loop(0, spec.num_experts):
        counts[expert] = 0
    for pair in loop(0, pairs):
        counts[choices[pair]] += 1
    num_extents, start = Variable(0), Variable(0)
    for expert in loop(0, spec.num_experts):
        next_place[expert] = start
        start += counts[expert]
        num_extents += (counts[expert] + (TASK_ROWS - 1)) // TASK_ROWS

    # A product has tasks for more extents than there are. The real ones are spaced evenly, so that
    # each thread finds work in its own share of the tasks.
    room, index = minimum(pairs, most_extents), Variable(0)
    for at in loop(0, room):
        extents[at] = 0
    for expert in loop(0, spec.num_experts):
        for offset in loop(0, counts[expert], TASK_ROWS):
            size = minimum(counts[expert] - offset, TASK_ROWS)
            extents[index * room // num_extents] = extent_word(
                expert, next_place[expert] + offset, size
            )
            index += 1

    for pair in loop(0, pairs):
        places[pair] = place = next_place[expert := choices[pair]]
        experts[place], sources[place], next_place[expert] = expert, pair // spec.top_k, place + 1


def _spread(
    task: CpuTask, x: Pointer, sources: Pointer, output: Pointer, top_k: Value, *, width: int
) -> None:
    for pair in loop(task.first_row * top_k, task.end_row * top_k):
        row = x + sources[pair] * width
        for span in spans(width):
            (output + pair * width)[span] = row[span]


def _mix(
    task: CpuTask,
    pairs: Pointer,
    places: Pointer,
    weights: Pointer,
    shared: Pointer | None,
    shared_gate: Pointer | None,
    output: Pointer,
    top_k: Value,
    *,
    width: int,
) -> None:
    for row in loop(task.first_row, task.end_row):
        total, gate = output + row * width, sigmoid(shared_gate[row]) if shared_gate else 1.0
        for span in spans(width):
            total[span] = (shared + row * width)[span] * gate if shared else vector(0.0)
        for at in loop(row * top_k, (row + 1) * top_k):
            answer, weight = pairs + places[at] * width, weights[at]
            for span in spans(width):
                total[span] = multiply_add(answer[span], weight, total[span])


_CHOOSE, _SORT, SPREAD, MIX = Kernel(_choose), Kernel(_sort), Kernel(_spread), Kernel(_mix)


def route(
    launcher: Launcher, logits: Tensor, bias: Tensor | None, spec: RouterSpec, scales: Tensor | None
) -> Routing:
    """The routing's `extents` are [any, top_k], as `products/matrices.py` reads them."""
    rows, top_k = len(logits), spec.top_k
    weights = launcher.empty(rows, top_k, torch.float32)
    choices, *indices = (launcher.empty(rows, top_k, torch.int32) for _ in range(4))
    grid = Grid.by_rows(rows, 4 * spec.num_experts * top_k)
    launcher.launch(_CHOOSE, grid, logits, bias, scales, choices, weights, spec=spec)
    most = min(rows * top_k, spec.num_experts + rows * top_k // TASK_ROWS)
    # The launcher would reuse this memory, which a displaced thread may read at any later time.
    extents = torch.empty(-(-most // top_k), top_k, dtype=torch.int64)
    launcher.launch(_SORT, Grid(rows, rows), choices, *indices, extents, extents.numel(), spec=spec)
    places, experts, sources = indices
    return Routing(weights, places, experts, sources, extents)
