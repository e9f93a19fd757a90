"""CUDA graphs of a step without prefill, by padded batch size.

The forward pass and the sampling are graphs of their own, because beams take only the first.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import upload
from engine.scheduling.plan import Indices
from engine.scheduling.slots import Limits

Forward = Callable[[Tensor, Tensor], Tensor]
Sample = Callable[[Tensor, Tensor, Tensor], Tensor]


def batch_sizes(largest: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 16), *range(512, largest, 64)]
    return [size for size in sizes if size < largest] + [largest]


def capture(work: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    work()  # Triton compiles and cuBLAS allocates on first use, which a capture does not allow.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        work()
    return graph


class _GraphsBySize:
    def __init__(self, work: Callable[[int], None], max_rows: int, pool: Any = None) -> None:
        self._sizes = batch_sizes(max_rows)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # Largest first, so that the smaller graphs fit in the memory that it has reserved.
        for size in reversed(self._sizes):
            self._graphs[size] = capture(partial(work, size), pool)
            pool = self._graphs[size].pool()
        self.pool = pool

    def replay(self, rows: int) -> None:
        self._graphs[self._sizes[bisect_left(self._sizes, rows)]].replay()


class DecodeGraphs:
    def __init__(self, forward: Forward, sample: Sample, limits: Limits, row: Tensor) -> None:
        """`row` is like one row of what `forward` returns."""
        max_rows = limits.max_sequences + limits.max_beams
        # Slots, positions and sampled slots. Each starts on 16 bytes, as Triton compiles anew
        # for others.
        self._padding = np.zeros((3, max_rows + max_rows % 2), np.int64)
        self._padding[::2] = limits.spare_slot
        self._inputs = inputs = upload(self._padding.copy(), row.device)
        self._hidden = hidden = row.new_zeros(max_rows, len(row))
        self._tokens = tokens = inputs.new_zeros(limits.max_sequences)

        def run_forward(size: int) -> None:
            hidden[:size] = forward(inputs[0, :size], inputs[1, :size])

        def run_sample(size: int) -> None:
            tokens[:size] = sample(hidden[:size], inputs[2, :size], inputs[1, :size])

        self._forward = _GraphsBySize(run_forward, max_rows)
        self._sample = _GraphsBySize(run_sample, limits.max_sequences, self._forward.pool)

    def replay(self, slots: Indices, positions: Indices, samples: int) -> tuple[Tensor, Tensor]:
        """Each row's hidden state, and the first rows' tokens. Valid until the next replay."""
        inputs = self._padding.copy()
        inputs[:2, : len(slots)] = slots, positions
        inputs[2, :samples] = slots[:samples]
        self._inputs.copy_(upload(inputs, self._inputs.device))
        self._forward.replay(len(slots))
        if samples:
            self._sample.replay(samples)
        return self._hidden, self._tokens[:samples]
