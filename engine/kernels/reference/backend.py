"""The implementation of `Kernels` in plain PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.experts import Routing
from engine.kernels.interface import AttentionSpec, BatchLayout, Matrix
from engine.kernels.quantized import Weight
from engine.kernels.reference import attention, layers, recurrence, sampling
from engine.kernels.reference.products import (
    DenseTable,
    HeadMatrices,
    PlainProduct,
    Product,
    SideBySide,
)
from engine.kernels.sampling import with_offsets
from engine.kv_cache import KVCacheSpec, LayerCache

Attend = Callable[[Tensor, LayerCache, AttentionSpec, Tensor | None], Tensor]


class StepAttention(NamedTuple):
    """An `Attention` made of three kernels, any of which may be Triton's."""

    rotate_and_store: Callable[..., Tensor]
    store_latents: Callable[..., None]
    attend: Callable[..., Tensor]


class TorchKernels:
    """Activations have the model's dtype, as do the weights that are not quantized."""

    transposed_keys = False
    adapter_group_rows = 16

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None
    ) -> None:
        self.device = device
        self.dtype = self.adapter_dtype = dtype
        self.cache_dtype = cache_dtype or dtype
        # Makes what multiplies by a weight and a bias that are on the device.
        self.product: Callable[[Weight, Tensor | None, bool], Product] = lambda weight, bias, _: (
            PlainProduct(weight, bias)
        )
        # The kernels, each of which `adopt` can replace.
        self.add_rms_norm = layers.add_rms_norm
        self.gated_activation = layers.gated_activation
        self.sigmoid_multiply = layers.sigmoid_multiply
        self.gated_rms_norm = layers.gated_rms_norm
        self.route = layers.route
        self.mix_experts = layers.mix_experts
        self.add_adapters = layers.add_adapters
        self.convolve = recurrence.convolve
        self.delta_rule = self.selective_scan = recurrence.scan
        self.rotate_and_store = attention.rotate_and_store
        self.store_latents = attention.store_latents
        self.paged_attention: Callable[[BatchLayout, KVCacheSpec], Attend] = (
            attention.PagedAttention
        )
        self.copy_blocks = attention.copy_blocks
        self.adjust_scores = sampling.adjust_scores
        self.sample = sampling.sample
        self.draw = sampling.draw

    def adopt(self, kernel: str, source: "TorchKernels") -> None:
        """From now on, use the other back end's kernel of this name."""
        setattr(self, kernel, getattr(source, kernel))

    def pack(self, weight: Weight, bias: Tensor | None, is_gated: bool = False) -> Product:
        placed = self._floats(weight) if isinstance(weight, Tensor) else weight.to(self.device)
        return self.product(placed, None if bias is None else self._floats(bias), is_gated)

    pack_experts = pack

    def pack_table(self, weight: Tensor) -> DenseTable:
        return DenseTable(self._floats(weight))

    def pack_heads(self, weight: Tensor) -> HeadMatrices:
        return HeadMatrices(self._floats(weight))

    def side_by_side(self, matrices: Sequence[Matrix]) -> Matrix:
        return SideBySide(matrices)

    def spread_to_experts(self, x: Tensor, routing: Routing) -> Tensor:
        return x.index_select(0, routing.sources.flatten()).unflatten(0, routing.sources.shape)

    def change_rows(self, x: Tensor, change: Callable[[Tensor], None]) -> None:
        change(x)

    def attention(self, layout: BatchLayout, spec: KVCacheSpec) -> StepAttention:
        return StepAttention(
            partial(self.rotate_and_store, layout=layout, num_heads=spec.num_heads),
            partial(self.store_latents, layout=layout),
            self.paged_attention(layout, spec),
        )

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1, dtype=torch.float32)

    def top_k(self, scores: Tensor, k: int, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return with_offsets(scores, offsets).topk(k)

    def _floats(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
