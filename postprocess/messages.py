"""What crosses process boundaries between the ingress and the pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class TextParams:
    stop: tuple[str, ...] = ()
    include_stop_str_in_output: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    # Stop tokens that end a choice with no `stop_reason`.
    eos_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class RankingParams:
    """How a beam search's finished beams are scored, and when it has enough of them."""

    width: int
    max_tokens: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    logprobs: bool = False


@dataclass(frozen=True, slots=True)
class Open:
    """Announces the sequences that an engine has been asked to generate for one prompt."""

    first_id: int
    n: int
    # The prompt's last few tokens that decoding does not skip.
    prompt_tail: Sequence[int]
    text: TextParams
    engine: int
    reply_to: int
    # As in `Generate`. The text of these tokens has been delivered already.
    outputs: Mapping[int, Sequence[int]] | None = None
    ranking: RankingParams | None = None


@dataclass(frozen=True, slots=True)
class Close:
    sequence_ids: Sequence[int]


class TokenLogprob(NamedTuple):
    raw: bytes
    logprob: float
    # Where its text starts in the choice's, in characters.
    offset: int
    # The likeliest tokens in its place, best first.
    top: list[tuple[bytes, float]]


class Delta(NamedTuple):
    """What one sequence has gained since its last delta."""

    sequence_id: int
    text: str
    token_ids: list[int]
    total_tokens: int
    finish_reason: Literal["stop", "length", "error"] | None
    # The stop string or token that matched. After an error, what went wrong.
    stop_reason: str | int | None
    # A search has one delta, which holds one for each of its beams, best first.
    beams: "list[Delta] | None" = None
    score: float | None = None
    logprobs: list[TokenLogprob] | None = None
