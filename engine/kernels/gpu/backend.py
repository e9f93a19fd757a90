"""The GPU's implementation of `Kernels`."""

from torch import Tensor
from torch.nn import functional

from engine.kernels.gpu import layers
from engine.kernels.gpu.attention import PagedAttention
from engine.kernels.gpu.sampling import sample
from engine.kernels.interface import Linear


class TritonKernels:
    add_rms_norm = staticmethod(layers.add_rms_norm)
    silu_multiply = staticmethod(layers.silu_multiply)
    rotate_and_store = staticmethod(layers.rotate_and_store)
    attention = PagedAttention
    sample = staticmethod(sample)

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool) -> Linear:
        return lambda x: functional.linear(x, weight, bias)
