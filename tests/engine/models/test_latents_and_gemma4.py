"""What sets DeepSeek V3 and Gemma 4 apart, beyond the logits that `test_families.py` compares."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from engine.config import StartupError
from engine.execution.runner import cache_layout
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.quantized import FP8
from engine.models.info import read_info
from harness.engine.driving import (
    assert_every_row_equals,
    config_for,
    logits_seen,
    random_prompts,
    start,
)
from harness.models.shapes import save_config
from tests.engine.kernels.conftest import CPU_TARGETS
from tests.engine.models.test_tensors import save_changed, save_with_scales
from tests.families import save_family
from tests.packing import edit_config

JOB = {"prompt": random_prompts([40])[0], "max_tokens": 4}
BOTH = pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text"])


def bytes_per_token(folder):
    shape = read_info(config_for(folder)).native.shape
    layout = cache_layout(shape, CpuKernels(torch.bfloat16), 16)
    return layout.block_bytes * len(layout.groups) / 16


def test_a_token_takes_its_latents_bytes_and_no_more(tiny_family, tmp_path):
    assert (
        bytes_per_token(save_config("deepseek-v3", tmp_path, num_hidden_layers=61)) == 61 * 576 * 2
    )
    sizes = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 2**20, "block_size": 16}
    engine = start(tiny_family("deepseek_v3").name, **sizes)
    assert engine.snapshot.kv_blocks == 2**20 // (2 * 16 * (32 + 8) * 4)


def test_layers_that_share_a_cache_add_nothing_to_it(tmp_path):
    assert len(read_info(config_for(save_config("gemma4-e4b", tmp_path))).native.shape.caches) == 2


@BOTH
def test_pages_go_to_host_memory_and_back(tiny_family, name):
    reference, prompts = tiny_family(name), random_prompts([75] * 4)
    engine = start(reference.name, num_gpu_blocks_override=24, max_model_len=96)
    for prompt in prompts * 2:
        assert_every_row_equals(reference, engine, [{"prompt": prompt, "max_tokens": 3}])
    assert engine.scheduler.lifecycle.hits_by_tier["host"] >= 3 * 72


@BOTH
@pytest.mark.parametrize("target", ["host", "wide"])
def test_bfloat16_is_about_as_near_as_transformers_own(tiny_family, name, target, monkeypatch):
    reference, kernels = tiny_family(name), CpuKernels(torch.bfloat16, 1, CPU_TARGETS[target])
    monkeypatch.setattr("engine.execution.startup.runner.first_kernels", lambda *_: kernels)
    ours, _ = logits_seen(start(reference.name, dtype="bfloat16"), JOB | {"max_tokens": 1})
    model = AutoModelForCausalLM.from_pretrained(reference.name, dtype=torch.bfloat16)
    theirs, exact = model(torch.tensor([JOB["prompt"]])).logits[0], reference.logits(JOB["prompt"])
    assert (ours - exact).abs().median() < 1.2 * (theirs - exact).abs().median()


def test_an_fp8_cache_holds_latents_by_the_checkpoints_scale(tiny_family, tmp_path, monkeypatch):
    reference, expand = tiny_family("deepseek_v3"), DeepseekV3Attention.expand_kv

    def rounded(self, latents, keys):
        return expand(self, (latents / 0.013).to(FP8).float() * 0.013, keys.to(FP8).float())

    engine = start(save_with_scales(reference, tmp_path, {"k_scale": 0.013}), kv_cache_dtype="fp8")
    logits, _ = logits_seen(engine, JOB | {"max_tokens": 1})
    monkeypatch.setattr(DeepseekV3Attention, "expand_kv", rounded)
    assert (logits - reference.logits(JOB["prompt"])).abs().amax(1).median() < 1e-3


def test_layers_that_share_an_fp8_cache_take_its_owners_scales(tiny_family, tmp_path, monkeypatch):
    reference, attend = tiny_family("gemma4_text"), torch.nn.functional.scaled_dot_product_attention
    scales = {
        f"model.layers.{layer}.self_attn.{part}_scale": torch.tensor(value)
        for layer in (0, 1)
        for part, value in (("k", 0.02), ("v", 0.3))
    }
    name = save_changed(reference, tmp_path, lambda held: held.update(scales))
    logits, _ = logits_seen(start(name, kv_cache_dtype="fp8"), JOB | {"max_tokens": 1})
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda q, k, v, **options: attend(
            q, (k / 0.02).to(FP8).float() * 0.02, (v / 0.3).to(FP8).float() * 0.3, **options
        ),
    )
    assert (logits - reference.logits(JOB["prompt"])).abs().amax(1).median() < 1e-3


def test_unused_keys_of_layers_that_share_a_cache_may_be_in_the_files(tiny_family, tmp_path):
    reference, layer = tiny_family("gemma4_text"), "model.layers.2.self_attn"
    extras = {
        f"{layer}.k_proj.weight": torch.ones(32, 96),
        f"{layer}.k_norm.weight": torch.ones(16),
    }
    name = save_changed(reference, tmp_path, lambda held: held.update(extras))
    assert_every_row_equals(reference, start(name), [JOB])


def test_a_small_gemma_without_experts_ties_its_head(tmp_path):
    changes = {"enable_moe_block": False, "tie_word_embeddings": True, "attention_k_eq_v": False}
    reference = save_family(tmp_path, "gemma4_text", **changes)
    assert_every_row_equals(reference, start(tmp_path, enforce_eager=True), [JOB])


def test_kimi_k2_needs_no_code_from_its_repository(tiny_family, tmp_path):
    reference = tiny_family("deepseek_v3")
    reference.model.save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="kimi_k2", auto_map={"AutoConfig": "absent.DeepseekV3Config"})
    assert_every_row_equals(reference, start(tmp_path, model_impl="native"), [JOB])


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("gemma4_text", "vocab_size_per_layer_input", 100),
        ("gemma4_text", "num_kv_shared_layers", 4),
    ],
)
def test_what_the_layers_lack_is_refused_by_name(tiny_family, name, field, value):
    with pytest.raises(StartupError, match=field):
        start(tiny_family(name).name, hf_overrides={field: value}, model_impl="native")


@pytest.mark.parametrize(
    ("name", "words"), [("deepseek_v3", "value head size"), ("gemma4_unified_text", "mix of")]
)
def test_neither_runs_as_its_transformers_class(tiny_family, name, words):
    with pytest.raises(StartupError, match=words):
        start(tiny_family(name).name, model_impl="transformers")
