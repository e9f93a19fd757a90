"""The nested fields of a body: tools, the choice among them, and the response format."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from deployments.api.requests.fields import FAIL_FAST, Fields
from deployments.api.requests.inputs import MAX_TOOLS, Function
from deployments.api.requests.structures import (
    StructuralTag,
    StructuredOutputs,
    any_json_object,
    json_of,
)


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Tool):
    """Only its name counts."""


class ToolSubset(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], FAIL_FAST] = Field(max_length=MAX_TOOLS)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, fields: Any) -> Any:
        """The Responses API's spelling has the subset's fields at the top."""
        is_flat = isinstance(fields, dict) and "allowed_tools" not in fields
        return fields | {"allowed_tools": fields} if is_flat else fields


class NamedSchema(Fields):
    json_schema: dict[str, Any] = Field(default_factory=dict, alias="schema")
    strict: bool = True


class PlainFormat(Fields):
    type: Literal["text", "json_object"]

    def as_structured(self) -> StructuredOutputs | None:
        return None if self.type == "text" else any_json_object()


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def as_structured(self) -> StructuredOutputs:
        return json_of(self.json_schema.json_schema, self.json_schema.strict)


class TagFormat(StructuralTag):
    type: Literal["structural_tag"]

    def as_structured(self) -> StructuredOutputs:
        return StructuredOutputs.model_construct(structural_tag=self)


ResponseFormat = Annotated[PlainFormat | SchemaFormat | TagFormat, Field(discriminator="type")]
