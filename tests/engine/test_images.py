"""Image prompts through the engine, on tiny models of each family."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from harness.engine.beams import assert_same_beams, scored, search
from harness.engine.driving import (
    FLAT_COSTS,
    assert_every_row_equals,
    capture_stand_in_graphs,
    generate,
    logits_seen,
    request,
    start,
)
from harness.models.adapters import save_adapter
from harness.models.vision import chat, noise
from tests.imaging import prepare

A, B, C = (noise(50 + 9 * seed, 40, seed) for seed in range(3))
SEVERAL = chat(["Look\n", A, B, "\n"], ["a cat"], [C, A, "And these?"])


def job_for(reference, messages, max_tokens=8):
    prompt, vision = prepare(reference.name, messages)
    return {"prompt": prompt.token_ids, "images": prompt.images, "max_tokens": max_tokens}, vision


def greedy(reference, messages, max_tokens=8):
    prompt, inputs = reference.inputs(messages)
    return reference.greedy(prompt, max_tokens, **inputs)


def engine_for(reference, **settings):
    return start(reference.name, job_for(reference, chat([A]))[1], **settings)


def assert_rows_equal(reference, engine, chats, max_tokens=3, **fields):
    """Runs the chats together, and compares the logits of every row. Returns the engine's stats."""
    # transformers could not read an answer that has the placeholder in it.
    fields["logit_bias"] = {reference.model.config.image_token_id: -100}
    jobs = [job_for(reference, one, max_tokens)[0] | fields for one in chats]
    truths = [
        SimpleNamespace(logits=partial(reference.logits, **reference.inputs(one)[1]))
        for one in chats
        for _ in range(fields.get("n", 1))
    ]
    assert_every_row_equals(truths, engine, [job | {"prompt": [*job["prompt"]]} for job in jobs])
    return engine.snapshot.stats()


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_num_batched_tokens": 7}, {"max_encoder_tiles": 5, "encoder_cache_bytes": 0}],
    ids=["whole tiles", "chunks inside tiles", "the smallest cache"],
)
def test_logits_equal_transformers_at_every_position(tiny_vision, settings):
    assert_rows_equal(tiny_vision, engine_for(tiny_vision, **settings), [SEVERAL])


@pytest.mark.parametrize("family", ["idefics3", "llava", "gemma3", "mistral3"])
def test_transformers_own_decoder_takes_images_too(tiny_vision_models, family):
    settings = {"max_encoder_tiles": 8, "model_impl": "transformers", "max_num_batched_tokens": 50}
    reference = tiny_vision_models(family)
    assert_rows_equal(reference, engine_for(reference, **settings), [SEVERAL])


def test_logits_equal_transformers_in_a_mixed_batch_with_graphs(tiny_vision):
    chats = [chat(["No image"]), SEVERAL, chat([noise(20, 90), "a"]), chat(["a " * 20, B])]
    settings = {"max_encoder_tiles": 3, "max_num_batched_tokens": 48, "max_num_seqs": 4}
    capture_stand_in_graphs(engine := engine_for(tiny_vision, max_num_beams=1, **settings))
    assert_rows_equal(tiny_vision, engine, chats, 6)


@pytest.mark.parametrize(
    "family", ["gemma4", "gemma4_unified", "mistral3", "qwen2_5_vl", "qwen3_vl"]
)
def test_the_smallest_and_the_thinnest_images(tiny_vision_models, family):
    reference, images = tiny_vision_models(family), [noise(1, 1), noise(200, 4), noise(4, 200)]
    assert_rows_equal(reference, engine_for(reference), [chat(images)])


def test_blank_images_of_one_area_and_other_shapes_share_nothing(tiny_vision_models):
    chats = [chat([Image.new("RGB", size), "What is it?"]) for size in [(16, 64), (32, 32)]]
    reference = tiny_vision_models("qwen2_5_vl")
    stats = assert_rows_equal(reference, engine_for(reference, max_num_seqs=1), chats)
    assert stats["encoded_image_tiles"] == 2


def test_an_adapter_of_the_text_sees_images(tiny_vision_models, tmp_path):
    base = tiny_vision_models("qwen3_vl")
    tuned = save_adapter(base, tmp_path, target_modules=["q_proj", "k_proj", "down_proj"])
    assert_rows_equal(tuned, engine_for(base, enable_lora=True), [SEVERAL], adapter=tuned.adapter)


