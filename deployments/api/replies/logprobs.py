"""Scored tokens in the three shapes that clients read."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from deployments.api.replies.reply import LongList
from postprocess.messages import Logprobs, TokenLogprob

Spelling = Callable[[bytes, int], str]


def as_text(raw: bytes, token: int) -> str:
    """Escapes, unlike U+FFFD, keep the pieces of different characters apart."""
    return raw.decode(errors="backslashreplace")


def as_id(raw: bytes, token: int) -> str:
    return f"token_id:{token}"


def for_completion(
    echoed: Logprobs, output: Logprobs, spell: Spelling, count: int, shift: int
) -> dict[str, Any]:
    """`shift` is the length of the text that comes before the output."""

    def top(entry: TokenLogprob) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        found: dict[str, float] = {}
        # Of tokens that read the same, the likeliest stays.
        for raw, logprob, token in (*entry.top[:count], (entry.raw, entry.logprob, entry.token)):
            found.setdefault(spell(raw, token), logprob)
        return found

    def column(describe: Callable[[TokenLogprob], Any]) -> LongList:
        return LongList(chain(_described(echoed, describe), _described(output, describe)))

    offsets = chain(
        _described(echoed, lambda entry: entry.offset),
        _described(output, lambda entry: entry.offset + shift),
    )
    return {
        "tokens": column(lambda entry: spell(entry.raw, entry.token)),
        "token_logprobs": column(lambda entry: entry.logprob),
        "text_offset": LongList(offsets),
        "top_logprobs": column(top),
    }


def with_bytes(entries: Logprobs, spell: Spelling) -> LongList:
    def describe(raw: bytes, logprob: float | None, token: int) -> dict[str, Any]:
        return {"token": spell(raw, token), "logprob": logprob, "bytes": list(raw)}

    def with_alternatives(entry: TokenLogprob) -> dict[str, Any]:
        top = [describe(*other) for other in entry.top]
        return describe(entry.raw, entry.logprob, entry.token) | {"top_logprobs": top}

    return LongList(_described(entries, with_alternatives))


def by_id(entries: Logprobs, count: int) -> LongList:
    def describe(entry: TokenLogprob) -> dict[str, Any] | None:
        # Only a prompt's first token has none.
        if entry.logprob is None:
            return None
        own = entry.rank or None, (entry.raw, entry.logprob, entry.token)
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": as_text(raw, token)}
            for rank, (raw, logprob, token) in (own, *enumerate(entry.top[:count], start=1))
        }

    return LongList(_described(entries, describe))


def _described(entries: Logprobs, describe: Callable[[TokenLogprob], Any]) -> Iterator[list[Any]]:
    for run in [entries] if isinstance(entries, list) else entries.runs():
        yield list(map(describe, run))
