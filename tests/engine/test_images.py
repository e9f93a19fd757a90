"""Image prompts through the engine, on tiny models of each family."""

import pytest
import torch

from harness.engine.beams import assert_same_beams, scored, search
from harness.engine.driving import generate, logits_seen, request, start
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


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 7},
        {"max_encoder_tiles": 5, "encoder_cache_bytes": 0},
        {"max_encoder_tiles": 8, "model_impl": "transformers", "max_num_batched_tokens": 50},
    ],
    ids=["whole tiles", "chunks inside tiles", "a cache of one", "transformers' decoder"],
)
def test_logits_equal_transformers_at_every_position(tiny_vision, settings):
    job, vision = job_for(tiny_vision, SEVERAL, max_tokens=1)
    logits, _ = logits_seen(start(tiny_vision.name, vision, **settings), job)
    prompt, inputs = tiny_vision.inputs(SEVERAL)
    torch.testing.assert_close(logits, tiny_vision.logits(prompt, **inputs), atol=3e-4, rtol=1e-4)


def test_the_prefix_cache_keys_on_the_image_and_tiles_are_encoded_once(tiny_vision):
    chats = [chat([image, "What is it?"]) for image in (A, noise(50, 40, seed=9), A)]
    chats.append(chat(["Another start ", A]))
    engine, seen = start(tiny_vision.name, job_for(tiny_vision, chats[0])[1]), []
    for messages in chats:
        before = engine.snapshot.stats()
        assert generate(engine, [job_for(tiny_vision, messages)[0]]) == [
            greedy(tiny_vision, messages)
        ]
        seen.append(
            [
                engine.snapshot.stats()[key] - before[key]
                for key in ("prefix_cache_hits", "encoded_image_tiles")
            ]
        )
    [job, _], (hits, encoded) = job_for(tiny_vision, chats[0]), zip(*seen, strict=True)
    assert greedy(tiny_vision, chats[0]) != greedy(tiny_vision, chats[1])
    first_tile, tiles = job["images"][0].starts[0], len(job["images"][0].starts)
    assert hits == (0, first_tile // 8 * 8, (len(job["prompt"]) - 1) // 8 * 8, 0)
    assert encoded == (tiles, tiles, 0, 0)


def test_a_crowd_with_forks_survives_preemption_and_a_small_cache(tiny_vision):
    chats = [chat([image, "a " * count]) for count, image in enumerate([A, B, C, A, B])]
    jobs, [vision, *_] = zip(*(job_for(tiny_vision, one, 60) for one in chats), strict=True)
    blocks = (len(jobs[2]["prompt"]) * 2 + 70) // 8
    cramped = {"num_gpu_blocks_override": blocks, "max_model_len": blocks * 8}
    engine = start(
        tiny_vision.name, vision, encoder_cache_bytes=20_000, max_encoder_tiles=4, **cramped
    )
    outputs = generate(engine, [job | {"n": 2} for job in jobs])
    assert outputs == [greedy(tiny_vision, one, 60) for one in chats for _ in range(2)]
    assert engine.snapshot.stats()["preemptions"] > 0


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
def test_the_triton_kernels_attend_both_ways_inside_an_image(tiny_vision_models, triton_unchecked):
    reference, messages = tiny_vision_models("gemma3"), chat(["a", A, B])
    job, vision = job_for(reference, messages, max_tokens=1)
    logits, _ = logits_seen(start(reference.name, vision), job)
    prompt, inputs = reference.inputs(messages)
    torch.testing.assert_close(logits, reference.logits(prompt, **inputs), atol=3e-4, rtol=1e-4)
