"""The fields that requests of every protocol have, under vLLM's names, and their limits."""

from typing import Annotated, Any, Literal, NamedTuple, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from preprocess.errors import invalid

# Without this, a long list of bad items would cost an error each.
FAIL_FAST = Field(fail_fast=True)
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
_Text = Annotated[str, Field(min_length=1, max_length=4096)]
_Item = _Text | Annotated[list[StrictInt], FAIL_FAST, Field(min_length=1, max_length=4096)]
ItemName = _Item | StrictInt
Choice = Annotated[list[_Item], FAIL_FAST, Field(min_length=1)]
_Source = Annotated[str, Field(min_length=1, max_length=2**20)]


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


ToolName = Annotated[
    str, Field(pattern=r'^[^\x00-\x20"\\<>()\[\]{}]( ?[^\x00-\x20"\\<>()\[\]{}])*$', max_length=128)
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


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    @property
    def definition(self) -> dict[str, Any]:
        """What the model is shown of it."""
        return self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)


class Structure(Fields):
    begin: _Text
    json_schema: dict[str, Any] = Field(default_factory=dict, alias="schema")
    end: str = Field("", max_length=4096)


class StructuralTag(Fields):
    structures: Annotated[list[Structure], FAIL_FAST] = Field(min_length=1, max_length=1024)
    triggers: Annotated[list[_Text], FAIL_FAST] = Field(min_length=1, max_length=64)


def _from_json_text(value: Any) -> Any:
    return orjson.loads(value) if isinstance(value, str) else value


class StructuredOutputs(Fields):
    json_schema: dict[str, Any] | _Source | None = Field(None, alias="json")
    json_object: bool = False
    regex: _Source | None = None
    choice: Choice | None = None
    catalogue: str | None = Field(None, max_length=128)
    grammar: _Source | None = None
    structural_tag: Annotated[StructuralTag | None, BeforeValidator(_from_json_text)] = None
    # These qualify one of the above.
    exclude: Annotated[list[ItemName], FAIL_FAST] = Field(default_factory=list, max_length=2**16)
    subset: _Text | StrictInt | None = None
    normalize: bool | None = None
    whitespace_pattern: str | None = Field(None, max_length=256)
    disable_additional_properties: bool = False
    # If not, a keyword of the schema that cannot be enforced is left out, and not refused.
    strict: bool = True

    @property
    def is_catalogue(self) -> bool:
        return self.choice is not None or self.catalogue is not None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        formats = self.json_schema, self.regex, self.choice, self.catalogue, self.grammar
        if sum(one is not None for one in (*formats, self.structural_tag)) + self.json_object != 1:
            raise ValueError(
                "needs one of json, json_object, regex, choice, catalogue, grammar and "
                "structural_tag"
            )
        if (self.exclude or self.normalize) and not self.is_catalogue:
            raise ValueError("exclude and normalize need choice or catalogue")
        if self.subset is not None and self.catalogue is None:
            raise ValueError("subset needs catalogue")
        return self


class RequestedFormat(NamedTuple):
    """The output format that a request wants, if any, and the field in which it says so."""

    field: str = "structured_outputs"
    wanted: StructuredOutputs | None = None

    @classmethod
    def only_one(cls, by_field: dict[str, StructuredOutputs | None]) -> Self:
        given = [cls(field, wanted) for field, wanted in by_field.items() if wanted]
        if len(given) > 1:
            raise invalid(given[0].field, f"excludes {given[1].field}")
        return given[0] if given else cls()


def any_json_object() -> StructuredOutputs:
    return StructuredOutputs.model_construct(json_object=True)


def json_of(schema: dict[str, Any], strict: bool = True) -> StructuredOutputs:
    return StructuredOutputs.model_construct(json_schema=schema, strict=strict)
