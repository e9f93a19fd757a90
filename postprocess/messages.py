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


@dataclass(frozen=True, slots=True)
class Close:
    sequence_ids: Sequence[int]


class Delta(NamedTuple):
    """What one sequence has gained since its last delta."""

    sequence_id: int
    text: str
    token_ids: list[int]
    total_tokens: int
    finish_reason: Literal["stop", "length", "error"] | None
    # The stop string or token that matched. After an error, what went wrong.
    stop_reason: str | int | None
