"""Token ids, image positions and pixels against each model's transformers processor."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoProcessor, Idefics3ImageProcessorPil

from deployments.config import Config
from deployments.model_card import read_model
from deployments.preprocessing import load_preprocessing, load_tokenizer
from engine.config import StartupError
from engine.models.tower import tower_inputs
from harness.models.vision import SMOLVLM, chat, noise
from preprocess.errors import RequestError
from tests.imaging import prepare
from tests.reading import Reading, setup_of

A, B = noise(50, 37), noise(9, 120, seed=1)
CHATS = {
    "one": chat([A, "What is this?"]),
    "none": chat(["What is it?"]),
    "adjacent": chat([A, B, A]),
    "newlines": chat(["a\n", A, "\n", B, "\n\n\n", A, "\n\na"]),
    "earlier turn": chat(["Look: ", B], ["I see a"], ["And a", noise(1, 1), " a"]),
}


def assert_equal_to_the_processors(reference, messages, kwargs=None, **processor_kwargs):
    prompt, spec = prepare(reference.name, messages, kwargs)
    token_ids, _ = reference.inputs(messages, **processor_kwargs)
    config = reference.model.config
    assert prompt.token_ids.tolist() == token_ids
    positions = [position for image in prompt.images for position in image.positions.flat]
    assert positions == np.flatnonzero(prompt.token_ids == config.image_token_id).tolist()
    parts = [part for turn in messages for part in turn["content"] if "image_url" in part]
    mean, std = torch.tensor([spec.mean, spec.std])[..., None, None]
    for image, part in zip(prompt.images, parts, strict=True):
        assert image.positions[0, ..., 0].size <= spec.max_patches
        pixels = (torch.from_numpy(image.tiles) * spec.scale - mean) / std
        # One at a time, as some processors pad images to each other's size.
        _, expected = reference.inputs([{"role": "user", "content": [part]}], **processor_kwargs)
        if (places := expected.get("image_position_ids")) is not None:
            is_real = (places[0] >= 0).all(dim=1)  # Gemma 4's processor pads to its budget.
            expected = {
                one: expected[one][:, is_real] for one in ("pixel_values", "image_position_ids")
            }
        for name, value in tower_inputs(pixels, config).items():
            torch.testing.assert_close(torch.as_tensor(value), expected[name])


@pytest.mark.parametrize("name", CHATS)
def test_prompts_and_pixels_equal_the_processors(tiny_vision, name):
    assert_equal_to_the_processors(tiny_vision, CHATS[name])


SIZES = st.tuples(st.integers(1, 200), st.integers(1, 200))


@settings(max_examples=60)
@given(size=SIZES, least=st.integers(1, 4 * 64), most=st.integers(1, 40 * 64))
@example(size=(200, 1), least=4 * 64, most=40 * 64)
def test_qwen_takes_any_size_as_its_processor_does(tiny_vision_models, size, least, most):
    assert_equal_to_the_processors(
        tiny_vision_models("qwen3_vl"),
        chat([noise(*size)]),
        {"min_pixels": least, "max_pixels": most},
        size={"shortest_edge": least, "longest_edge": most},
    )


@settings(max_examples=60)
@given(size=SIZES, edge=st.integers(20, 64))
def test_pixtral_takes_any_size_as_its_processor_does(tiny_vision_models, size, edge):
    reference, messages = tiny_vision_models("mistral3"), chat([noise(*size)])
    kwargs = {"size": {"longest_edge": edge}}
    if min(size) * edge > max(size):
        assert_equal_to_the_processors(reference, messages, kwargs, **kwargs)
    else:  # The processor would leave nothing of the short side.
        assert 1 in prepare(reference.name, messages, kwargs)[0].images[0].positions.shape[1:3]


@settings(max_examples=40)
@given(size=SIZES)
@example(size=(1, 200))
def test_gemma4_takes_any_size_as_its_processor_does(tiny_vision_models, size):
    assert_equal_to_the_processors(tiny_vision_models("gemma4"), chat([noise(*size)]))


def test_gemma4_has_a_budget_of_tokens(tiny_vision_models):
    family = family_of(
        tiny_vision_models("gemma4").name, mm_processor_kwargs={"max_soft_tokens": 560}
    )
    asked = family.options, family.request_options({"max_soft_tokens": 140})
    grids = [family.grid((50, 50), one) for one in (*asked, family.in_low_detail(family.options))]
    assert grids == [(23, 23), (11, 11), (8, 8)]


def family_of(model, **keys):
    return setup_of(Config(model=str(model), **keys)).family


@pytest.fixture(scope="module")
def real_sized_qwen(tiny_vision_models, tmp_path_factory):
    """It has the patches and the limits of Qwen3-VL's checkpoints, and no use for its weights."""
    folder = tmp_path_factory.mktemp("qwen") / "model"
    shutil.copytree(tiny_vision_models("qwen3_vl").name, folder)
    for name, old, new in [
        ("config.json", '"patch_size": 4', '"patch_size": 16'),
        ("preprocessor_config.json", "2560", str(4096**2)),
        ("preprocessor_config.json", "256", str(256**2)),
    ]:
        (folder / name).write_text((folder / name).read_text().replace(old, new))
    return folder


