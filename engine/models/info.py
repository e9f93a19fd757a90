"""What a model's config.json says of it, and whether the native decoder can run it."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from engine.config import EngineConfig, StartupError
from engine.models.families import FAMILIES, Family
from engine.models.files import one_line
from engine.models.overrides import read_config_fields
from engine.models.refusals import refuse_unless


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    # transformers' config, of the whole model.
    source: Any
    vocab_size: int
    max_model_len: int
    # None if the text runs through the transformers class.
    native: Family | None


def read_info(config: EngineConfig) -> ModelInfo:
    source = _read_config(config)
    text = source.get_text_config()
    for name in ("quantization_config", "dual_chunk_attention_config"):
        refuse_unless(name, getattr(source, name, None), (None,))
    refuse_unless("is_encoder_decoder", getattr(source, "is_encoder_decoder", False), (False,))
    for kind in getattr(text, "layer_types", None) or ():
        refuse_unless("layer_types", kind, ("full_attention", "sliding_attention"))

    longest, why = _longest_context(text)
    if not (max_model_len := config.max_model_len or longest):
        raise StartupError("config.json gives no context length; set max_model_len")
    if longest and max_model_len > longest:
        raise StartupError(f"max_model_len is {max_model_len}, over the model's {longest}{why}")
    return ModelInfo(
        source=source,
        vocab_size=text.vocab_size,
        max_model_len=max_model_len,
        native=_choose_native(config, source),
    )


def _choose_native(config: EngineConfig, source: Any) -> Family | None:
    if config.model_impl == "transformers":
        return None
    try:
        return _native_family(source)
    except StartupError:
        if config.model_impl == "native":
            raise
        return None


def _native_family(source: Any) -> Family:
    text = source.get_text_config()
    refuse_unless("model_type", text.model_type, tuple(FAMILIES))
    family = FAMILIES[text.model_type]
    if text is source:
        refuse_unless("architectures", source.architectures, (None, [family.architecture]))
    return family(text)


def _read_config(config: EngineConfig) -> Any:
    fields = read_config_fields(config)
    if not isinstance(family := fields.get("model_type"), str) or family not in CONFIG_MAPPING:
        if "auto_map" not in fields:
            raise StartupError(f"model_type {family!r} is unknown to transformers")
        if not config.trust_remote_code:
            raise StartupError(
                f"model_type {family!r} needs the code in the model's repository; "
                "set trust_remote_code to run it"
            )
    try:
        if config.hf_overrides.get("model_type") in CONFIG_MAPPING:
            kind = CONFIG_MAPPING[fields["model_type"]]
        else:
            source = AutoConfig.from_pretrained(config.model, **config.hub_options)
            if not config.hf_overrides:
                return source
            kind = type(source)
        # Built anew, since a class checks its fields and derives others only as it is made.
        return kind.from_dict(deepcopy(fields), name_or_path=config.model)
    except Exception as error:  # transformers' validators raise classes of their own
        what = "config.json with hf_overrides" if config.hf_overrides else "config.json"
        raise StartupError(f"cannot read {what}: {one_line(error)}") from error


def _longest_context(text: Any) -> tuple[int | None, str]:
    longest = getattr(text, "max_position_embeddings", None)
    parameters = getattr(text, "rope_parameters", None) or {}
    # There is one set, or one for each kind of layer.
    for rope in [parameters] if "rope_type" in parameters else filter(None, parameters.values()):
        original = rope.get("original_max_position_embeddings")
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            longest = max(longest or 0, int(original * rope["factor"]))
        elif rope["rope_type"] == "longrope":
            # Past it, transformers changes the frequencies for the whole batch at once.
            return original, ", as longrope's long factors are not supported"
    return longest, ""
