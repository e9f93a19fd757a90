import json
import shutil

import pytest
import torch

from engine.config import EngineConfig, StartupError
from engine.models.info import read_info
from harness.engine.driving import logits_seen, random_prompts, start
from harness.models.text import TINY, Reference

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
LINEAR = {"rope_type": "linear", "factor": 2.0}
OLDER_FILE = {"rope_theta": 5e5, "rope_scaling": LINEAR}
NEWER_FILE = {"rope_parameters": LINEAR | {"rope_theta": 5e5}}


def info_of(folder, fields, overrides):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_info(EngineConfig(model=str(folder), hf_overrides=overrides))


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_the_logits_are_those_of_an_edited_config(tiny_llama, tmp_path, model_impl):
    overrides = {"rope_parameters": YARN | {"rope_theta": 500.0}, "rms_norm_eps": 0.1}
    file = shutil.copytree(tiny_llama.name, tmp_path / "edited") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | overrides))
    engine = start(
        tiny_llama.name, hf_overrides=overrides, model_impl=model_impl, max_model_len=400
    )
    [prompt] = random_prompts([300])
    logits, _ = logits_seen(engine, {"prompt": prompt, "max_tokens": 1})
    torch.testing.assert_close(logits, Reference(file.parent).logits(prompt), atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("file", [OLDER_FILE, NEWER_FILE], ids=["older", "newer"])
@pytest.mark.parametrize(
    ("overrides", "rope", "context"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5e5}, 2048),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 5e5}, 2048),
        ({"rope_parameters": YARN | {"rope_theta": 7.0}}, YARN | {"rope_theta": 7.0}, 2048),
        ({"rope_theta": 7.0}, LINEAR | {"rope_theta": 7.0}, 256),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 5e5}, 256),
        ({"max_position_embeddings": 999}, LINEAR | {"rope_theta": 5e5}, 999),
    ],
)
def test_rope_is_overridden_in_either_spelling(tmp_path, file, overrides, rope, context):
    info = info_of(tmp_path, TINY | file | {"model_type": "llama"}, overrides)
    assert (info.source.rope_parameters, info.max_model_len) == (rope, context)


def test_one_kind_of_layer_keeps_its_rope_when_the_other_changes(tmp_path):
    sliding = {"rope_type": "default", "rope_theta": 77.0}
    ropes = {"full_attention": sliding, "sliding_attention": sliding}
    full = {"full_attention": LINEAR | {"rope_theta": 5.0}}
    fields = TINY | {"model_type": "gemma3_text", "rope_parameters": ropes}
    info = info_of(tmp_path, fields, {"rope_parameters": full})
    assert info.source.rope_parameters == ropes | full


def test_a_part_keeps_its_other_fields(tmp_path):
    fields = {"model_type": "llava", "text_config": TINY | {"model_type": "llama"}}
    info = info_of(tmp_path, fields, {"text_config": {"max_position_embeddings": 64}})
    assert (info.max_model_len, info.vocab_size) == (64, TINY["vocab_size"])


def test_an_unknown_model_type_can_be_replaced(tmp_path):
    info = info_of(tmp_path, TINY | {"model_type": "novel"}, {"model_type": "qwen2"})
    assert info.native.architecture == "Qwen2ForCausalLM"


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"hidden_size": "wide"}, "config.json with hf_overrides.*hidden_size"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"model_type": ["llama"]}, "is unknown to transformers"),
    ],
)
def test_a_bad_override_is_named(tmp_path, overrides, named):
    with pytest.raises(StartupError, match=named):
        info_of(tmp_path, TINY | {"model_type": "llama"}, overrides)
