"""Finds tool calls in a message, however the text is cut. What is not a call stays text.

A call is a JSON object with a name and arguments. Hermes and Qwen put each between tags, anywhere
in the message. Llama 3 makes them the whole message.
"""

import re
from collections.abc import Collection

import orjson

from postprocess.messages import CallDelta, CallFormat
from postprocess.stops import StopStrings

OPENER, CLOSER = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_OPENING = StopStrings((OPENER,))
_UP_TO_THE_ARGUMENTS = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class _Object:
    """What may be a call, from its opening until its braces balance."""

    def __init__(self, opening: str) -> None:
        self.opening = opening
        self.letters: list[str] = []
        self.depth = 0
        self.has_nested = self.announced = self.in_arguments = False
        self._in_string = self._escaped = False

    def take(self, letter: str) -> bool:
        """Returns False, and leaves it, if the letter cannot belong to the object."""
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = letter == "\\", letter != '"'
        elif letter == "<" or not (self.depth or letter == "{" or letter.isspace()):
            return False
        else:
            self._in_string = letter == '"'
            self.depth += (letter == "{") - (letter == "}")
        self.letters.append(letter)
        return True


class CallParser:
    def __init__(self, call_format: CallFormat, names: Collection[str]) -> None:
        self._tagged = call_format == "hermes"
        self._names = names
        self._object: _Object | None = None
        self._held = ""
        self._calls = 0
        # Just after a call, or where an untagged one may start.
        self._at_a_seam = not self._tagged
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []

    def feed(self, text: str, final: bool) -> tuple[str, list[CallDelta]]:
        """The new content, and what the calls have gained."""
        text, self._held = self._held + text, ""
        while text:
            if self._object:
                text = self._read_object(self._object, text)
            else:
                text = (
                    self._read_seam(text, final)
                    if self._at_a_seam
                    else self._read_prose(text, final)
                )
        if final and self._object:
            self._close(self._object)
        content, deltas, self._content, self._deltas = self._content, self._deltas, [], []
        return "".join(content), deltas

    def _read_seam(self, text: str, final: bool) -> str:
        rest = text.lstrip("; \t\r\n" if self._calls else None)
        tag = CLOSER if self._tagged else _PYTHON_TAG
        if rest.startswith(tag):
            return rest.removeprefix(tag)
        if tag.startswith(rest) and not final:
            self._held = text
            return ""
        self._at_a_seam = False
        if not self._tagged and rest.startswith("{"):
            self._object = _Object(text.removesuffix(rest))
            return rest
        return rest if self._calls else text

    def _read_prose(self, text: str, final: bool) -> str:
        prose, rest = text, ""
        if self._tagged:
            before, opener, rest = text.partition(OPENER)
            # The white space before a call belongs to the call.
            if opener:
                prose = before.rstrip()
                self._object = _Object(before[len(prose) :] + opener)
            elif not final:
                prose = text.removesuffix(_OPENING.open_ending(text)).rstrip()
                self._held = text[len(prose) :]
        self._content.append(prose)
        return rest

    def _read_object(self, found: _Object, text: str) -> str:
        arguments, used, over = [], 0, False
        for letter in text:
            inside = found.depth
            if over := not found.take(letter):
                break
            used += 1
            if found.depth == 2 and not found.has_nested:
                found.has_nested = True
                head = _UP_TO_THE_ARGUMENTS.fullmatch("".join(found.letters).lstrip())
                found.announced = found.in_arguments = bool(head and self._announce(head[1]))
            if found.in_arguments:
                arguments.append(letter)
                found.in_arguments = found.depth > 1
            if over := bool(inside and not found.depth):
                break
        if arguments:
            self._deltas.append(CallDelta(self._calls - 1, None, "".join(arguments)))
        if over:
            self._close(found)
        return text[used:]

    def _close(self, found: _Object) -> None:
        self._object, text = None, "".join(found.letters)
        self._at_a_seam = found.announced or self._take_whole(text)
        if not self._at_a_seam:
            self._content.append(found.opening + text)

    def _take_whole(self, text: str) -> bool:
        """For a call whose fields come in another order or form."""
        try:
            call = orjson.loads(text)
            arguments = call.get("arguments", call.get("parameters", {}))
            spelled = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
        except (orjson.JSONDecodeError, orjson.JSONEncodeError):
            return False
        if not self._announce(call.get("name")):
            return False
        self._deltas.append(CallDelta(self._calls - 1, None, spelled))
        return True

    def _announce(self, name: object) -> bool:
        # Without tags, only its name tells a call from an answer in JSON.
        if not (isinstance(name, str) and name and (self._tagged or name in self._names)):
            return False
        self._deltas.append(CallDelta(self._calls, name, ""))
        self._calls += 1
        return True
