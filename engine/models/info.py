"""What a model's config.json says of it, and whether the native decoder can run it."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from engine.config import EngineConfig, StartupError
from engine.models.checkpoints.config import (
    read_config_fields,
    read_quantization,
    refuse_unread_overrides,
)
from engine.models.checkpoints.files import one_line, read_json
from engine.models.families import FAMILIES, WRAPPERS, ModelFamily
from engine.models.formats import AT_LOAD, Floats, format_of
from engine.models.refusals import refuse_unless


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    # transformers' config, of the whole model.
    source: Any
    vocab_size: int
    max_model_len: int
    # None if the text runs through the transformers class.
    native: ModelFamily | None
    format: Floats


def read_info(config: EngineConfig) -> ModelInfo:
    source = read_config(config)
    text = source.get_text_config()
    dual_chunks = getattr(source, "dual_chunk_attention_config", None)
    refuse_unless("dual_chunk_attention_config", dual_chunks, (None,))
    refuse_unless("is_encoder_decoder", getattr(source, "is_encoder_decoder", False), (False,))
    if attends_both_ways(source):
        raise StartupError(
            "the model attends both ways (is_causal is false), so it can only give embeddings "
            "(runner: pooling), as its transformers class"
        )
    format = _read_format(config, text)

    longest, short = longest_contexts(text)
    native = _choose_native(config, source, config.max_model_len or longest, format)
    if native:
        _check_split(native, config.tensor_parallel_size)
    why = ""
    if native is None:
        for kind in getattr(text, "layer_types", None) or ():
            refuse_unless("layer_types", kind, ("full_attention", "sliding_attention"))
        if short:
            # Past it, transformers changes the frequencies for the whole batch at once.
            longest, why = short, ", as longrope's long factors need a native family"
    if not (max_model_len := config.max_model_len or longest):
        raise StartupError("config.json gives no context length; set max_model_len")
    if longest and max_model_len > longest:
        raise StartupError(f"max_model_len is {max_model_len}, over the model's {longest}{why}")
    return ModelInfo(
        source=source,
        vocab_size=text.vocab_size,
        max_model_len=max_model_len,
        native=native,
        format=format,
    )


def _read_format(config: EngineConfig, text: Any) -> Floats:
    # A few classes keep their text model's config under a name of their own.
    format = format_of(read_quantization(config) or getattr(text, "quantization_config", {}))
    if config.kv_cache_dtype == "fp8" and (kind := format.cache_scales_for) != "FP8":
        raise StartupError(f"kv_cache_dtype is fp8, but the checkpoint's KV scales are for {kind}")
    # A float checkpoint can be quantized as it loads. For any other, the setting only confirms.
    allowed = format.names if format.encoding else tuple(AT_LOAD)
    if config.quantization not in (None, *allowed):
        stored = f"is in {format.names[0]}" if format.encoding else "is not quantized"
        raise StartupError(
            f"quantization is {config.quantization}, but the checkpoint {stored}. "
            f"Leave it out, or set it to {' or '.join(allowed[:2])}"
        )
    return format


def _choose_native(
    config: EngineConfig, source: Any, context: int, format: Floats
) -> ModelFamily | None:
    try:
        refuse_unless("model_impl", config.model_impl, ("auto", "native"))
        return _native_family(source, context, needs_head=config.runner != "pooling")
    except StartupError as error:
        text = source.get_text_config()
        # No transformers class can stand in for a family that has states.
        has_states = "linear_attention" in (getattr(text, "layer_types", None) or ())
        if config.model_impl == "native" or (has_states and text.model_type in FAMILIES):
            raise
        if format.encoding or config.quantization:
            raise StartupError(f"quantized weights need a native family, but {error}") from error
        if config.takes_adapters:
            raise StartupError(f"LoRA needs a native family, but {error}") from error
        if config.tensor_parallel_size > 1:
            raise StartupError(f"tensor parallelism needs a native family, but {error}") from error
        return None


def _check_split(family: ModelFamily, ranks: int) -> None:
    if obstacle := family.why_not_split(ranks):
        sizes = range(1, family.shape.num_heads + 1)
        possible = ", ".join(str(size) for size in sizes if not family.why_not_split(size))
        raise StartupError(
            f"tensor_parallel_size is {ranks}, but the model's {obstacle} cannot be split "
            f"{ranks} ways. These sizes work: {possible}"
        )


def _native_family(source: Any, max_model_len: int, needs_head: bool) -> ModelFamily:
    text = source.get_text_config()
    refuse_unless("model_type", text.model_type, tuple(FAMILIES))
    # A class from the model's own repository may have other fields, and mean other things.
    refuse_unless("config class", type(text), (CONFIG_MAPPING[text.model_type],))
    family = FAMILIES[text.model_type]
    if text is not source:
        refuse_unless("model_type", source.model_type, tuple(WRAPPERS))
    architecture = family.architecture if text is source else WRAPPERS[source.model_type]
    other_heads = () if needs_head else ("Model", "ForSequenceClassification")
    headless = [[architecture.replace("ForCausalLM", head)] for head in other_heads]
    refuse_unless("architectures", source.architectures, (None, [architecture], *headless))
    return family(text, max_model_len)


def read_config(config: EngineConfig) -> Any:
    fields = read_config_fields(config)
    if "speculators_config" in fields:
        raise StartupError("it is a draft head. Serve its model, and name it in speculative_config")
    # Kimi K2 differs from DeepSeek V3 only in its sizes, and transformers lacks its name.
    if is_renamed := fields.get("model_type") == "kimi_k2":
        fields = fields | {"model_type": "deepseek_v3"}
    if not isinstance(family := fields.get("model_type"), str) or family not in CONFIG_MAPPING:
        if "auto_map" not in fields:
            raise StartupError(f"model_type {family!r} is unknown to transformers")
        if not config.trust_remote_code:
            raise StartupError(
                f"model_type {family!r} needs the code in the model's repository; "
                "set trust_remote_code to run it"
            )
    try:
        source = _make_config(config, fields, is_renamed)
    except Exception as error:  # transformers' validators raise classes of their own
        what = "config.json with hf_overrides" if config.hf_overrides else "config.json"
        raise StartupError(f"cannot read {what}: {one_line(error)}") from error
    if config.hf_overrides:
        refuse_unread_overrides(source, read_json(config, "config.json"), config.hf_overrides)
    text = source.get_text_config()
    # Few classes know this field, but all decoders take `is_causal`. Gemma 4 has a third value,
    # which is for images alone.
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        text.is_causal = False
    return source


def attends_both_ways(source: Any) -> bool:
    """Whether the config says so. An encoder's need not."""
    return getattr(source.get_text_config(), "is_causal", None) is False