def test_drafts_after_an_image_change_no_token(tiny_vision_models, monkeypatch):
    monkeypatch.setattr("engine.execution.startup.runner.measure_costs", lambda *_: FLAT_COSTS)
    reference, messages = tiny_vision_models("qwen2_5_vl"), chat([A, "a a a a"])
    job, vision = job_for(reference, messages, 60)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    engine = start(reference.name, vision, speculative_config=drafts)
    assert generate(engine, [job]) == [greedy(reference, messages, 60)]
    assert engine.snapshot.stats()["draft_tokens"] > 0


def test_the_prefix_cache_keys_on_the_image_and_tiles_are_encoded_once(tiny_vision):
    chats = [chat([image, "What is it?"]) for image in (A, noise(50, 40, seed=9), A)]
    chats.append(chat(["Another start ", A]))
    engine, seen = engine_for(tiny_vision), []
    for messages in chats:
        before, after = engine.snapshot.stats(), assert_rows_equal(tiny_vision, engine, [messages])
        seen.append(
            [after[key] - before[key] for key in ("prefix_cache_hits", "encoded_image_tiles")]
        )
    [job, _], (hits, encoded) = job_for(tiny_vision, chats[0]), zip(*seen, strict=True)
    first_tile, tiles = job["images"][0].starts[0], len(job["images"][0].starts)
    # Linear attention goes on from a checkpoint, which is at least 8 tokens before the end.
    margin = 8 if engine.executor.runner.model.shape.has_states else 1
    assert hits == (0, first_tile // 8 * 8, (len(job["prompt"]) - margin) // 8 * 8, 0)
    assert encoded == (tiles, tiles, 0, 0)


def test_a_crowd_with_forks_survives_preemption_and_a_small_cache(tiny_vision):
    chats = [chat([image, "a " * count]) for count, image in enumerate([A, B, C, A, B])]
    blocks = (len(job_for(tiny_vision, chats[2])[0]["prompt"]) * 2 + 70) // 8
    cramped = {"num_gpu_blocks_override": blocks, "max_model_len": blocks * 8}
    engine = engine_for(tiny_vision, encoder_cache_bytes=20_000, max_encoder_tiles=4, **cramped)
    assert assert_rows_equal(tiny_vision, engine, chats, 60, n=2)["preemptions"] > 0


def test_other_streams_get_a_token_for_each_tile_encoded(tiny_vision):
    job, vision = job_for(tiny_vision, SEVERAL)
    engine = start(tiny_vision.name, vision, max_encoder_tiles=1)
    engine.receive(request([7], 100, first_id=1))
    engine.receive(request(**job))
    while not engine.idle:
        engine.step()
        assert (
            engine.snapshot.stats()["encoded_image_tiles"]
            <= engine.snapshot.stats()["generated_tokens"] + 1
        )
    assert engine.snapshot.stats()["encoded_image_tiles"] >= 3


def test_beams_on_an_image_equal_transformers(tiny_vision):
    messages = chat([A, "What is it?"])
    job, vision = job_for(tiny_vision, messages)
    [beams] = search(start(tiny_vision.name, vision), [job | {"width": 5}])
    prompt, inputs = tiny_vision.inputs(messages)
    assert_same_beams(scored(beams), tiny_vision.beams(prompt, 5, 8, **inputs))


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs these kernels natively")
@pytest.mark.parametrize(
    "family", ["gemma3", "qwen2_5_vl", pytest.param("gemma4", marks=pytest.mark.long)]
)
def test_the_triton_kernels_see_an_image_both_ways_and_on_three_axes(
    tiny_vision_models, triton_unchecked, family
):
    images = [A, B] if family == "gemma3" else [noise(24, 16)]
    reference, messages = tiny_vision_models(family), chat(["a", *images])
    job, vision = job_for(reference, messages, max_tokens=1)
    logits, _ = logits_seen(start(reference.name, vision), job)
    prompt, inputs = reference.inputs(messages)
    torch.testing.assert_close(logits, reference.logits(prompt, **inputs), atol=3e-4, rtol=1e-4)
