"""What each rank holds, and how the ranks talk."""

import random
from datetime import timedelta
from itertools import pairwise

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from engine.kernels.quantized import NVFP4, Encoding, Part, quantize, take_part
from engine.sharding.shard import Shard
from harness.engine.driving import start
from harness.engine.footprint import bytes_held
from tests.engine.sharding.threads import on_each_rank, sharded
from tests.families import save_family
from tests.packing import pack

GROUP_SIZES = st.sampled_from([None, 8, 24, 32, 128])


@given(st.integers(1, 40000), st.integers(1, 16), GROUP_SIZES)
def test_columns_are_all_dealt_out_and_fairly(width, size, group_size):
    assume(Shard(0, size).can_split_columns(width))
    parts = [Shard(rank, size).columns(width, group_size) for rank in range(size)]
    assert (parts[0].start, parts[-1].stop) == (0, width)
    assert all(one.stop == other.start and one.stop % 8 == 0 for one, other in pairwise(parts))
    assert min(map(len, parts)) > 0
    assert max(map(len, parts)) <= max(1.07 * width / size, width / size + 9)


@pytest.mark.parametrize(
    ("width", "group_size", "size"),
    [(28672, 128, 8), (29568, 128, 8), (2880, 32, 8), (11008, 128, 4)],
)
def test_real_models_are_split_on_their_groups(width, group_size, size):
    starts = [Shard(rank, size).columns(width, group_size).start for rank in range(size)]
    assert {start % group_size for start in starts} == {0}


@given(st.sampled_from(["int8", "fp8", "int4", "fp4", "nvfp4"]), GROUP_SIZES, st.data())
def test_any_part_of_a_quantized_weight_has_the_wholes_values(kind, group_size, data):
    torch.manual_seed(0)
    whole = quantize(
        torch.randn(2, 5, 200), NVFP4 if kind == "nvfp4" else Encoding(kind, group_size)
    )
    first, end = sorted(data.draw(st.sets(st.integers(0, 25), min_size=2, max_size=2)))
    part = Part(range(1, 4), range(8 * first, 8 * end))
    assert torch.equal(take_part(whole, part).dequantized(), part.of(whole.dequantized()))


@pytest.mark.parametrize(("family", "format"), [("llama", None), ("qwen3_5_moe_text", "gptq")])
def test_a_rank_holds_its_share_of_the_weights_and_caches(tmp_path, family, format):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64, "vocab_size": 1024}
    sizes |= {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 16}
    if format:
        sizes |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 256)
        sizes |= {"linear_num_key_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    reference = save_family(tmp_path, family, **sizes)
    if format:
        pack(reference, tmp_path, format)
    folder, limits, ranks = tmp_path / ("packed" if format else ""), {"max_num_beams": 1}, []
    whole = start(folder, **limits).executor.runner
    with sharded(folder, 4, prepare=ranks.append, **limits):
        for rank in ranks:
            # The CPU pads a matrix to 64 outputs, which shows in a model as small as this.
            assert 0.25 <= bytes_held(rank.model) / bytes_held(whole.model) < 0.34
            for own, all_of_it in zip(rank.kv_cache.pools, whole.kv_cache.pools, strict=True):
                assert own.nbytes == pytest.approx(all_of_it.nbytes / 4, rel=1e-3)


def test_a_rows_sum_is_the_same_on_every_rank_and_in_any_batch():
    torch.manual_seed(0)
    shares = torch.randn(3, 50, 96)

    def sums(group):
        group.all_reduce(batch := shares[group.shard.rank].clone())
        group.all_reduce(alone := shares[group.shard.rank, 37].clone())
        return batch, alone

    for batch, alone in on_each_rank(3, sums):
        assert torch.equal(batch, shares[0] + shares[1] + shares[2])
        assert torch.equal(alone, batch[37])


def test_broadcasts_of_any_size_arrive_whole_and_in_order():
    sizes = [0, *range(2**15 - 40, 2**15 + 2), 5 * 2**20, 1]
    messages = [random.Random(size).randbytes(size) for size in sizes]

    def talk(group):
        if group.shard.rank:
            return [group.receive_object() for _ in messages]
        for message in messages:
            group.broadcast_object(message)
        return group.flush()

    assert on_each_rank(3, talk)[1:] == [messages] * 2


def test_a_rank_gives_up_on_one_that_hangs():
    def wait_in_vain(group):
        group.timeout = timedelta(milliseconds=50)
        if group.shard.rank == 0:
            with pytest.raises(RuntimeError, match="Timed out"):
                group.all_reduce(torch.ones(1))
        return group

    on_each_rank(2, wait_in_vain)
