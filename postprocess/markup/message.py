"""Sorts the text of a choice's deltas into reasoning, content and tool calls."""

from postprocess.markup.calls import CallParser
from postprocess.markup.reasoning import ReasoningSplitter
from postprocess.messages import Delta, Markup


class MessageParser:
    def __init__(self, markup: Markup) -> None:
        self._thoughts = ReasoningSplitter(markup.thinking == "begun") if markup.thinking else None
        self._calls = CallParser(markup.calls, markup.tool_names) if markup.calls else None

    def sort(self, delta: Delta) -> Delta:
        text, final = delta.text, delta.finish_reason is not None
        reasoning, text = self._thoughts.feed(text, final) if self._thoughts else ("", text)
        text, calls = self._calls.feed(text, final) if self._calls else (text, [])
        return delta._replace(text=text, reasoning=reasoning, calls=tuple(calls))
