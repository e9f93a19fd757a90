"""The CPU's implementation of `Kernels`."""

import os
import platform
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.attention import GroupedAttention
from engine.kernels.cpu.sampling import adjust_scores, sample
from engine.kernels.interface import HeadNorms, Linear
from engine.kernels.sampling import torch_log_softmax, torch_top_k

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_HAS_FBGEMM = "fbgemm" in torch.backends.quantized.supported_engines
# oneDNN picks a layout for an expected number of rows. The result serves any other well, too.
_TYPICAL_ROWS = 32
# Two caches keep a kernel for each shape and number of rows, and by default grow past 300 MiB.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")


def _fits_float16(weight: Tensor) -> bool:
    """To within float32's own rounding, as those of most 16-bit checkpoints do."""
    lost = torch.stack([(rows - rows.half()).norm() for rows in weight.split(4096)]).norm()
    return bool(lost <= 2**-24 * weight.norm())


def _widen_and_multiply(halves: torch.ScriptObject, x: Tensor) -> Tensor:
    # Or torch asks the packed weight for an override, which costs a C++ exception on each call.
    with torch.DisableTorchFunctionSubclass():
        return torch.ops.quantized.linear_dynamic_fp16.default(x, halves)


_as_tensor = cache(torch.tensor)


class CpuKernels:
    attention = GroupedAttention
    adjust_scores = staticmethod(adjust_scores)
    sample = staticmethod(sample)
    log_softmax = staticmethod(torch_log_softmax)
    top_k = staticmethod(torch_top_k)

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool) -> Linear:
        if not _HAS_ONEDNN or weight.dtype != torch.float32:
            return lambda x: functional.linear(x, weight, bias)
        if _HAS_FBGEMM and _fits_float16(weight):
            # It computes in float32 all the same, and a decode step reads half the bytes.
            return partial(
                _widen_and_multiply, torch.ops.quantized.linear_prepack_fp16(weight, bias)
            )
        # The operators that torch.compile emits. Plain `linear` repacks the weight on each call.
        onednn = torch.ops.mkldnn
        packed = weight if shared else onednn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        multiply = onednn._linear_pointwise.default
        return lambda x: multiply(x, packed, bias, "none", [], "")

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        if update is not None:
            residual += update
        # Torch's own has no fused kernel for the CPU, and takes twice as long as this.
        norms = torch.linalg.vector_norm(residual, dim=1, keepdim=True, dtype=torch.float32)
        scales = torch.addcmul(_as_tensor(eps), norms, norms, value=1 / residual.shape[1]).rsqrt_()
        return (residual * scales).mul_(weight).to(residual.dtype)

    def silu_multiply(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate).mul_(up)

    def rotate_and_store(
        self,
        heads: Tensor,
        cos: Tensor,
        sin: Tensor,
        norms: HeadNorms | None,
        cache: Tensor,
        locations: Tensor,
    ) -> Tensor:
        kv_heads = cache.shape[1]
        queries, keys_values = heads.tensor_split([-2 * kv_heads], dim=1)
        if norms is not None:
            for part, weight in ((queries, norms.query), (keys_values[:, :kv_heads], norms.key)):
                part.copy_(functional.rms_norm(part, weight.shape, weight, norms.eps))
        first, second = heads[:, :-kv_heads].chunk(2, dim=2)
        cos, sin = cos[:, None], sin[:, None]
        carried = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-1)
        second.mul_(cos).add_(carried)
        cache.flatten(0, 1)[:, locations] = keys_values.transpose(0, 1)
        return queries
