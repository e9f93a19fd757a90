import numpy as np
import pytest
import torch

from engine.kernels.cpu.attention import _group_by_shape
from engine.kernels.interface import BatchLayout, SharedPrefix

# Each sequence as (tokens already cached, tokens in this step). Decodes come first.
BATCHES = {
    "decodes": ([0, 15, 16, 300], []),
    "prefills": ([], [(0, 1), (0, 50), (0, 16), (0, 41)]),
    "later chunks": ([], [(37, 45), (128, 3)]),
    "mixed": ([70, 3], [(16, 20), (0, 150)]),
}


def check(
    backend,
    decodes,
    chunks,
    heads,
    kv_heads,
    dim,
    window=0,
    block_size=16,
    shared=(),
    two_way=None,
    **rule,
):
    spans = [(cached, 1) for cached in decodes] + chunks
    width = max(sum(span) for span in spans) // block_size + 1
    table = torch.randperm(len(spans) * width).view(len(spans), width).int()
    order = torch.randperm(len(spans))
    for first, rows, tokens in shared:
        full = slice(tokens // block_size)
        table[order[first : first + rows], full] = table[order[first], full].clone()
    slots = order.repeat_interleave(torch.tensor([length for _, length in spans]))
    positions = torch.cat([cached + torch.arange(length) for cached, length in spans])
    cache = backend.random(2, kv_heads, table.numel() * block_size, dim)
    queries = backend.random(len(slots), heads, dim)

    expected = []
    horizons = positions.clone()
    if two_way:
        horizons[two_way] = horizons[two_way].max()
    for query, slot, position, last in zip(
        queries.double().cpu(), slots, positions, horizons, strict=True
    ):
        seen = torch.arange(max(position + 1 - window, 0) if window else 0, last + 1)
        cells = table[slot, seen // block_size] * block_size + seen % block_size
        keys, values = cache.cpu()[:, :, cells].double().repeat_interleave(heads // kv_heads, 1)
        scores = torch.einsum("hd,hkd->hk", query, keys) * rule.get("scale", dim**-0.5)
        cap = rule.get("softcap")
        weights = ((scores / cap).tanh() * cap if cap else scores).softmax(dim=1)
        expected.append(torch.einsum("hk,hkd->hd", weights, values))

    slots, positions, table = (x.to(backend.device) for x in (slots, positions, table))
    lengths = np.array([length for _, length in chunks], np.int64)
    layout = BatchLayout(
        slots,
        positions,
        len(decodes),
        lengths,
        table,
        block_size,
        shared,
        horizons.to(backend.device),
    )
    attention = backend.kernels.attention(layout, heads // kv_heads)
    backend.assert_close(attention(queries, cache, window, **rule), torch.stack(expected))


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("window", [0, 21])
def test_batches_match_dense_attention(backend, batch, window):
    check(backend, *BATCHES[batch], heads=6, kv_heads=2, dim=32, window=window)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size"),
    [(2, 2, 64, 8), (7, 1, 128, 32), (24, 1, 24, 128), (4, 1, 8, 16)],
)
def test_head_shapes_match_dense_attention(backend, heads, kv_heads, dim, block_size):
    check(backend, *BATCHES["mixed"], heads, kv_heads, dim, block_size=block_size)


@pytest.mark.parametrize("programs", [1, 24], ids=["whole", "three splits"])
def test_decodes_in_a_full_gpu_match_dense_attention(backend, programs, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.attention._PROGRAMS_WANTED", programs)
    check(backend, *BATCHES["decodes"], heads=8, kv_heads=2, dim=32)


def test_one_long_sequence_does_not_pad_the_short_ones():
    contexts = np.array([8000, *[100] * 100])
    groups = _group_by_shape(np.ones_like(contexts), contexts)
    assert sorted(np.concatenate(groups)) == list(range(101))
    assert sum(len(group) * contexts[group].max() for group in groups) == contexts.sum()


@pytest.mark.parametrize("window", [0, 21, 60])
@pytest.mark.parametrize("most_scores", [2**18, 1000], ids=["one call", "several"])
def test_beams_on_a_shared_prompt_match_dense_attention(backend, window, most_scores, monkeypatch):
    monkeypatch.setattr("engine.kernels.cpu.attention._MAX_SHARED_SCORES", most_scores)
    searches = [SharedPrefix(1, 9, 100), SharedPrefix(10, 2, 20), SharedPrefix(12, 7, 96)]
    decodes = [50, *[135] * 9, 22, 22, *[96] * 7]
    check(backend, decodes, [(3, 20)], 6, 2, 32, window, shared=searches)


@pytest.mark.parametrize("rule", [{"scale": 0.1}, {"scale": 0.3, "softcap": 1.5}], ids=str)
@pytest.mark.parametrize("window", [0, 21])
def test_scales_caps_and_two_way_spans_match_dense_attention(backend, rule, window):
    check(backend, *BATCHES["mixed"], 6, 2, 32, window, two_way=slice(40, 140), **rule)
