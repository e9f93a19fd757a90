from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from engine.kernels.gpu.attention.tiles import TileChoice
from engine.kernels.interface import (
    ALL_SHARED,
    AttentionSpec,
    BatchLayout,
    BeamCells,
    HeadNorms,
    LatentRotation,
    SharedPrefix,
)
from engine.kernels.quantized import FP8
from engine.kv_cache import BlockFormat, CacheLayout, KVCache, KVCacheSpec, LatentCacheSpec
from tests.engine.kernels.test_layers import rms_norm

# Each sequence as (tokens already cached, tokens in this step). Decodes come first.
BATCHES = {
    "decodes": ([0, 15, 16, 300], []),
    "prefills": ([], [(0, 1), (0, 50), (0, 16), (0, 41)]),
    "later chunks": ([], [(37, 45), (128, 3)]),
    "mixed": ([70, 3], [(16, 20), (0, 150)]),
}


def make_layout(device, decodes, chunks, block_size=16, shared=(), two_way=None):
    spans = [(cached, 1) for cached in decodes] + chunks
    width = max(sum(span) for span in spans) // block_size + 1
    table = torch.randperm(len(spans) * width).view(len(spans), width).int()
    order = torch.randperm(len(spans))
    beam_rows, cells = (
        torch.full((len(decodes) + sum(one for _, one in chunks), 2), ALL_SHARED),
        [0],
    )
    for first, rows, tokens in shared:
        # A beam's tokens are strewn over the blocks that the search's rows would have had.
        own = table[order[first : first + rows], :, None] * block_size + torch.arange(block_size)
        own, length = own.flatten(1)[:, tokens:].flatten(), decodes[first] + 1 - tokens
        beam_rows[first : first + rows, 0] = tokens
        beam_rows[first : first + rows, 1] = len(cells) + torch.arange(rows) * length - tokens
        cells += own[torch.randperm(len(own))[: rows * length]].tolist()
        order[first : first + rows] = int(order[first])
    slots = order.repeat_interleave(torch.tensor([length for _, length in spans]))
    positions = torch.cat([cached + torch.arange(length) for cached, length in spans])
    last_visible = positions.clone()
    if two_way:
        last_visible[two_way] = last_visible[two_way].max()
    return BatchLayout(
        slots=slots.to(device),
        positions=positions.to(device),
        host_positions=positions.numpy(),
        chunk_lengths=np.array([length for _, length in chunks], np.int64),
        block_table=table.to(device),
        block_size=block_size,
        beams=BeamCells(beam_rows.int().to(device), torch.tensor(cells).int().to(device)),
        shared_prefixes=shared,
        last_visible=last_visible.to(device),
    )


def heads_of(heads, kv_heads, dim):
    return KVCacheSpec(num_heads=heads, num_kv_heads=kv_heads, head_dim=dim)


def random_latents(backend, layout, heads, dim, rope_dim):
    shape = LatentCacheSpec(num_heads=heads, head_dim=dim, rope_dim=rope_dim)
    format = BlockFormat(layout.block_size, backend.dtype, backend.kernels.transposed_keys)
    format = format._replace(dtype=backend.kernels.cache_dtype)
    pages = KVCache(CacheLayout([shape] * 2, format), layout.block_table.numel(), 0, backend.device)
    pages.layers[1].keys.copy_(backend.random(*pages.layers[1].keys.shape))
    return shape, pages.layers[1]


