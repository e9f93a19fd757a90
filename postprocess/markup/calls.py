"""Reads a run of tool calls in any `CallFormat`. What is not a call is left to be text.

A call's arguments are passed on as the text of a JSON object, whatever their own format is.
"""

import ast
import json
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

import regex

from postprocess.markup.cursor import SPACE, Cursor, Reading, Sink, loosely
from postprocess.markup.formats import CallFormat, Pairs
from postprocess.messages import CallDelta, ValueKind
from postprocess.stops import StopStrings

_NAME = r'(?P<name>[^\s<>()\[\]{}"][^\n<>()\[\]{}"]{0,127}?)'
_NAME_KEY = '{"name"'
# A call that is one JSON object, if its fields come in the order that lets it be streamed.
_OBJECT_HEAD = (
    r'\{ (?:"type" : "function" , )?"name" : "(?P<name>[^"\\]{1,128})" , '
    r'"(?:arguments|parameters)" : (?P<arguments>\{)'
).replace(" ", SPACE)
# Both start at the brace that seems to close a call's arguments.
_FURTHER_FIELD = r'\} , "\w{1,64}" :'.replace(" ", SPACE)
_STRAY_QUOTE = r'\}[^"<{\n]{0,256}"'
_KEY = r"(?P<key>[^\s<>=,()][^\n<>=,()]{0,255}?)"
_SIGN_OR_WORD = r'[][{},:"]|(?P<word>[^][{},:"<\s][^][{},:"<]{0,255}+)(?=[]},:])'
_QUOTE_OR_ESCAPE = StopStrings(('"', "\\"))
_JSON_NAMES = {"true": True, "false": False, "null": None}
_NO_VALUE = object()
_STRING_OR_LAST_COMMA = regex.compile(r'(?s)("(?:[^"\\]++|\\.)*+"?)|,(?=\s*+[]}])')


@cache
def _head_pattern(fmt: CallFormat) -> str:
    """A call whose name is in its markup, up to the first sign of its arguments."""
    before, between, after = fmt.parts
    if fmt.pairs and fmt.pairs.quote:  # The braces around its pairs are read with them.
        return rf"{loosely(before)}{SPACE}{_NAME}{SPACE}(?P<arguments>\{{)"
    start = f"{key_pattern(fmt.pairs)}|{loosely(after.split()[0])}" if fmt.pairs else r"\{"
    space = "" if fmt.pairs else SPACE
    after_name = fmt.after_name or loosely(between)
    return f"{loosely(before)}{SPACE}{_NAME}{after_name}{space}(?P<arguments>{start})"


