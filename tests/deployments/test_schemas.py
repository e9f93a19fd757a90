"""Schemas as Pydantic, Zod and MCP servers write them."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from deployments.api.errors import ApiError
from tests.chats import OWN, chat_job, jobs_with, tool
from tests.deployments.test_call_formats import accepts, compiler
from tests.schemas import AGE, record

_DOT_FREE = {"type": "string", "pattern": r"^(?!\.)[a-z.]{1,4}$", "maxLength": 4}


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(BaseModel):
    kind: Literal["dog"]


LEAVES = [
    *(int, float, str, bool, bytes, None, Any, complex, Colour, Cat, Literal[1, "a"], re.Pattern),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, uuid.UUID, pathlib.Path),
    *(decimal.Decimal, ipaddress.IPv4Address, ipaddress.IPv6Network, pydantic.IPvAnyAddress),
    *(pydantic.AnyUrl, pydantic.HttpUrl, pydantic.SecretStr, pydantic.Json, pydantic.JsonValue),
    *(pydantic.PositiveInt, pydantic.NegativeFloat, pydantic.FiniteFloat, pydantic.UUID4),
    *(pydantic.FilePath, pydantic.Base64Str, pydantic.ByteSize, pydantic.AwareDatetime),
    Annotated[str, Field(pattern=r"^\w+@\w+$", min_length=3, max_length=40)],
    Annotated[int, Field(gt=0, lt=100, multiple_of=5)],
    Annotated[float, Field(ge=-1.7976931348623157e308, le=0.5)],
    Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
    Annotated[Cat | Dog, Field(discriminator="kind")],
    *(set[int], frozenset[str], set[Colour], dict[Colour, int], dict[int, str]),
    dict[Annotated[str, Field(pattern="^x")], int],
    dict[uuid.UUID, int],
]
WRAPPERS = [
    lambda inner: inner,
    lambda inner: list[inner],
    lambda inner: tuple[inner, int],
    lambda inner: dict[str, inner],
    lambda inner: Annotated[list[inner], Field(min_length=1, max_length=3)],
    lambda inner: pydantic.create_model("Inner", value=(inner, ...)) | None,
]


def holds(schema, **fields):
    """A function that says whether the grammar of a forced call takes these arguments."""
    [prompt] = chat_job(
        jobs_with(), tools=[tool("f", schema, **fields)], tool_choice="required"
    ).prompts
    constraint = type(prompt.sampling.constraint)(
        grammar=prompt.sampling.constraint.grammar, ending=256
    )
    [matcher] = compiler().matchers(type(prompt.sampling)(max_tokens=1, constraint=constraint))
    call = '<tool_call>\n{{"name": "f", "arguments": {}}}\n</tool_call>'
    return lambda arguments: accepts(matcher, call.format(json.dumps(arguments)), ())


@pytest.mark.parametrize("template", ["hermes", "glm-4.7", "pythonic"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_sweep_of_pydantics_field_types_gives_no_400(template, strict):
    jobs, rng = jobs_with(OWN[template]), random.Random(0)
    for leaf in LEAVES:
        fields = {
            name: (rng.choice(WRAPPERS)(kind), ...)
            for name, kind in (("a", leaf), ("b", rng.choice(LEAVES)))
        }
        schema = pydantic.create_model("Arguments", c=(leaf, None), **fields).model_json_schema()
        [prompt] = chat_job(
            jobs, tools=[tool("f", schema, strict=strict)], tool_choice="required"
        ).prompts
        assert all(name in prompt.sampling.constraint.grammar for name in "abc")


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}}, {"k": 1}, []),
        ({"type": "array", "uniqueItems": False, "items": AGE}, [1, 1], [-1]),
        ({"type": "string", "format": "path"}, "/a", 1),
        ({"oneOf": [record(a=AGE), record(b=AGE)]}, {"b": 1}, {"c": 1}),
        (pydantic.TypeAdapter(set[int]).json_schema(), [1, 2], ["a"]),
        (pydantic.TypeAdapter(dict[Colour, int]).json_schema(), {"blue": 1}, {"green": 1}),
        ({"anyOf": [{"type": "number"}, _DOT_FREE]}, 1.5, ".a"),
        (
            {
                "anyOf": [{"not": {}}, AGE],
                "$schema": "https://json-schema.org/draft/2019-09/schema",
            },
            1,
            None,
        ),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"y": 1}),
    ],
    ids=str,
)
def test_what_generators_write_is_enforced_even_if_strict(schema, right, wrong):
    definitions = {"$defs": schema.get("$defs", {})}
    whole = record(value={key: schema[key] for key in schema.keys() - {"$defs"}}) | definitions
    jsonschema.validate({"value": right}, whole)
    takes = holds(whole, strict=True)
    assert takes({"value": right})
    assert not takes({"value": wrong})


def test_what_cannot_be_held_is_let_go_and_the_rest_is_kept():
    takes = holds(record(name=_DOT_FREE, age=AGE, tags={"type": "array", "contains": AGE}))
    assert takes({"name": ".A", "age": 5, "tags": []})
    assert not takes({"name": "longer", "age": 5, "tags": []})
    assert not takes({"name": "a", "age": 500, "tags": []})
    assert not takes({"name": "a", "age": 5, "tags": 1})


@pytest.mark.parametrize("template", ["hermes", "glm-4.7"])
@pytest.mark.parametrize(
    "schema",
    [
        record(a=_DOT_FREE),
        record(a={"$ref": "#/nowhere"}),
        record(a={"$ref": "http://127.0.0.1:1/a.json"}),
        record(a={"type": "str"}, b=5, c={"enum": []}),
        record(a={"type": "integer", "minimum": 5, "maximum": 1}),
        {"type": "array"},
        {"type": "object", "properties": [], "required": True},
        {"properties": {"a": {"type": "string", "required": True}}, "required": ["b", 1]},
        {"$ref": "#"},
        {"$ref": "#/$defs/all", "$defs": {"all": True}},
        {"anyOf": [record(a=AGE), record(b=AGE)]},
        record(a={"enum": list(range(200_000))}),
    ],
    ids=lambda schema: f"{schema!s:.70}",
)
def test_a_tool_that_is_not_strict_never_causes_a_400(template, schema):
    jobs = jobs_with(OWN[template].replace("tools | tojson", "tools[0].function.name"))
    tools = [tool("odd one", schema), tool("kept", record(age=AGE), strict=True)]
    for choice in ("auto", "required"):
        [prompt] = chat_job(jobs, tools=tools, tool_choice=choice).prompts
        assert '"maximum": 120' in prompt.sampling.constraint.grammar


def test_a_strict_schema_that_cannot_be_held_is_named_with_its_path():
    schema = record(files={"type": "array", "items": {"anyOf": [_DOT_FREE, {"type": "null"}]}})
    path = "#/properties/files/items/anyOf/0/pattern: .*look-ahead"
    with pytest.raises(
        ApiError, match=f"^tools: the strict tool 'save' cannot be enforced at {path}"
    ):
        chat_job(jobs_with(), tools=[tool("fine"), tool("save", schema, strict=True)])
    named = {"type": "json_schema", "json_schema": {"schema": schema}}
    with pytest.raises(
        ApiError, match=f"^response_format: the schema cannot be enforced at {path}"
    ):
        chat_job(jobs_with(), response_format=named)


@pytest.mark.parametrize("schema", [None, {}, {"type": "object", "properties": {}}], ids=str)
def test_a_tool_without_parameters_gets_none(schema):
    takes = holds(schema)
    assert takes({})
    assert not takes({"a_parameter": "its value"})
