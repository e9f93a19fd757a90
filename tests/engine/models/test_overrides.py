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


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
def test_one_kind_of_layer_keeps_its_rope_when_the_other_changes(tmp_path, spelling):
    sliding = {"rope_type": "default", "rope_theta": 77.0}
    ropes = {"full_attention": sliding, "sliding_attention": sliding}
    full = {"full_attention": LINEAR | {"rope_theta": 5.0}}
    fields = TINY | {"model_type": "gemma3_text", "rope_parameters": ropes}
    assert info_of(tmp_path, fields, {spelling: full}).source.rope_parameters == ropes | full
    for for_no_kind in ({spelling: LINEAR}, {spelling: None}, {"rope_theta": 5.0}):
        with pytest.raises(StartupError, match="for each of full_attention, sliding_attention"):
            info_of(tmp_path, fields, for_no_kind)


def test_gemmas_older_file_takes_one_set_for_its_full_attention(tmp_path):
    fields = TINY | OLDER_FILE | {"model_type": "gemma3_text"}
    overrides = {"rope_parameters": YARN, "rope_local_base_freq": 77.0}
    assert info_of(tmp_path, fields, overrides).source.rope_parameters == {
        "full_attention": YARN | {"rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 77.0},
    }


def test_a_part_keeps_its_other_fields(tmp_path):
    fields = {"model_type": "llava", "text_config": TINY | {"model_type": "llama"}}
    info = info_of(tmp_path, fields, {"text_config": {"max_position_embeddings": 64}})
    assert (info.max_model_len, info.vocab_size) == (64, TINY["vocab_size"])


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"max_position_embeddings": 64}, "max_position_embeddings belongs under text_config"),
        ({"rope_scaling": YARN}, "rope_scaling belongs under text_config"),
        ({"vocab_size": 64}, "vocab_size belongs under text_config"),
        ({"text_config": {"hiden_size": 64}}, "no field text_config.hiden_size; did you mean"),
        ({"vision_config": {"rope_theta": 1.0}}, "no field vision_config.rope_theta"),
    ],
)
def test_a_field_in_the_wrong_part_is_named(tmp_path, overrides, named):
    fields = {"model_type": "llava", "vocab_size": 211}
    with pytest.raises(StartupError, match=named):
        info_of(tmp_path, fields | {"text_config": TINY | {"model_type": "llama"}}, overrides)


def test_a_field_that_the_model_reads_needs_no_place_in_the_file(tmp_path):
    overrides = {"head_dim": 8, "use_sliding_window": True, "torch_dtype": "float16"}
    info = info_of(tmp_path, TINY | {"model_type": "qwen2", "own": 1}, overrides | {"own": 2})
    assert (info.native.shape.head_dim, info.source.dtype) == (8, torch.float16)


def test_an_unknown_model_type_can_be_replaced(tmp_path):
    info = info_of(tmp_path, TINY | {"model_type": "novel"}, {"model_type": "qwen2"})
    assert info.native.architecture == "Qwen2ForCausalLM"


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"hidden_size": "wide"}, "config.json with hf_overrides.*hidden_size"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"model_type": ["llama"]}, "is unknown to transformers"),
        ({"rope_thetta": 5.0}, "no field rope_thetta; did you mean rope_theta"),
        ({"temperature": 0.5}, "no field temperature"),
        ({"sliding_window": 5}, "no field sliding_window"),
        ({"text_config": {"vocab_size": 5}}, "no field text_config"),
        ({"rope_scaling": YARN | {"beta_fst": 2}}, "no field rope_scaling.beta_fst"),
    ],
)
def test_a_bad_override_is_named(tmp_path, overrides, named):
    with pytest.raises(StartupError, match=named):
        info_of(tmp_path, TINY | {"model_type": "llama"}, overrides)
