"""The GPU's implementation of `Kernels`."""

import torch

from engine.kernels.gpu import adapters, layers, recurrence, routing, sampling
from engine.kernels.gpu.attention import copying, rotation, tuning
from engine.kernels.gpu.attention.flash import PagedAttention
from engine.kernels.gpu.attention.tiles import TileChoice
from engine.kernels.gpu.products.tuning import ProductChooser
from engine.kernels.interface import BatchLayout
from engine.kernels.reference.backend import Attend, TorchKernels
from engine.kernels.reference.workload import KernelWorkload
from engine.kv_cache import KVCacheSpec


class TritonKernels(TorchKernels):
    """Log-softmax and top-k stay torch's own."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, cache_dtype)
        self.product = ProductChooser(self)
        self.tiles = TileChoice()
        self.add_rms_norm = layers.add_rms_norm
        self.gated_activation = layers.gated_activation
        self.sigmoid_multiply = layers.sigmoid_multiply
        self.gated_rms_norm = layers.gated_rms_norm
        self.route = routing.route
        self.mix_experts = routing.mix_experts
        self.add_adapters = adapters.add_adapters
        self.convolve = recurrence.convolve
        self.delta_rule = self.selective_scan = recurrence.scan
        self.rotate_and_store = rotation.rotate_and_store
        self.store_latents = rotation.store_latents
        self.paged_attention = self._tiled_attention
        self.copy_blocks = copying.copy_blocks
        self.adjust_scores = sampling.adjust_scores
        self.sample = sampling.sample
        self.draw = sampling.draw

    def tune(self, workload: KernelWorkload) -> None:
        # On a CPU, Triton's interpreter runs the kernels, and its times say nothing.
        if self.device.type != "cpu":
            self.tiles = tuning.choose_tiles(workload)

    def _tiled_attention(self, layout: BatchLayout, spec: KVCacheSpec) -> Attend:
        return PagedAttention(layout, spec, self.tiles)
