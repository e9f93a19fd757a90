import json
import shutil

import pytest
import torch

from engine.config import StartupError
from engine.layers.decoder import Decoder
from harness.engine.driving import generate, logits_seen, random_prompts, start
from harness.engine.meta_card import meta_card
from harness.models.shapes import save_config
from harness.models.text import save_tiny

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
YARN["original_max_position_embeddings"] = 64
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

ARCHITECTURES = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "multi-head": ("llama", {"num_key_value_heads": 6}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "yarn-tuned": ("llama", {"rope_parameters": YARN | {"beta_fast": 4.0, "truncate": False}}),
    "yarn-mscale": ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "yarn-factor": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.3}}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral-window": ("mistral", {"sliding_window": 19}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-biases": ("qwen3", {"head_dim": 32, "attention_bias": True}),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_equal_transformers_at_every_position(name, tmp_path):
    family, changes = ARCHITECTURES[name]
    reference = save_tiny(tmp_path, family, **changes)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    engine = start(tmp_path, max_num_batched_tokens=29)
    assert isinstance(engine.executor.runner.model, Decoder)
    [prompt] = random_prompts([100])
    logits, output = logits_seen(engine, {"prompt": prompt, "max_tokens": 40})
    expected = reference.logits(prompt + output[:-1])
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)


@pytest.fixture
def edited(tiny_llama, tmp_path):
    def edit(**changes):
        shutil.copytree(tiny_llama.name, tmp_path, dirs_exist_ok=True)
        file = tmp_path / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return tmp_path

    return edit


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "model_type.*gpt2"),
        ({"model_type": "novel"}, "model_type 'novel' is unknown"),
        ({"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ({"is_causal": False}, "attends both ways"),
        ({"use_bidirectional_attention": True}, "attends both ways"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type.*dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method.*hqq"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"hidden_size": "wide"}, "config.json.*hidden_size"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 64}, r"down_proj.weight has shape \[96, 136\]"),
        ({"num_hidden_layers": 2000, "intermediate_size": 10**8}, "too little memory: the weights"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(edited, changes, named):
    with pytest.raises(StartupError, match=named):
        start(edited(**changes), model_impl="native")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_model_len": 257}, "max_model_len is 257, over the model's 256"),
        (
            {"num_gpu_blocks_override": 31, "max_model_len": 249},
            "too little memory: the KV cache holds 248 tokens, and max_model_len is 249",
        ),
        (
            {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 1},
            "too little memory: the KV cache holds 0 tokens",
        ),
        ({"num_gpu_blocks_override": 10**12}, "too little memory: the KV cache asked for"),
    ],
)
def test_settings_that_cannot_fit_are_refused(tiny_llama, settings, named):
    with pytest.raises(StartupError, match=named):
        start(tiny_llama.name, **settings)


def test_a_broken_or_missing_shard_is_named(edited):
    shard = min(edited().glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(StartupError, match=f"cannot read the weights in {shard.name}"):
        start(shard.parent)
    shard.unlink()
    with pytest.raises(StartupError, match=f"has no {shard.name}"):
        start(shard.parent)


def test_dummy_weights_need_only_a_config(tiny_llama, tmp_path):
    shutil.copy(f"{tiny_llama.name}/config.json", tmp_path)
    job = {"prompt": [5, 6, 7], "max_tokens": 12, "temperature": 1}
    [output] = generate(start(tmp_path, load_format="dummy"), [job])
    assert len(set(output)) > 6


def test_the_cache_is_sized_from_free_memory(tiny_llama, monkeypatch):
    monkeypatch.setattr("engine.execution.startup.memory.free_bytes", lambda _: 2**26)
    engine = start(tiny_llama.name, num_gpu_blocks_override=None)
    block_bytes = 2 * 2 * 2 * 16 * 4 * 8
    assert engine.snapshot.stats()["kv_blocks"] == 2**26 // 4 // block_bytes


@pytest.mark.parametrize("prompt_tokens", [1, 40, 95])
def test_the_context_shrinks_to_the_cache_and_can_be_filled(tiny_llama, caplog, prompt_tokens):
    engine = start(tiny_llama.name, num_gpu_blocks_override=12)
    [warning] = caplog.messages
    assert warning.startswith("The context is 96 tokens")
    assert "For the model's 256, give the cache" in warning
    assert engine.scheduler.limits.max_model_len == 96

    [prompt], room = random_prompts([prompt_tokens]), 96 - prompt_tokens
    outputs = generate(engine, [{"prompt": prompt, "max_tokens": room, "n": 2}] * 2)
    assert outputs == [tiny_llama.greedy(prompt, room)] * 4


def test_a_context_that_fits_is_kept_without_a_warning(tiny_llama, caplog):
    engine = start(tiny_llama.name, num_gpu_blocks_override=32)
    assert (engine.scheduler.limits.max_model_len, caplog.messages) == (256, [])


def test_a_gpus_tables_shrink_with_the_context(tmp_path):
    folder = save_config("1b", tmp_path, num_hidden_layers=1)
    with meta_card() as card:
        engine = card.start(
            folder, max_model_len=None, num_gpu_blocks_override=20, enforce_eager=True
        )
    runner = engine.executor.runner
    assert (runner.limits.max_model_len, runner._block_table.shape[1]) == (20 * 16, 20)
