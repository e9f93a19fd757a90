"""What crosses process boundaries between the ingress and the pool.

Those that each request or step sends have no slots, which would make pickling them run Python code.
"""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from postprocess.markup.formats import CallFormat, ReasoningFormat

# What response templates call a message's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# After an error the request may go on elsewhere. The last three would happen again: "stuck" is the
# fault of the request's constraints, and "broken" that of the model or of our own code.
FinishReason = Literal["stop", "length", "error", "stuck", "broken", "no adapter"]
# How many scores, alternatives included, take a few milliseconds to unpack and write.
_SCORES_PER_RUN = 2048


class ValueKind(Enum):
    """How to read an argument in a format whose strings have no quotes."""

    # A string, as it stands.
    TEXT = auto()
    # It is the same, unless it is null or has quotes after all.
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
        # The escapes of a template's regexes, and of `repr`, would hide a token's spelling.
        return [*texts, repr(self.template.fields).replace("\\", "")] if self.template else texts


@dataclass(frozen=True, kw_only=True)
class TextParams:
    stop: tuple[str, ...] = ()
    # The special tokens that a stop spells and that the text does not show, by their spelling.
    hidden_in_stops: Mapping[str, int] = field(default_factory=dict)
    include_stop_str_in_output: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    # Stop tokens that end a choice with no `stop_reason`.
    eos_token_ids: tuple[int, ...] = ()
    markup: Markup | None = None
    logprobs: bool = False
    # Otherwise a delta has all the tokens that came in one batch.
    delta_per_token: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class RankingParams:
    """How a beam search's finished beams are scored, and when it has enough of them."""

    # How many it returns. Each level has as many, unless `widths` is as in `SearchParams`.
    width: int
    widths: tuple[int, ...] = ()
    max_tokens: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    logprobs: bool = False

    def width_at(self, level: int) -> int:
        return self.widths[min(level, len(self.widths) - 1)] if self.widths else self.width


class EventTemplate(NamedTuple):
    """A stream's event for more text, and for more reasoning. That, as JSON, joins the pieces."""

    text: Sequence[bytes]
    reasoning: Sequence[bytes]


@dataclass(frozen=True, kw_only=True)
class Open:
    """Announces the sequences that an engine has been asked to generate for one prompt."""

    first_id: int
    n: int
    # The prompt's last few tokens that decoding does not skip.
    prompt_tail: Sequence[int]
    text: TextParams
    engine: int
    reply_to: int
    # Which of the pool's vocabularies the model has.
    vocabulary: int = 0
    # These are as in `Generate`. The text of these tokens has been delivered already.
    outputs: Mapping[int, Sequence[int]] | None = None
    ranking: RankingParams | None = None
    # The prompt's first token, which has no score, if the engine scores the others.
    scored_prompt_start: int | None = None
    # One for each sample, if the pool is to form their events.
    event_templates: Sequence[EventTemplate] = ()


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


class PackedLogprobs:
    """A long list of `TokenLogprob`, kept as runs that are pickled already.

    A million scores as objects would stall each process that they pass through, and its garbage
    collector. Packed, they are a few hundred strings of bytes until the reply is written.
    """

    __slots__ = ("_length", "_open", "_packed", "_scores_in_open")

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._open: list[TokenLogprob] = []
        self._length = self._scores_in_open = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[TokenLogprob]:
        return (entry for run in self.runs() for entry in run)

    def append(self, entry: TokenLogprob) -> None:
        """Its alternatives may still be added, until the next call."""
        self._scores_in_open += 1 + len(self._open[-1].top) if self._open else 0
        if self._scores_in_open >= _SCORES_PER_RUN:
            self.seal()
        self._open.append(entry)
        self._length += 1

    def extend(self, entries: Iterable[TokenLogprob]) -> None:
        if isinstance(entries, PackedLogprobs) and not entries._open:
            self.seal()
            self._packed += entries._packed
            self._length += len(entries)
        else:
            for entry in entries:
                self.append(entry)

    def seal(self) -> None:
        """Pack the entries that are still objects."""
        if self._open:
            self._packed.append(pickle.dumps(list(map(tuple, self._open))))
        self._open, self._scores_in_open = [], 0

    def runs(self) -> Iterator[list[TokenLogprob]]:
        for run in self._packed:
            yield list(map(TokenLogprob._make, pickle.loads(run)))
        yield self._open


Logprobs = list[TokenLogprob] | PackedLogprobs


class PromptReport(NamedTuple):
    cached_tokens: int
    # Empty unless the prompt was scored.
    text: str
    logprobs: Logprobs


class CallDelta(NamedTuple):
    number: int
    # Only a call's first delta has its name.
    name: str | None
    arguments: str


class Delta(NamedTuple):
    """What one sequence has gained since its last delta."""

    sequence_id: int
    text: str
    token_ids: Sequence[int]
    total_tokens: int
    finish_reason: FinishReason | None
    # The stop string or token that matched. After an error, what went wrong.
    stop_reason: str | int | None
    # A search has one delta, which holds one for each of its beams, best first.
    beams: "list[Delta] | None" = None
    score: float | None = None
    logprobs: Logprobs | None = None
    # This comes with the first delta of a prompt's first choice, if there is anything to report.
    prompt: PromptReport | None = None
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()
    # The first delta of a timed request says how long its queueing and its prefill took.
    seconds: tuple[float, ...] = ()
    # The ingress adds these to a choice's last delta: the ids of the catalogue's items that it is.
    item_ids: list[int | str] | None = None

    @staticmethod
    def empty(sequence_id: int, finish_reason: FinishReason | None = None) -> "Delta":
        return Delta(sequence_id, "", [], 0, finish_reason, None)


# In place of a delta that has only text or only reasoning: the sequence's id, its new tokens, and
# the bytes for its client. Nearly every streamed token is one, and a plain tuple is quick to send.
FormedEvent = tuple[int, Sequence[int], bytes]

# A choice's index, and what it has gained.
Update = tuple[int, Delta]
