"""A sum that is kept in bfloat16 passes for rounding on random inputs, but not on these."""

import torch

from engine.kernels.interface import AttentionSpec
from engine.kernels.quantized import Encoding, quantize
from tests.engine.kernels.test_attention import heads_of, make_layout

TERMS = 256


def ones_between_opposites(backend):
    terms = torch.ones(TERMS)
    terms[0], terms[-1] = 2**16, -(2**16)
    return terms.to(backend.device, backend.dtype)


def test_attention_loses_no_small_values(triton_backend, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.attention.tasks._PROGRAMS_WANTED", 1)
    layout = make_layout(triton_backend.device, [TERMS - 1], [])
    cache, (_, values) = triton_backend.random_cache(layout.block_table.numel(), 1, 16, 16)
    blocks = layout.block_table[0, : TERMS // 16]
    values[blocks] = ones_between_opposites(triton_backend).view(-1, 1, 16, 1)
    queries = 0 * triton_backend.random(1, 1, 16)
    output = triton_backend.kernels.attention(layout, heads_of(1, 1, 16)).attend(
        queries, cache, AttentionSpec(scale=1.0)
    )
    triton_backend.assert_close(output, torch.full((1, 1, 16), (TERMS - 2) / TERMS))


def test_a_product_loses_no_small_inputs(triton_backend):
    weight = quantize(torch.ones(16, TERMS, device=triton_backend.device), Encoding("int8"))
    x = ones_between_opposites(triton_backend)[None]
    output = triton_backend.kernels.pack(weight, None).multiply(x)
    triton_backend.assert_close(output, torch.full((1, 16), TERMS - 2))
