"""Models that run through their transformers class."""

import json

import pytest
import torch

from engine.config import StartupError
from engine.models.wrapped import WrappedDecoder
from harness.engine.beams import assert_same_beams, scored, search
from harness.engine.driving import generate, logits_seen, random_prompts, start
from harness.models.text import save_tiny
from tests.packing import edit_config

LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gemma2": (
        "gemma2",
        {"head_dim": 32, "sliding_window": 19, "attn_logit_softcapping": 2.0}
        | {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 20},
    ),
    "gemma3": ("gemma3_text", {"head_dim": 32, "sliding_window": 19}),
    "phi3": ("phi3", {"sliding_window": 30}),
    "phi3-longrope": (
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 160},
    ),
    "olmo2": ("olmo2", {}),
    "gpt-neox": ("gpt_neox", {}),
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 25}),
    "window-only-in-the-mask": ("phimoe", EXPERTS | {"sliding_window": 25}),
    "scaled-head": ("granite", {"logits_scaling": 3.0, "embedding_multiplier": 2.0}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
}


def tiny(folder, family, **changes):
    return save_tiny(folder, family, pad_token_id=None, bos_token_id=1, eos_token_id=2, **changes)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_and_batches_equal_transformers(name, tmp_path):
    reference = tiny(tmp_path, ARCHITECTURES[name][0], **ARCHITECTURES[name][1])
    engine = start(tmp_path, max_num_batched_tokens=29, model_impl="transformers")
    assert isinstance(engine.executor.runner.model, WrappedDecoder)
    prompt, *others = random_prompts([100, 3, 40, 17])
    logits, output = logits_seen(engine, {"prompt": prompt, "max_tokens": 20})
    expected = reference.logits(prompt + output[:-1])
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)

    crowd = [*others, prompt[:50]]
    outputs = generate(engine, [{"prompt": one, "max_tokens": 9} for one in crowd])
    assert outputs == [reference.greedy(one, 9) for one in crowd]
    assert engine.snapshot.stats()["prefix_cache_hits"] == 48


def test_beams_equal_transformers(tmp_path):
    reference = tiny(tmp_path, "gemma2", **ARCHITECTURES["gemma2"][1])
    job = {"prompt": random_prompts([70])[0], "width": 12, "max_tokens": 9}
    [beams] = search(start(tmp_path, model_impl="transformers"), [job])
    assert_same_beams(scored(beams), reference.beams(**job))


def test_graphs_padding_and_running_ahead(engine_of, tiny_llama):
    prompts, engine = random_prompts([5, 30, 12]), engine_of(model_impl="transformers")
    outputs = generate(engine, [{"prompt": prompt, "max_tokens": 9} for prompt in prompts])
    assert outputs == [tiny_llama.greedy(prompt, 9) for prompt in prompts]


@pytest.mark.parametrize(
    ("family", "changes", "settings", "named"),
    [
        ("bloom", {}, {}, "BloomForCausalLM does not support transformers' attention interface"),
        ("gpt_oss", EXPERTS | {"head_dim": 16}, {}, "attention takes s_aux"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "layer_types.*conv"),
        ("gemma3_text", {"use_bidirectional_attention": True}, {}, "is_causal"),
        (*ARCHITECTURES["phi3-longrope"], {"max_model_len": 161}, "160, as longrope's long"),
    ],
    ids=["no interface", "sinks", "convolutions", "not causal", "longrope"],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, family, changes, settings, named):
    tiny(tmp_path, family, **changes)
    with pytest.raises(StartupError, match=named):
        start(tmp_path, model_impl="transformers", **settings)


def test_missing_weights_are_refused_and_dummy_ones_need_none(tmp_path):
    tiny(tmp_path, "olmo")
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(StartupError, match=r"lacks the tensor model\.layers\.2"):
        start(tmp_path)
    job = {"prompt": [5, 6, 7], "max_tokens": 12, "temperature": 1}
    [output] = generate(start(tmp_path, load_format="dummy"), [job])
    assert len(set(output)) > 6


REMOTE_CODE = """
import pathlib
import transformers

pathlib.Path({witness!r}).touch()

class OwnConfig(transformers.Olmo2Config):
    model_type = "own"

class OwnModel(transformers.Olmo2ForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        if config.mixes:
            self.model.norm.register_forward_hook(lambda *call: call[2].cumsum(1))
"""


def test_a_native_family_leaves_its_repositorys_old_code_alone(tmp_path):
    reference, witness = tiny(tmp_path, "phi3"), tmp_path / "ran"
    (tmp_path / "own.py").write_text(REMOTE_CODE.format(witness=str(witness)))
    edit_config(tmp_path, auto_map={"AutoConfig": "own.OwnConfig"})
    job = {"prompt": [5, 6, 7], "max_tokens": 6}
    assert generate(start(tmp_path, trust_remote_code=True), [job]) == [reference.greedy(**job)]
    assert not witness.exists()


def test_remote_code_runs_only_if_trusted_and_may_not_mix_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "own"))
    reference, witness, file = tiny(tmp_path, "olmo2"), tmp_path / "ran", tmp_path / "config.json"
    (tmp_path / "own.py").write_text(REMOTE_CODE.format(witness=str(witness)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    fields = json.loads(file.read_text()) | {"model_type": "own", "auto_map": classes}
    fields |= {"architectures": ["OwnModel"], "mixes": False}
    file.write_text(json.dumps(fields))
    with pytest.raises(StartupError, match="set trust_remote_code"):
        start(tmp_path)
    assert not witness.exists()

    job = {"prompt": [5, 6, 7], "max_tokens": 6}
    assert generate(start(tmp_path, trust_remote_code=True), [job]) == [reference.greedy(**job)]
    file.write_text(json.dumps(fields | {"mixes": True}))
    with pytest.raises(StartupError, match="OwnModel mixes tokens outside attention"):
        start(tmp_path, trust_remote_code=True)
