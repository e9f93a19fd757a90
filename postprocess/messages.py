"""What crosses process boundaries between the ingress and the pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from postprocess.markup.formats import CallFormat, ReasoningFormat

# What response templates call a message's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# After an error the request may go on elsewhere. One that is stuck would be so again.
FinishReason = Literal["stop", "length", "error", "stuck"]


class ValueKind(Enum):
    """How to read an argument in a format whose strings have no quotes."""

    # A string, as it stands.
    TEXT = auto()
    # The same, unless it is null or has quotes after all.
    STRING = auto()
    # Whatever it spells, or else a string.
    ANY = auto()


class ResponseTemplate(NamedTuple):
    """The arguments of transformers' `ResponseParser`."""

    fields: dict[str, Any]
    # The end of the prompt, which may have begun the message.
    prefix: str
    tools: list[dict[str, Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Markup:
    """What to look for in a chat's text."""

    reasoning: ReasoningFormat | None = None
    # Whether the model may open its reasoning, or the prompt has done so.
    thinking: Literal["possible", "begun"] | None = None
    calls: CallFormat | None = None
    # The tools that may be called, each with the kinds of its string arguments.
    tools: Mapping[str, Mapping[str, ValueKind]] = field(default_factory=dict)
    # Special tokens that are part of the markup, and so must not be skipped.
    tag_ids: frozenset[int] = frozenset()
    # If given, it does the sorting, and the formats serve only for grammars.
    template: ResponseTemplate | None = None

    @property
    def texts(self) -> list[str]:
        """All that it may have of a tokenizer's special tokens."""
        texts = [*(self.calls.texts if self.calls else ())]
        texts += self.reasoning.texts if self.reasoning else ()
        # Without the escapes of a template's regexes, and of `repr`.
        return [*texts, repr(self.template.fields).replace("\\", "")] if self.template else texts


@dataclass(frozen=True, slots=True, kw_only=True)
class TextParams:
    stop: tuple[str, ...] = ()
    include_stop_str_in_output: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    # Stop tokens that end a choice with no `stop_reason`.
    eos_token_ids: tuple[int, ...] = ()
    markup: Markup | None = None
    logprobs: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class RankingParams:
    """How a beam search's finished beams are scored, and when it has enough of them."""

    width: int
    max_tokens: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    logprobs: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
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
    # The prompt's first token, which has no score, if the engine scores the others.
    scored_prompt_start: int | None = None


@dataclass(frozen=True, slots=True)
class Close:
    sequence_ids: Sequence[int]


class TokenLogprob(NamedTuple):
    raw: bytes
    logprob: float | None
    # Where its text starts in the output's or the prompt's, in characters.
    offset: int
    # The likeliest tokens in its place, best first: bytes, logprob and id.
    top: list[tuple[bytes, float, int]]
    token: int
    rank: int = 0


class PromptReport(NamedTuple):
    cached_tokens: int
    # Empty unless the prompt was scored.
    text: str
    logprobs: list[TokenLogprob]


class CallDelta(NamedTuple):
    number: int
    # Only in a call's first delta.
    name: str | None
    arguments: str


class Delta(NamedTuple):
    """What one sequence has gained since its last delta.

    The pool makes one for nearly every token, so it is a tuple, which is quick to build and send.
    """

    sequence_id: int
    text: str
    token_ids: list[int]
    total_tokens: int
    finish_reason: FinishReason | None
    # The stop string or token that matched. After an error, what went wrong.
    stop_reason: str | int | None
    # A search has one delta, which holds one for each of its beams, best first.
    beams: "list[Delta] | None" = None
    score: float | None = None
    logprobs: list[TokenLogprob] | None = None
    # With the first delta of a prompt's first choice, if there is anything to report.
    prompt: PromptReport | None = None
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()

    @staticmethod
    def empty(sequence_id: int, finish_reason: FinishReason | None = None) -> "Delta":
        return Delta(
            sequence_id=sequence_id,
            text="",
            token_ids=[],
            total_tokens=0,
            finish_reason=finish_reason,
            stop_reason=None,
        )
