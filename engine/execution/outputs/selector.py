"""Finds each search's best candidates on the device, so that only those few reach the host.

A candidate is a beam plus one more token, so a search has beams times vocabulary of them.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.tables import beam_tables
from engine.execution.outputs.vocabulary import ShardedVocabulary
from engine.kernels.interface import upload
from engine.masks import Masks
from engine.messages import ALTERNATIVE, CANDIDATE
from engine.step.plan import Indices, MaskPlan, SearchPlan, StepPlan
from engine.step.result import SearchResult

# Beams scored at once. It bounds the memory taken, which is a few numbers per beam and token id.
MAX_ROWS = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class Piece:
    """Up to MAX_ROWS beams of one search."""

    search: SearchPlan
    # Which of the plan's searches that is.
    search_index: int
    beams: slice
    position: int
    # One for each of its beams, or none.
    masks: list[Masks]

    @property
    def num_beams(self) -> int:
        return self.beams.stop - self.beams.start


class BeamBatch(NamedTuple):
    """Pieces of one shape, with up to MAX_ROWS beams in all. They share their kernel calls."""

    pieces: list[Piece]
    rows: Indices


@dataclass(frozen=True, slots=True, kw_only=True)
class Shortlist:
    """The best candidates of a group. Each tensor has a row per piece."""

    pieces: list[Piece]
    vocabulary: int
    # A candidate's cell is its beam within the piece, times the vocabulary, plus its token.
    cells: Tensor
    scores: Tensor
    logprobs: Tensor
    # [pieces, beams, alternatives]
    alternative_tokens: Tensor
    alternative_logprobs: Tensor


def group_beams(plan: StepPlan, masks: MaskPlan | None) -> list[BeamBatch]:
    by_shape = defaultdict(list)
    for index, search in enumerate(plan.searches):
        position = int(plan.positions[search.first_row])
        for start in range(0, len(search.scores), MAX_ROWS):
            beams = slice(start, min(start + MAX_ROWS, len(search.scores)))
            piece = Piece(
                search=search,
                search_index=index,
                beams=beams,
                position=position,
                masks=masks.beam_masks[index][beams] if masks else [],
            )
            by_shape[piece.num_beams, search.num_candidates, search.num_alternatives].append(piece)
    groups = []
    for alike in by_shape.values():
        num_beams = alike[0].num_beams
        size = MAX_ROWS // num_beams
        for start in range(0, len(alike), size):
            pieces = alike[start : start + size]
            first_rows = np.array([[one.search.first_row + one.beams.start] for one in pieces])
            groups.append(BeamBatch(pieces, (first_rows + np.arange(num_beams)).ravel()))
    return groups


def shortlist(vocabulary: ShardedVocabulary, pieces: list[Piece], logits: Tensor) -> Shortlist:
    """The result is on its way to the host."""
    search, shape = pieces[0].search, (len(pieces), pieces[0].num_beams)
    logprobs = vocabulary.log_softmax(logits)
    by_piece = logprobs.unflatten(0, shape)
    so_far = upload(np.stack([piece.search.scores[piece.beams] for piece in pieces]), logits.device)
    adjusted = _adjusted(vocabulary, pieces, by_piece)
    scores, cells = vocabulary.best(adjusted, search.num_candidates, so_far)
    top_logprobs, top_tokens = vocabulary.best(logprobs[:, None], search.num_alternatives)
    return Shortlist(
        pieces=pieces,
        vocabulary=vocabulary.size,
        cells=_to_host(cells),
        scores=_to_host(scores),
        logprobs=_to_host(vocabulary.take(by_piece, cells)),
        alternative_tokens=_to_host(top_tokens.unflatten(0, shape)),
        alternative_logprobs=_to_host(top_logprobs.unflatten(0, shape)),
    )


def join_shortlists(shortlists: list[Shortlist]) -> list[SearchResult]:
    """A result for each of the plan's searches. Only once the shortlists have reached the host."""
    parts = defaultdict(list)
    for found in shortlists:
        candidates = np.zeros(found.cells.shape, CANDIDATE)
        candidates["parent"], candidates["token"] = np.divmod(found.cells.numpy(), found.vocabulary)
        candidates["parent"] += np.array([[piece.beams.start] for piece in found.pieces])
        candidates["score"], candidates["logprob"] = found.scores.numpy(), found.logprobs.numpy()
        alternatives = np.empty(found.alternative_tokens.shape, ALTERNATIVE)
        alternatives["token"] = found.alternative_tokens.numpy()
        alternatives["logprob"] = found.alternative_logprobs.numpy()
        for row, piece in enumerate(found.pieces):
            parts[piece.search_index].append((piece, candidates[row], alternatives[row]))
    return [_join_pieces(parts[index]) for index in range(len(parts))]


def _adjusted(vocabulary: ShardedVocabulary, pieces: list[Piece], logprobs: Tensor) -> Tensor:
    """[pieces, beams, tokens]. It is a copy only if a piece has something to change."""
    changing = [at for at, piece in enumerate(pieces) if piece.search.adjustments or piece.masks]
    adjusted = logprobs.clone() if changing else logprobs
    for piece, scores in ((pieces[at], adjusted[at]) for at in changing):
        adjustments, outputs = piece.search.adjustments, piece.search.output_tokens[piece.beams]
        tables, rows = beam_tables(adjustments, outputs, piece.masks, vocabulary.own, scores)
        positions = torch.full_like(rows, piece.position)
        vocabulary.kernels.adjust_scores(scores, tables, rows, positions)
    return adjusted


def _join_pieces(parts: list[tuple[Piece, np.ndarray, np.ndarray]]) -> SearchResult:
    piece, candidates, alternatives = parts[0]
    # top-k takes NaN for the largest, so any that there is shows among a piece's candidates.
    is_finite = not any(np.isnan(part[1]["score"]).any() for part in parts)
    if len(parts) > 1:
        parts.sort(key=lambda part: part[0].beams.start)
        candidates = np.concatenate([part[1] for part in parts])
        best = np.argsort(-candidates["score"], kind="stable")[: piece.search.num_candidates]
        candidates, alternatives = candidates[best], np.concatenate([part[2] for part in parts])
    possible = candidates["score"] > -np.inf
    return SearchResult(
        candidates=candidates[possible], alternatives=alternatives, is_finite=is_finite
    )


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
