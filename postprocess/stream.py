"""One sequence's text: what may be sent so far, and where it ends."""

from collections.abc import Iterable
from copy import copy
from typing import Self

import orjson

from engine.messages import Finish
from postprocess.detokenizer import Detokenizer
from postprocess.markup.message import Parser, parser_for
from postprocess.messages import Delta, EventTemplate, FinishReason, FormedEvent, Markup, Open
from postprocess.scores import ScoreRow, SequenceScores
from postprocess.stops import Stops, StopStrings
from postprocess.vocabulary import Vocabulary

# These are plain ints, since looking up an enum member costs as much as decoding a token.
_STOP_TOKEN, _LENGTH, _ABORTED = int(Finish.STOP_TOKEN), int(Finish.LENGTH), int(Finish.ABORTED)

FAILURES: dict[int, tuple[FinishReason, str]] = {
    Finish.ABORTED: ("error", "The engine dropped the request."),
    Finish.STUCK: ("stuck", "The request's constraints allow no next token, or are too complex."),
    Finish.NOT_FINITE: (
        "broken",
        "The model's logits for this request are not finite. Its weights may be damaged, or they "
        "overflow in this dtype.",
    ),
    Finish.NO_ADAPTER: (
        "no adapter",
        "The adapter's files have changed since the request came, or cannot be loaded.",
    ),
}


class TextStream:
    __slots__ = (
        "_detokenizer",
        "_finder",
        "_has_begun",
        "_held",
        "_params",
        "_parser",
        "_ready",
        "_scores",
        "_stop_reason",
        "_stops",
        "_token_ids",
        "_total_tokens",
        "_vocabulary",
        "event_template",
        "finish_reason",
        "request",
    )

    def __init__(
        self, vocabulary: Vocabulary, request: Open, stops: Stops, scores_prompt: bool = False
    ) -> None:
        self.request = request
        self.finish_reason: FinishReason | None = None
        self.event_template: EventTemplate | None = None
        self._has_begun = False
        self._params = request.text
        self._detokenizer = Detokenizer(vocabulary, request.prompt_tail, request.text)
        self._stops = stops
        self._stop_reason: str | int | None = None
        self._ready = ""
        # The end of the text so far, where it could be the start of a stop string.
        self._held = ""
        self._token_ids: list[int] = []
        self._total_tokens = 0
        self._vocabulary = vocabulary
        scored = scores_prompt or request.text.logprobs
        self._scores = SequenceScores(vocabulary, request, scores_prompt) if scored else None
        markup = request.text.markup
        self._parser = parser_for(markup) if markup else None
        self._finder: AnswerFinder | None = None
        if request.text.stop and markup and (markup.thinking or markup.template):
            self._finder = AnswerFinder(markup)

    def note(self, scores: Iterable[ScoreRow]) -> None:
        self._scores = self._scores or SequenceScores(self._vocabulary, self.request, False)
        self._scores.note(scores)

    def replay(self, delivered: Iterable[int]) -> None:
        """Rebuilds the pending bytes, held text and offsets, exactly as they were."""
        for token_id in delivered:
            self.push(token_id, 0)
        self.take_delta(0)

    def fork(self) -> Self:
        """A stream that goes on from here, without the text that this one has ready."""
        clone = copy(self)
        clone._detokenizer, clone._ready, clone._token_ids = self._detokenizer.fork(), "", []
        clone._finder = self._finder and self._finder.fork()
        return clone

    def push(self, token_id: int, finish: int) -> None:
        if finish >= _ABORTED:
            self.finish_reason, self._stop_reason = FAILURES[finish]
            return
        self._total_tokens += 1
        self._token_ids.append(token_id)
        shown = finish != _STOP_TOKEN or self._params.include_stop_str_in_output
        text = self._detokenizer.step(token_id) if shown else ""
        mark = self._stops.marks.get(token_id, "")
        if finish or mark:
            text += self._detokenizer.flush()
        if self._scores:
            self._scores.count(text)

        if self._params.stop:
            self._watch_for_stops(text + mark, bool(finish))
        else:
            self._ready += text
        if finish and not self.finish_reason:
            if not self._params.include_stop_str_in_output:
                self._ready += self._held
            self.finish_reason = "length" if finish == _LENGTH else "stop"
        if finish == _STOP_TOKEN and not (shown and self._stop_reason):
            self._stop_reason = None if token_id in self._params.eos_token_ids else token_id

    def fail(self, cause: str) -> None:
        self.finish_reason, self._stop_reason = "error", cause

    def take_delta(self, sequence_id: int) -> Delta:
        text, token_ids = self._stops.unmarked(self._ready), self._token_ids
        self._ready, self._token_ids = "", []
        delta = Delta(
            sequence_id, text, token_ids, self._total_tokens, self.finish_reason, self._stop_reason
        )
        if scores := self._scores:
            delta = delta._replace(
                logprobs=scores.take_output(),
                prompt=scores.take_report(),
                seconds=scores.take_seconds(),
            )
            self._scores = scores if self._params.logprobs else None
        return self._parser.sort(delta) if self._parser else delta

    def as_event(self, delta: Delta) -> FormedEvent | None:
        """None for a delta that the ingress must see, as it must the first and the last."""
        template, had_begun, self._has_begun = self.event_template, self._has_begun, True
        text, reasoning = delta.text, delta.reasoning
        has_more = delta.finish_reason or delta.calls or delta.prompt or (text and reasoning)
        if has_more or not (template and had_begun):
            return None
        pieces = template.reasoning if reasoning else template.text
        event = orjson.dumps(text or reasoning).join(pieces) if text or reasoning else b""
        return delta.sequence_id, delta.token_ids, event

    def _watch_for_stops(self, text: str, is_last: bool) -> None:
        if self._finder:
            reasoning, text = self._finder.split(text, is_last)
            self._match(reasoning, self._stops.before_answer)
            if self.finish_reason or not self._finder.is_found:
                return
            self._finder = None
        self._match(text, self._stops.in_answer)

    def _match(self, text: str, stops: StopStrings) -> None:
        if not (self._held or stops.could_start_in(text)):
            self._ready += text
            return
        seen, window = len(self._held), self._held + text
        # A stop string that will be shown need not be held back, only remembered.
        shown = self._params.include_stop_str_in_output
        counts = self._total_tokens > self._params.min_tokens
        if counts and (match := stops.first_match(window, seen)):
            start, stop = match
            self._ready += window[seen : start + len(stop)] if shown else window[:start]
            self.finish_reason, self._stop_reason = "stop", self._stops.given[stop]
        else:
            self._held = stops.open_ending(window)
            self._ready += text if shown else window[: len(window) - len(self._held)]


