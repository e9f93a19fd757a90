"""Scored tokens in the three shapes that clients read."""

from collections.abc import Callable
from typing import Any

from postprocess.messages import TokenLogprob

Spelling = Callable[[bytes, int], str]


def as_text(raw: bytes, token: int) -> str:
    """Escapes, unlike U+FFFD, keep the pieces of different characters apart."""
    return raw.decode(errors="backslashreplace")


def as_id(raw: bytes, token: int) -> str:
    return f"token_id:{token}"


def for_completion(
    entries: list[TokenLogprob], spell: Spelling, count: int, shift: int
) -> dict[str, Any]:
    def top(entry: TokenLogprob) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        found: dict[str, float] = {}
        # Of tokens that read the same, the likeliest stays.
        for raw, logprob, token in (*entry.top[:count], (entry.raw, entry.logprob, entry.token)):
            found.setdefault(spell(raw, token), logprob)
        return found

    return {
        "tokens": [spell(entry.raw, entry.token) for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "text_offset": [entry.offset + shift for entry in entries],
        "top_logprobs": list(map(top, entries)),
    }


def for_chat(entries: list[TokenLogprob], spell: Spelling) -> dict[str, Any]:
    def describe(raw: bytes, logprob: float | None, token: int) -> dict[str, Any]:
        return {"token": spell(raw, token), "logprob": logprob, "bytes": list(raw)}

    content = [
        describe(raw, logprob, token) | {"top_logprobs": [describe(*other) for other in top]}
        for raw, logprob, _, top, token, _ in entries
    ]
    return {"content": content}


def for_prompt(entries: list[TokenLogprob], count: int) -> list[dict[str, Any] | None]:
    def by_id(entry: TokenLogprob) -> dict[str, Any]:
        own = entry.rank, (entry.raw, entry.logprob, entry.token)
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": as_text(raw, token)}
            for rank, (raw, logprob, token) in (own, *enumerate(entry.top[:count], start=1))
        }

    return [None, *map(by_id, entries[1:])]
