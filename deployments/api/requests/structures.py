"""The forms that a request's output can be held to."""

from typing import Annotated, Any, NamedTuple, Self

import orjson
from pydantic import BeforeValidator, Field, StrictInt, model_validator

from deployments.api.errors import invalid
from deployments.api.requests.fields import FAIL_FAST, Fields

_Text = Annotated[str, Field(min_length=1, max_length=4096)]
_Item = _Text | Annotated[list[StrictInt], FAIL_FAST, Field(min_length=1, max_length=4096)]
Choice = Annotated[list[_Item], FAIL_FAST, Field(min_length=1)]
_Source = Annotated[str, Field(min_length=1, max_length=2**20)]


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
    exclude: Annotated[list[_Item], FAIL_FAST] = Field(default_factory=list, max_length=2**16)
    whitespace_pattern: str | None = Field(None, max_length=256)
    disable_additional_properties: bool = False
    # If not, a keyword of the schema that cannot be enforced is left out, and not refused.
    strict: bool = True

    @property
    def is_catalogue(self) -> bool:
        return self.choice is not None or self.catalogue is not None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        forms = self.json_schema, self.regex, self.choice, self.catalogue, self.grammar
        if sum(one is not None for one in (*forms, self.structural_tag)) + self.json_object != 1:
            raise ValueError(
                "needs one of json, json_object, regex, choice, catalogue, grammar and "
                "structural_tag"
            )
        if self.exclude and not self.is_catalogue:
            raise ValueError("exclude needs choice or catalogue")
        return self


class Form(NamedTuple):
    """The form that a request wants, if any, and the field in which it says so."""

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
