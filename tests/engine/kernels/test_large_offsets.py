"""The Triton kernels on tensors of more than 2^31 elements, where a 32-bit offset would wrap.

Only a few pages of each are ever touched, so on a CPU they take next to no memory.
"""

import math
import mmap
from dataclasses import replace

import pytest
import torch

from engine.kernels.experts import RouterSpec
from engine.kernels.interface import AttentionSpec
from engine.kernels.reference.backend import TorchKernels
from engine.kernels.reference.layers import sort_pairs
from engine.kernels.sampling import ADJUSTED, MASKED, NUM_SETTINGS, SamplingTables
from engine.kv_cache import LayerCache
from engine.masks import count_mask_words, mask_of
from tests.engine.kernels.test_attention import heads_of, make_layout

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["triton-float16"], indirect=True),
]
_MAP_NORESERVE = 0x4000


def huge(device, dtype, *shape):
    assert math.prod(shape) > 2**31
    if device.type == "cuda":
        return torch.zeros(shape, dtype=dtype, device=device)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def test_keys_and_values_at_the_end_of_a_layer(backend):
    blocks, layout = 2**31 // 1024 + 100, make_layout(backend.device, [20], [(0, 18)])
    layout = replace(layout, block_table=layout.block_table + blocks - 4)
    heads, spec, results = backend.random(19, 10, 16), AttentionSpec(scale=0.25), []
    for kernels in (backend.kernels, TorchKernels(backend.device, backend.dtype)):
        cache = LayerCache(*huge(backend.device, backend.dtype, blocks, 2, 2, 16, 16).unbind(1))
        attention = kernels.attention(layout, heads_of(6, 2, 16))
        output = attention.attend(attention.rotate_and_store(heads, None, None, cache), cache, spec)
        results.append([output, *(part[-4:].clone() for part in cache)])
    for actual, expected in zip(*results, strict=True):
        assert expected.any()
        backend.assert_close(actual, expected)


def test_a_copy_in_a_layer_that_starts_past_32_bits(backend):
    blocks = 2**31 // 1024 + 100
    memory = huge(backend.device, backend.dtype, 2, blocks, 1024)
    memory[:, -1] = expected = backend.random(2, 1024)
    sources, targets = (torch.tensor([block], device=backend.device) for block in (blocks - 1, 7))
    backend.kernels.copy_blocks(memory, sources, targets)
    assert torch.equal(memory[:, 7], expected)


def test_the_last_slot_of_a_large_vocabulary(backend):
    device, vocabulary = backend.device, 8192
    slots = 2**31 // vocabulary + 2
    tables = SamplingTables(
        settings=torch.zeros(slots, NUM_SETTINGS, dtype=torch.float64, device=device),
        bias=huge(device, torch.float32, slots, vocabulary),
        history=huge(device, torch.int32, slots, vocabulary),
        masks=torch.empty(slots, count_mask_words(vocabulary), dtype=torch.int32, device=device),
    )
    tables.settings[-1, [ADJUSTED, MASKED]] = 1
    tables.bias[-1, 5000], tables.bias[-1, 6000] = 50, 100
    tables.masks[-1] = torch.from_numpy(mask_of([1, 5000], vocabulary))
    last = torch.tensor([slots - 1], device=device)
    assert backend.kernels.sample(backend.random(1, vocabulary), tables, last, last).item() == 5000


def test_the_last_of_many_experts(backend):
    from engine.kernels.gpu.products.stored import store
    from engine.kernels.gpu.products.tiled import Tiled

    count = 2**31 // (64 * 8192) + 2
    weights, x = huge(backend.device, backend.dtype, count, 64, 8192), backend.random(1, 1, 8192)
    weights[-1] = backend.random(64, 8192) / 100
    choices = torch.tensor([[count - 1]], dtype=torch.int32, device=backend.device)
    routing = sort_pairs(choices, choices.float(), RouterSpec(num_experts=count, top_k=1))
    found = Tiled(16, 64, 128, 4, 2).multiply(store(weights, None, backend.dtype), x, routing)
    backend.assert_close(found, x.double() @ weights[-1].double().T)
