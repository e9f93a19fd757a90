"""The GPU's implementation of `Kernels`."""

from torch import Tensor
from torch.nn import functional

from engine.kernels.gpu import layers
from engine.kernels.gpu.attention import PagedAttention
from engine.kernels.gpu.sampling import adjust_scores, sample
from engine.kernels.interface import Linear
from engine.kernels.sampling import torch_log_softmax, torch_top_k


class TritonKernels:
    add_rms_norm = staticmethod(layers.add_rms_norm)
    silu_multiply = staticmethod(layers.silu_multiply)
    rotate_and_store = staticmethod(layers.rotate_and_store)
    attention = PagedAttention
    adjust_scores = staticmethod(adjust_scores)
    sample = staticmethod(sample)
    log_softmax = staticmethod(torch_log_softmax)
    top_k = staticmethod(torch_top_k)

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool) -> Linear:
        return lambda x: functional.linear(x, weight, bias)
