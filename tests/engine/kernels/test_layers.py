import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface import HeadNorms


def rms_norm(x, weight):
    return functional.rms_norm(x.double(), weight.shape, weight.double(), 1e-5)


@pytest.mark.parametrize("width", [64, 576, 5120])
@pytest.mark.parametrize("adding", [False, True])
def test_add_rms_norm(backend, width, adding):
    residual, update, weight = (
        backend.random(3, width),
        backend.random(3, width),
        backend.random(width),
    )
    total = residual + update if adding else residual.clone()
    output = backend.kernels.add_rms_norm(residual, update if adding else None, weight, 1e-5)
    backend.assert_close(residual, total)
    backend.assert_close(output, rms_norm(total, weight))


@pytest.mark.parametrize("width", [136, 1024, 2500])
def test_silu_multiply(backend, width):
    gate_up = backend.random(3, 2 * width)
    gate, up = gate_up.double().chunk(2, dim=1)
    backend.assert_close(backend.kernels.silu_multiply(gate_up), functional.silu(gate) * up)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (4, 4, 24), (8, 1, 128)])
@pytest.mark.parametrize("normed", [False, True])
def test_rotate_and_store(backend, heads, kv_heads, dim, normed):
    packed, cache = (
        backend.random(5, heads + 2 * kv_heads, dim),
        backend.random(2, kv_heads, 40, dim),
    )
    angles = 6 * torch.rand(5, dim // 2, device=backend.device)
    locations = torch.tensor([39, 0, 17, 16, 3], device=backend.device)
    norms = HeadNorms(backend.random(dim), backend.random(dim), 1e-5) if normed else None

    q, k, v = packed.double().split([heads, kv_heads, kv_heads], dim=1)
    if normed:
        q, k = rms_norm(q, norms.query), rms_norm(k, norms.key)
    q, k = apply_rotary_pos_emb(q, k, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2))
    expected_cache = cache.double()
    expected_cache[:, :, locations] = torch.stack([k, v]).transpose(1, 2)

    queries = backend.kernels.rotate_and_store(
        packed, angles.cos(), angles.sin(), norms, cache, locations
    )
    backend.assert_close(queries, q)
    backend.assert_close(cache, expected_cache)


@pytest.mark.parametrize("rows", [1, 5, 200])
@pytest.mark.parametrize(
    ("stored", "scale"),
    [(torch.bfloat16, 0.02), (torch.bfloat16, 1e-7), (torch.bfloat16, 1e6), (torch.float32, 0.02)],
    ids=["a checkpoint's", "too small for float16", "too large", "too precise"],
)
def test_the_cpus_products_have_float32s_precision_however_weights_are_kept(rows, stored, scale):
    torch.manual_seed(0)
    weight, bias, x = (
        (torch.randn(70, 96) * scale).to(stored).float(),
        torch.randn(70) * scale,
        torch.randn(rows, 96),
    )
    expected = x.double() @ weight.double().T + bias
    product = CpuKernels().linear(weight.clone(), bias, shared=False)(x)
    assert (product - expected).norm() < 1e-6 * expected.norm()
