import pytest
import torch

from engine.kv_cache import KVCache, KVCacheSpec


@pytest.mark.parametrize("transposed", [False, True])
def test_a_copy_moves_keys_and_values_in_every_layer_and_nothing_else(backend, transposed):
    device = backend.device
    spec = KVCacheSpec(
        num_layers=3,
        num_kv_heads=2,
        head_dim=6,
        block_size=8,
        dtype=backend.dtype,
        transposed_keys=transposed,
    )
    cache = KVCache(spec, 100, device)
    parts = [part for layer in cache.layers for part in layer]
    assert sum(part.numel() * part.itemsize for part in parts) == 100 * spec.block_bytes
    assert parts[0].shape[2:] == ((6, 8) if transposed else (8, 6))
    before = [part.normal_().clone() for part in parts]
    sources, targets = torch.arange(35, device=device) % 9, torch.arange(20, 55, device=device)
    backend.kernels.copy_blocks(cache.memory, sources, targets)
    for part, expected in zip(parts, before, strict=True):
        expected[targets] = expected[sources]
        assert torch.equal(part, expected)
