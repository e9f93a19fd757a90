from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import pytest
import torch

from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.compiler.target import host_target, target_for
from engine.kernels.reference.backend import TorchKernels
from engine.kv_cache import BlockFormat, CacheLayout, KVCache, KVCacheSpec

HAS_GPU = torch.cuda.is_available()
HOST = host_target()
_SSE2 = frozenset({"64bit", "cmov", "cx8", "sse", "sse2"})
_AVX2 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c"}
CPU_TARGETS = {
    "host": HOST,
    "avx2": HOST if HOST.lanes == 8 else target_for("haswell", _AVX2),
    # Four lanes, no fused multiply-add and no float16, as on the oldest CPUs.
    "sse2": target_for("x86-64", _SSE2),
    # Products by codes take another path on CPUs that are slow with subnormal floats.
    "intel": target_for("haswell", _AVX2),
    # The shapes and the dot products of AVX-512, in whatever instructions this CPU has.
    "wide": replace(HOST, lanes=16, registers=32, bfloat16_dot=True, bytes_dot=True),
}


class Backend(NamedTuple):
    kernels: object
    dtype: torch.dtype
    tolerance: float

    @property
    def device(self):
        return self.kernels.device

    def random(self, *shape):
        """Values of the model's dtype, as the kernels pass activations to each other."""
        values = torch.randn(shape).to(self.device, self.dtype)
        return values.float() if isinstance(self.kernels, CpuKernels) else values

    def random_cache(self, blocks, kv_heads, block_size, dim):
        """One layer's cache, and a view of it as [2, blocks, kv_heads, tokens, dim]."""
        spec = KVCacheSpec(num_heads=kv_heads, num_kv_heads=kv_heads, head_dim=dim)
        format = BlockFormat(block_size, self.kernels.cache_dtype, self.kernels.transposed_keys)
        cache = KVCache(CacheLayout([spec] * 2, format), blocks, 0, self.device).layers[1]
        for part in cache:
            part.copy_(self.random(*part.shape))
        return cache, (cache.keys.mT if format.transposed_keys else cache.keys, cache.values)

    def assert_close(self, actual, expected):
        on_cpu = isinstance(self.kernels, CpuKernels)
        assert actual.dtype in ((self.dtype, torch.float32) if on_cpu else (self.dtype,))
        torch.testing.assert_close(
            actual.double().cpu(), expected.double().cpu(), atol=self.tolerance, rtol=self.tolerance
        )


@cache
def _backend(name):
    kind, dtype_name = name.split("-")
    dtype = getattr(torch, dtype_name)
    tolerance = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2.5e-2}[dtype_name]
    device = torch.device("cuda" if HAS_GPU else "cpu")
    if kind == "reference":
        return Backend(TorchKernels(device, dtype), dtype, tolerance)
    if kind == "triton":
        kernels = pytest.importorskip("engine.kernels.gpu.backend").TritonKernels
        return Backend(kernels(device, dtype), dtype, tolerance)
    if not CPU_TARGETS[kind].features <= HOST.features:
        pytest.skip(f"this CPU has no {kind}")
    return Backend(CpuKernels(dtype, threads=3, target=CPU_TARGETS[kind]), dtype, tolerance)


_CPU_BACKENDS = [
    "host-float32",
    "host-bfloat16",
    "host-float16",
    # Where AVX2 is the host's best, those three have covered it.
    *(["avx2-float32", "avx2-bfloat16"] if CPU_TARGETS["avx2"] != HOST else []),
    "sse2-float16",
    "wide-float32",
    "wide-bfloat16",
]
_TRITON_BACKENDS = [
    pytest.param(f"triton-{dtype}", marks=pytest.mark.gpu)
    for dtype in ("float32", "float16", "bfloat16")
]
_REFERENCE_BACKENDS = [
    pytest.param(f"reference-{dtype}", marks=pytest.mark.gpu) for dtype in ("float32", "bfloat16")
]


def _in_use(name):
    torch.manual_seed(0)
    card = nullcontext()
    if name.startswith("triton") and not HAS_GPU:
        # One dtype runs as on a card without FP8, so that both kinds of conversion are tested.
        capability = 80 if name == "triton-float16" else 90
        card = pytest.importorskip("tests.interpreter").as_card(capability)
    with card:
        yield _backend(name)


@pytest.fixture(params=_CPU_BACKENDS + _TRITON_BACKENDS + _REFERENCE_BACKENDS)
def backend(request):
    yield from _in_use(request.param)


@pytest.fixture(params=[_TRITON_BACKENDS[0], _TRITON_BACKENDS[2]])
def triton_backend(request):
    yield from _in_use(request.param)


@pytest.fixture(params=_CPU_BACKENDS)
def cpu_backend(request):
    yield from _in_use(request.param)
