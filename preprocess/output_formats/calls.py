"""The grammar of tool calls, from a `CallFormat` and the tools' schemas."""

from collections.abc import Collection, Sequence
from typing import Any

from postprocess.markup.formats import CallFormat, Pairs
from postprocess.messages import ValueKind
from preprocess.fields import Function
from preprocess.output_formats.grammars import ANYTHING, GrammarError, GrammarWriter
from preprocess.output_formats.schemas import (
    Schema,
    Unenforceable,
    enforceable,
    resolved,
    standalone,
)

_ANY_OBJECT: Schema = {"type": "object"}
# An object's arguments are enforced one by one, so none of these can be.
_ACROSS_PAIRS = {
    "allOf",
    "anyOf",
    "const",
    "enum",
    "maxProperties",
    "minProperties",
    "patternProperties",
}
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "enum", "const"}
_STRING_LIMITS |= {"anyOf", "oneOf", "allOf"}
_ANY_KEY = r"/[\w.-]{1,64}/"


class StrictToolError(GrammarError):
    pass


def string_kinds(tool: Function) -> dict[str, ValueKind]:
    """Which of a tool's arguments are strings, whatever they may look like."""
    root = tool.parameters or {}
    whole = resolved(root, root)
    properties = whole.get("properties") if isinstance(whole, dict) else None
    if not isinstance(properties, dict):
        return {}
    kinds = {name: _kind_of(schema, root) for name, schema in properties.items()}
    return {name: kind for name, kind in kinds.items() if kind is not ValueKind.ANY}


def _kind_of(schema: Any, root: Schema) -> ValueKind:
    schema = resolved(schema, root)
    if not isinstance(schema, dict):
        return ValueKind.ANY
    if _words_of(schema) or _is_free_text(schema):
        return ValueKind.TEXT
    options = schema.get("anyOf") or schema.get("oneOf")
    types = set()
    for option in options if isinstance(options, list) else [schema]:
        option = resolved(option, root)
        named = option.get("type") if isinstance(option, dict) else None
        types |= set(map(str, named if isinstance(named, list) else [named]))
    return ValueKind.STRING if types - {"null"} == {"string"} else ValueKind.ANY


def _words_of(schema: Schema) -> list[str]:
    """The strings that it allows, if it lists them and has no other limit."""
    if len(schema.keys() & _STRING_LIMITS) > 1:
        return []
    words = [schema["const"]] if "const" in schema else schema.get("enum")
    return words if isinstance(words, list) and all(isinstance(one, str) for one in words) else []


def _takes_any_text(schema: Any, root: Schema) -> bool:
    if not isinstance(schema := resolved(schema, root), dict):
        return schema is True
    limits, named = schema.keys() & _STRING_LIMITS, schema.get("type", "string")
    if "string" not in (named if isinstance(named, list) else [named]):
        return False
    if limits == {"anyOf"}:
        options = (resolved(one, root) for one in schema["anyOf"])
        return any(isinstance(one, dict) and _is_free_text(one) for one in options)
    return not limits


def _is_free_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and not schema.keys() & _STRING_LIMITS


