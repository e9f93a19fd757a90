"""The CPU's counterpart of a CUDA graph: a forward pass that is recorded once and then replayed.

A replay is one native call. It spends no time in Python, and does not compete for Python's lock
with the threads that deliver tokens. Unlike a CUDA graph, one record serves any number of rows.
"""

from typing import cast

import torch
from torch import Tensor

from engine.kernels.cpu.attention.paged import PagedAttention
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface import BatchLayout
from engine.layers.context import ForwardContext
from engine.models.interface import Model


class CpuGraph:
    def __init__(self, model: Model, kernels: CpuKernels, largest: ForwardContext) -> None:
        """`largest` has as many rows as any step that is to be replayed."""
        self._launcher = kernels.launcher
        self._embeddings = torch.empty(len(largest.positions), model.shape.hidden_size)
        self._positions = largest.positions
        self._attentions = cast(list[PagedAttention], largest.attentions)
        with self._launcher.recording() as self.program:
            self._hidden = model.forward(self._embeddings, largest)

    def holds(self, layout: BatchLayout) -> bool:
        return len(layout.slots) <= len(self._embeddings)

    def replay(self, embeddings: Tensor, layout: BatchLayout) -> Tensor:
        """Each row's hidden state. Valid until the next replay."""
        rows = len(embeddings)
        self._embeddings[:rows] = embeddings
        self._positions[:rows] = layout.positions
        for attention in self._attentions:
            attention.rewrite(layout)
        self._launcher.run(self.program, rows)
        return self._hidden[:rows]
