"""The settings that every protocol takes under the same names, which are vLLM's."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from deployments.api.requests.fields import FAIL_FAST, Fields

_Phrases = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], FAIL_FAST]
Ids = Annotated[list[int], FAIL_FAST]
Priority = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Stops = Annotated[
    _Phrases,
    Field(max_length=64),
    BeforeValidator(
        lambda value: [value] if isinstance(value, str) else value,
        json_schema_input_type=str | list[str],
    ),
]


class _Defaultable(Fields):
    """The fields whose default a model's generation_config.json may set."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**63)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0)
    skip_special_tokens: bool = True


class ModelDefaults(_Defaultable):
    max_new_tokens: int | None = Field(None, ge=1)
    # No request has such a field, so it stays out of a dump.
    suppress_tokens: tuple[int, ...] = Field((), exclude=True)


class Sampling(_Defaultable):
    min_tokens: int = Field(0, ge=0)
    seed: int = Field(-1, ge=-(2**63), lt=2**63)
    logit_bias: Annotated[dict[int, float], FAIL_FAST] | None = None
    allowed_token_ids: Annotated[Ids, Field(min_length=1)] | None = None
    bad_words: _Phrases = Field(default_factory=list, max_length=128)
    stop_token_ids: Ids = Field(default_factory=list, max_length=128)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    priority: Priority = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=128)