class CallGrammar:
    def __init__(
        self, writer: GrammarWriter, fmt: CallFormat, tools: Sequence[Function], only_strict: bool
    ) -> None:
        """With `only_strict`, the other tools take any arguments."""
        self._writer = writer
        self._format = fmt
        before, between, after = fmt.parts
        options = [
            f"{_name(writer, before + tool.name, between, fmt.numbered)} "
            f"{self._arguments(tool, only_strict)} {writer.literal(after)}"
            for tool in tools
        ]
        self._call = writer.rule(" | ".join(options))

    def calls(self, several: bool) -> str:
        return f"{self._writer.literal(self._format.markers[0])} {self._after_marker(several)}"

    def prose_or_calls(self, answer_opener: str) -> str:
        """Any text, except that what starts as a call must be a right one."""
        writer, fmt = self._writer, self._format
        if answer_opener:
            return f"{self.calls(several=True)} | {writer.literal(answer_opener)} {ANYTHING}"
        # Where each call has a marker of its own, the next turn of the loop below finds it.
        rest = self._after_marker(
            several=not any(one and one in fmt.separator for one in fmt.markers)
        )
        marked = " | ".join(writer.until(marker) for marker in fmt.markers if marker)
        if fmt.markers[0]:
            return f"(({marked}) {rest})* {ANYTHING}"
        first = (fmt.opener + fmt.parts[0])[0]
        return rf"{rest} | /\s*[^\{first}\s](?s:.*)/"

    def _after_marker(self, several: bool) -> str:
        literal, fmt, call = self._writer.literal, self._format, self._call
        more = f"({literal(fmt.separator)} {call})*" if several and fmt.parallel else ""
        return f"{literal(fmt.opener)} {call} {more} {literal(fmt.closer)}"

    def _arguments(self, tool: Function, only_strict: bool) -> str:
        try:
            schema = _ANY_OBJECT if only_strict and not tool.strict else _schema_of(tool)
            if pairs := self._format.pairs:
                return self._pairs(pairs, schema, tool)
            return self._writer.json(schema)
        except Unenforceable as error:
            raise StrictToolError(f"the strict tool {tool.name!r} {error}") from None

    def _pairs(self, pairs: Pairs, root: Schema, tool: Function) -> str:
        writer, schema = self._writer, resolved(root, root)
        schema = schema if isinstance(schema, dict) else _ANY_OBJECT
        if tool.strict and (other := schema.keys() & _ACROSS_PAIRS):
            raise Unenforceable(f"cannot be enforced at #/{min(other)} in this model's call format")
        before, between, _ = pairs.parts
        separator, kinds = writer.literal(pairs.separator), string_kinds(tool)
        other_value = schema.get("additionalProperties", {})
        if not ("properties" in schema or schema.get("required") or other_value is False):
            value = self._value(pairs, other_value, root, None)
            pair = f"{writer.literal(before)} {_ANY_KEY} {writer.literal(between)} {value}"
            return f"({pair} ({separator} {pair})*)?"

        properties = schema.get("properties", {})
        required = dict.fromkeys(schema.get("required", []))
        unlisted = {name: other_value for name in required if name not in properties}
        spelt = {
            key: f"{writer.literal(before + key + between)} "
            + self._value(pairs, one, root, kinds.get(key))
            for key, one in (properties | unlisted).items()
            if one is not False
        }
        if pairs.quote:  # Its chat template shows the model every object with sorted keys.
            spelt = dict(sorted(spelt.items(), key=lambda pair: pair[0].lower()))
        return _in_order(spelt, required, separator, writer)

    def _value(self, pairs: Pairs, schema: Any, root: Schema, kind: ValueKind | None) -> str:
        """Includes the end of its pair. A string that has limits gets quotes, for them to hold."""
        writer, after, plain = self._writer, pairs.parts[2], resolved(schema, root)
        if (quote := pairs.quote) and isinstance(plain, dict):
            if kind is ValueKind.TEXT and (words := _words_of(plain)):
                return f"({' | '.join(writer.literal(quote + word + quote) for word in words)})"
            if _takes_any_text(plain, root):
                text = f"{writer.literal(quote)} {writer.until(quote)}"
                return f"({text} | {writer.json(standalone(schema, root))})"
        if pairs.bare_strings and isinstance(plain, dict):
            if kind is ValueKind.TEXT and (words := _words_of(plain)):
                return f"({' | '.join(writer.literal(word + after) for word in words)})"
            if kind is ValueKind.TEXT or not plain.keys() - {"$defs", "definitions"}:
                # Up to the tag alone, since that is where the parser ends the value.
                return (
                    f"{writer.until(after.strip())} {writer.literal(after[len(after.rstrip()) :])}"
                )
        return f"{writer.json(standalone(schema, root))} {writer.literal(after)}"


def _name(writer: GrammarWriter, name: str, between: str, numbered: bool) -> str:
    if numbered:
        return f"{writer.literal(name)} /:[0-9]{{1,9}}/ {writer.literal(between)}"
    return writer.literal(name + between)


def _in_order(
    pairs: dict[str, str], required: Collection[str], separator: str, writer: GrammarWriter
) -> str:
    """Writes one flat sequence, because llguidance's stack grows with a chain of rules."""
    if separator and pairs and not any(key in required for key in pairs):
        # With no pair that is sure to come, only this form keeps the separators between pairs.
        pair = writer.rule(" | ".join(pairs.values()))
        return f"({pair} ({separator} {pair})*)?"
    pieces, has_begun = [], False
    for key, pair in pairs.items():
        if key in required:
            pieces.append(f"{separator * has_begun} {pair}")
            has_begun = True
        else:
            pieces.append(f"({separator} {pair})?" if has_begun else f"({pair} {separator})?")
    return " ".join(pieces)


def _schema_of(tool: Function) -> Schema:
    given = tool.parameters or {"properties": {}}
    listed, required = given.get("properties"), given.get("required") or []
    others = given.keys() & {"additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf"}
    if isinstance(listed, dict) and isinstance(required, list) and not others:
        # A function takes only the arguments that it names.
        unlisted = [name for name in required if isinstance(name, str) and name not in listed]
        given = given | {
            "properties": listed | dict.fromkeys(unlisted, True),
            "additionalProperties": False,
        }
    if not tool.strict:
        given = given | _ANY_OBJECT
    return enforceable(_ANY_OBJECT | given, tool.strict) or _ANY_OBJECT
