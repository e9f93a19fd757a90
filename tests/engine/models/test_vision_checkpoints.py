"""The configs and tensors of published vision models, in files that have headers and no values."""

import re

import pytest
import torch

from engine.config import StartupError
from engine.models.classes import ModelClass
from engine.models.info import read_info
from tests.hollow import (
    attention,
    decoder,
    linear,
    mlp,
    names_read,
    save_hollow,
    shapes_of,
    sizes,
    under,
)


def qwen3_tower(kind, hidden, width, depth, output, deepstack):
    config = {"model_type": kind, "hidden_size": hidden, "intermediate_size": width, "depth": depth}
    config |= {"out_hidden_size": output, "deepstack_visual_indexes": deepstack, "num_heads": 16}
    config |= {"patch_size": 16, "num_position_embeddings": 2304}
    block = linear("attn.qkv", 3 * hidden, hidden) | linear("attn.proj", hidden, hidden)
    block |= linear("mlp.linear_fc1", width, hidden) | linear("mlp.linear_fc2", hidden, width)
    merger = linear("linear_fc1", 4 * hidden, 4 * hidden) | linear("linear_fc2", output, 4 * hidden)
    tensors = under(f"blocks.{{{depth}}}", block | {"norm{1,2}.{weight,bias}": [hidden]})
    tensors |= under("merger", merger | {"norm.{weight,bias}": [hidden]})
    deeper = merger | {"norm.{weight,bias}": [4 * hidden]}
    tensors |= under(f"deepstack_merger_list.{{{len(deepstack)}}}", deeper)
    tensors |= {
        "patch_embed.proj.weight": [hidden, 3, 2, 16, 16],
        "patch_embed.proj.bias": [hidden],
    }
    return config, under("model.visual", tensors | {"pos_embed.weight": [2304, hidden]})


def qwen2_5_vl_3b():
    """Its config has no part for the text, and its names are from before transformers had one."""
    config = sizes(2048, 11008, 36, 16, 2, vocab_size=151936, tie_word_embeddings=True)
    config |= {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "rope_theta": 1e6}
    config |= {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 70}
    config["vision_config"] = {"hidden_size": 1280, "intermediate_size": 3420, "depth": 32}
    config["vision_config"] |= {"in_chans": 3, "out_hidden_size": 2048, "spatial_patch_size": 14}
    biases = {"q_proj.bias": [2048], "{k,v}_proj.bias": [256]}
    layer = under("self_attn", attention(2048, 2048, 256) | biases) | under("mlp", mlp(2048, 11008))
    block = linear("attn.qkv", 3840, 1280) | linear("attn.proj", 1280, 1280)
    block |= linear("mlp.{gate,up}_proj", 3420, 1280) | linear("mlp.down_proj", 1280, 3420)
    tower = under("blocks.{32}", block | {"norm{1,2}.weight": [1280]})
    tower |= linear("merger.mlp.0", 5120, 5120) | linear("merger.mlp.2", 2048, 5120)
    tower |= {"merger.ln_q.weight": [1280], "patch_embed.proj.weight": [1280, 3, 2, 14, 14]}
    text = under("model", decoder(151936, 2048, 36, layer))
    return "qwen2_5_vl", config, text, under("visual", tower)


def qwen3_vl_4b():
    text = sizes(2560, 9728, 36, 32, 8, head_dim=128, vocab_size=151936, rope_theta=5000000)
    vision, tower = qwen3_tower("qwen3_vl", 1024, 4096, 24, 2560, [5, 11, 17])
    layer = under("self_attn", attention(2560, 4096, 1024) | {"{q,k}_norm.weight": [128]})
    tensors = decoder(151936, 2560, 36, layer | under("mlp", mlp(2560, 9728)))
    config = {"text_config": text, "vision_config": vision, "tie_word_embeddings": True}
    return "qwen3_vl", config, under("model.language_model", tensors), tower


