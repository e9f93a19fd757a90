"""A request's body, parsed within the configured limits."""

import re
from typing import Any

import numpy as np
import orjson

from deployments.api.errors import ApiError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
# An escaped backslash, a whole surrogate pair, or else half of one.
_ESCAPES = re.compile(rb"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f][0-9a-f]{2}")
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def parse_object(body: bytes, max_depth: int) -> dict[str, Any]:
    if body.count(b"[") + body.count(b"{") > max_depth and _depth(body) > max_depth:
        raise ApiError(f"The request body nests deeper than the limit of {max_depth} levels.")
    try:
        fields = _parse(body)
    except orjson.JSONDecodeError as error:
        raise ApiError(f"The request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("The request body must be a JSON object.")
    return fields


def _parse(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    # A client that cuts a string in UTF-16 can leave half an emoji, and sends it with every turn.
    return orjson.loads(_ESCAPES.sub(lambda found: found[1] or rb"\ufffd", body))


def _depth(body: bytes) -> int:
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return int(_DEPTH_CHANGE[marks[~in_string]].cumsum(dtype=np.int32).max(initial=0))
