"""What a checkpoint's files say of how it generates."""

from typing import Any

from pydantic import ValidationError

from deployments.api.requests.sampling import ModelDefaults
from deployments.config import Config
from engine.config import StartupError
from engine.models.checkpoints.files import read_json
from engine.models.checkpoints.overrides import read_config_fields

_FILE = "generation_config.json"
# transformers' rules on which tokens may come, of which Rayloom has none. Each does nothing if it
# is empty, zero, or the value here.
_UNSUPPORTED = {"typical_p": 1, "encoder_repetition_penalty": 1} | dict.fromkeys(
    (
        *("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings"),
        *("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"),
        *("forced_bos_token_id", "exponential_decay_length_penalty"),
    )
)


def read_defaults(config: Config, vocab_size: int) -> ModelDefaults:
    fields = read_json(config, _FILE, required=False) if config.generation_config == "auto" else {}
    for name, neutral in _UNSUPPORTED.items():
        if fields.get(name) and fields[name] != neutral:
            raise _refusal(name, "is not supported")
    try:
        defaults = ModelDefaults.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise _refusal(problem["loc"][0], problem["msg"]) from None
    if not all(0 <= token < vocab_size for token in defaults.suppress_tokens):
        raise _refusal("suppress_tokens", f"has an id outside the vocabulary of {vocab_size}")
    return defaults


def read_eos_token_ids(config: Config) -> list[Any]:
    """Those of the first place that has any."""
    places = (
        config.hf_overrides,
        read_json(config, _FILE, required=False),
        read_config_fields(config),
    )
    for fields in places:
        for part in (fields, fields.get("text_config") or {}):
            if (declared := part.get("eos_token_id")) is not None:
                return declared if isinstance(declared, list) else [declared]
    return []


def _refusal(field: object, problem: str) -> StartupError:
    return StartupError(f"{_FILE}: {field}: {problem}; set generation_config to vllm to ignore it")
