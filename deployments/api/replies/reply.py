"""What the ingress needs of each protocol's reply, and JSON that is made a piece at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from postprocess.messages import EventTemplate
from preprocess.errors import RequestError

# About what each of these takes in JSON.
TEXT_BYTES_PER_TOKEN, _SCORE_BYTES = 8, 100
# JSON has this byte nowhere else, since strings escape it.
_GAP = b"\0"


class ReplyContext(NamedTuple):
    """What a reply knows beside its request."""

    request_id: str
    model: str
    max_bytes: int
    has_prompt_tokens_details: bool
    version: str


@dataclass(frozen=True, slots=True)
class ReplySize:
    """An estimate in bytes. Output that is streamed and not kept does not count."""

    without_output: int
    per_output_token: int
    limit: int
    # The field to blame for too large a reply, and what to do about it.
    field: str
    advice: str

    def check(self, output_tokens: int) -> None:
        if (size := self.without_output + output_tokens * self.per_output_token) > self.limit:
            problem = f"The reply would take about {size} bytes, which is over the limit of"
            raise RequestError(f"{problem} {self.limit}. {self.advice}", self.field)


def score_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else _SCORE_BYTES * (1 + alternatives)


class Reply:
    """Made where the request is read, and pickled if that is in a reader process.

    It is then built from its job's updates: by `gather` and `whole`, or as a stream by `events` and
    `closing`. Each gives its bytes in pieces.
    """

    size: ReplySize
    is_streamed = False

    def gather(self, updates: list[Any]) -> None:
        raise NotImplementedError

    def whole(self) -> Iterable[bytes]:
        raise NotImplementedError

    def events(self, updates: list[Any]) -> Iterable[bytes]:
        raise NotImplementedError

    def event_templates(self) -> list[EventTemplate]:
        """With one for each choice, the pool forms most events, and `events` gets their bytes."""
        return []

    def name_catalogue_version(self, version: str) -> None:
        """For a protocol that has a field for it."""

    def keep_alive(self) -> Iterable[bytes]:
        """Gives a sign of life, for a stream that has been silent for long."""
        return [b": keep-alive\n\n"]

    def closing(self) -> Iterable[bytes]:
        raise NotImplementedError

    def failure(self, error: RequestError) -> bytes:
        """The last events of a stream that cannot go on."""
        raise NotImplementedError


def named_event(body: dict[str, Any]) -> bytes:
    """A server-sent event that is named for its type."""
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), orjson.dumps(body))


class LongList:
    """A JSON array whose items are made only when it is written, one run of them at a time."""

    def __init__(self, runs: Iterable[list[Any]]) -> None:
        self.runs = runs


def json_pieces(value: Any) -> Iterator[bytes]:
    return _with_long_lists(*_dump(value))


def _dump(value: Any) -> tuple[bytes, list[LongList]]:
    """Leaves a gap for each `LongList`."""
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
