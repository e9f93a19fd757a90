"""The CPU's counterpart of a CUDA graph: a forward pass that is recorded once and then replayed.

A replay is one native call. It spends no time in Python, and does not compete for Python's lock
with the threads that deliver tokens. Unlike a CUDA graph, one record serves any number of rows.
"""

import torch
from torch import Tensor

from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface import BatchLayout
from engine.kv_cache import KVCache
from engine.layers.context import ForwardContext
from engine.models.interface import Model


class CpuGraph:
    def __init__(
        self, model: Model, kernels: CpuKernels, kv_cache: KVCache, largest: BatchLayout
    ) -> None:
        """`largest` has as many rows as any step that is to be replayed."""
        self._launcher, shape = kernels.launcher, model.shape
        self._embeddings = torch.empty(len(largest.slots), shape.hidden_size)
        self._positions = largest.positions
        self._attention = kernels.attention(largest, shape.group_size, shape.num_kv_heads)
        context = ForwardContext(
            positions=self._positions, attention=self._attention, kv_cache=kv_cache
        )
        with self._launcher.recording() as self.program:
            self._hidden = model.forward(self._embeddings, context)

    def holds(self, layout: BatchLayout) -> bool:
        return len(layout.slots) <= len(self._embeddings)

    def replay(self, embeddings: Tensor, layout: BatchLayout) -> Tensor:
        """Each row's hidden state. Valid until the next replay."""
        rows = len(embeddings)
        self._embeddings[:rows], self._positions[:rows] = embeddings, layout.positions
        self._attention.rewrite(layout)
        self._launcher.run(self.program, rows)
        return self._hidden[:rows]
