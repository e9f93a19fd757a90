"""A real model that sees, through the ingress's code and an engine, with no Ray."""

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

from harness.engine.beams import assert_same_beams, scored, search
from harness.engine.driving import generate, start
from harness.models.vision import CHATS, SMOLVLM, WIDE, VisionReference, chat
from tests.imaging import prepare


@pytest.fixture(scope="module")
def smolvlm():
    reference = VisionReference(SMOLVLM)
    encode_each_tile_once(reference.model.model.vision_model)
    return reference


def encode_each_tile_once(tower):
    """A tile takes seconds, and transformers would encode it again for each chat and each beam."""
    forward, states = tower.forward, {}

    def encode(pixels, mask, options):
        key = pixels.numpy().tobytes(), mask.numpy().tobytes()
        if key not in states:
            states[key] = forward(pixels, mask, **options).last_hidden_state
        return states[key]

    def forward_by_tile(pixel_values, patch_attention_mask, **options):
        tiles = zip(pixel_values.split(1), patch_attention_mask.split(1), strict=True)
        encoded = [encode(pixels, mask, options) for pixels, mask in tiles]
        return BaseModelOutput(last_hidden_state=torch.cat(encoded))

    tower.forward = forward_by_tile


@pytest.fixture(scope="module")
def engine():
    _, vision = prepare(SMOLVLM, CHATS["none"])
    # Fewer tokens than a tile's 64, so chunks end inside every image.
    sizes = {"max_num_batched_tokens": 50, "max_model_len": 1024}
    return start(SMOLVLM, vision, dtype="float32", **sizes)


def job_for(messages, max_tokens):
    prompt, _ = prepare(SMOLVLM, messages)
    return {"prompt": prompt.token_ids, "images": prompt.images, "max_tokens": max_tokens}


@pytest.mark.parametrize(
    "messages",
    [
        pytest.param(messages, id=name, marks=[pytest.mark.long] * name.startswith("several"))
        for name, messages in CHATS.items()
    ],
)
def test_prompt_and_answer_equal_transformers(engine, smolvlm, messages):
    prompt, inputs = smolvlm.inputs(messages)
    job = job_for(messages, 12)
    assert job["prompt"].tolist() == prompt
    assert generate(engine, [job]) == [smolvlm.greedy(prompt, 12, **inputs)]


def test_beams_equal_transformers(engine, smolvlm):
    messages = chat([WIDE, "Name a colour."])
    prompt, inputs = smolvlm.inputs(messages)
    [beams] = search(engine, [job_for(messages, 4) | {"width": 2}])
    assert_same_beams(scored(beams), smolvlm.beams(prompt, 2, 4, **inputs), tolerance=1e-3)