def _make_config(config: EngineConfig, fields: dict[str, Any], is_renamed: bool) -> Any:
    if is_renamed or config.hf_overrides.get("model_type") in CONFIG_MAPPING:
        kind = CONFIG_MAPPING[fields["model_type"]]
    else:
        options = config.hub_options
        if config.model_impl != "transformers" and _names_a_native_class(fields):
            # Some repositories still carry the code that they had before transformers did.
            options = options | {"trust_remote_code": False}
        source = AutoConfig.from_pretrained(config.model, **options)
        if not config.hf_overrides:
            return source
        kind = type(source)
    # It is built anew, since a class checks its fields and derives others only as it is made.
    return kind.from_dict(deepcopy(fields), name_or_path=config.model)


def _names_a_native_class(fields: dict[str, Any]) -> bool:
    family = FAMILIES.get(fields["model_type"])
    return family is not None and fields.get("architectures") == [family.architecture]


def longest_contexts(text: Any) -> tuple[int, int]:
    """The model's own, and that of longrope's short factors. 0 for one that it lacks."""
    longest, short = getattr(text, "max_position_embeddings", None) or 0, 0
    parameters = getattr(text, "rope_parameters", None) or {}
    # There is one set, or one for each kind of layer.
    for rope in [parameters] if "rope_type" in parameters else filter(None, parameters.values()):
        original = rope.get("original_max_position_embeddings", 0)
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            longest = max(longest, int(original * rope["factor"]))
        elif rope["rope_type"] == "longrope":
            short = original
    return longest, short
