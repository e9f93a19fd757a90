"""Every native family and weight format gives on several ranks what it gives on one."""

import numpy as np
import pytest

from engine.config import StartupError
from engine.models.info import read_info
from harness.engine.driving import config_for, random_prompts, request, start
from tests.engine.sharding.threads import sharded
from tests.families import FAMILIES, WRAPPERS, save_family
from tests.packing import FORMATS, pack, pack_mxfp4

# Four ranks share two KV heads. The MLP splits unevenly, and inside quantized groups.
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 128}
CRAMPED = {"max_num_batched_tokens": 24, "max_num_seqs": 3, "max_num_beams": 2}
SIZES = pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.long), 4])


def scores_of(engine):
    """The tokens of a mixed batch, and the log-probabilities at every position."""
    for number, prompt in enumerate(random_prompts([29, 4])):
        engine.receive(request(prompt, 3, first_id=number, logprobs=3, prompt_logprobs=3))
    batches = []
    while not engine.idle:
        batches += engine.step().values()
    tokens = [token for batch in batches for token in batch.token_ids]
    return tokens, np.concatenate([one.scores for one in batches if one.scores is not None])


def assert_ranks_equal_one(folder, size, **settings):
    tokens, scores = scores_of(start(folder, **CRAMPED | settings))
    assert len(scores) > 100
    with sharded(folder, size, **CRAMPED | settings) as engine:
        found_tokens, found = scores_of(engine)
    assert found_tokens == tokens
    np.testing.assert_allclose(found["logprob"], scores["logprob"], atol=2e-4)
    for field in set(scores.dtype.names) - {"logprob"}:
        assert np.array_equal(found[field], scores[field]), field


@SIZES
@pytest.mark.parametrize("name", [*FAMILIES, *WRAPPERS])
def test_a_family(tmp_path, name, size):
    assert_ranks_equal_one(save_family(tmp_path, name, **HEADS).name, size)


@SIZES
@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("llama", format) for format in FORMATS),
        ("phi3", "gptq-ordered"),
        ("mixtral", "gptq-ordered"),
        ("qwen3_5_text", "gptq-ordered"),
        ("qwen3_5_moe_text", "awq"),
        ("granitemoe", "fp8-block"),
        ("deepseek_v3", "fp8-block"),
        pytest.param("granitemoehybrid", "fp8-block", marks=pytest.mark.long),
        *(
            pytest.param(name, format, marks=pytest.mark.long)
            for name in ("gemma4_unified_text", "glm4_moe_lite", "nemotron_h", "qwen3_next")
            for format in ("awq", "fp8-block", "gptq-ordered")
        ),
        ("qwen3_moe", "modelopt-nvfp4"),
    ],
)
def test_a_format(tmp_path, family, format, size):
    pack(save_family(tmp_path, family, **HEADS), tmp_path, format)
    assert_ranks_equal_one(tmp_path / "packed", size)


@SIZES
def test_mxfp4(tmp_path, size):
    pack_mxfp4(save_family(tmp_path, "gpt_oss", **HEADS), tmp_path)
    assert_ranks_equal_one(tmp_path / "packed", size)


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "int8"},
        {"quantization": "fp8"},
        {"load_format": "dummy"},
        {"enforce_eager": True},
    ],
    ids=str,
)
def test_a_setting(tmp_path, settings):
    reference = save_family(tmp_path, "llama", attention_bias=True, mlp_bias=True, **HEADS)
    assert_ranks_equal_one(reference.name, 2, **settings)


@pytest.mark.parametrize(("family", "format"), [("olmo2", "gptq-ordered"), ("mixtral", "awq")])
def test_the_reference_kernels_of_a_gpus_kernels(tmp_path, family, format, like_a_gpu):
    pack(save_family(tmp_path, family, **HEADS), tmp_path, format)
    assert_ranks_equal_one(tmp_path / "packed", 2, gpu_kernels="torch")


def test_more_ranks_than_the_vocabulary_fills(tmp_path):
    """The last rank has no real token."""
    reference = save_family(tmp_path, "llama", tie_word_embeddings=True, **HEADS)
    assert_ranks_equal_one(reference.name, 8)


@pytest.mark.parametrize(
    ("family", "changes", "size", "message"),
    [
        ("llama", {}, 4, "6 attention heads with 2 KV heads cannot be split 4 ways.*: 1, 2, 6$"),
        ("llama", {}, 3, "These sizes work: 1, 2, 6$"),
        ("mixtral", {"intermediate_size": 16}, 6, "MLPs of width 16 .*: 1, 2$"),
        ("qwen3_5_text", {}, 6, "4 linear-attention heads with 2 key heads .*: 1, 2$"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(
    tmp_path, family, changes, size, message
):
    folder = save_family(tmp_path, family, **changes).name
    with pytest.raises(StartupError, match=message):
        read_info(config_for(folder, tensor_parallel_size=size))


def test_a_transformers_class_is_refused(tiny_llama):
    with pytest.raises(StartupError, match="tensor parallelism needs a native family"):
        read_info(config_for(tiny_llama.name, tensor_parallel_size=2, model_impl="transformers"))