class CallReader:
    def __init__(
        self, cursor: Cursor, fmt: CallFormat, tools: Mapping[str, Mapping[str, ValueKind]]
    ) -> None:
        self._cursor = cursor
        self._format = fmt
        self._tools = tools
        self._count = 0
        self.separators = ("", fmt.separator.strip())
        self.deltas: list[CallDelta] = []

    def read(self, marked: bool) -> Reading[bool]:
        """Starts after a marker. Returns whether there was a call.

        `cursor.taken` is left with what was read but is no part of any call.
        """
        cursor, fmt, count = self._cursor, self._format, self._count
        if fmt.opener and not (yield from cursor.skip(fmt.opener)):
            return False
        while (yield from self._read_call(marked)):
            yield from cursor.skip_space()
            cursor.taken.clear()
            if fmt.separator.strip():
                marked = (yield from cursor.skip(fmt.separator)) and marked
            if fmt.closer and (yield from self._skip_closer()):
                break
        return self._count > count

    def read_body(self, name: str) -> Reading[None]:
        """Reads a call whose name was in a header, up to the end of its JSON if it has any."""
        self._announce(name, marked=True)
        yield from self._cursor.skip_space()
        if (yield from self._cursor.peek(r"\{")):
            yield from self._read_arguments()
            yield from self._cursor.skip_space()

    def _skip_closer(self) -> Reading[bool]:
        # Models often leave out a special token that follows the bracket.
        bracket, angle, tag = self._format.closer.partition("<")
        if not (yield from self._cursor.skip(bracket or angle + tag)):
            return False
        if bracket:
            yield from self._cursor.skip(angle + tag)
        yield from self._cursor.skip_space()
        self._cursor.taken.clear()
        return True

    def _read_call(self, marked: bool) -> Reading[bool]:
        cursor, fmt = self._cursor, self._format
        before, _, after = fmt.parts
        if _NAME_KEY in before:
            found = yield from cursor.peek(loosely(before.partition(_NAME_KEY)[0]) + SPACE + r"\{")
            cursor.take(len(found[0]) - 1 if found else 0)
            if not (found and (yield from self._read_object(marked))):
                return False
            after = after.removeprefix("}")
        else:
            head = yield from cursor.peek(_head_pattern(fmt))
            if not (head and self._announce(head["name"], marked)):
                return False
            cursor.take(head.start("arguments") - head.start())
            if fmt.pairs and fmt.pairs.quote:
                yield from _read_quoted_object(cursor, fmt, self.add_arguments)
                after = after.removeprefix("}")
            elif fmt.pairs:
                kinds = self._tools.get(head["name"], {})
                yield from read_pairs(cursor, fmt, kinds, self.add_arguments)
            else:
                yield from self._read_arguments()
        for tag in after.split():
            yield from cursor.skip(tag)
        return True

    def _read_object(self, marked: bool) -> Reading[bool]:
        cursor = self._cursor
        head = yield from cursor.peek(_OBJECT_HEAD)
        if head and self._announce(head["name"], marked):
            cursor.take(head.start("arguments") - head.start())
            if (yield from self._read_arguments()):
                # This skips any further fields, such as Mistral's id.
                cursor.take((yield from cursor.until_outside("}", '"', len)) == "}")
            return True
        pieces: list[str] = []
        closed = yield from read_object(cursor, pieces.append)
        call = json.loads(mended_object("".join(pieces) + cursor.take(closed)) or "{}")
        # Under any other key there may be arguments, without which it would be another call.
        has_arguments = "arguments" in call or "parameters" in call
        is_whole = has_arguments or call.keys() <= {"name", "type", "id"}
        arguments = call.get("arguments") or call.get("parameters") or {}
        if is_call := is_whole and self._announce(call.get("name"), marked):
            self.add_arguments(arguments if isinstance(arguments, str) else as_json(arguments))
        return is_call

    def _read_arguments(self) -> Reading[bool]:
        """Starts at an opening brace. Returns whether they end with the brace that closes it."""
        cursor = self._cursor
        if not (yield from read_object(cursor, self.add_arguments)):
            return False
        if (yield from cursor.peek(_FURTHER_FIELD)) or not (yield from cursor.peek(_STRAY_QUOTE)):
            self.add_arguments(cursor.take(1))
            return True
        # The brace is in a string with unescaped quotes, so the arguments go on past it.
        end_tags = (word for word in self._format.parts[2].split() if "<" in word)
        yield from cursor.until(StopStrings(tuple(end_tags)), self.add_arguments)
        return False

    def _announce(self, name: object, marked: bool) -> bool:
        # Without a marker, only its name tells a call from an answer that looks like one.
        if not (isinstance(name, str) and name and (marked or name in self._tools)):
            return False
        self.deltas.append(CallDelta(self._count, name, ""))
        self._count += 1
        return True

    def add_arguments(self, text: str) -> None:
        if text:
            self.deltas.append(CallDelta(self._count - 1, None, text))