@pytest.mark.parametrize(
    ("keys", "tokens"),
    [
        ({"device": "cpu"}, 1280),
        ({"device": "cuda"}, 4096),
        ({"mm_processor_kwargs": {"max_pixels": 4096**2}}, 16384),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 1024**2}}}, 1024),
    ],
)
def test_an_image_has_a_limit_on_its_tokens(real_sized_qwen, keys, tokens):
    family = family_of(real_sized_qwen, **keys)
    assert family.spec.max_patches == tokens
    assert 0.9 * tokens < len(family.content((8000, 6000), family.options)) <= tokens
    assert len(family.content((8000, 8000), family.in_low_detail(family.options))) == 256


def test_no_image_has_more_patches_than_the_engine_has_room_for(real_sized_qwen):
    family, rng = family_of(real_sized_qwen), np.random.default_rng(0)
    for width, height, least, most in (2 ** rng.uniform(0, [13, 13, 22, 22], (20_000, 4))).tolist():
        size, options = (int(width), int(height)), {"min_pixels": least, "max_pixels": most}
        if not family.is_too_thin(size, 0):
            assert 0 < np.prod(family.grid(size, options)) <= family.max_patches(options)


@pytest.mark.parametrize(
    ("family", "kwargs", "problem"),
    [
        ("qwen3_vl", {"fps": 2}, "has 'fps', and this model's options are: min_pixels, max_pixels"),
        ("qwen3_vl", {"size": 5}, "has 'size'"),
        ("qwen3_vl", {"max_pixels": "9"}, "needs a whole number .* as max_pixels"),
        ("qwen3_vl", {"min_pixels": 0}, "needs a whole number .* as min_pixels"),
        ("qwen3_vl", {"max_pixels": 9, "size": {"longest_edge": 8}}, "two values for max_pixels"),
        ("mistral3", {"max_pixels": 9}, "options are: size.longest_edge"),
        ("gemma4", {"max_soft_tokens": 9}, "one of 70, 140, 280, 560, 1120 as max_soft_tokens"),
        ("llava", {"max_pixels": 9}, "options are: none"),
    ],
)
def test_a_wrong_option_is_refused_by_name(tiny_vision_models, family, kwargs, problem):
    model = tiny_vision_models(family).name
    with pytest.raises(StartupError, match=f"^mm_processor_kwargs .*{problem}"):
        read_model(Config(model=model, mm_processor_kwargs=kwargs))
    with pytest.raises(RequestError, match=f"mm_processor_kwargs.*{problem}"):
        prepare(model, chat([A]), kwargs)


def test_a_request_cannot_have_larger_images_than_the_server(tiny_vision_models):
    model = tiny_vision_models("qwen3_vl").name
    for name in ("min_pixels", "max_pixels"):
        with pytest.raises(RequestError, match="tokens, over the 90 of the server's own"):
            prepare(model, chat([A]), {name: 100 * 64})
    with pytest.raises(RequestError, match="image 2 is 201x1, which is too thin"):
        prepare(model, chat([A, noise(201, 1)]))


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"language_model_only": True}, "language_model_only is set"),
        ({"model_impl": "transformers"}, "its images need the native family"),
        ({}, "the checkpoint has no preprocessor_config.json"),
    ],
)
def test_a_model_that_is_served_for_its_text_says_why(tiny_vision_models, tmp_path, keys, why):
    reference = tiny_vision_models("qwen3_vl")
    folder = shutil.copytree(reference.name, tmp_path / "model")
    if not keys:
        Path(folder, "preprocessor_config.json").unlink()
    setup = setup_of(Config(model=str(folder), **keys))
    assert setup.card.vision is None
    with pytest.raises(RequestError, match=f"takes no images here: {why}"):
        Reading(setup).read({"messages": CHATS["one"]})


@pytest.mark.parametrize("detail", ["high", "low"])
def test_smolvlm_prompts_and_pixels_equal_its_processors(detail):
    messages = chat(["Compare", noise(640, 480), "\nwith", noise(31, 997)])
    for part in messages[0]["content"][1::2]:
        part["image_url"]["detail"] = detail
    prompt, _ = prepare(SMOLVLM, messages)
    processor = AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    processor.image_processor.do_image_splitting = detail == "high"
    options = {"tokenize": True, "return_dict": True, "add_generation_prompt": True}
    expected = processor.apply_chat_template(messages, **options)
    assert prompt.token_ids.tolist() == expected["input_ids"][0]
    tiles = np.concatenate([image.tiles for image in prompt.images])
    assert tiles.dtype == np.uint8
    assert (
        np.abs(tiles / np.float32(127.5) - 1 - np.asarray(expected["pixel_values"][0])).max() < 1e-6
    )


@pytest.fixture(scope="module")
def idefics(tiny_vision_models):
    config = Config(model=tiny_vision_models("idefics3").name)
    return load_preprocessing(config, load_tokenizer(config))[1]


@settings(max_examples=300)
@given(
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    longest=st.sampled_from([20, 32, 64, 80, 97]),
    resize=st.booleans(),
    split=st.sampled_from([True, True, False]),
)
def test_the_grid_from_a_header_is_the_processors(idefics, size, longest, resize, split):
    idefics.processor = Idefics3ImageProcessorPil(
        size={"longest_edge": longest},
        max_image_size={"longest_edge": 32},
        do_resize=resize,
        do_image_splitting=split,
    )
    made = idefics.processor([noise(*size)], return_row_col_info=True)
    assert idefics._tiling(size) == (made["cols"][0][0] or 1, made["rows"][0][0] or 1)
