"""Products by quantized weights and by experts, against float64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DeepseekV3Config
from transformers.integrations.mxfp4 import FP4_VALUES
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.products.integers import rounding_for
from engine.kernels.experts import RouterSpec
from engine.kernels.interface import Activation
from engine.kernels.quantized import (
    FP8,
    NVFP4,
    Encoding,
    QuantizedWeight,
    pair_nibbles,
    quantize,
    split_nibbles,
    stack,
)
from engine.messages import NO_TOKEN

KINDS = ["int8", "fp8", "int4", "fp4"]
# Each back end compiles anew for each kind, so these stand for the others.
SOME_BACKENDS = pytest.mark.parametrize(
    "backend",
    [
        *("host-float32", "intel-float32", "sse2-float16", "wide-bfloat16", "reference-float32"),
        *(pytest.param(f"triton-{one}", marks=pytest.mark.gpu) for one in ("bfloat16", "float16")),
    ],
    indirect=True,
)


def random_weight(kind, outputs, inputs, group_size, ordered=False):
    """With every code, and the floats that it stands for."""
    if kind == "nvfp4":
        return _random_nvfp4(outputs, inputs, group_size)
    groups, zeros = torch.arange(inputs) // group_size, None
    by_group = outputs, int(groups[-1]) + 1
    if kind == "fp8":
        codes = torch.randint(256, (outputs, inputs), dtype=torch.uint8)
        codes = torch.where(codes & 127 == 127, 0, codes).view(FP8)
        values = codes.double()
    elif kind == "fp4":
        nibbles = torch.randint(16, (outputs, inputs))
        codes, values = pair_nibbles(nibbles.byte()), torch.tensor(FP4_VALUES)[nibbles].double()
    else:
        span = (-128, 128) if kind == "int8" else (0, 16)
        numbers, zeros = torch.randint(*span, (outputs, inputs)), torch.randint(*span, by_group)
        codes = numbers.char() if kind == "int8" else pair_nibbles(numbers.byte())
        values, zeros = (numbers - zeros[:, groups]).double(), zeros.char()
    scales = ((0.5 + torch.rand(by_group)) / values.abs().max() / 8).float()
    order, floats = torch.randperm(inputs) if ordered else None, values * scales[:, groups]
    if ordered:
        floats, order = floats[:, order.argsort()], order.int()
    fields = {"codes": codes, "scales": scales, "zeros": zeros, "order": order}
    return QuantizedWeight(kind=kind, group_size=group_size, **fields), floats


def _random_nvfp4(outputs, inputs, group_size):
    """Its scales take every value of FP8."""
    weight, _ = random_weight("fp4", outputs, inputs, group_size)
    scales = torch.randint(127, weight.scales.shape, dtype=torch.uint8).view(FP8)
    by_output = (0.5 + torch.rand(outputs, 1)) / 448 / 24
    values = torch.tensor(FP4_VALUES)[split_nibbles(weight.codes).long()].double()
    floats = values * scales.double()[:, torch.arange(inputs) // group_size] * by_output
    return replace(weight, scales=scales, output_scales=by_output), floats


@SOME_BACKENDS
@settings(max_examples=8)
@given(
    rows=st.integers(1, 13) | st.integers(90, 110),
    outputs=st.integers(1, 90),
    inputs=st.sampled_from([16, 72, 336]),
    group_size=st.sampled_from([8, 16]),
)
def test_nvfp4_has_scales_for_groups_and_for_outputs(backend, rows, outputs, inputs, group_size):
    weight, floats = random_weight("nvfp4", outputs, inputs, group_size)
    x = backend.random(rows, inputs)
    found = backend.kernels.pack(weight, None).multiply(x)
    backend.assert_close(found, x.double().cpu() @ floats.T)


@SOME_BACKENDS
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(
    rows=st.integers(1, 13) | st.integers(90, 110),
    outputs=st.integers(1, 90),
    inputs=st.sampled_from([32, 72, 328]),
    group_size=st.sampled_from([32, 48, 128, 400]),
    ordered=st.booleans(),
)
def test_random_codes_are_multiplied_as_their_floats(
    backend, kind, rows, outputs, inputs, group_size, ordered
):
    weight, floats = random_weight(kind, outputs, inputs, min(group_size, inputs), ordered)
    x = backend.random(rows, inputs)
    backend.assert_close(
        backend.kernels.pack(weight, None).multiply(x), x.double().cpu() @ floats.T
    )


@pytest.mark.parametrize(
    "cpu_backend",
    ["host-float32", "host-bfloat16", "intel-float32", "wide-bfloat16"],
    indirect=True,
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_rows_product_by_codes_has_the_same_bits_in_any_batch(cpu_backend, kind):
    matrix = cpu_backend.kernels.pack(random_weight(kind, 70, 608, 128)[0], None)
    x = cpu_backend.random(110, 608)
    together = matrix.multiply(x)
    for rows in range(1, 14):
        assert torch.equal(matrix.multiply(x[-rows:]), together[-rows:])


ROUNDING = pytest.mark.parametrize("cpu_backend", ["avx2-bfloat16", "wide-bfloat16"], indirect=True)


@ROUNDING
@pytest.mark.parametrize("kind", ["int4", "int8"])
@settings(max_examples=12)
@given(
    rows=st.integers(1, 9) | st.integers(90, 110),
    outputs=st.integers(1, 140),
    inputs=st.sampled_from([32, 96, 192, 416, 1152]),
    group_size=st.sampled_from([32, 64, 128, 416, 1152]),
    has_zeros=st.booleans(),
)
def test_in_bfloat16_integer_codes_multiply_rounded_inputs(
    cpu_backend, kind, rows, outputs, inputs, group_size, has_zeros
):
    weight, _ = random_weight(kind, outputs, inputs, min(group_size, inputs))
    weight, x = (
        weight if has_zeros else replace(weight, zeros=None),
        cpu_backend.random(rows, inputs),
    )
    # The largest sums that a chunk can have, and a chunk with no scale.
    x[-1, -128:] = 0
    weight.codes[0], x[0, :128] = 255 if kind == "int4" else 127, -3
    bits, chunk, _ = rounding_for(weight, target := cpu_backend.kernels.launcher.target)
    assert bits == (8 if kind == "int4" or target.bytes_dot else 16)
    chunks, largest = x.unflatten(1, (-1, chunk)), torch.tensor(2.0 ** (bits - 1) - 1)
    peaks = chunks.abs().amax(2, keepdim=True).clamp(min=1e-30)
    rounded = ((chunks * (largest / peaks)).round() * peaks / largest).flatten(1)
    found = cpu_backend.kernels.pack(weight, None).multiply(x)
    expected = rounded.double() @ weight.dequantized().double().T
    torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=2e-5)


@ROUNDING
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [0, 37])
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_an_input_that_is_not_finite_is_not_rounded_away(cpu_backend, kind, fault, place):
    x = cpu_backend.random(3, 64)
    x[1, place] = fault
    found = cpu_backend.kernels.pack(random_weight(kind, 70, 64, 32)[0], None).multiply(x)
    assert found.isfinite().sum(1).tolist() == [70, 0, 70]


FUSING = pytest.mark.parametrize("cpu_backend", ["host-float32", "wide-bfloat16"], indirect=True)
SOME_ROWS = st.integers(1, 13) | st.integers(90, 110)


@FUSING
@settings(max_examples=10)
@given(rows=SOME_ROWS, half=st.sampled_from([64, 192]), inputs=st.sampled_from([34, 1100]))
def test_a_fused_activation_has_the_bits_of_a_separate_one(cpu_backend, rows, half, inputs):
    kernels, rule = cpu_backend.kernels, Activation(slope=1.7, offset=1, limit=7)
    matrix = kernels.pack(torch.randn(2 * half, inputs).bfloat16(), torch.randn(2 * half))
    x = cpu_backend.random(rows, inputs)
    separate = kernels.gated_activation(matrix.multiply(x), rule)
    assert torch.equal(matrix.multiply_gated(x, rule), separate)


@FUSING
@settings(max_examples=20)
@given(rows=SOME_ROWS, outputs=st.integers(1, 1300), is_negative=st.booleans())
def test_a_fused_argmax_is_the_first_largest_result(cpu_backend, rows, outputs, is_negative):
    """Small whole numbers give many ties. Negative results lie below those of the padding."""
    weight, x = torch.randint(1, 4, (outputs, 6)).float(), torch.randint(-2, 3, (rows, 6)).float()
    x = -1 - x.abs() if is_negative else x
    assert (
        cpu_backend.kernels.pack(weight, None).argmax(x).tolist()
        == (x @ weight.T).argmax(1).tolist()
    )


@FUSING
@pytest.mark.parametrize("column", [0, 300, 699])
def test_a_fused_argmax_gives_no_token_for_a_nan_or_a_positive_infinity(cpu_backend, column):
    weight = torch.ones(700, 2)
    weight[5], weight[column, 0] = -2, torch.inf
    found = cpu_backend.kernels.pack(weight, None).argmax(
        torch.tensor([[1.0, 1], [0, 1], [-1, -1]])
    )
    assert found.tolist() == [NO_TOKEN, NO_TOKEN, 5]


@pytest.mark.parametrize("kind", KINDS)
def test_a_thread_that_flushes_subnormals_gets_the_same_products(kind):
    matrix, x = (
        CpuKernels(torch.float32).pack(random_weight(kind, 70, 64, 32)[0], None),
        torch.randn(1, 64),
    )
    expected = matrix.multiply(x)
    flushes = torch.set_flush_denormal(True)
    try:
        assert torch.equal(matrix.multiply(x), expected)
        assert (torch.tensor(1e-30) * 1e-10 == 0) == flushes
    finally:
        torch.set_flush_denormal(False)


@SOME_BACKENDS
@pytest.mark.parametrize("kind", [None, "int4"])
@settings(max_examples=5)
@given(
    rows=st.sampled_from([1, 7, 120]),
    sizes=st.sampled_from([(9, 3), (2, 2)]),
    sigmoid=st.booleans(),
)
def test_random_rows_go_through_their_experts(backend, kind, rows, sizes, sigmoid):
    experts, top_k = sizes
    spec = RouterSpec(
        num_experts=experts, top_k=top_k, sigmoid=sigmoid, renormalize=sigmoid, scale=2
    )
    made = [random_weight("int4", 70, 64, 32, ordered=True) for _ in range(experts)]
    floats = torch.stack([one for _, one in made]).to(backend.dtype)
    weight = stack([one for one, _ in made]) if kind else floats
    x, shared, gate = (backend.random(rows, width) for width in (64, 70, 1))
    logits = torch.rand(rows, experts).argsort().to(x.device, x.dtype) / 4

    kernels = backend.kernels
    routing = kernels.route(logits, None, spec)
    pairs = kernels.pack_experts(weight, None).multiply(
        kernels.spread_to_experts(x, routing), routing
    )
    scores = logits.double().sigmoid() if sigmoid else logits.double().softmax(1)
    weights, chosen = (one.cpu() for one in scores.topk(top_k))
    weights = 2 * weights / (weights.sum(1, keepdim=True) if sigmoid else 1)
    expected = torch.einsum("rk,rkoi,ri->ro", weights, floats.double()[chosen], x.double().cpu())
    expected += (shared.double() * gate.double().sigmoid()).cpu()
    backend.assert_close(kernels.mix_experts(pairs, routing, shared, gate), expected)


@SOME_BACKENDS
@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(256, 8, 4), (15, 5, 2), (6, 1, 1)])
def test_the_grouped_router_equals_deepseeks(backend, experts, groups, top_groups):
    rule = {"n_group": groups, "topk_group": top_groups, "num_experts_per_tok": 4}
    router = DeepseekV3TopkRouter(
        DeepseekV3Config(hidden_size=experts, n_routed_experts=experts, **rule)
    )
    router.weight.data = torch.eye(experts)
    bias = router.e_score_correction_bias.normal_(-0.5, 0.2)
    logits, scales = backend.random(7, experts), torch.rand(experts)
    _, weights, choices = router(logits.cpu())
    grouping = {"num_groups": groups, "top_groups": top_groups}
    spec = RouterSpec(num_experts=experts, top_k=4, sigmoid=True, scale=2.5, **grouping)
    routing = backend.kernels.route(
        logits, bias.to(backend.device), spec, scales.to(backend.device)
    )
    ours = routing.experts.flatten()[routing.places].long().cpu()
    torch.testing.assert_close(
        torch.zeros(7, experts).scatter(1, ours, routing.weights.cpu()),
        torch.zeros(7, experts).scatter(1, choices, weights) * scales,
    )


@SOME_BACKENDS
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("groups", [1, 3])
def test_a_row_of_nan_is_routed_to_experts_that_exist(backend, groups):
    spec = RouterSpec(num_experts=9, top_k=3, renormalize=False, scale=2, num_groups=groups)
    experts = backend.kernels.route(backend.random(4, 9) * torch.nan, None, spec).experts
    assert 0 <= experts.min() <= experts.max() < 9


@pytest.mark.parametrize(
    ("kind", "error"),
    [("int8", 0.01), ("fp8", 0.04), ("int4", 0.12), ("fp4", 0.14), ("nvfp4", 0.1)],
)
def test_quantizing_rounds_to_the_nearest_code(kind, error):
    weight = torch.randn(3, 50, 72, generator=torch.Generator().manual_seed(0))
    weight[0, 0] = 0
    rounded = quantize(weight, NVFP4 if kind == "nvfp4" else Encoding(kind, 32)).dequantized()
    assert (rounded - weight).norm() < error * weight.norm()
    assert not rounded[0, 0].any()
