"""The configs and tensors of published text models, in files that have headers and no values."""

import math

import pytest

from engine.models.info import read_info
from tests.hollow import (
    attention,
    decoder,
    mlp,
    names_read,
    save_hollow,
    shapes_of,
    sizes,
    spelt_out,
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


def deepseek(model_type, vocabulary, heads, dense, experts, layers=61, **fields):
    """transformers' defaults are DeepSeek V3's. The layer for drafts is left out."""
    config = sizes(7168, 18432, layers, heads, heads, vocab_size=vocabulary, **fields)
    config |= {"first_k_dense_replace": dense, "n_routed_experts": experts}
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    config |= {"architectures": ["DeepseekV3ForCausalLM"], "auto_map": {"AutoConfig": "own.Config"}}
    config["rope_scaling"] = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
    config["rope_scaling"]["original_max_position_embeddings"] = 4096
    latent = {"q_a_proj.weight": [1536, 7168], "q_a_layernorm.weight": [1536]}
    latent |= {"kv_a_proj_with_mqa.weight": [576, 7168], "kv_a_layernorm.weight": [512]}
    latent |= {"q_b_proj.weight": [heads * 192, 1536], "kv_b_proj.weight": [heads * 256, 512]}
    latent["o_proj.weight"] = [7168, heads * 128]
    mixture = {"gate.weight": [experts, 7168], "gate.e_score_correction_bias": [experts]}
    for name in (f"experts.{{{experts}}}", "shared_experts"):
        mixture |= under(name, mlp(7168, 2048))
    tensors = decoder(vocabulary, 7168, layers, under("self_attn", latent))
    for at in range(layers):
        tensors |= under(f"layers.{at}.mlp", mlp(7168, 18432) if at < dense else mixture)
    return model_type, config, under("model", tensors) | {"lm_head.weight": [vocabulary, 7168]}


def deepseek_v3():
    return deepseek("deepseek_v3", 129280, 128, 3, 256)


def kimi_k2(layers=61):
    return deepseek("kimi_k2", 163840, 64, 1, 384, layers, n_group=1, topk_group=1)


def start_of_kimi_k2():
    return kimi_k2(layers=2)


def test_the_small_gemma_4_reads_all_but_the_keys_of_layers_that_share_them(tmp_path):
    kinds = ["full_attention" if at % 5 == 4 else "sliding_attention" for at in range(35)]
    fields = sizes(1536, 6144, 35, 8, 1, layer_types=kinds, global_head_dim=512, head_dim=256)
    fields |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    layer = {"{pre,post}_feedforward_layernorm.weight": [1536], "layer_scalar": [1]}
    layer |= {
        "per_layer_input_gate.weight": [256, 1536],
        "per_layer_projection.weight": [1536, 256],
    }
    tensors = decoder(262144, 1536, 35, layer | {"post_per_layer_input_norm.weight": [1536]})
    tensors |= {"embed_tokens_per_layer.weight": [262144, 8960]}
    tensors |= {"per_layer_model_projection.weight": [8960, 1536]}
    tensors |= {"per_layer_projection_norm.weight": [256]}
    for at, kind in enumerate(kinds):
        size = 512 if kind == "full_attention" else 256
        own = attention(1536, 8 * size, size) | {"{q,k}_norm.weight": [size]}
        parts = under("self_attn", own) | under("mlp", mlp(1536, 6144 * (1 + (at >= 15))))
        tensors |= under(f"layers.{at}", parts)
    shapes = shapes_of(under("model", tensors))
    numbers = ",".join(map(str, range(15, 35)))
    unused = spelt_out(f"model.layers.{{{numbers}}}.self_attn.{{k_proj,v_proj,k_norm}}.weight")
    read = names_read(save_hollow(tmp_path, "gemma4_text", fields, shapes))
    assert read == shapes.keys() - set(unused)


@pytest.mark.parametrize(
    ("checkpoint", "billions"),
    [
        (start_of_kimi_k2, 19.91),
        pytest.param(deepseek_v3, 671.03, marks=pytest.mark.long),
        pytest.param(kimi_k2, 1026.41, marks=pytest.mark.long),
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
    assert names_read(config) == shapes.keys()
    # The memory for the weights is planned by this count.
    in_layers = sum(math.prod(shape) for name, shape in shapes.items() if ".layers." in name)
    assert info.native.shape.layer_parameters == pytest.approx(in_layers, rel=0.01)
