"""The nested fields of a request: tools, and the forms that output can be held to."""

from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

# Or a long list of bad items costs an error each.
FAIL_FAST = Field(fail_fast=True)
_Text = Annotated[str, Field(min_length=1, max_length=4096)]
_Source = Annotated[str, Field(min_length=1, max_length=2**20)]


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class Function(Fields):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Tool):
    """Only its name counts."""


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
    choice: Annotated[list[_Text], FAIL_FAST, Field(min_length=1)] | None = None
    grammar: _Source | None = None
    structural_tag: Annotated[StructuralTag | None, BeforeValidator(_from_json_text)] = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if sum(value is not None and value is not False for _, value in self) != 1:
            raise ValueError(
                "needs one of json, json_object, regex, choice, grammar and structural_tag"
            )
        return self


class NamedSchema(Fields):
    json_schema: dict[str, Any] = Field(default_factory=dict, alias="schema")


class PlainFormat(Fields):
    type: Literal["text", "json_object"]

    def as_structured(self) -> StructuredOutputs | None:
        return None if self.type == "text" else StructuredOutputs.model_construct(json_object=True)


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def as_structured(self) -> StructuredOutputs:
        return StructuredOutputs.model_construct(json_schema=self.json_schema.json_schema)


class TagFormat(StructuralTag):
    type: Literal["structural_tag"]

    def as_structured(self) -> StructuredOutputs:
        return StructuredOutputs.model_construct(structural_tag=self)


ResponseFormat = Annotated[PlainFormat | SchemaFormat | TagFormat, Field(discriminator="type")]
