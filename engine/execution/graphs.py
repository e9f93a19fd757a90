"""CUDA graphs, which replay all of a step's kernels with one launch.

A graph has fixed shapes. So there is one for each of some numbers of rows, and a step is padded to
the next of them. The graphs share their memory, since only one runs at a time.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.stage import OutputStage, Samples
from engine.kernels.gpu.query_blocks import split_chunks, tokens_per_block
from engine.kernels.interface import PaddedRows, upload
from engine.step.limits import Limits
from engine.step.plan import Indices, StepPlan

Forward = Callable[[Tensor, Tensor], Tensor]
# From embeddings, slots, positions, last visible positions and the kinds of row.
PaddedForward = Callable[[Tensor, Tensor, Tensor, Tensor, PaddedRows], Tensor]

_MAX_PREFILL_ROWS, _MAX_CHUNKS = 2048, 64
# Rows times hidden size squared at which a large GPU should take as long over a layer as Python
# takes to launch it, about 0.2 ms. Past that, a graph would add only its padding.
_LAUNCH_BOUND_WORK = 2**32


def batch_sizes(largest: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 16), *range(512, largest, 64)]
    return [size for size in sizes if size < largest] + [largest]


def capture(work: Callable[[], object], memory: Any) -> torch.cuda.CUDAGraph:
    work()  # Triton compiles and cuBLAS allocates on first use, which a capture does not allow.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=memory):
        work()
    return graph


class _GraphsBySize:
    def __init__(self, work: Callable[[int], None], max_rows: int, memory: Any = None) -> None:
        self._sizes = batch_sizes(max_rows)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # Largest first, so that the smaller graphs fit in the memory that it has reserved.
        for size in reversed(self._sizes):
            self._graphs[size] = capture(partial(work, size), memory)
            memory = self._graphs[size].pool()
        self.memory = memory

    def replay(self, rows: int) -> None:
        self._graphs[self._sizes[bisect_left(self._sizes, rows)]].replay()


class DecodeGraphs:
    """For steps that have only decode rows.

    The forward pass and the sampling are separate graphs, because beams take only the first.
    """

    def __init__(self, forward: Forward, outputs: OutputStage, limits: Limits, row: Tensor) -> None:
        """`row` is like one row of what `forward` returns."""
        max_rows = limits.max_sequences + limits.max_beams
        # Slots, positions and sampled slots. Each starts on 16 bytes, as Triton compiles anew
        # for others.
        self._padding = np.zeros((3, max_rows + max_rows % 2), np.int64)
        self._padding[::2] = limits.spare_slot
        self._inputs = inputs = upload(self._padding.copy(), row.device)
        self._hidden = hidden = row.new_zeros(max_rows, len(row))
        self._tokens = tokens = inputs.new_zeros(limits.max_sequences)
        # The logits outlast the graph, so that scoring a sampled token need not compute them again.
        one_row = outputs.head.logits(hidden[:1])
        self._logits = logits = one_row.new_empty(limits.max_sequences, one_row.shape[1])

        def run_forward(size: int) -> None:
            hidden[:size] = forward(inputs[0, :size], inputs[1, :size])

        def run_sample(size: int) -> None:
            logits[:size] = outputs.head.logits(hidden[:size])
            tokens[:size] = outputs.sample(logits[:size], inputs[2, :size], inputs[1, :size])

        self._forward = _GraphsBySize(run_forward, max_rows)
        self._sample = _GraphsBySize(run_sample, limits.max_sequences, self._forward.memory)
        self.memory = self._sample.memory

    def replay(self, slots: Indices, positions: Indices, samples: int) -> tuple[Tensor, Samples]:
        """Each row's hidden state, and the first rows' samples. Valid until the next replay."""
        inputs = self._padding.copy()
        inputs[:2, : len(slots)] = slots, positions
        inputs[2, :samples] = slots[:samples]
        self._inputs.copy_(upload(inputs, self._inputs.device))
        self._forward.replay(len(slots))
        if samples:
            self._sample.replay(samples)
        return self._hidden, Samples(self._tokens[:samples], self._logits[:samples])


class PrefillGraphs:
    """The forward pass of a small step that has prefill chunks, and perhaps decodes."""

    def __init__(
        self, forward: PaddedForward, limits: Limits, row: Tensor, group_size: int, memory: Any
    ) -> None:
        launch_bound = max(_LAUNCH_BOUND_WORK // len(row) ** 2, 1)
        self._max_rows = max_rows = min(launch_bound, _MAX_PREFILL_ROWS, limits.max_step_tokens)
        self._group_size = group_size
        # Slots, positions, decode positions, and then two lines of query blocks.
        self._padding = np.zeros((5, max_rows + max_rows % 2), np.int64)
        self._padding[0], self._padding[2] = limits.spare_slot, -1
        self._inputs = inputs = upload(self._padding.copy(), row.device)
        self._last_visible = last_visible = inputs.new_zeros(max_rows)
        # Embeddings on the way in, and hidden states on the way out.
        self._rows = rows = row.new_zeros(max_rows, len(row))

        def run_forward(size: int) -> None:
            decodes = min(size, limits.max_sequences + limits.max_beams)
            query_blocks = min(size // tokens_per_block(group_size) + _MAX_CHUNKS, size)
            padded = PaddedRows(inputs[2, :decodes], inputs[3:].view(-1, 2)[:query_blocks])
            rows[:size] = forward(
                rows[:size], inputs[0, :size], inputs[1, :size], last_visible, padded
            )

        self._forward = _GraphsBySize(run_forward, max_rows, memory)

    def holds(self, plan: StepPlan) -> bool:
        return len(plan.slots) <= self._max_rows and len(plan.chunk_lengths) <= _MAX_CHUNKS

    def replay(self, plan: StepPlan, embeddings: Tensor, last_visible: Tensor) -> Tensor:
        """Each row's hidden state. Valid until the next replay."""
        rows, decodes, inputs = len(plan.slots), plan.num_decodes, self._padding.copy()
        query_blocks = split_chunks(decodes, plan.chunk_lengths, self._group_size)
        inputs[:2, :rows] = plan.slots, plan.positions
        inputs[2, :decodes] = plan.positions[:decodes]
        inputs[3:].reshape(-1, 2)[: len(query_blocks)] = query_blocks
        self._inputs.copy_(upload(inputs, self._inputs.device))
        self._rows[:rows], self._last_visible[:rows] = embeddings, last_visible
        self._forward.replay(rows)
        return self._rows
