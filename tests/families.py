"""A tiny random model of each native family, with all that sets the family apart turned on."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe
from transformers.models.qwen3_next import modeling_qwen3_next

from harness.models.text import TINY, Reference, save_shaken, save_tiny

# transformers has the delta rule twice. In float32, its chunked form is up to 4e-4 away from its
# plain loop in these models' logits, so the loop is the reference.
for module in (modeling_qwen3_5, modeling_qwen3_5_moe, modeling_qwen3_next):
    module.torch_chunk_gated_delta_rule = module.torch_recurrent_gated_delta_rule

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
_YARN["original_max_position_embeddings"] = 64
_SLIDING, _FULL = "sliding_attention", "full_attention"
_WINDOWS = {"sliding_window": 19, "num_hidden_layers": 3}
_WINDOWS["layer_types"] = [_SLIDING, _FULL, _SLIDING]
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_GROUPED_EXPERTS = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
_GRANITE = {"embedding_multiplier": 2.0, "residual_multiplier": 0.4, "logits_scaling": 3.0}
_GRANITE["attention_multiplier"] = 0.1
# Tied to its scaled embeddings, a random head would only repeat the last token.
_GEMMA = _WINDOWS | {"head_dim": 32, "query_pre_attn_scalar": 20, "tie_word_embeddings": False}
_HYBRID = {"num_hidden_layers": 3, "head_dim": 32, "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24}
_HYBRID["layer_types"] = ["linear_attention", _FULL, "linear_attention"]
_GRANITE_4 = _GRANITE | _EXPERTS | {"shared_intermediate_size": 80, "num_hidden_layers": 3}
_GRANITE_4 |= {"mamba_n_heads": 8, "mamba_d_state": 20, "mamba_chunk_size": 8}
_GRANITE_4["layer_types"] = _HYBRID["layer_types"]
_NEMOTRON = {"hybrid_override_pattern": "M-*EM", "head_dim": 32, "mlp_bias": True, "use_bias": True}
_NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 20, "n_groups": 2}
_NEMOTRON |= {"n_routed_experts": 6, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2}
_NEMOTRON |= {"moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 80}
_NEMOTRON |= {"moe_latent_size": 64, "routed_scaling_factor": 1.5, "chunk_size": 8}

_LATENT = _GROUPED_EXPERTS | {"moe_intermediate_size": 64}
_LATENT |= {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 32}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "tie_word_embeddings": False,
    "sliding_window": 19,
}
_GEMMA4 |= {"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL]}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

FAMILIES = {
    "deepseek_v3": _LATENT
    | {"q_lora_rank": 40, "first_k_dense_replace": 1, "attention_bias": True}
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": _GEMMA4
    | {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
    | {"vocab_size_per_layer_input": TINY["vocab_size"], "hidden_size_per_layer_input": 24}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 64}
    | {"use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": False},
    "glm4": {"head_dim": 16},
    "glm4_moe": _GROUPED_EXPERTS
    | {"head_dim": 16}
    | {"moe_intermediate_size": 64, "use_qk_norm": True, "attention_bias": True}
    | {"routed_scaling_factor": 1.5, "n_shared_experts": 2},
    "glm4_moe_lite": _LATENT | {"q_lora_rank": None, "rope_interleave": False},
    "gpt_oss": _WINDOWS
    | _EXPERTS
    | {"head_dim": 16, "intermediate_size": 96, "rope_parameters": _YARN | {"truncate": False}},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "granitemoehybrid": _GRANITE_4,
    "llama": {},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": _YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
        | {"original_max_position_embeddings": 16, "factor": 16.0},
    },
    "mistral": {"sliding_window": 19},
    "mixtral": _EXPERTS | {"sliding_window": 25},
    "nemotron_h": _NEMOTRON,
    "olmo2": {},
    "olmo3": _WINDOWS | {"rope_scaling": _YARN},
    "phi3": {"sliding_window": 30, "partial_rotary_factor": 0.75},
    "qwen2": _WINDOWS | {"use_sliding_window": True},
    "qwen3": {"head_dim": 32},
    "qwen3_5_moe_text": _HYBRID | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_5_text": _HYBRID,
    "qwen3_moe": _QWEN_EXPERTS | {"head_dim": 32, "mlp_only_layers": [0]},
    "qwen3_next": _HYBRID
    | _QWEN_EXPERTS
    | {"shared_expert_intermediate_size": 64, "mlp_only_layers": [0], "norm_topk_prob": False},
    "smollm3": {"no_rope_layers": [1, 0]},
}
_TOKENS = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}

_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 96, "patch_size": 2, "num_position_embeddings": 4}
_PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
_PIXTRAL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 2}
_MROPE = {"head_dim": 32, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
# The text and the tower of vision models, with no processor. `harness/models/vision.py` has more.
WRAPPERS = {
    "mistral3": ({"model_type": "mistral", "sliding_window": None}, _PIXTRAL),
    "qwen3_5": (_HYBRID, _QWEN_TOWER),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], _QWEN_TOWER),
    "qwen3_vl": (_MROPE, _QWEN_TOWER),
    "qwen3_vl_moe": (_MROPE | _QWEN_EXPERTS, _QWEN_TOWER),
}
# CI has one of each kind of tower. The others differ mostly in their text models.
SEEING = "idefics3", "llava", "gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"
ALSO_SEEING = "gemma4_unified", "qwen3_vl_moe", "qwen3_5_moe"


class WrapperReference(Reference):
    auto_class = AutoModelForImageTextToText


def save_family(folder, name, **changes):
    if "kv_lora_rank" in FAMILIES.get(name, ()):  # transformers needs the two to be equal.
        changes["num_key_value_heads"] = (TINY | changes)["num_attention_heads"]
    if name in FAMILIES:
        return save_tiny(folder, name, **_TOKENS | FAMILIES[name] | changes)
    text, tower = WRAPPERS[name]
    torch.manual_seed(0)
    text = TINY | _TOKENS | text | changes
    config = AutoConfig.for_model(name, text_config=text, vision_config=tower)
    save_shaken(AutoModelForImageTextToText.from_config(config), folder)
    return WrapperReference(folder)
