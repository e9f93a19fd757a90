"""One beam search in the pool: its steps in, and at the end the text of its best beams out."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.messages import CANDIDATE, BeamStep, Candidates, Finish, Survivors
from postprocess.detokenizer import Detokenizer
from postprocess.messages import (
    Delta,
    FinishReason,
    Open,
    PackedLogprobs,
    RankingParams,
    TokenLogprob,
)
from postprocess.scores import ScoreRow, SequenceScores, floored
from postprocess.stops import Stops
from postprocess.stream import FAILURES, TextStream
from postprocess.vocabulary import Vocabulary

# A wide search ends with more text than other streams could wait for. It is made in such slices.
_TOKENS_AT_ONCE = 4096


class FinishedBeams(NamedTuple):
    """Best first."""

    scores: list[float]
    lengths: NDArray[np.int64]
    # [beams, tokens], and the alternatives that there were to each. Past its length, a beam has 0.
    candidates: Candidates
    alternatives: NDArray[np.void]


class BeamHypotheses:
    """Parent pointers, the best finished beams, and when to end, by transformers' rules.

    A step takes a few array operations, whatever the length of the prompt or of the beams.
    """

    def __init__(self, params: RankingParams) -> None:
        self._params = params
        # For each step: the candidates that went on, and the alternatives of its parents.
        self._survivors: list[Candidates] = []
        self._alternatives: list[NDArray[np.void]] = []
        # The finished beams, in no order: the last token of each, its length and its final score.
        self._endings = np.empty(0, CANDIDATE)
        self._lengths = np.empty(0, np.int64)
        self._scores = np.empty(0)

    def record(self, step: BeamStep, survivors: NDArray[np.intp], ended: NDArray[np.intp]) -> None:
        """Enter a step, given the ranks of the candidates that go on and of those that end."""
        # These are copies, because the step lies in the object store.
        self._survivors.append(step.candidates.take(survivors))
        self._alternatives.append(step.alternatives.copy())
        # As in transformers, a candidate counts as a finished beam only if it ranks in the width.
        if len(finished := ended[ended < self._params.width_at(step.length - 1)]):
            self._set_aside(step.candidates.take(finished), step.length)

    @property
    def settled(self) -> bool:
        params, live = self._params, self._survivors[-1]
        if not len(live):
            return True
        if len(self._scores) < params.width:
            return False
        if params.early_stopping is True:
            return True
        hopeful = params.early_stopping == "never" and params.length_penalty > 0
        length = params.max_tokens if hopeful else len(self._survivors)
        return float(live["score"][0]) / length**params.length_penalty <= self._scores.min()

    def ranking(self) -> FinishedBeams:
        """They are traced back together along their parent pointers."""
        order = np.argsort(-self._scores, kind="stable")
        lengths, longest = self._lengths[order], int(self._lengths.max(initial=0))
        paths = np.zeros((len(lengths), longest), CANDIDATE)
        paths[np.arange(len(lengths)), lengths - 1] = self._endings[order]
        first = self._alternatives[0]
        alternatives = np.zeros((*paths.shape, first.shape[1]), first.dtype)
        for index in reversed(range(longest)):
            beams = np.flatnonzero(lengths > index)
            parents = paths["parent"][beams, index]
            alternatives[beams, index] = self._alternatives[index][parents]
            if index:
                paths[beams, index - 1] = self._survivors[index - 1][parents]
        return FinishedBeams(self._scores[order].tolist(), lengths, paths, alternatives)

    def _set_aside(self, endings: Candidates, length: int) -> None:
        scores = endings["score"].astype(np.float64) / length**self._params.length_penalty
        scores, width = np.append(self._scores, scores), self._params.width
        kept = np.sort(np.argpartition(-scores, min(width, len(scores)) - 1)[:width])
        self._scores = scores[kept]
        self._endings = np.concatenate([self._endings, endings]).take(kept)
        self._lengths = np.append(self._lengths, np.full(len(endings), length))[kept]


class TextSearch:
    """It stands in the table as a stream does, and has one delta, which holds all its beams."""

    def __init__(self, vocabulary: Vocabulary, request: Open, params: RankingParams) -> None:
        self.request = request
        self.finish_reason: FinishReason | None = None
        self._vocabulary = vocabulary
        self._params = params
        self._stops = Stops(request.text)
        self._failure: str | None = None
        self._beams: list[Delta] | None = None
        # The ranks of the beams that have no text yet, once the search is over.
        self.undescribed = range(0)
        self._scores = SequenceScores(vocabulary, request, scores_prompt=False)

    def note(self, scores: Iterable[ScoreRow]) -> None:
        self._scores.note(scores)

    def advance(self, step: BeamStep) -> Survivors | None:
        """Enter a step. Returns the survivors if the engine is waiting to hear them.

        The engine chooses the survivors and marks them, unless the request has stop strings. It
        cannot see those, so then the choice is made here.
        """
        if step.length == 1:
            self._hypotheses = BeamHypotheses(self._params)
            # The text of each live beam, kept only to watch for stop strings.
            self._texts = [self._new_text()] if self.request.text.stop else []
        if self.request.text.stop:
            survivors, ended = self._choose_by_text(step)
        else:
            survivors = np.flatnonzero(step.candidates["survives"])
            ended = np.flatnonzero(step.candidates["finish"])
        self._hypotheses.record(step, survivors, ended)
        if self._hypotheses.settled:
            self._finished = finished = self._hypotheses.ranking()
            if not finished.scores:
                self.push(0, Finish.STUCK)
                return None
            self._beams = [] if self._params.logprobs else self._describe_together(finished)
            self.undescribed = range(len(self._beams), len(finished.scores))
            self.describe_some()
        elif self.request.text.stop:
            return Survivors(step.sequence_id, step.attempt, survivors)
        return None

    def describe_some(self) -> None:
        """Make the text of the next few beams. With the last of them, the search has finished."""
        assert self._beams is not None
        work = 0
        while self.undescribed and work < _TOKENS_AT_ONCE:
            rank, self.undescribed = self.undescribed[0], self.undescribed[1:]
            self._beams.append(self._describe(rank))
            work += self._finished.lengths[rank] * (1 + self._finished.alternatives.shape[2])
        if not self.undescribed:
            self._beams[0] = self._beams[0]._replace(prompt=self._scores.take_report())
            self.finish_reason = "stop"

    def push(self, token_id: int, finish: int) -> None:
        """The only row that a search can get is that of a failure."""
        self.finish_reason, self._failure = FAILURES[finish]

    def fail(self, cause: str) -> None:
        self.finish_reason, self._failure = "error", cause

    def take_delta(self, sequence_id: int) -> Delta:
        delta = Delta.empty(sequence_id, self.finish_reason)
        return delta._replace(
            stop_reason=self._failure, beams=self._beams, seconds=self._scores.take_seconds()
        )

    def _new_text(self) -> TextStream:
        return TextStream(self._vocabulary, self.request, self._stops)

    def _choose_by_text(self, step: BeamStep) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Read candidates until the width is full. Returns the ranks that go on, and that end."""
        survivors, ended, texts = [], [], []
        candidates = step.candidates[["parent", "token", "finish"]].tolist()
        for rank, (parent, token, finish) in enumerate(candidates):
            text = self._texts[parent].fork()
            text.push(token, finish)
            if text.finish_reason:
                ended.append(rank)
                continue
            survivors.append(rank)
            texts.append(text)
            if len(survivors) == self._params.width_at(step.length - 1):
                break
        self._texts = texts
        return np.array(survivors, np.intp), np.array(ended, np.intp)

    def _describe_together(self, finished: FinishedBeams) -> list[Delta]:
        """All of them, with no object for each token. None, if their text is not that plain."""
        vocabulary, params, (count, longest) = (
            self._vocabulary,
            self.request.text,
            finished.candidates.shape,
        )
        tokens, last = finished.candidates["token"], (np.arange(count), finished.lengths - 1)
        is_written = np.arange(longest) < finished.lengths[:, None]
        distinct, places = np.unique(
            np.where(is_written, tokens, tokens[0, 0]), return_inverse=True
        )
        known = list(map(vocabulary.__getitem__, distinct.tolist()))
        is_plain = params.spaces_between_special_tokens and not (params.stop or params.markup)
        if vocabulary.looks_back or not (is_plain and all(one.whole for one in known)):
            return []

        finishes = finished.candidates["finish"][last]
        is_written[last] = (finishes != Finish.STOP_TOKEN) | params.include_stop_str_in_output
        if params.skip_special_tokens:
            is_written &= ~np.array([one.special for one in known])[places]
        pieces = np.array([one.bytes.decode() for one in known], object)[places]
        # Only a beam's first token may be written otherwise than in the middle of a text.
        first = np.arange(count), is_written.argmax(1)
        openers, which = np.unique(tokens[first], return_inverse=True)
        opening = Detokenizer(vocabulary, self.request.prompt_tail, params)
        pieces[first] = np.array([opening.fork().step(one) for one in openers.tolist()], object)[
            which
        ]
        pieces[~is_written] = ""

        sequence_id, flat = self.request.first_id, array("i", tokens.tobytes())
        names_token = (finishes == Finish.STOP_TOKEN) & ~np.isin(tokens[last], params.eos_token_ids)
        stop_reasons = np.where(names_token, tokens[last], np.array(None)).tolist()
        finish_reasons = np.where(finishes == Finish.LENGTH, "length", "stop").tolist()
        columns = map("".join, pieces), finished.lengths.tolist(), finish_reasons, stop_reasons
        return [
            Delta(sequence_id, text, flat[start : start + length], length, why, stop, None, score)
            for text, length, why, stop, score, start in zip(
                *columns, finished.scores, range(0, len(flat), longest), strict=True
            )
        ]

    def _describe(self, rank: int) -> Delta:
        scores, lengths, candidates, alternatives = self._finished
        text, path = self._new_text(), candidates[rank, : lengths[rank]]
        for token, finish in path[["token", "finish"]].tolist():
            text.push(token, finish)
        logprobs = self._logprobs(path, alternatives[rank]) if self._params.logprobs else None
        delta = text.take_delta(self.request.first_id)
        return delta._replace(score=scores[rank], logprobs=logprobs)

    def _logprobs(self, path: Candidates, alternatives: NDArray[np.void]) -> PackedLogprobs:
        vocabulary, entries, offset = self._vocabulary, PackedLogprobs(), 0
        detokenizer = Detokenizer(vocabulary, self.request.prompt_tail, self.request.text)
        chosen = path[["token", "logprob"]].tolist()
        for (token, logprob), others in zip(chosen, alternatives.tolist(), strict=False):
            # Scores that are normalized over a few tokens leave the others impossible.
            top = [(vocabulary[one].bytes, value, one) for one, value in others if value > -np.inf]
            raw = vocabulary[token].bytes
            entries.append(TokenLogprob(raw, floored(logprob), offset, top, token))
            offset += len(detokenizer.step(token))
        entries.seal()
        return entries
