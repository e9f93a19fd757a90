"""The GPU's implementation of `Kernels`."""

import torch

from engine.kernels.gpu import copying, layers, rotation, sampling, scores, tuning
from engine.kernels.gpu.attention import PagedAttention, TileChoice
from engine.kernels.interface import BatchLayout
from engine.kernels.twins.backend import Attend, TorchKernels
from engine.kernels.twins.workload import Workload


class TritonKernels(TorchKernels):
    """Matrix products, log-softmax and top-k stay torch's own."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.tiles = TileChoice()
        self.add_rms_norm = layers.add_rms_norm
        self.silu_multiply = layers.silu_multiply
        self.rotate_and_store = rotation.rotate_and_store
        self.paged_attention = self._tiled_attention
        self.copy_blocks = copying.copy_blocks
        self.adjust_scores = scores.adjust_scores
        self.sample = sampling.sample

    def tune(self, workload: Workload) -> None:
        # On a CPU, Triton's interpreter runs the kernels, and its times say nothing.
        if self.device.type != "cpu":
            self.tiles = tuning.choose_tiles(workload)

    def _tiled_attention(self, layout: BatchLayout, group_size: int, num_kv_heads: int) -> Attend:
        return PagedAttention(layout, group_size, num_kv_heads, self.tiles)
