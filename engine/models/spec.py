"""A model's config, read into the features that the native decoder has or refused by name."""

from dataclasses import dataclass
from typing import Any

from engine.config import StartupError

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


def native_spec(whole: Any) -> DecoderSpec:
    source = whole.get_text_config()
    refuse_unless("model_type", source.model_type, tuple(_ARCHITECTURES))
    if source is whole:
        refuse_unless(
            "architectures", source.architectures, (None, [_ARCHITECTURES[source.model_type]])
        )
    rope = dict(source.rope_parameters)
    _refuse_missing_features(source, rope)
    if rope["rope_type"] == "yarn" and not rope.get("factor"):
        rope["factor"] = source.max_position_embeddings / rope["original_max_position_embeddings"]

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
        rope=rope,
        windows=_windows(source),
        tied_embeddings=source.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and source.mlp_bias,
        qk_norm=family == "qwen3",
    )


def refuse_unless(name: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        raise StartupError(f"the model's {name} is not supported: {value!r:.100}")


def _refuse_missing_features(source: Any, rope: dict[str, Any]) -> None:
    refuse_unless("hidden_act", source.hidden_act, ("silu", "swish"))
    refuse_unless("rope_type", rope.get("rope_type"), _ROPE_TYPES)
    refuse_unless("partial_rotary_factor", rope.get("partial_rotary_factor"), (None, 1))
    softcap = getattr(source, "attn_logit_softcapping", None)
    refuse_unless("attn_logit_softcapping", softcap, (None,))
    # Only the Qwen families choose a kind of attention per layer.
    if not source.model_type.startswith("qwen"):
        for kind in getattr(source, "layer_types", None) or ():
            refuse_unless("layer_types", kind, ("full_attention",))


def _windows(source: Any) -> tuple[int, ...]:
    if source.model_type.startswith("qwen"):
        sliding = [kind == "sliding_attention" for kind in source.layer_types]
    else:
        sliding = [source.model_type == "mistral"] * source.num_hidden_layers
    return tuple((source.sliding_window or 0) if slides else 0 for slides in sliding)
