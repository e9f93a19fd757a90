"""Blocks behind a sliding window are freed, and the prefix cache stays right."""

import pytest
import torch

from engine.kv_cache import BlockFormat, CacheLayout, KVCacheSpec
from harness.engine.driving import assert_every_row_equals, generate, random_prompts, request, start
from tests.engine.scheduling.device import Device, audit, limits_of, scheduler_of
from tests.families import save_family


def test_a_window_of_512_holds_constant_kv_at_ten_times_that_length(tmp_path):
    reference = save_family(
        tmp_path, "gemma3_text", sliding_window=512, max_position_embeddings=8192
    )
    # All layers' KV for 5,120 tokens would take 320 blocks.
    engine = start(tmp_path, block_size=16, num_gpu_blocks_override=160, max_num_batched_tokens=128)
    [prompt], output, held = random_prompts([4000]), [], []
    engine.receive(request(prompt, 1120))
    while not engine.idle:
        output += [int(one) for batch in engine.step().values() for one in batch.token_ids]
        held.append([len(group.blocks_of(0)) for group in engine.scheduler.kv.groups])

    assert engine.scheduler.limits.windows == (512, 0, 512)
    sliding, full, _ = torch.tensor([one for one in held if any(one)]).T
    assert (sliding.max(), full.max()) == ((512 + 128) // 16 + 2, 320)
    # One block more than its tokens span stays, for a request that moves.
    assert set(sliding[-2000:].tolist()) == {512 // 16 + 2}
    logits = reference.logits(prompt + output[:-1])[len(prompt) - 1 :]
    assert (logits.max(1).values - logits[range(1120), output]).max() < 1e-3


@pytest.mark.parametrize("name", ["gemma2", "mistral"])
def test_a_next_turn_and_a_branch_go_on_from_the_cache(tiny_family, name):
    reference, (prompt, more) = tiny_family(name), random_prompts([90, 9])
    engine = start(reference.name, max_num_batched_tokens=29)
    [answer] = generate(engine, [{"prompt": prompt, "max_tokens": 40}])
    for known in (prompt + answer, prompt[:50]):
        before = engine.snapshot.stats()["prefix_cache_hits"]
        assert_every_row_equals(reference, engine, [{"prompt": known + more, "max_tokens": 5}])
        assert engine.snapshot.stats()["prefix_cache_hits"] - before == len(known) // 8 * 8


@torch.inference_mode()
def test_what_others_write_behind_a_window_is_never_read(tiny_family):
    reference = tiny_family("gemma2")
    engine, [prompt], output = (
        start(reference.name, enable_prefix_caching=False),
        random_prompts([70]),
        [],
    )
    engine.receive(request(prompt, 30))
    while not engine.idle:
        output += [int(one) for batch in engine.step().values() for one in batch.token_ids]
        free = engine.scheduler.kv._allocator.references == 0
        engine.executor.runner.kv_cache.pools[0].view(torch.float32)[:, free] = torch.nan
    assert output == reference.greedy(prompt, 30)
    assert engine.snapshot.stats()["preemptions"] == 0


def test_prefills_that_share_their_windows_blocks_cannot_lock_each_other_out():
    limits = limits_of(200, 4, 4, 2, windows=(4,))
    scheduler, device = scheduler_of(limits, 11, True, policy="priority"), Device(limits)
    for number, length in enumerate([150, 30, 9, 140]):
        scheduler.add(request([1] * length, 3, first_id=number, priority=-number))
        step = scheduler.schedule()
        scheduler.commit(step, device.run(step.plan))
    while step := scheduler.schedule():
        scheduler.commit(step, device.run(step.plan))
        audit(scheduler)
    assert not scheduler.sequences


@pytest.mark.parametrize(
    ("windows", "size", "groups"),
    [
        ([0] * 32, 32, 1),
        ([128, 0] * 12, 12, 2),
        (([1024] * 5 + [0]) * 8, 8, 6),
        ([9] * 13 + [0] * 12, 13, 2),
    ],
)
def test_layers_are_grouped_with_little_waste(windows, size, groups):
    specs = [KVCacheSpec(num_heads=1, num_kv_heads=1, head_dim=8, window=one) for one in windows]
    layout = CacheLayout(specs, BlockFormat(16, torch.float32, False))
    assert (layout.block_bytes, len(layout.groups)) == (size * 2 * 16 * 8 * 4, groups)
    assert len(set(layout.places)) == len(windows)
    assert [layout.groups[place.group].window for place in layout.places] == windows
