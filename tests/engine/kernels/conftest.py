from typing import NamedTuple

import pytest
import torch

from engine.kernels.cpu.backend import CpuKernels

HAS_GPU = torch.cuda.is_available()


class Backend(NamedTuple):
    kernels: object
    device: torch.device
    dtype: torch.dtype
    tolerance: float

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def assert_close(self, actual, expected):
        assert actual.dtype == self.dtype
        torch.testing.assert_close(
            actual.double().cpu(), expected.double().cpu(), atol=self.tolerance, rtol=self.tolerance
        )


# Triton's interpreter gets bf16 wrong, so that runs only on a GPU.
_needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(
    params=[
        "cpu-float32",
        "cpu-bfloat16",
        "cpu-float16",
        pytest.param("triton-float32", marks=pytest.mark.gpu),
        pytest.param("triton-float16", marks=pytest.mark.gpu),
        pytest.param("triton-bfloat16", marks=[pytest.mark.gpu, _needs_gpu]),
    ]
)
def backend(request):
    torch.manual_seed(0)
    kind, dtype = request.param.split("-")
    tolerance = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2.5e-2}[dtype]
    if kind == "cpu":
        return Backend(CpuKernels(), torch.device("cpu"), getattr(torch, dtype), tolerance)
    kernels = pytest.importorskip("engine.kernels.gpu.backend").TritonKernels()
    device = torch.device("cuda" if HAS_GPU else "cpu")
    return Backend(kernels, device, getattr(torch, dtype), tolerance)
