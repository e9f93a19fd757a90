"""What every pydantic model of a request's fields builds on."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

# Or a long list of bad items costs an error each.
FAIL_FAST = Field(fail_fast=True)


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}
