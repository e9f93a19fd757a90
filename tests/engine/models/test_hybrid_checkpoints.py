"""The configs and tensors of published hybrids, in files that have headers and no values."""

import math
from unittest.mock import patch

import pytest

from engine.models.checkpoints.weights import HeadersOnly
from engine.models.info import read_info
from engine.models.loading import Loader
from tests.engine.models.test_vision_checkpoints import (
    attention,
    decoder,
    mlp,
    save_hollow,
    shapes_of,
    sizes,
    under,
)


def mamba(hidden, heads, values, channels):
    tensors = {"{A_log,D,dt_bias}": [heads], "norm.weight": [values]}
    tensors |= {"conv1d.weight": [channels, 1, 4], "conv1d.bias": [channels]}
    tensors["in_proj.weight"] = [values + channels + heads, hidden]
    return tensors | {"out_proj.weight": [hidden, values]}


def granite_4_h_tiny():
    kinds = ["attention" if at % 10 == 5 else "mamba" for at in range(40)]
    config = sizes(1536, 512, 40, 12, 4, vocab_size=100352, tie_word_embeddings=True)
    config |= {"layer_types": kinds, "position_embedding_type": "nope", "rope_scaling": None}
    config |= {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128}
    config |= {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024}
    experts = {"input_linear.weight": [64, 1024, 1536], "output_linear.weight": [64, 1536, 512]}
    shared = {"input_linear.weight": [2048, 1536], "output_linear.weight": [1536, 1024]}
    layer = under("block_sparse_moe", experts | {"router.layer.weight": [64, 1536]})
    tensors = decoder(100352, 1536, 40, layer | under("shared_mlp", shared))
    mixers = {"mamba": under("mamba", mamba(1536, 48, 3072, 3328))}
    mixers["attention"] = under("self_attn", attention(1536, 1536, 512))
    for at, kind in enumerate(kinds):
        tensors |= under(f"layers.{at}", mixers[kind])
    return "granitemoehybrid", config, under("model", tensors)


def ungated(hidden, width):
    return {"up_proj.weight": [width, hidden], "down_proj.weight": [hidden, width]}


def nemotron(pattern, config, mixers):
    hidden = config["hidden_size"]
    config |= {"hybrid_override_pattern": pattern, "architectures": ["NemotronHForCausalLM"]}
    config["auto_map"] = {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"}
    tensors = {"embeddings.weight": [131072, hidden], "norm_f.weight": [hidden]}
    for at, kind in enumerate(pattern):
        tensors |= under(f"layers.{at}", under("mixer", mixers[kind]) | {"norm.weight": [hidden]})
    return "nemotron_h", config, under("backbone", tensors) | {"lm_head.weight": [131072, hidden]}


def nemotron_nano_2_9b():
    config = sizes(4480, 15680, 56, 40, 8, mamba_head_dim=80, time_step_limit=[0.0, math.inf])
    mixers = {"M": mamba(4480, 128, 10240, 12288), "*": attention(4480, 5120, 1024)}
    mixers["-"] = ungated(4480, 15680)
    return nemotron("M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-", config, mixers)


def nemotron_3_nano():
    config = sizes(2688, 1856, 52, 32, 2, mamba_num_heads=64, rope_theta=10000)
    config |= {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    config["moe_shared_expert_intermediate_size"] = 3712
    experts = {"gate.weight": [128, 2688], "gate.e_score_correction_bias": [128]}
    experts |= under("experts.{128}", ungated(2688, 1856))
    experts |= under("shared_experts", ungated(2688, 3712))
    mixers = {"M": mamba(2688, 64, 4096, 6144), "*": attention(2688, 4096, 256), "E": experts}
    return nemotron("MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", config, mixers)


def qwen3_next_80b():
    """transformers' defaults are this model's. The layer for drafts is left out."""
    config = {"intermediate_size": 5120, "full_attention_interval": 4, "rope_theta": 10000000}
    experts = {"gate.weight": [512, 2048], "shared_expert_gate.weight": [1, 2048]}
    experts |= under("experts.{512}", mlp(2048, 512)) | under("shared_expert", mlp(2048, 512))
    tensors = decoder(151936, 2048, 48, under("mlp", experts))
    full = attention(2048, 4096, 512) | {"q_proj.weight": [8192, 2048], "{q,k}_norm.weight": [256]}
    delta = {"{A_log,dt_bias}": [32], "conv1d.weight": [8192, 1, 4], "norm.weight": [128]}
    delta |= {"in_proj_ba.weight": [64, 2048], "in_proj_qkvz.weight": [12288, 2048]}
    delta["out_proj.weight"] = [2048, 4096]
    for at in range(48):
        mixer = under("self_attn", full) if at % 4 == 3 else under("linear_attn", delta)
        tensors |= under(f"layers.{at}", mixer)
    return "qwen3_next", config, under("model", tensors) | {"lm_head.weight": [151936, 2048]}


@pytest.mark.parametrize(
    ("checkpoint", "billions"),
    [
        (granite_4_h_tiny, 6.94),
        (nemotron_nano_2_9b, 8.89),
        pytest.param(nemotron_3_nano, 31.58, marks=pytest.mark.long),
        pytest.param(qwen3_next_80b, 79.67, marks=pytest.mark.long),
    ],
)
def test_every_tensor_has_its_place(tmp_path, checkpoint, billions):
    model_type, fields, tensors = checkpoint()
    shapes = shapes_of(tensors)
    assert round(sum(map(math.prod, shapes.values())) / 1e9, 2) == billions
    info = read_info(config := save_hollow(tmp_path, model_type, fields, shapes))
    with patch.object(HeadersOnly, "read", autospec=True, side_effect=HeadersOnly.read) as read:
        Loader(config, info, None).check_checkpoint()
    assert {call.args[1] for call in read.call_args_list} == shapes.keys()
    # The memory for the weights is planned by this count.
    in_layers = sum(math.prod(shape) for name, shape in shapes.items() if ".layers." in name)
    assert info.native.shape.layer_parameters == pytest.approx(in_layers, rel=0.01)
