"""From an app's settings to a `Config` for each of its models."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from deployments.config import Config, HttpLimits, ModelConfig, ModelLimits
from deployments.from_vllm.settings import by_key, json_or_text
from engine.config import StartupError

_SHARED_KEYS = Config.model_fields.keys() - ModelConfig.model_fields.keys()
_LIMITS = HttpLimits.model_fields.keys() | ModelLimits.model_fields.keys()


def parse_models(settings: Mapping[str, Any]) -> list[Config]:
    """The keys beside `models` hold for every entry that does not set them itself."""
    common = _by_key(settings)
    if (entries := json_or_text(common.pop("models", None))) is None:
        return _with_distinct_adapters([Config.parse(common)])
    if common.pop("model", None) is not None:
        raise StartupError("give either model or models, not both")
    if not (isinstance(entries, list) and entries):
        raise StartupError("models must be a list of at least one model")
    configs = []
    for number, entry in enumerate(entries, 1):
        try:
            configs.append(Config.parse(common | _own_settings(entry)))
        except StartupError as error:
            raise StartupError(f"models, entry {number}: {error}") from None
    names = Counter(name for config in configs for name in config.model_names)
    names.update(engine_name(config, configs) for config in configs)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise StartupError(f"models: two have the name {repeated[0]!r}; set served_model_name")
    return _with_distinct_adapters(configs)


def _with_distinct_adapters(configs: list[Config]) -> list[Config]:
    taken = {name for config in configs for name in config.model_names}
    for module in (module for config in configs for module in config.lora_modules):
        if module.name in taken:
            raise StartupError(f"lora_modules: a model or adapter is named {module.name!r} already")
        taken.add(module.name)
    return configs


def engine_name(config: Config, among: Sequence[Config], role: str = "Engine") -> str:
    """Names the Serve deployment that runs this model."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", config.model_names[0]).strip("-")
    return role if len(among) == 1 else f"{role}-{name}"


def with_limits(configs: Sequence[Config], limits: Any) -> list[Config]:
    """`limits` is the ingress's `user_config`. Its `models` has limits by a model's name."""
    common = _by_key(limits)
    by_name = _mapping(common.pop("models", None) or {})
    if unknown := by_name.keys() - {name for config in configs for name in config.model_names}:
        raise StartupError(f"there is no model {min(unknown)!r}")
    changed = []
    for config in configs:
        own = next(
            (_own_settings(by_name[one]) for one in config.model_names if one in by_name), {}
        )
        if fixed := (common | own).keys() - _LIMITS:
            raise StartupError(f"{min(fixed)!r} is not a limit; other keys go under args")
        checked = Config.parse({"model": config.model} | common | own)
        changed.append(config.model_copy(update=checked.model_dump(include={*common, *own})))
    return changed


def _own_settings(entry: Any) -> dict[str, Any]:
    own = _by_key({"model": entry} if isinstance(entry, str) else entry)
    if shared := own.keys() & _SHARED_KEYS:
        raise StartupError(f"{min(shared)} holds for the whole app, so it goes beside models")
    return own


def _by_key(settings: Any) -> dict[str, Any]:
    return by_key(_mapping(settings))


def _mapping(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise StartupError(f"expected keys and values, not {value!r:.60}")
    return value
