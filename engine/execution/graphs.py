"""CUDA graphs of the whole decode step, sampling included, by padded batch size."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import upload
from engine.scheduling.plan import Indices

DecodeStep = Callable[[Tensor, Tensor], Tensor]


def batch_sizes(largest: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 16), *range(512, largest, 64)]
    return [size for size in sizes if size < largest] + [largest]


def capture(work: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    work()  # Triton compiles and cuBLAS allocates on first use, which a capture does not allow.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        work()
    return graph


class DecodeGraphs:
    def __init__(
        self, decode: DecodeStep, max_rows: int, padding_slot: int, device: torch.device
    ) -> None:
        self._decode = decode
        self._sizes = batch_sizes(max_rows)
        self._device = device
        # Slots, then positions. Rows start on 16 bytes, as Triton compiles anew for others.
        self._padding = np.zeros((2, max_rows + max_rows % 2), np.int64)
        self._padding[0] = padding_slot
        self._inputs = upload(self._padding.copy(), device)
        self._tokens = torch.zeros(max_rows, dtype=torch.int64, device=device)

        # Largest first, so that the smaller graphs fit in the memory that it has reserved.
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        pool = None
        for size in reversed(self._sizes):
            self._graphs[size] = capture(partial(self._run, size), pool)
            pool = self._graphs[size].pool()

    def replay(self, slots: Indices, positions: Indices) -> Tensor:
        """The sampled tokens, valid on the stream until the next replay."""
        rows = len(slots)
        inputs = self._padding.copy()
        inputs[:, :rows] = slots, positions
        self._inputs.copy_(upload(inputs, self._device))
        self._graphs[self._sizes[bisect_left(self._sizes, rows)]].replay()
        return self._tokens[:rows]

    def _run(self, size: int) -> None:
        self._tokens[:size] = self._decode(self._inputs[0, :size], self._inputs[1, :size])
