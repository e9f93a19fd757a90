"""The implementation of `Kernels` in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import AttentionSpec, BatchLayout, HeadNorms
from engine.kernels.twins import attention, layers, sampling
from engine.kv_cache import LayerCache

Attend = Callable[[Tensor, LayerCache, AttentionSpec], Tensor]


class DenseMatrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight.index_select(0, indices)


class StepAttention:
    def __init__(self, rotate_and_store: Callable[..., Tensor], attend: Attend) -> None:
        self._rotate_and_store = rotate_and_store
        self._attend = attend

    def rotate_and_store(
        self, heads: Tensor, rope_table: Tensor | None, norms: HeadNorms | None, cache: LayerCache
    ) -> Tensor:
        return self._rotate_and_store(heads, rope_table, norms, cache)

    def attend(self, queries: Tensor, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        return self._attend(queries, cache, spec)


class TorchKernels:
    """Weights, activations and the cache all have the model's dtype."""

    transposed_keys = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.cache_dtype = self._dtype = dtype
        # The kernels, each of which `adopt` can replace.
        self.add_rms_norm = layers.add_rms_norm
        self.silu_multiply = layers.silu_multiply
        self.rotate_and_store = attention.rotate_and_store
        self.paged_attention: Callable[[BatchLayout, int, int], Attend] = attention.PagedAttention
        self.copy_blocks = attention.copy_blocks
        self.adjust_scores = sampling.adjust_scores
        self.sample = sampling.sample

    def adopt(self, kernel: str, source: "TorchKernels") -> None:
        """From now on, use the other back end's kernel of this name."""
        setattr(self, kernel, getattr(source, kernel))

    def pack(self, weight: Tensor, bias: Tensor | None) -> DenseMatrix:
        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self._dtype, copy=True)

        return DenseMatrix(place(weight), None if bias is None else place(bias))

    def attention(self, layout: BatchLayout, group_size: int, num_kv_heads: int) -> StepAttention:
        return StepAttention(
            partial(self.rotate_and_store, layout=layout),
            self.paged_attention(layout, group_size, num_kv_heads),
        )

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1, dtype=torch.float32)

    def top_k(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return scores.topk(k)
