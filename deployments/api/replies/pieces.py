"""JSON that is made a piece at a time, so that a large reply is never whole in memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson

# JSON has this byte nowhere else, since strings escape it.
_GAP = b"\0"


class LongList:
    """A JSON array whose items are made only when it is written, one run of them at a time."""

    def __init__(self, runs: Iterable[list[Any]]) -> None:
        self.runs = runs


def json_pieces(value: Any) -> Iterator[bytes]:
    return _with_long_lists(*_dump(value))


def _dump(value: Any) -> tuple[bytes, list[LongList]]:
    """With a gap for each `LongList`."""
    left_out: list[LongList] = []

    def leave_gap(long_list: LongList) -> orjson.Fragment:
        left_out.append(long_list)
        return orjson.Fragment(_GAP)

    return orjson.dumps(value, leave_gap, orjson.OPT_SERIALIZE_NUMPY), left_out


def _with_long_lists(text: bytes, long_lists: list[LongList]) -> Iterator[bytes]:
    first, *rest = text.split(_GAP)
    yield first
    for long_list, following in zip(long_lists, rest, strict=True):
        yield b"["
        for number, run in enumerate(filter(None, long_list.runs)):
            yield b"," * bool(number)
            items, nested = _dump(run)
            yield from _with_long_lists(items[1:-1], nested)
        yield b"]" + following