class AnswerFinder:
    """Finds where a chat's answer starts, since stop strings do not count in its reasoning.

    It gives each token's text to a parser of its own, which thus runs ahead of the stop strings.
    """

    def __init__(self, markup: Markup) -> None:
        self.is_found = False
        self._markup = markup
        self._parser: Parser | None = None
        # What brings a new parser to where this one is. Plain reasoning changes nothing in it.
        self._replay = ""
        # The end of the text, of which the parser has not yet said what it is.
        self._unsorted = ""
        self._has_reasoned = markup.thinking == "begun"

    def fork(self) -> Self:
        """A parser cannot be copied, so the fork makes its own when it gets text."""
        clone = copy(self)
        clone._parser = None
        return clone

    def split(self, text: str, is_last: bool) -> tuple[str, str]:
        """The text that is now known to come before the answer, and that known to be part of it."""
        if self._parser is None:
            self._parser = parser_for(self._markup)
            self._parser.sort(Delta.empty(0)._replace(text=self._replay))
        delta = self._parser.sort(Delta.empty(0, "stop" if is_last else None)._replace(text=text))
        if not (delta.reasoning == text and self._has_reasoned and not self._unsorted):
            self._replay += text
        text = self._unsorted + text
        end = self._end_of_reasoning(text, delta.reasoning)
        self._has_reasoned |= end > 0
        if (start := self._start_of_answer(text[end:], delta)) is not None:
            self.is_found = True
            return text[: end + start], text[end + start :]
        end = len(text) if is_last else end
        self._unsorted = text[end:]
        return text[:end], ""

    def _end_of_reasoning(self, text: str, reasoning: str) -> int:
        end = text.find(reasoning) + len(reasoning) if reasoning in text else 0
        fmt = self._markup.reasoning
        if fmt and (at := text.find(fmt.closer, end)) >= 0:
            return at + len(fmt.closer)
        return end

    def _start_of_answer(self, text: str, delta: Delta) -> int | None:
        markers = self._markup.calls.markers if self._markup.calls else ()
        starts = [text.find(marker) for marker in markers if marker and marker in text]
        # White space after the reasoning only sets the answer apart from it.
        content = delta.text.lstrip() if self._has_reasoned else delta.text
        if content or (delta.calls and not starts):
            starts.append(max(text.rfind(content), 0) if content else 0)
        return min(starts, default=None)