def read_object(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """The cursor is at an opening brace. Returns whether it stops at the closing one."""
    sink(cursor.take(1))
    return (yield from cursor.until_outside("}", '"', sink)) == "}"


def mended_object(text: str) -> str | None:
    """Valid JSON for an object, or None if the text does not say just one.

    A raw line break in a string and a comma after a last item leave no doubt of what is meant.
    """
    try:
        value = json.loads(_STRING_OR_LAST_COMMA.sub(r"\1", text), strict=False)
        return as_json(value, allow_nan=False) if isinstance(value, dict) else None
    except (ValueError, RecursionError):
        return None


def key_pattern(pairs: Pairs) -> str:
    before, between, _ = pairs.parts
    return f"{loosely(before)}{SPACE}{_KEY}{loosely(between)}"


def read_pairs(
    cursor: Cursor, fmt: CallFormat, kinds: Mapping[str, ValueKind], sink: Sink
) -> Reading[None]:
    """The object stays open unless the call ends, so that no client takes a part for the whole."""
    pairs = fmt.pairs
    assert pairs is not None
    sink("{")
    comma = ""
    while found := (yield from cursor.peek(key_pattern(pairs))):
        cursor.take(len(found[0]))
        sink(f"{comma}{as_json(found['key'])}: ")
        comma, kind = ", ", kinds.get(found["key"], ValueKind.ANY)
        if pairs.bare_strings:
            whole = yield from _read_bare_value(cursor, pairs, kind, sink)
        else:
            pieces: list[str] = []
            whole = bool((yield from cursor.until_outside(",)", "\"'", pieces.append)))
            value = _literal(text := "".join(pieces).strip())
            if value is _NO_VALUE and not text.isidentifier():
                sink(text)
                return
            sink(as_json(text if value is _NO_VALUE else value))
        if not whole:
            return
        yield from cursor.skip(pairs.separator)
    if (yield from cursor.peek("|".join(map(loosely, fmt.parts[2].split())))):
        sink("}")


def _read_quoted_object(cursor: Cursor, fmt: CallFormat, sink: Sink) -> Reading[None]:
    """From its opening brace. It is JSON but for its bare keys and the marks around its strings."""
    assert fmt.pairs is not None
    quote, depth = fmt.pairs.quote, 0
    while found := (yield from cursor.peek(rf"{SPACE}({regex.escape(quote)}|{_SIGN_OR_WORD})")):
        cursor.take(len(found[0]))
        token = found[1].strip()
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        if not depth:
            # A string that ends too soon may leave a brace that closes nothing.
            is_over = yield from cursor.peek(loosely(fmt.parts[2].removeprefix("}")))
            sink(token * bool(is_over))
            return
        if token == quote:
            yield from _read_text(cursor, StopStrings((quote,)), sink)
        elif token == '"':
            sink(token)
            while (end := (yield from cursor.until(_QUOTE_OR_ESCAPE, sink))) == "\\":
                sink(end + cursor.take(bool((yield from cursor.peek("(?s).")))))
            sink(end or "")
        elif found["word"]:
            value = _NO_VALUE if (yield from cursor.peek(":")) else _literal(token)
            sink(as_json(token if value is _NO_VALUE else value))
        else:
            sink(token + " " * (token in ",:"))


def _read_text(cursor: Cursor, ends: StopStrings, sink: Sink) -> Reading[bool]:
    """Passes it on as a JSON string, which stays open if none of the ends comes."""
    sink('"')
    whole = bool((yield from cursor.until(ends, lambda text: sink(as_json(text)[1:-1]))))
    sink('"' * whole)
    return whole


def _read_bare_value(cursor: Cursor, pairs: Pairs, kind: ValueKind, sink: Sink) -> Reading[bool]:
    _, between, after = pairs.parts
    # The format's own line breaks are no part of the value, but any others are.
    if between.endswith("\n") and (yield from cursor.peek("\n")):
        cursor.take(1)
    ends = StopStrings((after.rstrip(), after.strip()))
    if kind is ValueKind.TEXT:
        return (yield from _read_text(cursor, ends, sink))
    pieces: list[str] = []
    whole = bool((yield from cursor.until(ends, pieces.append)))
    sink(as_json(_value_of("".join(pieces), kind)))
    return whole


def _value_of(text: str, kind: ValueKind) -> Any:
    value = _literal(text.strip())
    if value is _NO_VALUE or (kind is ValueKind.STRING and not isinstance(value, str | None)):
        return text
    return value


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _literal(text: str) -> Any:
    """The value of JSON or of a Python literal, which models mix freely."""
    try:
        try:
            value = json.loads(text)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):  # Unknown escapes would warn.
                value = ast.literal_eval(_JsonNames().visit(ast.parse(text, mode="eval")))
        json.dumps(value, allow_nan=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _NO_VALUE
    return value


def as_json(value: Any, allow_nan: bool = True) -> str:
    # An escape can name half a character, which no reply could carry.
    text = json.dumps(value, ensure_ascii=False, allow_nan=allow_nan)
    return regex.sub(r"[\ud800-\udfff]", "\ufffd", text)
