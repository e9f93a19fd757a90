"""A model's config.json, with the operator's `hf_overrides` written into it.

The tools of GPTQ and AWQ, and ModelOpt, may keep their part of it in files of their own.
"""

import inspect
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig
from transformers.modeling_rope_utils import RopeParameters

from engine.config import EngineConfig, StartupError
from engine.models.checkpoints.files import read_json

Fields = dict[str, Any]

# Two names for one thing. Where a file has both, transformers reads the first.
_ROPE_NAMES = ("rope_scaling", "rope_parameters")
# Older files have these at the top, and newer ones among the RoPE parameters.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
# Fields that are read although a config's class may not declare them. The first lot describes the
# whole checkpoint, and the second its text model.
_OF_THE_WHOLE = {"model_type", "auto_map", "quantization_config", "tie_word_embeddings"}
_OF_THE_WHOLE |= {"eos_token_id", "is_matryoshka", "matryoshka_dimensions"}
_OF_THE_WHOLE |= {"classifier_from_token", "method", "is_original_qwen3_reranker"}
_OF_THE_WHOLE |= {"sentence_transformers"}
_OF_THE_TEXT = {"head_dim", "is_causal", "use_bidirectional_attention"}
_OF_THE_TEXT |= {"dual_chunk_attention_config", "swiglu_alpha", "swiglu_limit"}

# AutoGPTQ, GPTQModel and AutoAWQ write these. Their earlier releases leave config.json as it was.
_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OTHER_NAMES = {"w_bit": "bits", "q_group_size": "group_size", "method": "quant_method"}


def read_config_fields(config: EngineConfig) -> Fields:
    return _overridden(read_json(config, "config.json"), config.hf_overrides)


def _overridden(fields: Fields, overrides: Fields) -> Fields:
    """A value replaces the file's, but a part such as `text_config` keeps its other fields."""
    merged = fields | overrides
    for name, value in overrides.items():
        if name in _ROPE_NAMES and not isinstance(value, dict | None):
            raise StartupError(f"hf_overrides: {name} must be an object")
        part = fields.get(name)
        if name.endswith("_config") and isinstance(part, dict) and isinstance(value, dict):
            merged[name] = _overridden(part, value)
    if overrides.keys() & {*_ROPE_NAMES, *_ROPE_BASICS}:
        merged |= _rope_fields(fields, overrides)
    return merged


def _rope_fields(fields: Fields, overrides: Fields) -> Fields:
    """The override wins whichever spelling it and the file use."""
    own = _rope_of(fields) or {}
    given = _rope_of(overrides) if overrides.keys() & _ROPE_NAMES else own
    basics = _basics_of(overrides)
    if _is_by_kind(own) and (basics or not _is_by_kind(given)):
        kinds = ", ".join(sorted(own))
        raise StartupError(f"hf_overrides: this model has rope_parameters for each of {kinds}")
    if given and _is_by_kind(given):
        by_kind = {kind: _basics_of(own.get(kind)) | (one or {}) for kind, one in given.items()}
        kept = own if _is_by_kind(own) else {"full_attention": own} if own else {}
        return {"rope_scaling": None, "rope_parameters": kept | by_kind}
    # Only under this name does Gemma 3 take one set, which is then that of its full attention.
    return {"rope_scaling": _basics_of(own) | (given or {}) | basics, "rope_parameters": None}


def _rope_of(fields: Fields) -> Fields | None:
    return next(filter(None, map(fields.get, _ROPE_NAMES)), None)


def _basics_of(rope: Fields | None) -> Fields:
    return {name: value for name, value in (rope or {}).items() if name in _ROPE_BASICS}


def _is_by_kind(rope: Fields | None) -> bool:
    return any(isinstance(value, dict) for value in (rope or {}).values())


