"""Configs in the shapes of real models, for runs with random weights or none."""

from copy import deepcopy

from transformers import AutoConfig

_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
_WINDOWS = {"use_sliding_window": True, "max_window_layers": 0, "sliding_window": 4096}
_FACTORS = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
_LONGROPE = {"rope_parameters": _FACTORS, "partial_rotary_factor": 0.75}
_GRANITE_4 = {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 72}
_GRANITE_4 |= {"num_experts_per_tok": 10, "shared_intermediate_size": 1536, "mamba_d_state": 128}
_NEMOTRON_3 = {"hybrid_override_pattern": "ME*", "mamba_num_heads": 64, "n_routed_experts": 128}
_NEMOTRON_3 |= {"num_experts_per_tok": 6, "moe_intermediate_size": 1856}
_NEMOTRON_3["moe_shared_expert_intermediate_size"] = 3712
_GEMMA_4 = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_GEMMA_4_MOE = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 1024}
_GEMMA_4_MOE |= {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
}
_GEMMA_4_MOE |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA_4_MOE["hidden_size_per_layer_input"] = 0
SHAPES = {
    "tiny": ("llama", (2, 96, 136, 6, 2, 16, 211, False), {}),
    # Its steps take a CPU as long as a real model's take a GPU.
    "one-layer": ("llama", (1, 64, 128, 1, 1, 64, 49152, True), {}),
    "135m": ("llama", (30, 576, 1536, 9, 3, 64, 49152, True), {}),
    "1b": ("llama", (16, 2048, 8192, 32, 8, 64, 128256, True), {}),
    "8b": ("llama", (32, 4096, 14336, 32, 8, 128, 128256, False), {}),
    "70b": ("llama", (80, 8192, 28672, 64, 8, 128, 128256, False), {}),
    # With norms on queries and keys, and seven query heads for each KV head.
    "qwen3-windowed": ("qwen3", (2, 3584, 18944, 28, 4, 128, 151936, False), _WINDOWS),
    "gemma3-4b": (
        "gemma3_text",
        (6, 2560, 10240, 8, 4, 256, 262208, True),
        {"sliding_window": 1024},
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        (2, 2880, 2880, 64, 8, 64, 201088, False),
        {"num_local_experts": 32},
    ),
    "olmo3-7b": ("olmo3", (4, 4096, 11008, 32, 32, 128, 100278, False), {}),
    "phi4-mini": ("phi3", (2, 3072, 8192, 24, 8, 128, 200064, True), _LONGROPE),
    "glm4.5-air": ("glm4_moe", (2, 4096, 10944, 96, 8, 128, 151552, False), {}),
    "qwen3.5-35b": ("qwen3_5_moe_text", (4, 2048, 512, 16, 2, 256, 248320, False), {}),
    "deepseek-v3": (
        "deepseek_v3",
        (2, 7168, 18432, 128, 128, 64, 129280, False),
        {"first_k_dense_replace": 1},
    ),
    "gemma4-e4b": ("gemma4_text", (4, 2560, 10240, 8, 2, 256, 262144, True), _GEMMA_4),
    "gemma4-26b": ("gemma4_text", (2, 2816, 2112, 16, 8, 256, 262144, True), _GEMMA_4_MOE),
    "granite4-h-small": ("granitemoehybrid", (2, 4096, 768, 32, 8, 128, 100352, True), _GRANITE_4),
    "nemotron3-nano": ("nemotron_h", (3, 2688, 1856, 32, 2, 128, 131072, False), _NEMOTRON_3),
}
QUANTIZED = {
    "awq": {"quant_method": "awq", "group_size": 128},
    "gptq-8": {"quant_method": "gptq", "bits": 8},
    "fp8": {"quant_method": "fp8"},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def save_config(name, folder, format=None, **changes):
    if format:
        changes["quantization_config"] = QUANTIZED[format]
    family, sizes, extras = SHAPES[name]
    fields = dict(zip(_KEYS, sizes, strict=True)) | {"max_position_embeddings": 8192}
    config = AutoConfig.for_model(family, dtype="bfloat16", **deepcopy(fields | extras | changes))
    config.save_pretrained(folder)
    return folder
