"""A beam search's books: parent pointers, the best finished beams, and when to end.

The rules are those of transformers' `generate`. A step takes a few array operations, whatever
the length of the prompt or of the beams.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.messages import CANDIDATE, BeamStep, Candidates
from postprocess.messages import RankingParams


class Path(NamedTuple):
    score: float
    # One entry per token, and the alternatives that there were to each.
    candidates: Candidates
    alternatives: NDArray[np.void]


class Books:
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
        # Copies, because the step lies in the object store.
        self._survivors.append(step.candidates.take(survivors))
        self._alternatives.append(step.alternatives.copy())
        # As in transformers, a candidate counts as a finished beam only if it ranks in the width.
        if len(finished := ended[ended < self._params.width]):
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

    def ranking(self) -> Iterator[Path]:
        """The finished beams, best first, traced back together along their parent pointers."""
        lengths, longest = self._lengths, int(self._lengths.max(initial=0))
        paths = np.zeros((len(lengths), longest), CANDIDATE)
        paths[np.arange(len(lengths)), lengths - 1] = self._endings
        first = self._alternatives[0]
        alternatives = np.zeros((*paths.shape, first.shape[1]), first.dtype)
        for index in reversed(range(longest)):
            beams = np.flatnonzero(lengths > index)
            parents = paths["parent"][beams, index]
            alternatives[beams, index] = self._alternatives[index][parents]
            if index:
                paths[beams, index - 1] = self._survivors[index - 1][parents]
        for beam in np.argsort(-self._scores, kind="stable").tolist():
            own = beam, slice(lengths[beam])
            yield Path(float(self._scores[beam]), paths[own], alternatives[own])

    def _set_aside(self, endings: Candidates, length: int) -> None:
        scores = endings["score"].astype(np.float64) / length**self._params.length_penalty
        scores, width = np.append(self._scores, scores), self._params.width
        kept = np.sort(np.argpartition(-scores, min(width, len(scores)) - 1)[:width])
        self._scores = scores[kept]
        self._endings = np.concatenate([self._endings, endings]).take(kept)
        self._lengths = np.append(self._lengths, np.full(len(endings), length))[kept]