def refuse_unread_overrides(source: Any, file: Fields, overrides: Fields, path: str = "") -> None:
    """`source` is transformers' config, or one of its parts, as made of `file` and `overrides`."""
    declared, text = _declared_by(source), source.get_text_config()
    if not isinstance(text, PreTrainedConfig):
        raise StartupError(f"hf_overrides: the model has no field {path}text_config")
    of_the_text = _declared_by(text) | _OF_THE_TEXT
    # Some wrappers' older files are flat, and the class hands their fields down.
    is_wrapper = text is not source and "text_config" in file
    known = declared | _OF_THE_WHOLE | (set() if is_wrapper else of_the_text)
    for name, value in overrides.items():
        if is_wrapper and name in of_the_text - known:
            if name not in (overrides.get("text_config") or ()):
                raise StartupError(f"hf_overrides: {path}{name} belongs under text_config")
        elif not _is_converted(source, name):
            _refuse_unless_among(name, known | file.keys(), path)
        if name in _ROPE_NAMES:
            _refuse_unread_rope(value, _rope_of(file), f"{path}{name}.")
        elif isinstance(value, dict) and isinstance(
            part := vars(source).get(name), PreTrainedConfig
        ):
            refuse_unread_overrides(part, file.get(name) or {}, value, f"{path}{name}.")


def _declared_by(source: Any) -> set[str]:
    names = {*inspect.signature(type(source)).parameters, *source.attribute_map}
    return names | {*_ROPE_NAMES, *_ROPE_BASICS} if "rope_parameters" in names else names


def _is_converted(source: Any, name: str) -> bool:
    """A class keeps a field that it does not know, and turns an older name into the newer one."""
    is_discarded = hasattr(GenerationConfig(), name) or name in _ROPE_NAMES
    return not (name in vars(source) or is_discarded)


def _refuse_unread_rope(given: Fields | None, own: Fields | None, path: str) -> None:
    for name, value in (given or {}).items():
        if isinstance(value, dict):
            if own and _is_by_kind(own):
                _refuse_unless_among(name, own, path)
            _refuse_unread_rope(value, (own or {}).get(name), f"{path}{name}.")
        else:
            _refuse_unless_among(
                name, {"type", *RopeParameters.__annotations__, *(own or ())}, path
            )


def _refuse_unless_among(name: str, known: Collection[str], path: str) -> None:
    if name not in known:
        hint = "".join(f"; did you mean {one}?" for one in get_close_matches(name, known, 1, 0.8))
        raise StartupError(f"hf_overrides: the model has no field {path}{name}{hint}")


def read_quantization(config: EngineConfig) -> dict[str, Any]:
    """The `quantization_config`, as transformers spells it. A checkpoint of floats has {}."""
    fields = read_config_fields(config)
    for part in (fields, fields.get("text_config")):
        if isinstance(part, dict) and (settings := part.get("quantization_config")):
            if not isinstance(settings, dict):
                raise StartupError("the quantization_config of config.json is not an object")
            return _respelled(settings, "gptq")
    if "quantization_config" not in config.hf_overrides:
        for file, method in _QUANTIZATION_FILES.items():
            # Other tools have files of these names too, with other fields.
            if "bits" in (settings := _respelled(read_json(config, file, required=False), method)):
                return settings
        if settings := read_json(config, "hf_quant_config.json", required=False):
            return _respelled(settings, "modelopt")
    return {}


def own_file_stems(config: EngineConfig) -> list[str]:
    """What GPTQ's tools may have called the weights, in place of `model`."""
    if (settings := read_quantization(config)).get("quant_method") != "gptq":
        return []
    # config.json's copy of the settings lacks this one.
    named = read_json(config, "quantize_config.json", required=False).get("model_file_base_name")
    oldest = f"gptq_model-{settings.get('bits')}bit"
    usual = [f"{oldest}-{settings.get('group_size')}g", oldest]
    return [str(named), *usual] if named else usual


def _respelled(given: dict[str, Any], usual_method: str) -> dict[str, Any]:
    settings = {new: given[old] for old, new in _OTHER_NAMES.items() if old in given} | given
    # ModelOpt's own file has its settings one level down, and its older ones name no method.
    if isinstance(inner := given.get("quantization"), dict):
        settings |= inner
    if "quant_algo" in settings:
        settings.setdefault("quant_method", "modelopt")
    if "bits" in settings:
        is_awq = "w_bit" in given or "zero_point" in given
        settings.setdefault("quant_method", "awq" if is_awq else usual_method)
    if settings.get("is_marlin_format"):
        settings["checkpoint_format"] = "marlin"
    return settings
