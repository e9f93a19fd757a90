"""From an app's settings to a `Config` for each of its models."""

import math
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
        return _checked_together([Config.parse(common)])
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
    return _checked_together(configs)


def _checked_together(configs: list[Config]) -> list[Config]:
    """The versions of a model have the same names, and may each have an adapter of one name."""
    owners = {name: config for config in configs for name in config.model_names}
    for config, name in ((one, name) for one in configs for name in one.model_names):
        other = owners[name]
        if other is not config and not (config.model_version and other.model_version):
            advice = "set served_model_name, or give each a model_version"
            raise StartupError(f"models: two have the name {name!r}; {advice}")
        if other.model_names != config.model_names:
            raise StartupError(f"models: the versions of {name!r} must have all the same names")
    engines = Counter(engine_name(config, configs) for config in configs)
    if repeated := [name for name, count in engines.items() if count > 1]:
        advice = "set served_model_name or model_version"
        raise StartupError(f"models: two have the name {repeated[0]!r}; {advice}")
    adapters: dict[str, Config] = {}
    for config, name in ((one, module.name) for one in configs for module in one.lora_modules):
        last = adapters.get(name)
        if name in owners or last is config or (last and last.model_names != config.model_names):
            raise StartupError(f"lora_modules: a model or adapter is named {name!r} already")
        adapters[name] = config
    return [_with_share(config, configs) for config in configs]


def versions_of(config: Config, among: Sequence[Config]) -> list[Config]:
    """The config itself is one of them."""
    return [one for one in among if one.model_names == config.model_names]


def all_shares(versions: Sequence[str], given: Mapping[Any, Any]) -> dict[str, float]:
    """The first version that is not given has what is left of 100, and later ones have nothing."""
    shares = {str(version): share for version, share in given.items()}
    if unknown := shares.keys() - versions:
        raise ValueError(f"has no version {min(unknown)!r:.70}; there are {', '.join(versions)}")
    if not all(type(one) in (int, float) and 0 <= one <= 100 for one in shares.values()):
        raise ValueError("must have numbers from 0 to 100")
    total = sum(shares.values())
    if left_out := [version for version in versions if version not in shares]:
        shares[left_out[0]] = max(100 - total, 0)
    if not math.isclose(sum(shares.values()), 100):
        raise ValueError(f"must add up to 100, and not to {total:g}")
    return {version: float(shares.get(version, 0)) for version in versions}


def _with_share(config: Config, among: Sequence[Config], given: Any = None) -> Config:
    shares = {one.model_version or "": one.traffic_share for one in versions_of(config, among)}
    if given is None:
        given = {version: share for version, share in shares.items() if share is not None}
    try:
        share = all_shares(list(shares), _mapping(given))[config.model_version or ""]
    except ValueError as error:
        raise StartupError(f"the traffic of {config.model_names[0]!r}: shares {error}") from None
    return config.model_copy(update={"traffic_share": share})


def engine_name(config: Config, among: Sequence[Config], role: str = "Engine") -> str:
    """Names the Serve deployment that runs this model."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", config.label).strip("-")
    return role if len(among) == 1 else f"{role}-{name}"


def with_limits(configs: Sequence[Config], limits: Any) -> list[Config]:
    """`limits` is the ingress's `user_config`. Its `models` has limits and shares, by name."""
    common = _by_key(limits)
    by_name = _mapping(common.pop("models", None) or {})
    if unknown := by_name.keys() - {name for config in configs for name in config.model_names}:
        raise StartupError(f"there is no model {min(unknown)!r}")
    changed = []
    for config in configs:
        own = next(
            (_own_settings(by_name[one]) for one in config.model_names if one in by_name), {}
        )
        config = _with_share(config, configs, own.pop("shares", None))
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
