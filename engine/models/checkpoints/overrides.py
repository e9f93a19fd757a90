"""A model's config.json, with the operator's `hf_overrides` written into it."""

from typing import Any

from engine.config import EngineConfig, StartupError
from engine.models.checkpoints.files import read_json

Fields = dict[str, Any]

# Two names for one thing. Where a file has both, transformers reads the first.
_ROPE_NAMES = ("rope_scaling", "rope_parameters")
# Older files have these at the top, and newer ones among the RoPE parameters.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")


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
    """The override wins whichever spelling it and the file use, and a scaling keeps the base."""
    own_name = next((name for name in _ROPE_NAMES if fields.get(name)), _ROPE_NAMES[0])
    own = fields.get(own_name) or {}
    if any(isinstance(value, dict) for value in own.values()):
        # There is a set for each kind of layer.
        return {own_name: own | (overrides.get(own_name) or {})}
    name = next((name for name in _ROPE_NAMES if name in overrides), own_name)
    kept, changed = (
        {key: source[key] for key in _ROPE_BASICS if key in source} for source in (own, overrides)
    )
    rope = kept | (overrides.get(name, own) or {}) | changed
    return dict.fromkeys(_ROPE_NAMES) | {name: rope}
