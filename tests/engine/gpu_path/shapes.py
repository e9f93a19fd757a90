"""Configs in the shapes of real models, for runs with random weights or none."""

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
SHAPES = {
    "tiny": ("llama", (2, 96, 136, 6, 2, 16, 211, False), {}),
    "135m": ("llama", (30, 576, 1536, 9, 3, 64, 49152, True), {}),
    "1b": ("llama", (16, 2048, 8192, 32, 8, 64, 128256, True), {}),
    "8b": ("llama", (32, 4096, 14336, 32, 8, 128, 128256, False), {}),
    # With norms on queries and keys, and seven query heads for each KV head.
    "qwen3-windowed": ("qwen3", (2, 3584, 18944, 28, 4, 128, 151936, False), _WINDOWS),
}


def save_config(name, folder, **changes):
    family, sizes, extras = SHAPES[name]
    fields = dict(zip(_KEYS, sizes, strict=True)) | {"max_position_embeddings": 8192}
    config = AutoConfig.for_model(family, dtype="bfloat16", **fields | extras | changes)
    config.save_pretrained(folder)
    return folder
