"""The nested fields of a request: tools, and the forms that output can be held to."""

from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

# Or a long list of bad items costs an error each.
FAIL_FAST = Field(fail_fast=True)
_Text = Annotated[str, Field(min_length=1, max_length=4096)]
_Item = _Text | Annotated[list[StrictInt], FAIL_FAST, Field(min_length=1, max_length=4096)]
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


class Function(Fields):
    name: str = Field(
        pattern=r'^[^\x00-\x20"\\<>()\[\]{}]( ?[^\x00-\x20"\\<>()\[\]{}])*$', max_length=128
    )
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Tool):
    """Only its name counts."""


class ToolSubset(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], FAIL_FAST] = Field(max_length=1024)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, fields: Any) -> Any:
        """The Responses API's spelling has the subset's fields at the top."""
        is_flat = isinstance(fields, dict) and "allowed_tools" not in fields
        return fields | {"allowed_tools": fields} if is_flat else fields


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
