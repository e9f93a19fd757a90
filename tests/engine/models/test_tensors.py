"""Tensors that a checkpoint has beside those that its config.json implies, or in their place."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.config import StartupError
from engine.kernels.quantized import FP8, LARGEST_FP8
from harness.engine.driving import (
    assert_every_row_equals,
    generate,
    logits_seen,
    random_prompts,
    start,
)
from harness.models.text import Reference
from tests.engine.sharding.threads import sharded
from tests.packing import edit_config, pack

JOB = {"prompt": random_prompts([30])[0], "max_tokens": 3}
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def save_changed(reference, folder, change, **fields):
    """`change` edits the dictionary of tensors."""
    reference.model.save_pretrained(folder)
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, **fields)
    return str(folder)


@pytest.mark.parametrize(
    ("change", "is_shared"),
    [
        (lambda tensors: None, False),
        (lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}), True),
        (lambda tensors: tensors.pop(EMBEDDING), True),
    ],
    ids=["a head of its own", "a copy of the embedding", "only the head"],
)
def test_a_tie_in_the_config_yields_to_the_files(tiny_llama, tmp_path, change, is_shared):
    reference = Reference(save_changed(tiny_llama, tmp_path, change, tie_word_embeddings=True))
    assert_every_row_equals(reference, engine := start(tmp_path), [JOB])
    model = engine.executor.runner.model
    assert (model.head is model.embedding) == is_shared
    saved = start(tiny_llama.name).summary.weight_bytes - engine.summary.weight_bytes
    assert saved == is_shared * reference.model.lm_head.weight.nbytes


def test_its_own_head_serves_however_the_model_runs(tiny_llama, tmp_path):
    name = save_changed(tiny_llama, tmp_path, lambda _: None, tie_word_embeddings=True)
    assert_every_row_equals(tiny_llama, start(name, model_impl="transformers"), [JOB])
    quantized = pack(Reference(name), tmp_path, "fp8-tensor")
    assert_every_row_equals(quantized, start(tmp_path / "packed"), [JOB])
    with sharded(name, 2) as engine:
        assert generate(engine, [JOB]) == [tiny_llama.greedy(**JOB)]


# What the writers of real checkpoints call the scales of the keys and of the values.
SCALE_NAMES = [
    ("k_scale", "v_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("qkv_proj.k_scale", "qkv_proj.v_scale"),
    ("kv_scale", "kv_scale"),
]


def save_with_scales(reference, folder, scales):
    def add(tensors):
        for name, scale in scales.items():
            for layer in (0, 1):
                tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)

    return save_changed(reference, folder, add)


def assert_the_cache_is_scaled(reference, name, key_scale, value_scale, monkeypatch):
    def stored(numbers, scale):
        return (numbers / scale).clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8).float() * scale

    logits, output = logits_seen(start(name, kv_cache_dtype="fp8"), JOB)
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda q, k, v, **more: attend(q, stored(k, key_scale), stored(v, value_scale), **more),
    )
    errors = (logits - reference.logits(JOB["prompt"] + output[:-1])).abs().amax(1)
    # A number on the edge between two codes may round either way, which later rows then see.
    assert errors.median() < 1e-3
    assert errors.max() < 0.1


@pytest.mark.parametrize(("key", "value"), SCALE_NAMES)
def test_an_fp8_cache_takes_the_checkpoints_scales(tiny_llama, tmp_path, monkeypatch, key, value):
    scales = {key: 0.013, value: 0.007}
    name = save_with_scales(tiny_llama, tmp_path, scales)
    assert_the_cache_is_scaled(tiny_llama, name, scales[key], scales[value], monkeypatch)


def test_scales_follow_a_norm_and_the_largest_serves_all_heads(tiny_family, tmp_path, monkeypatch):
    reference, scales = tiny_family("qwen3"), {"k_scale": [[[0.002]], [[0.005]]], "v_scale": [0.3]}
    name = save_with_scales(reference, tmp_path, scales)
    assert_every_row_equals(reference, start(name), [JOB])
    assert_the_cache_is_scaled(reference, name, 0.005, 0.3, monkeypatch)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_ranks_scale_their_caches_as_one_does(tiny_family, tmp_path, family):
    name = save_with_scales(tiny_family(family), tmp_path, {"k_scale": 0.003, "v_scale": 0.002})
    with sharded(name, 2, kv_cache_dtype="fp8") as engine:
        assert generate(engine, [JOB]) == generate(start(name, kv_cache_dtype="fp8"), [JOB])


@pytest.mark.parametrize(
    ("scale", "settings", "words"),
    [
        (0.0, {}, r"layers\.0\.self_attn\.k_scale is 0\.0"),
        (0.5, {"model_impl": "transformers"}, "k_scale needs a native family"),
    ],
)
def test_a_scale_that_cannot_be_used_is_refused(tiny_llama, tmp_path, scale, settings, words):
    name = save_with_scales(tiny_llama, tmp_path, {"k_scale": scale})
    with pytest.raises(StartupError, match=words):
        start(name, kv_cache_dtype="fp8", **settings)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
@pytest.mark.parametrize(
    "extra", ["model.layers.1.self_attn.q_proj.bias", "model.layers.0.self_attn.q_norm.weight"]
)
def test_a_tensor_that_its_layer_has_no_use_for_is_refused(tiny_llama, tmp_path, extra, model_impl):
    name = save_changed(tiny_llama, tmp_path, lambda held: held.update({extra: torch.ones(96)}))
    with pytest.raises(StartupError, match=f"has the tensor {extra}"):
        start(name, model_impl=model_impl)


def test_tensors_that_change_no_answer_are_left_alone(tiny_llama, tmp_path):
    extras = {
        "model.layers.0.self_attn.o_proj.bias": torch.zeros(96),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "model.layers.2.enorm.weight": torch.ones(96),
        "mtp.layers.0.input_layernorm.weight": torch.ones(96),
    }
    name = save_changed(tiny_llama, tmp_path, lambda tensors: tensors.update(extras))
    assert_every_row_equals(tiny_llama, start(name), [JOB])
