"""A model's config.json, read into the features that the decoder has or refused by name."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from engine.config import EngineConfig, StartupError
from engine.models.files import model_file, one_line, read_json

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_model_len: int
    rope: dict[str, Any]
    # Per layer, how many tokens a query sees, itself included. 0 is all of them.
    windows: tuple[int, ...]
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @property
    def num_layers(self) -> int:
        return len(self.windows)


def read_spec(config: EngineConfig) -> DecoderSpec:
    source = _read_config(config)
    rope = dict(source.rope_parameters)
    _refuse_missing_features(source, rope)

    longest = source.max_position_embeddings
    if rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        rope["factor"] = rope.get("factor") or longest / original
        longest = max(longest, int(original * rope["factor"]))
    if config.max_model_len and config.max_model_len > longest:
        raise StartupError(f"max_model_len is {config.max_model_len}, over the model's {longest}")

    family = source.model_type
    attention_bias = family in ("llama", "qwen3") and source.attention_bias
    return DecoderSpec(
        vocab_size=source.vocab_size,
        hidden_size=source.hidden_size,
        intermediate_size=source.intermediate_size,
        num_heads=source.num_attention_heads,
        num_kv_heads=source.num_key_value_heads,
        head_dim=getattr(source, "head_dim", 0) or source.hidden_size // source.num_attention_heads,
        norm_eps=source.rms_norm_eps,
        max_model_len=config.max_model_len or longest,
        rope=rope,
        windows=_windows(source),
        tied_embeddings=source.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and source.mlp_bias,
        qk_norm=family == "qwen3",
    )


def _read_config(config: EngineConfig) -> Any:
    if (family := read_json(config, "config.json").get("model_type")) not in _ARCHITECTURES:
        supported = ", ".join(_ARCHITECTURES)
        raise StartupError(f"model_type {family!r} is not supported, only {supported}")
    try:
        return AutoConfig.from_pretrained(
            model_file(config, "config.json"), trust_remote_code=False
        )
    except Exception as error:  # transformers' validators raise classes of their own
        raise StartupError(f"cannot read config.json: {one_line(error)}") from error


def _refuse_missing_features(source: Any, rope: dict[str, Any]) -> None:
    features: list[tuple[str, Any, tuple[Any, ...]]] = [
        ("hidden_act", source.hidden_act, ("silu", "swish")),
        ("rope_type", rope.get("rope_type"), _ROPE_TYPES),
        ("partial_rotary_factor", rope.get("partial_rotary_factor"), (None, 1)),
        ("architectures", source.architectures, (None, [_ARCHITECTURES[source.model_type]])),
    ]
    for name in ("quantization_config", "dual_chunk_attention_config", "attn_logit_softcapping"):
        features.append((name, getattr(source, name, None), (None,)))
    # Only the Qwen families choose a kind of attention per layer.
    kinds: tuple[str, ...] = ("full_attention",)
    if source.model_type.startswith("qwen"):
        kinds += ("sliding_attention",)
    features += [("layer_types", kind, kinds) for kind in getattr(source, "layer_types", [])]
    for name, value, supported in features:
        if value not in supported:
            raise StartupError(f"the model's {name} is not supported: {value!r:.100}")


def _windows(source: Any) -> tuple[int, ...]:
    if source.model_type.startswith("qwen"):
        sliding = [kind == "sliding_attention" for kind in source.layer_types]
    else:
        sliding = [source.model_type == "mistral"] * source.num_hidden_layers
    return tuple((source.sliding_window or 0) if slides else 0 for slides in sliding)
