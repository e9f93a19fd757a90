import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface import SQUARED_RELU


def rms_norm(x, weight):
    return functional.rms_norm(x.double(), weight.shape, weight.double(), 1e-5)


def check_norm(backend, rows, width, adding, scale=1.0):
    residual, update = (backend.random(rows, width) * scale for _ in range(2))
    weight = backend.random(width).float()
    total = residual + update if adding else residual.clone()
    output = backend.kernels.add_rms_norm(residual, update if adding else None, weight, 1e-5)
    backend.assert_close(residual, total)
    backend.assert_close(output, rms_norm(total, weight))


def check_silu(backend, rows, width, scale=1.0):
    gate_up = backend.random(rows, 2 * width) * scale
    gate, up = gate_up.double().chunk(2, dim=1)
    backend.assert_close(backend.kernels.gated_activation(gate_up), functional.silu(gate) * up)


@pytest.mark.parametrize("width", [64, 576, 5120])
@pytest.mark.parametrize("adding", [False, True])
def test_add_rms_norm(backend, width, adding):
    check_norm(backend, 3, width, adding)


@pytest.mark.parametrize("width", [136, 1024, 2500])
def test_gated_activation(backend, width):
    check_silu(backend, 3, width)


def test_the_squared_relu_takes_no_gates(backend):
    x = backend.random(3, 2, 1100)
    backend.assert_close(backend.kernels.gated_activation(x, SQUARED_RELU), x.double().relu() ** 2)


def test_each_head_may_have_a_norm_of_its_own_and_no_gates(backend):
    heads, weight = backend.random(3, 2, 520), backend.random(2, 520).float()
    expected = functional.rms_norm(heads.double(), [520], eps=1e-5) * weight
    backend.assert_close(backend.kernels.gated_rms_norm(heads, None, weight, 1e-5), expected)


@settings(max_examples=20)
@given(
    rows=st.integers(1, 200),
    width=st.sampled_from([3, 77]),
    adding=st.booleans(),
    scale=st.sampled_from([0.0, 1e-4, 1.0, 300.0]),
)
def test_random_rows_are_normalised_and_activated(cpu_backend, rows, width, adding, scale):
    check_norm(cpu_backend, rows, width, adding, scale)
    check_silu(cpu_backend, rows, width, scale)


@settings(max_examples=40)
@given(
    rows=st.integers(1, 31) | st.integers(90, 200),
    depth=st.integers(1, 150) | st.integers(510, 600),
    width=st.integers(1, 200),
    with_bias=st.booleans(),
)
def test_random_products_equal_torchs(backend, rows, depth, width, with_bias):
    x, weight = backend.random(rows, depth), (backend.random(width, depth) / 8).to(backend.dtype)
    bias = backend.random(width) if with_bias else None
    matrix = backend.kernels.pack(weight.clone(), bias)
    expected = functional.linear(x.double(), weight.double(), bias.double() if with_bias else None)
    backend.assert_close(matrix.multiply(x), expected)
    indices = torch.randint(width, (rows,), device=backend.device)
    table = backend.kernels.pack_table(weight.clone())
    assert torch.equal(table.rows(indices).double(), weight[indices].double())


def test_a_rows_product_has_the_same_bits_in_any_batch(cpu_backend):
    matrix = cpu_backend.kernels.pack(cpu_backend.random(130, 600).bfloat16(), None)
    x = cpu_backend.random(110, 600)
    together = matrix.multiply(x)
    for rows in range(1, 32):
        assert torch.equal(matrix.multiply(x[-rows:]), together[-rows:])


@pytest.mark.parametrize("rows", [1, 5, 200])
@pytest.mark.parametrize(
    ("stored", "scale"),
    [
        (torch.bfloat16, 0.02),
        (torch.bfloat16, 1e-7),
        (torch.bfloat16, 1e6),
        (torch.float16, 0.02),
        (torch.float32, 0.02),
    ],
    ids=["a checkpoint's", "too small for float16", "too large", "float16", "too precise"],
)
@pytest.mark.parametrize("widened", [False, True])
def test_the_cpus_products_have_float32s_precision_however_weights_are_kept(
    rows, stored, scale, widened
):
    torch.manual_seed(0)
    weight, bias = (torch.randn(70, 96) * scale).to(stored), torch.randn(70) * scale
    x = torch.randn(rows, 96)
    expected = x.double() @ weight.double().T + bias
    matrix = CpuKernels(torch.float32).pack(weight.float() if widened else weight, bias)
    assert (matrix.multiply(x) - expected).norm() < 1e-6 * expected.norm()
