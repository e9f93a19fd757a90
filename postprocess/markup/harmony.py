"""Reads the headers of Harmony, gpt-oss's format, in which an answer is a run of messages.

A header has a role, a channel, a recipient and a content type. Each may be missing, and the
recipient stands before or after the channel.
"""

from collections.abc import Container
from typing import NamedTuple

import regex

from postprocess.markup.cursor import SPACE, Cursor, Reading

_HEADER_STARTS = "<|start|>", "<|channel|>"
# A model that leaves out a message's end goes straight on to the next header.
BODY_ENDS = "<|end|>", "<|call|>", "<|return|>", *_HEADER_STARTS
_OPENING = SPACE + r"(?:<\|(?:start|channel|message)\|>|to=\w)"
_TAG = r"<\|(?:start|channel|constrain)\|>"
_WHOLE = rf"(?:[^<]|{_TAG}){{0,2048}}<\|message\|>"
# What is markup in a header that never gets to its `<|message|>`.
_FIELDS = rf"(?:\s?(?:{_TAG}|assistant|analysis|commentary|final|json|to=[\w.-]{{0,138}})){{0,8}}"


class Header(NamedTuple):
    is_analysis: bool = False
    # The function that the message calls, if it calls one.
    function: str = ""


def read_header(cursor: Cursor, body_end: str, tools: Container[str]) -> Reading[Header]:
    """`body_end` is what ended the message before. Text that has no header is an answer."""
    if body_end not in _HEADER_STARTS and not (yield from cursor.peek(_OPENING)):
        return Header()
    whole = yield from cursor.peek(_WHOLE)
    found = whole or (yield from cursor.peek(_FIELDS))
    text = body_end + cursor.take(len(found[0]) if found else 0)
    recipient = regex.search(r"\bto=([^<]+)", text) if whole else None
    return Header(
        is_analysis=bool(regex.search(r"<\|channel\|>\s*analysis", text)),
        function=_function_in(recipient[1], tools) if recipient else "",
    )


def _function_in(recipient: str, tools: Container[str]) -> str:
    """A content type may follow the name, and a tool's name may itself have spaces."""
    words = recipient.removeprefix("functions.").split()
    names = (" ".join(words[:count]) for count in range(len(words), 0, -1))
    # Any other recipient, such as `python`, is a tool that the client did not offer.
    unlisted = words[0] if words and recipient.startswith("functions.") else ""
    return next((name for name in names if name in tools), unlisted)