def check(backend, layout, heads, kv_heads, dim, with_sinks=False, rope_dim=0, **rule):
    """Cells that no sequence has written hold NaN, as they may after another request."""
    spec, size = AttentionSpec(**{"scale": dim**-0.5} | rule), layout.block_size
    cache, parts = backend.random_cache(layout.block_table.numel(), kv_heads, size, dim)
    shape = heads_of(heads, kv_heads, dim)
    if rope_dim:
        shape, cache = random_latents(backend, layout, heads, dim, rope_dim)
        parts = cache.keys, cache.keys
    queries = backend.random(len(layout.slots), heads, dim)
    sinks = 3 + backend.random(heads).float() if with_sinks else None
    table, stored = layout.block_table.cpu(), torch.stack(parts).double().cpu()
    written, expected = torch.zeros(table.numel(), size, dtype=torch.bool), []
    last_visible = layout.positions if spec.always_causal else layout.last_visible
    rows = (layout.slots.tolist(), layout.positions.tolist(), last_visible.tolist())
    rows, listed = (*rows, layout.beams.rows.tolist()), layout.beams.cells.cpu()
    for query, slot, position, last, beam in zip(queries.double().cpu(), *rows, strict=True):
        seen, (shared, offset) = torch.arange(last + 1), beam
        cells = table[slot, seen // size] * size + seen % size
        cells[shared:] = listed[offset + seen[shared:]]
        written[cells // size, cells % size] = True
        cells = cells[max(position + 1 - spec.window, 0) if spec.window else 0 :]
        pairs = stored[:, cells // size, :, cells % size]
        keys, values = pairs.repeat_interleave(heads // kv_heads, 2).unbind(1)
        scores, cap = torch.einsum("hd,khd->hk", query, keys) * spec.scale, spec.softcap
        scores = (scores / cap).tanh() * cap if cap else scores
        if with_sinks:
            scores = torch.cat([scores, sinks.cpu()[:, None]], dim=1)
        weights = scores.softmax(dim=1)[:, : len(cells)]
        expected.append(torch.einsum("hk,khd->hd", weights, values)[:, : dim - rope_dim])
    for part in parts:
        unwritten = ~written[:, None, :, None].to(backend.device)
        part.copy_(part.float().masked_fill(unwritten, torch.nan))

    attention = backend.kernels.attention(layout, shape)
    backend.assert_close(attention.attend(queries, cache, spec, sinks), torch.stack(expected))


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("window", [0, 21])
def test_batches_match_dense_attention(backend, batch, window):
    check(backend, make_layout(backend.device, *BATCHES[batch]), 6, 2, 32, window=window)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size"),
    [(2, 2, 64, 8), (7, 1, 128, 32), (24, 1, 24, 128), (4, 1, 8, 16)],
)
def test_head_shapes_match_dense_attention(backend, heads, kv_heads, dim, block_size):
    check(backend, make_layout(backend.device, *BATCHES["mixed"], block_size), heads, kv_heads, dim)


@pytest.mark.parametrize("backend", ["host-float32", "triton-bfloat16"], indirect=True)
def test_a_group_that_is_taken_in_parts_matches_dense_attention(backend):
    check(backend, make_layout(backend.device, [70, 3], [(16, 9)]), 72, 2, 16)


@pytest.mark.parametrize(
    ("heads", "rank", "rope_dim", "block_size"), [(6, 24, 4, 8), (40, 32, 16, 16), (2, 512, 64, 32)]
)
def test_latents_match_dense_attention(backend, heads, rank, rope_dim, block_size):
    decodes, search = [0, 150, 135, 135, 135], SharedPrefix(2, 3, 100)
    layout = make_layout(backend.device, decodes, [(120, 11)], block_size, shared=[search])
    check(backend, layout, heads, 1, rank + rope_dim, rope_dim=rope_dim)


@pytest.mark.parametrize("backend", ["triton-float16"], indirect=True)
def test_fp8_latents_in_the_smallest_tile_match_dense_attention(backend, monkeypatch):
    from engine.kernels.gpu.attention.tuning import SMALLEST_PLAIN_TILE as tile

    monkeypatch.setattr(backend.kernels, "tiles", TileChoice(tile, tile, tile))
    monkeypatch.setattr(backend.kernels, "cache_dtype", FP8)
    layout = make_layout(backend.device, [0, 40], [(30, 5)])
    check(backend, layout, 16, 1, 48, rope_dim=16)


def test_latents_are_normalised_rotated_and_stored(backend):
    layout, rank = make_layout(backend.device, [39, 0], [(15, 3)]), 24
    shape, cache = random_latents(backend, layout, 35, rank + 12, 12)
    latents, heads, queries = (backend.random(5, *one) for one in ([36], [35, 20], [35, 36]))
    angles, weight = 6 * torch.rand(40, 6, device=backend.device), backend.random(rank).float()
    own, positions = angles[layout.positions].repeat(1, 2), layout.positions
    q, k = apply_rotary_pos_emb(heads[..., 8:], latents[:, None, rank:], own.cos(), own.sin())
    wanted, stored = torch.cat([queries[..., :rank], q], dim=2), cache.keys.double().clone()
    fresh = torch.cat([rms_norm(latents[:, :rank].double(), weight), k[:, 0]], dim=1)
    stored[layout.block_table[layout.slots, positions // 16], 0, positions % 16] = fresh

    rule = LatentRotation(torch.cat([angles.cos(), angles.sin()], dim=1), weight, 1e-5)
    backend.kernels.attention(layout, shape).store_latents(latents, heads, queries, rule, cache)
    backend.assert_close(queries, wanted)
    backend.assert_close(cache.keys.to(queries.dtype), stored)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 36, 8), (100, 70, 33)])
def test_each_head_is_multiplied_by_its_own_matrix(backend, rows, outputs, inputs):
    weight, x = backend.random(3, outputs, inputs) / 8, backend.random(rows, 3, inputs + 5)
    expected = torch.einsum("rhi,hoi->rho", x[..., :inputs].double(), weight.double())
    backend.assert_close(backend.kernels.pack_heads(weight).multiply(x), expected)


def test_one_table_of_tasks_serves_heads_of_two_shapes(triton_backend):
    layout, shapes = make_layout(triton_backend.device, [70], [(16, 40)]), [(8, 4, 16), (8, 1, 32)]
    planner = triton_backend.kernels.tiles.planner([heads_of(*one) for one in shapes])
    table, counts = planner.plan(layout.host_positions, layout.chunk_lengths, [])
    tasks = torch.from_numpy(table).to(triton_backend.device), counts
    for shape in shapes:
        check(triton_backend, replace(layout, tasks=tasks), *shape)


@pytest.mark.parametrize("programs", [1, 24, 512])
@pytest.mark.parametrize("window", [0, 150])
def test_split_contexts_match_dense_attention(triton_backend, programs, window, monkeypatch):
    """Decodes, the prompt and the own tokens of beams, and chunks are each split into parts."""
    monkeypatch.setattr("engine.kernels.gpu.attention.tasks._PROGRAMS_WANTED", programs)
    monkeypatch.setattr("engine.kernels.gpu.attention.tasks._SHORTEST_BLOCK_PART", 64)
    decodes, search = [0, 400, 330, 330, 330, 15], SharedPrefix(2, 3, 200)
    layout = make_layout(
        triton_backend.device, decodes, [(250, 20)], shared=[search], two_way=slice(10, 24)
    )
    check(triton_backend, layout, 4, 1, 16, window=window, with_sinks=bool(window))


@pytest.mark.parametrize(
    "backend",
    ["host-float32", "sse2-float16", "triton-float32", "triton-float16", "reference-float32"],
    indirect=True,
)
def test_an_fp8_cache_is_rounded_as_torch_does_and_read_exactly(backend):
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    numbers = torch.cat([codes, ties, ties * 1.01, ties * 0.99, torch.tensor([449, 6e4] * 3 + [0])])
    values = torch.cat([numbers, -numbers]).view(-1, 1, 16).to(backend.device)
    layout = make_layout(backend.device, [0] * len(values), [])
    spec = KVCacheSpec(num_heads=1, num_kv_heads=1, head_dim=16)
    pages = CacheLayout([spec], BlockFormat(16, FP8, backend.kernels.transposed_keys))
    [cache] = KVCache(pages, len(values), 0, backend.device).layers
    attention = backend.kernels.attention(layout, spec)
    queries = attention.rotate_and_store(values.repeat(1, 3, 1), None, None, cache)
    # Each row sees one key, so its output is that key's value.
    output = attention.attend(queries, cache, AttentionSpec(scale=1e-6))
    assert torch.equal(output, values.clamp(-448, 448).to(FP8).float())


def test_a_graphs_few_programs_take_all_the_tasks(triton_backend):
    layout = make_layout(triton_backend.device, *BATCHES["mixed"])
    planner = triton_backend.kernels.tiles.planner([heads_of(6, 2, 32)])
    table, counts = planner.plan(layout.host_positions, layout.chunk_lengths, [])
    assert counts.row_tasks > 1 < counts.block_tasks
    few = counts._replace(row_tasks=1, block_tasks=2)
    tasks = torch.from_numpy(table).to(triton_backend.device), few
    check(triton_backend, replace(layout, tasks=tasks), 6, 2, 32)


@pytest.mark.parametrize("window", [0, 21, 60])
def test_beams_on_a_shared_prompt_match_dense_attention(backend, window):
    searches = [SharedPrefix(1, 9, 100), SharedPrefix(10, 2, 20), SharedPrefix(12, 7, 96)]
    decodes = [50, *[135] * 9, 22, 22, *[96] * 7]
    layout = make_layout(backend.device, decodes, [(3, 20)], shared=searches)
    check(backend, layout, 6, 2, 32, window=window)


@pytest.mark.parametrize("rule", [{"scale": 0.1}, {"scale": 0.3, "softcap": 1.5}], ids=str)
@pytest.mark.parametrize("window", [0, 21])
def test_scales_caps_and_two_way_spans_match_dense_attention(backend, rule, window):
    layout = make_layout(backend.device, *BATCHES["mixed"], two_way=slice(40, 140))
    check(backend, layout, 6, 2, 32, window=window, **rule)


def test_a_layer_may_stay_causal_in_a_two_way_span(backend):
    layout = make_layout(backend.device, [3], [(2, 20)], two_way=slice(5, 15))
    check(backend, layout, 2, 1, 32, always_causal=True)


@settings(max_examples=12)
@given(
    search=st.tuples(st.integers(1, 40), st.integers(1, 280), st.integers(0, 140)),
    decodes=st.lists(st.integers(0, 400), max_size=3),
    chunks=st.lists(st.tuples(st.integers(0, 270), st.integers(1, 40)), max_size=2),
    window=st.just(0) | st.integers(1, 200),
    scale=st.sampled_from([0.02, 0.2, 1.0]),
)
def test_random_steps_match_dense_attention(cpu_backend, search, decodes, chunks, window, scale):
    beams, prompt, output = search
    decodes, shared = [prompt + output] * beams + decodes, [SharedPrefix(0, beams, prompt)]
    layout = make_layout("cpu", decodes, chunks, shared=shared)
    check(cpu_backend, layout, 6, 2, 32, window=window, scale=scale)


def test_a_token_gets_the_same_bits_in_prefill_and_in_decode(cpu_backend):
    prefill, spec = make_layout("cpu", [], [(100, 200)]), AttentionSpec(scale=0.2, window=150)
    decodes = BatchLayout(
        slots=prefill.slots,
        positions=prefill.positions,
        host_positions=prefill.host_positions,
        block_table=prefill.block_table,
        block_size=16,
        beams=prefill.beams,
    )
    cache, _ = cpu_backend.random_cache(prefill.block_table.numel(), 2, 16, 32)
    queries = cpu_backend.random(200, 6, 32)
    outputs = (
        cpu_backend.kernels.attention(layout, heads_of(6, 2, 32)).attend(queries, cache, spec)
        for layout in (prefill, decodes)
    )
    assert torch.equal(*outputs)


def check_rotation(backend, layout, heads, kv_heads, dim, normed, rotated):
    size, positions = layout.block_size, layout.positions
    cache, parts = backend.random_cache(layout.block_table.numel(), kv_heads, size, dim)
    packed = backend.random(len(positions), heads + 2 * kv_heads, dim)
    angles = 6 * torch.rand(int(positions.max()) + 1, dim // 2, device=backend.device)
    weights = backend.random(2, dim).float()

    q, k, v = packed.double().split([heads, kv_heads, kv_heads], dim=1)
    if normed:
        q, k = rms_norm(q, weights[0]), rms_norm(k, weights[1])
    if rotated:
        own = angles[positions].repeat(1, 2)
        q, k = apply_rotary_pos_emb(q, k, own.cos(), own.sin())
    expected = torch.stack(parts).double()
    blocks = layout.block_table[layout.slots, positions // size]
    expected[:, blocks, :, positions % size] = torch.stack([k, v], dim=1)

    table = torch.cat([angles.cos(), angles.sin()], dim=1) if rotated else None
    attention = backend.kernels.attention(layout, heads_of(heads, kv_heads, dim))
    norms = HeadNorms(*weights, 1e-5) if normed else None
    backend.assert_close(attention.rotate_and_store(packed, table, norms, cache), q)
    backend.assert_close(torch.stack(parts), expected)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (4, 4, 24), (8, 1, 128)])
@pytest.mark.parametrize(("normed", "rotated"), [(False, True), (True, True), (False, False)])
def test_rotate_and_store(backend, heads, kv_heads, dim, normed, rotated):
    layout = make_layout(backend.device, [39, 0], [(15, 3)])
    check_rotation(backend, layout, heads, kv_heads, dim, normed, rotated)


@settings(max_examples=15)
@given(
    decodes=st.lists(st.integers(0, 70), max_size=20),
    chunk=st.tuples(st.integers(0, 40), st.integers(1, 60)),
    kv_heads=st.integers(1, 4),
    group=st.integers(1, 5),
    normed=st.booleans(),
)
def test_random_steps_are_rotated_and_stored(cpu_backend, decodes, chunk, kv_heads, group, normed):
    layout = make_layout("cpu", decodes, [chunk])
    check_rotation(cpu_backend, layout, group * kv_heads, kv_heads, 24, normed, rotated=True)