def qwen3_vl_30b_a3b():
    text = sizes(2048, 6144, 48, 32, 4, head_dim=128, vocab_size=151936, norm_topk_prob=True)
    text |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    vision, tower = qwen3_tower("qwen3_vl_moe", 1152, 4304, 27, 2048, [8, 16, 24])
    layer = under("self_attn", attention(2048, 4096, 512) | {"{q,k}_norm.weight": [128]})
    layer |= {"mlp.gate.weight": [128, 2048], "mlp.experts.gate_up_proj": [128, 2048, 1536]}
    layer["mlp.experts.down_proj"] = [128, 768, 2048]
    tensors = under("model.language_model", decoder(151936, 2048, 48, layer))
    config = {"text_config": text, "vision_config": vision, "tie_word_embeddings": False}
    return "qwen3_vl_moe", config, tensors | {"lm_head.weight": [151936, 2048]}, tower


def qwen3_5_35b_a3b():
    text = sizes(2048, 0, 40, 16, 2, head_dim=256, vocab_size=248320, full_attention_interval=4)
    del text["intermediate_size"]
    text |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    text["shared_expert_intermediate_size"] = 512
    text["rope_parameters"] = {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    text["rope_parameters"] |= {"rope_theta": 1e7, "partial_rotary_factor": 0.25}
    vision, tower = qwen3_tower("qwen3_5_moe", 1152, 4304, 27, 2048, [])
    experts = {"experts.gate_up_proj": [256, 1024, 2048], "experts.down_proj": [256, 2048, 512]}
    experts |= {"gate.weight": [256, 2048], "shared_expert_gate.weight": [1, 2048]}
    experts |= under("shared_expert", mlp(2048, 512))
    tensors = decoder(248320, 2048, 40, under("mlp", experts))
    full = attention(2048, 4096, 512) | {"q_proj.weight": [8192, 2048], "{q,k}_norm.weight": [256]}
    delta = {"{A_log,dt_bias}": [32], "conv1d.weight": [8192, 1, 4], "norm.weight": [128]}
    delta |= {"in_proj_{a,b}.weight": [32, 2048], "in_proj_qkv.weight": [8192, 2048]}
    delta |= {"in_proj_z.weight": [4096, 2048], "out_proj.weight": [2048, 4096]}
    for at in range(40):
        mixer = under("self_attn", full) if at % 4 == 3 else under("linear_attn", delta)
        tensors |= under(f"layers.{at}", mixer)
    tensors = under("model.language_model", tensors) | {"lm_head.weight": [248320, 2048]}
    return "qwen3_5_moe", {"text_config": text, "vision_config": vision}, tensors, tower


def mistral_small_3():
    text = sizes(5120, 32768, 40, 32, 8, head_dim=128, vocab_size=131072, model_type="mistral")
    vision = {"model_type": "pixtral", "image_size": 1540, "patch_size": 14, "head_dim": 64}
    config = {"text_config": text | {"sliding_window": None, "rope_theta": 1e9}}
    config |= {"vision_config": vision, "spatial_merge_size": 2, "multimodal_projector_bias": False}
    config["tie_word_embeddings"] = False
    layer = under("self_attn", attention(5120, 4096, 1024)) | under("mlp", mlp(5120, 32768))
    tensors = under("model", decoder(131072, 5120, 40, layer)) | {"lm_head.weight": [131072, 5120]}
    block = under("attention", attention(1024, 1024, 1024)) | under("feed_forward", mlp(1024, 4096))
    tower = under("transformer.layers.{24}", block | {"{attention,ffn}_norm.weight": [1024]})
    tower |= {"patch_conv.weight": [1024, 3, 14, 14], "ln_pre.weight": [1024]}
    projector = {"norm.weight": [1024], "patch_merger.merging_layer.weight": [1024, 4096]}
    projector |= {"linear_1.weight": [5120, 1024], "linear_2.weight": [5120, 5120]}
    tower = under("vision_tower", tower) | under("multi_modal_projector", projector)
    return "mistral3", config, under("language_model", tensors), tower


def gemma4_text(hidden, width, layers, kv_heads, global_kv_heads):
    """Of the models whose global layers have no values of their own."""
    config = sizes(hidden, width, layers, 16, kv_heads, attention_k_eq_v=True, global_head_dim=512)
    config |= {"num_global_key_value_heads": global_kv_heads, "sliding_window": 1024}
    config |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    layer = {"{pre,post}_feedforward_layernorm.weight": [hidden], "layer_scalar": [1]}
    tensors = decoder(262144, hidden, layers, layer | under("mlp", mlp(hidden, width)))
    for at in range(layers):
        size, heads = (512, global_kv_heads) if at % 6 == 5 else (256, kv_heads)
        own = attention(hidden, 16 * size, heads * size) | {"{q,k}_norm.weight": [size]}
        if at % 6 == 5:
            own["k_proj.weight"] = own.pop("{k,v}_proj.weight")
        tensors |= under(f"layers.{at}.self_attn", own)
    return config, tensors


def gemma4_26b_a4b():
    text, tensors = gemma4_text(2816, 2112, 30, 8, 2)
    text |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    text["moe_intermediate_size"] = 704
    experts = {"experts.gate_up_proj": [128, 1408, 2816], "experts.down_proj": [128, 2816, 704]}
    experts |= {"router.proj.weight": [128, 2816], "router.per_expert_scale": [128]}
    experts |= {"post_feedforward_layernorm_{1,2}.weight": [2816], "router.scale": [2816]}
    tensors |= under("layers.{30}", experts | {"pre_feedforward_layernorm_2.weight": [2816]})
    vision = sizes(1152, 4304, 27, 16, 16, head_dim=72, standardize=True)
    block = attention(1152, 1152, 1152, "linear.weight") | {"{q,k}_norm.weight": [72]}
    block = under("self_attn", block) | under("mlp", mlp(1152, 4304, "linear.weight"))
    block["{input,post_attention,pre_feedforward,post_feedforward}_layernorm.weight"] = [1152]
    tower = under("encoder.layers.{27}", block) | {"std_{bias,scale}": [1152]}
    tower["patch_embedder.input_proj.weight"] = [1152, 768]
    tower["patch_embedder.position_embedding_table"] = [2, 10240, 1152]
    tower = under("model.vision_tower", tower)
    tower["model.embed_vision.embedding_projection.weight"] = [2816, 1152]
    config = {"text_config": text, "vision_config": vision, "audio_config": None}
    return "gemma4", config, under("model.language_model", tensors), tower


def gemma4_12b():
    text, tensors = gemma4_text(3840, 15360, 48, 8, 1)
    tower = linear("patch_dense", 3840, 6912) | {"pos_embedding": [1120, 2, 3840]}
    tower |= {"patch_ln1.{weight,bias}": [6912], "{patch_ln2,pos_norm}.{weight,bias}": [3840]}
    tower = under("model.vision_embedder", tower)
    tower["model.embed_vision.embedding_projection.weight"] = [3840, 3840]
    config = {"text_config": text, "vision_config": {"mm_embed_dim": 3840}, "audio_config": {}}
    return "gemma4_unified", config, under("model.language_model", tensors), tower


def load_tower(config):
    """transformers maps the tensors, and reads none."""
    return ModelClass(config, read_info(config).source, True).load_without_text(torch.bfloat16)


@pytest.mark.parametrize(
    "checkpoint",
    [
        qwen2_5_vl_3b,
        qwen3_vl_4b,
        qwen3_vl_30b_a3b,
        qwen3_5_35b_a3b,
        mistral_small_3,
        gemma4_26b_a4b,
        gemma4_12b,
    ],
)
def test_every_tensor_has_its_place(tmp_path, checkpoint):
    model_type, fields, text, tower = checkpoint()
    text, tower = shapes_of(text), shapes_of(tower)
    config = save_hollow(tmp_path, model_type, fields, text | tower)
    assert names_read(config) == text.keys()
    # transformers renames them. It fails on one that is missing, so the count shows none left over.
    kept = [name for name in load_tower(config).state_dict() if not re.search("language|lm_", name)]
    assert len(kept) == len(tower)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"pos_embed.weight": None}, "lacks the tensor model.visual.pos_embed.weight"),
        ({"blocks.0.attn.qkv.weight_scale_inv": [24, 8]}, "a quantized vision tower"),
        ({"blocks.0.attn.gate.weight": [8]}, "model.visual.blocks.0.attn.gate.weight"),
    ],
)
def test_a_tower_that_cannot_be_loaded_is_refused_with_a_way_out(tmp_path, changes, problem):
    model_type, fields, text, tower = qwen3_vl_4b()
    shapes = shapes_of(text | tower | under("model.visual", changes))
    present = {name: shape for name, shape in shapes.items() if shape}
    with pytest.raises(StartupError, match=f"{problem}.*language_model_only"):
        load_tower(save_hollow(tmp_path, model_type, fields, present))
