"""Which version of a model answers a request. All ingress replicas agree, with no call."""

import math
from collections.abc import Mapping
from hashlib import blake2b
from itertools import takewhile
from typing import Any, NamedTuple

from preprocess.requests import Chat, Prompts, ScoreRequest

VERSION_HEADER = "x-rayloom-version"


class VersionStatus(NamedTuple):
    share: float = 100.0
    is_ready: bool = True
    # Whether an engine has failed to start since one was last ready.
    has_failed: bool = False


def conversation_of(fields: Mapping[str, Any], request: object) -> bytes:
    """A digest of what all its turns have: the client's id for it, or else its opening."""
    metadata = fields.get("metadata")
    user_id = metadata.get("user_id") if isinstance(metadata, dict) else None
    mark: object = fields.get("prompt_cache_key") or fields.get("user") or user_id
    source = getattr(request, "source", None)
    if not mark and isinstance(source, Chat):
        opening = takewhile(lambda one: one.get("role") != "assistant", source.messages)
        mark = [_said_in(message.get("content")) for message in opening]
    elif not mark and isinstance(source, Prompts):
        mark = source.each[0]
    elif not mark and isinstance(request, ScoreRequest):
        mark = request.queries[0]
    return blake2b(ascii(mark).encode(), digest_size=16).digest()


def _said_in(content: Any) -> list[Any]:
    """Clients move `cache_control` with each turn, and turn a string into a part to carry it."""
    return [
        (part.get("text") or part | {"cache_control": None}) if isinstance(part, dict) else part
        for part in (content if isinstance(content, list) else [content])
    ]


def choose_version(conversation: bytes, versions: Mapping[str, VersionStatus]) -> tuple[str, str]:
    """The version that is to answer, and the one that the shares give if all are ready.

    This is weighted rendezvous hashing. A conversation draws a lot for each version, so raising a
    share moves conversations only to that version, and lowering it again moves the same ones back.
    """

    def score(version: str) -> float:
        lot = int.from_bytes(blake2b(version.encode(), digest_size=6, key=conversation).digest())
        return versions[version].share / -math.log((lot + 0.5) / 2**48)

    ranked = sorted(versions, key=score, reverse=True)
    chosen = min(ranked, key=lambda one: (not versions[one].is_ready, versions[one].has_failed))
    return chosen, ranked[0]
