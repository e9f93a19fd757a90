"""Finds each search's best candidates on the device, so that only those few reach the host.

A candidate is a beam plus one more token, so a search has beams times vocabulary of them. With a
catalogue, it has beams times fanout.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.beams import BeamTable, Found
from engine.execution.outputs.catalogues import Catalogues
from engine.execution.outputs.tables import beam_tables
from engine.execution.outputs.vocabulary import ShardedVocabulary
from engine.kernels.interface import upload
from engine.layers.decoder import Model
from engine.masks import Masks
from engine.messages import ALTERNATIVE, CANDIDATE, NO_TOKEN
from engine.step.plan import Indices, MaskPlan, SearchPlan, StepPlan
from engine.step.result import SearchResult

# These bound the memory taken: the beams that have a score for every token at once, and the beams
# times their continuations in a catalogue.
MAX_ROWS, _MAX_CONTINUATIONS = 256, 2**21

# The logits of each of some groups of a step's rows, in order.
LogitsOf = Callable[[list[Indices]], Iterator[Tensor]]


class _Level(NamedTuple):
    """One of a plan's `searches`."""

    number: int
    search: SearchPlan
    # One for each of its beams, or none.
    masks: list[Masks]

    @property
    def needs_all_tokens(self) -> bool:
        search = self.search
        return bool(
            search.among is None or search.adjustments or search.num_alternatives or self.masks
        )

    @property
    def shape(self) -> tuple[object, ...]:
        """Those of one shape share their kernel calls."""
        one, among = self.search, None if self.search.among is None else self.search.among.tobytes()
        sizes = one.num_beams, one.num_candidates, one.width, one.num_alternatives, one.fanout
        return *sizes, one.stop_tokens, among, self.needs_all_tokens

    @property
    def rows_at_once(self) -> int:
        widest = self.search.fanout if self.search.among is None else len(self.search.among)
        most = max(_MAX_CONTINUATIONS // max(widest, 1), 1)
        return min(most, MAX_ROWS) if self.needs_all_tokens else most


class _Piece(NamedTuple):
    """The same beams of each of some searches, and their rows."""

    beams: slice
    rows: Indices


# One level of each of some searches, in batches that have one shape.
Round = list[tuple[list[_Level], list[_Piece]]]


class Shortlist(NamedTuple):
    """What the host gets of some searches of one shape."""

    # Which of the plan's searches they are.
    numbers: list[int]
    found: Found
    # Log-probabilities and tokens, as [searches, beams, alternatives]. Empty if none are wanted.
    alternatives: list[Tensor]


class Selector:
    def __init__(
        self, model: Model, vocabulary: ShardedVocabulary, beams: BeamTable, device: torch.device
    ) -> None:
        self._model, self._vocabulary, self._beams, self._device = model, vocabulary, beams, device
        self.catalogues = Catalogues(vocabulary.ranks, device)

    def select(
        self,
        plan: StepPlan,
        rounds: list[Round],
        hidden: Tensor,
        logits: Iterator[Tensor],
        logits_of: LogitsOf,
    ) -> list[Shortlist]:
        """`logits` has those of the first round's rows. The results are on their way."""
        shortlists = []
        for number, batches in enumerate(rounds):
            if number:
                for level in (level for some, _ in batches for level in some):
                    self._reorder_rows(level.search, hidden)
                logits = logits_of(rows_for_the_head(batches))
            for some, pieces in batches:
                logprobs = (
                    self._logprobs(plan, some[0], one.rows, hidden, logits) for one in pieces
                )
                shortlists.append(self._choose(some, pieces, logprobs))
        return shortlists

    def _reorder_rows(self, search: SearchPlan, hidden: Tensor) -> None:
        """Its rows were computed before the level before it had put the beams in a new order."""
        if search.num_beams > 1 and (search.among is None or len(search.among) > 1):
            rows = hidden[search.first_row :][: search.num_beams]
            rows[:] = rows[self._beams.of(search.slot).origins[: search.num_beams]]

    def _logprobs(
        self, plan: StepPlan, level: _Level, rows: Indices, hidden: Tensor, logits: Iterator[Tensor]
    ) -> Tensor:
        """Of all tokens if the level needs those, or else of those that it is normalized over."""
        vocabulary = self._vocabulary
        if (among := level.search.among) is None:
            return vocabulary.log_softmax(next(logits))
        tokens = upload(among.astype(np.int64), self._device)
        if len(among) == 1:
            logprobs = torch.zeros(len(rows), 1, device=self._device)
        else:
            own = hidden[upload(rows, self._device)]
            slots = None if plan.adapter_slots is None else plan.adapter_slots[rows]
            logprobs = vocabulary.log_softmax_among(
                tokens, lambda columns: self._model.logits_among(own, columns, slots)
            )
        return vocabulary.spread(logprobs, tokens) if level.needs_all_tokens else logprobs

    def _choose(
        self, levels: list[_Level], pieces: list[_Piece], logprobs: Iterator[Tensor]
    ) -> Shortlist:
        searches, count = [level.search for level in levels], levels[0].search.num_alternatives
        outputs = list(map(self._beams.output_tokens, searches))
        parts, alternatives = [], []
        for piece in pieces:
            own = next(logprobs)
            by_search = own.unflatten(0, (len(levels), -1))
            adjusted = self._adjusted(levels, outputs, piece.beams, by_search)
            parts.append(self._best(levels, piece.beams, by_search, adjusted))
            if count:
                best = self._vocabulary.best(own[:, None], count)
                alternatives.append([one.unflatten(0, by_search.shape[:2]) for one in best])
            del own, by_search, adjusted  # Frees them before the next ones are computed.
        found = _best_of(parts, searches[0].num_candidates)
        self._beams.keep_survivors(searches, outputs, found)
        return Shortlist(
            [level.number for level in levels],
            Found(*map(_to_host, found)),
            [_to_host(torch.cat(some, dim=1)) for some in zip(*alternatives, strict=True)],
        )

    def _adjusted(
        self, levels: list[_Level], outputs: list[Tensor], beams: slice, logprobs: Tensor
    ) -> Tensor:
        """[searches, beams, tokens]. It is a copy only if a search has something to change."""
        changing = [at for at, one in enumerate(levels) if one.search.adjustments or one.masks]
        adjusted, vocabulary = logprobs.clone() if changing else logprobs, self._vocabulary
        for at in changing:
            (_, search, masks), scores = levels[at], adjusted[at]
            tables, rows = beam_tables(
                search.adjustments, outputs[at][beams], masks[beams], vocabulary.own, scores
            )
            positions = torch.full_like(rows, search.position)
            vocabulary.kernels.adjust_scores(scores, tables, rows, positions)
        return adjusted

    def _best(
        self, levels: list[_Level], beams: slice, logprobs: Tensor, adjusted: Tensor
    ) -> Found:
        vocabulary, first = self._vocabulary, levels[0].search
        own = [self._beams.of(level.search.slot) for level in levels]
        so_far = torch.stack([one.scores[beams] for one in own])
        if not first.fanout:
            scores, cells = vocabulary.best(adjusted, first.num_candidates, so_far)
            parents, tokens = cells // vocabulary.size + beams.start, cells % vocabulary.size
            numbers = torch.stack([parents, tokens, torch.zeros_like(cells)])
            return Found(numbers, torch.stack([scores, vocabulary.take(logprobs, cells)]))

        nodes = torch.stack([one.nodes[beams] for one in own])
        children = self.catalogues.children([level.search for level in levels], nodes)
        is_open, tokens = (children[0] != NO_TOKEN).flatten(1), children[0].clamp_(min=0)
        offered = raw = self._of_tokens(levels[0], logprobs, tokens)
        if adjusted is not logprobs:
            offered = self._of_tokens(levels[0], adjusted, tokens)
        count = min(first.num_candidates, offered.shape[1])
        scores, places = vocabulary.kernels.top_k(offered.where(is_open, -torch.inf), count, so_far)
        parents = places // first.fanout + beams.start
        numbers = torch.cat(
            [parents[None], children.flatten(2).gather(2, places.expand(2, -1, -1))]
        )
        return Found(numbers, torch.stack([scores, raw.gather(1, places)]))

    def _of_tokens(self, level: _Level, scores: Tensor, tokens: Tensor) -> Tensor:
        """The scores of some tokens for each beam, as [searches, beams times those]."""
        if level.needs_all_tokens:
            beams = torch.arange(tokens.shape[1], device=self._device)[:, None]
            return self._vocabulary.take(
                scores, (beams * self._vocabulary.size + tokens).flatten(1)
            )
        among = level.search.among
        assert among is not None
        # The column of each token from the first to the last. A search for each would take longer.
        columns = upload(among.searchsorted(np.arange(among[0], among[-1] + 1)), self._device)
        places = (tokens - int(among[0])).clamp_(0, len(columns) - 1).flatten()
        return scores.gather(2, columns.index_select(0, places).view_as(tokens)).flatten(1)


def rows_for_the_head(batches: Round) -> list[Indices]:
    """The groups of rows that need the logits of all tokens."""
    return [one.rows for some, pieces in batches if some[0].search.among is None for one in pieces]


def rounds_of(plan: StepPlan, masks: MaskPlan | None) -> list[Round]:
    """The first level of each search, then the second of those that have one, and so on."""
    rounds, seen = defaultdict(list), Counter[int]()
    for number, search in enumerate(plan.searches):
        if (own := masks.beam_masks[number] if masks else []) is not None:
            # The rows that have no live beam may have any mask.
            padded = own + own[:1] * (search.num_beams - len(own))
            rounds[seen[search.slot]].append(_Level(number, search, padded))
            seen[search.slot] += 1
    return list(map(_batches, rounds.values()))


def _batches(levels: list[_Level]) -> Round:
    """Several narrow searches are one piece, and a wide one is several."""
    by_shape, batches = defaultdict(list), []
    for level in levels:
        by_shape[level.shape].append(level)
    for alike in by_shape.values():
        num_beams, most = alike[0].search.num_beams, alike[0].rows_at_once
        cuts = [slice(at, min(at + most, num_beams)) for at in range(0, num_beams, most)]
        for start in range(0, len(alike), size := max(most // num_beams, 1)):
            some = alike[start : start + size]
            rows = np.array([[level.search.first_row] for level in some]) + np.arange(num_beams)
            batches.append((some, [_Piece(beams, rows[:, beams].ravel()) for beams in cuts]))
    return batches


def _best_of(parts: list[Found], count: int) -> Found:
    if len(parts) == 1:
        return parts[0]
    numbers, scores = (torch.cat(some, dim=2) for some in zip(*parts, strict=True))
    places = scores[0].topk(min(count, scores.shape[2])).indices
    return Found(*(one.gather(2, places.expand(len(one), -1, -1)) for one in (numbers, scores)))


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)


def join_shortlists(shortlists: list[Shortlist], num_searches: int) -> list[SearchResult | None]:
    """As `StepResult.searches`. Only once the shortlists have reached the host."""
    results: list[SearchResult | None] = [None] * num_searches
    for numbers, found, likeliest in shortlists:
        candidates = np.zeros(found.scores.shape[1:], CANDIDATE)
        candidates["parent"], candidates["token"], candidates["node"] = found.numbers.numpy()
        candidates["score"], candidates["logprob"] = scores = found.scores.numpy()
        # With none wanted, each beam that is a parent still has its empty row.
        shape = len(numbers), candidates["parent"].max() + 1, 0
        alternatives = np.empty(likeliest[0].shape if likeliest else shape, ALTERNATIVE)
        if likeliest:
            alternatives["logprob"], alternatives["token"] = (one.numpy() for one in likeliest)
        for row, number in enumerate(numbers):
            results[number] = SearchResult(
                candidates=candidates[row, : np.count_nonzero(scores[0, row] > -np.inf)],
                alternatives=alternatives[row],
                # top-k takes NaN for the largest, so any that there is shows among the candidates.
                is_finite=not np.isnan(scores[0, row]).any(),
            )
    return results
