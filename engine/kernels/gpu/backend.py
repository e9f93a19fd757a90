"""The GPU's implementation of `Kernels`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.gpu import layers
from engine.kernels.gpu.attention import PagedAttention
from engine.kernels.gpu.sampling import adjust_scores, sample


class DenseMatrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight.index_select(0, indices)


class TritonKernels:
    """Weights, activations and the cache all have the model's dtype."""

    transposed_keys = False
    add_rms_norm = staticmethod(layers.add_rms_norm)
    silu_multiply = staticmethod(layers.silu_multiply)
    attention = PagedAttention
    adjust_scores = staticmethod(adjust_scores)
    sample = staticmethod(sample)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.cache_dtype = self._dtype = dtype

    def pack(self, weight: Tensor, bias: Tensor | None) -> DenseMatrix:
        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self._dtype, copy=True)

        return DenseMatrix(place(weight), None if bias is None else place(bias))

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1, dtype=torch.float32)

    def top_k(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return scores.topk(k)
