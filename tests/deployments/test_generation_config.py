"""What a checkpoint's files say of how it generates."""

import json
import shutil

import pytest
from transformers import GenerationConfig

from deployments.config import Config
from deployments.model_card import read_model
from engine.config import StartupError
from harness.models.text import TINY, Reference
from tests.pipeline import Pipeline


@pytest.fixture
def folder(small_model, tmp_path):
    return shutil.copytree(small_model.name, tmp_path / "model")


def write(folder, generation):
    (folder / "generation_config.json").write_text(json.dumps(generation))


@pytest.mark.parametrize(
    ("generation", "overrides", "expected"),
    [
        ({}, {}, {7, 8}),
        ({"eos_token_id": None}, {}, {7, 8}),
        ({"eos_token_id": 9}, {}, {9}),
        ({"eos_token_id": 9}, {"eos_token_id": 10}, {10}),
        ({"eos_token_id": 9}, {"text_config": {"eos_token_id": 11}}, {11}),
    ],
)
def test_a_wrapped_text_model_ends_on_its_own_tokens(folder, generation, overrides, expected):
    text = TINY | {"model_type": "mistral", "eos_token_id": [7, 8]}
    fields = {"model_type": "mistral3", "text_config": text}
    assert GenerationConfig.from_model_config(dict(fields)).eos_token_id == [7, 8]
    (folder / "config.json").write_text(json.dumps(fields))
    write(folder, generation)
    card, tokenizer = read_model(Config(model=str(folder), hf_overrides=overrides))
    assert set(card.eos_token_ids) == {tokenizer.eos_token_id, *expected}


def test_suppressed_tokens_are_those_of_transformers(small_model, folder):
    usual = small_model.greedy([5, 6], 8)
    write(folder, {"suppress_tokens": usual[:2]})
    expected, pipeline = Reference(folder).greedy([5, 6], 8), Pipeline(folder)
    assert expected != usual
    for more in ({}, {"logit_bias": {"3": -1}}):
        reply = pipeline.ask(
            prompt=[5, 6], max_tokens=8, temperature=0, return_token_ids=True, **more
        )
        assert reply["choices"][0]["token_ids"] == expected


@pytest.mark.parametrize(
    "field",
    [
        {"no_repeat_ngram_size": 3},
        {"suppress_tokens": [10**6]},
        {"stop_strings": ["a"]},
        {"typical_p": 0.5},
    ],
    ids=str,
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(folder, field):
    write(folder, field)
    with pytest.raises(StartupError, match=f"{min(field)}.*set generation_config to vllm"):
        read_model(Config(model=str(folder)))
    read_model(Config(model=str(folder), generation_config="vllm"))


def test_settings_that_change_nothing_are_accepted(folder):
    # Older releases of transformers wrote out every default.
    write(folder, GenerationConfig._get_default_generation_params())
    assert read_model(Config(model=str(folder)))[0].defaults.top_k == 50


def test_pooler_config_is_refused_for_a_model_that_generates(small_model):
    with pytest.raises(StartupError, match=r"pooler_config.*set runner to pooling"):
        read_model(Config(model=small_model.name, pooler_config={"pooling_type": "MEAN"}))
