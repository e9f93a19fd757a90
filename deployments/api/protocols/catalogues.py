"""The routes that list and change catalogues."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, Field

from deployments.api.protocols.body import Body
from preprocess.catalogues.changes import CatalogueChange
from preprocess.errors import invalid
from preprocess.fields import FAIL_FAST, ItemName


class CatalogueState(BaseModel):
    name: str
    model: str
    model_version: str
    version: str
    items: int
    # How many items each has.
    subsets: dict[str, int]


class CatalogueStates(BaseModel):
    object: Literal["list"] = "list"
    data: list[CatalogueState]


class UpdateCatalogueBody(Body):
    name: str = Field(max_length=128)
    # Rows as a JSON file has them.
    add: list[Any] = Field(default_factory=list)
    remove: Annotated[list[ItemName], FAIL_FAST] = Field(default_factory=list)
    reload: bool = False
    replace: bool = False

    def request(self) -> CatalogueChange:
        if self.replace and (self.reload or self.remove):
            raise invalid("replace", "excludes reload and remove")
        if not (self.add or self.remove or self.reload):
            raise invalid("add", "must have rows, unless there is remove or reload")
        remove, add = orjson.dumps(self.remove), orjson.dumps(self.add)
        return CatalogueChange(self.name, self.reload, self.replace, remove, add)
