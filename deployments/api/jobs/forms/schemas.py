"""Turns a JSON schema, as generators write them, into one that llguidance can enforce."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher, LLParserLimits

Schema = dict[str, Any]

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_LIST_OF_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_MAP_OF_SCHEMAS = ("properties", "patternProperties", *_DEFINITIONS)
_FORMATS = "date-time date time duration email hostname ipv4 ipv6 uri uuid".split()  # noqa: SIM905
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# Generators give a float's own range as its bounds, which no grammar of digits can spell.
_BEYOND_ANY_OUTPUT = 1e30
# A grammar cannot keep items distinct. A set's reader drops repeats, so it is let through.
_IGNORED = ("$schema", "$comment", "uniqueItems", "x-guidance")
_NOTES = ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly")
# Keywords that llguidance lacks, each with the values at which it constrains nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "minProperties": (0,),
    "not": (False,),
}
_LONGEST_REMEMBERED = 8192


class Unenforceable(ValueError):
    """Says where in the schema, and why."""


def enforceable(schema: Schema, strict: bool, close_objects: bool = False) -> Schema:
    """All that fits the result fits the schema. If not `strict`, what cannot be held is let go."""
    try:
        text = json.dumps(schema)
        convert = _remembered if len(text) < _LONGEST_REMEMBERED else _enforceable
        return convert(text, strict, close_objects)
    except RecursionError:
        raise Unenforceable("nests too deeply") from None


def _enforceable(schema_text: str, strict: bool, close_objects: bool) -> Schema:
    given = json.loads(schema_text)
    schema = _simplified(given, given, close_objects)
    if _problem_with(schema):
        schema = _pruned(schema, "#", schema, strict)
    elif isinstance(schema, dict):
        return schema
    schema = schema if isinstance(schema, dict) else {"enum": []}
    if problem := _problem_with(schema):
        if strict:
            raise Unenforceable(f"cannot be enforced at #: {problem}")
        return {}
    return schema


# An agent sends the same tools with every turn.
_remembered = lru_cache(2048)(_enforceable)


def resolved(schema: Any, root: Schema) -> Any:
    """What a reference points to, with the keywords beside it. None if there is nothing."""
    for _ in range(16):
        if not (isinstance(schema, dict) and isinstance(path := schema.get("$ref"), str)):
            return schema
        target: Any = root if path.startswith("#") else None
        for step in unquote(path).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            children = dict(enumerate(target)) if isinstance(target, list) else target
            key = int(step) if isinstance(target, list) and step.isdecimal() else step
            target = children.get(key) if isinstance(children, dict) else None
        if not isinstance(target, dict):
            return target
        schema = {key: value for key, value in schema.items() if key != "$ref"} | target
    return schema


def standalone(schema: Any, root: Schema) -> Schema:
    """A part of the root as a schema of its own, whose references still lead where they did."""
    if '"$ref"' not in json.dumps(schema):
        return schema if isinstance(schema, dict) else {}

    def moved(node: Any, _path: str = "") -> Any:
        if isinstance(node, dict) and isinstance(path := node.get("$ref"), str):
            node = node | {"$ref": path.replace("#", "#/$defs/root", 1)}
        return _with_children(node, "", moved) if isinstance(node, dict) else node

    return moved(schema) | {"$defs": {"root": moved(root)}}


def _with_children(node: Schema, path: str, change: Callable[[Any, str], Any]) -> Schema:
    changed = {}
    for key, value in node.items():
        if key in _LIST_OF_SCHEMAS and isinstance(value, list):
            value = [change(one, f"{path}/{key}/{at}") for at, one in enumerate(value)]
        elif key in _MAP_OF_SCHEMAS and isinstance(value, dict):
            value = {name: change(one, f"{path}/{key}/{name}") for name, one in value.items()}
        elif key in _ONE_SCHEMA:
            value = change(value, f"{path}/{key}")
        changed[key] = value
    return changed


def _simplified(node: Any, root: Schema, close_objects: bool) -> Any:
    """The same constraints, in the keywords that llguidance has."""
    if not isinstance(node, dict):
        return node
    if node.get("not") in (True, {}):
        return False
    node = {key: value for key, value in node.items() if _constrains(key, value, node)}
    if "oneOf" in node and "anyOf" not in node:
        # Generators write it for unions, whose readers take the first alternative that fits.
        node["anyOf"] = node.pop("oneOf")
    if node.get("unevaluatedProperties") is False and not node.keys() & {"$ref", *_LIST_OF_SCHEMAS}:
        node.setdefault("additionalProperties", node["unevaluatedProperties"])
        del node["unevaluatedProperties"]
    if "propertyNames" in node:
        node = _with_names_spelt_out(node, resolved(node["propertyNames"], root))
    if close_objects and "properties" in node:
        node.setdefault("additionalProperties", False)
    return _with_children(node, "", lambda one, _: _simplified(one, root, close_objects))


def _constrains(key: str, value: Any, node: Schema) -> bool:
    if key in _IGNORED or key in _NOTES or value in _NEUTRAL.get(key, ()):
        return False
    if key == "format":
        return value in _FORMATS
    if key in _BOUNDS and isinstance(value, int | float):
        return (-value if "minimum" in key.lower() else value) < _BEYOND_ANY_OUTPUT
    if key in ("if", "then", "else"):
        return "if" in node and ("then" in node or "else" in node)
    return value is not None or key == "const"


def _with_names_spelt_out(node: Schema, names: Any) -> Schema:
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    names = {} if names is True else names
    if not isinstance(names, dict):
        return node
    rules = {
        key for key in names.keys() - {"type", "format"} if _constrains(key, names[key], names)
    }
    if not rules:
        return rest
    if rest.keys() & {"properties", "patternProperties"}:
        return node
    value, closed = rest.get("additionalProperties", True), {"additionalProperties": False}
    if rules == {"pattern"} and isinstance(names["pattern"], str):
        return rest | closed | {"patternProperties": {names["pattern"]: value}}
    options = (
        names["enum"] if rules == {"enum"} else [names["const"]] if rules == {"const"} else None
    )
    if not isinstance(options, list):
        return node
    return rest | closed | {"properties": {str(name): value for name in options}}


def _pruned(node: Any, path: str, root: Schema, strict: bool) -> Any:
    """Without the keywords that llguidance refuses. If `strict`, the first of them is an error."""
    if not isinstance(node, dict):
        node, problem = (node, "") if isinstance(node, bool) else ({}, "it is not a schema")
        return _let_go(node, path, problem, strict)
    if "$ref" in node and not isinstance(resolved(node, root), dict | bool):
        rest = {key: value for key, value in node.items() if key != "$ref"}
        node = _let_go(rest, f"{path}/$ref", "it leads nowhere", strict)

    # Each keyword is tried without its subschemas, which have their own turns.
    bare = _with_children({key: node[key] for key in node.keys() - {"$ref"}}, "", lambda *_: True)
    if _problem_with(bare):
        kept: Schema = {}
        for key in sorted(bare, key=lambda key: (key != "type", key != "properties", key)):
            if problem := _problem_with(kept | {key: bare[key]}):
                rest = {other: value for other, value in node.items() if other != key}
                node = _let_go(rest, f"{path}/{key}", problem, strict)
            else:
                kept[key] = bare[key]

    refusals = []

    def prune_child(child: Any, child_path: str) -> Any:
        try:
            return _pruned(child, child_path, root, strict)
        except Unenforceable as refusal:
            if not child_path.startswith(f"{path}/anyOf/"):
                raise
            # Output that keeps to the other alternatives fits the schema all the same.
            refusals.append(refusal)
            return False

    node = _with_children(node, path, prune_child)
    if refusals and all(one is False or one == {"type": "null"} for one in node["anyOf"]):
        raise refusals[0]
    return node


def _let_go(rest: Any, path: str, problem: str, strict: bool) -> Any:
    if strict and problem:
        raise Unenforceable(f"cannot be enforced at {path:.200}: {problem}")
    return rest


def _problem_with(schema: Any) -> str:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    problem = LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False))
    return f"{' '.join(problem.split()):.200}"
