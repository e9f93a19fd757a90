"""Cuts each search's beams times vocabulary down to its few best candidates, on the device."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from engine.execution.sampler import barred, repetition_penalty, write_bias
from engine.kernels.interface import upload
from engine.messages import ALTERNATIVE, CANDIDATE, Candidates
from engine.scheduling.plan import Ranked, Selection, Sequence

# Beams scored at once. It bounds the memory taken, which is a few floats per beam and token id.
MAX_ROWS = 256


class _Piece(NamedTuple):
    """Up to MAX_ROWS beams of one search. Pieces of the same shape share their calls."""

    selection: Selection
    beams: range

    @property
    def shape(self) -> tuple[int, int, int]:
        request = self.selection.sequence.request
        assert request.search is not None
        return len(self.beams), _candidates_kept(self.selection), request.search.alternatives


class Shortlist(NamedTuple):
    """The best of some pieces. Each tensor has a row per piece."""

    pieces: list[_Piece]
    # Scores, cells (beam times vocabulary, plus token), log-probabilities; then those of the
    # alternatives, and their tokens.
    tensors: list[Tensor]


class Selector:
    def __init__(
        self, logits: Callable[[Tensor], Tensor], vocabulary: int, device: torch.device
    ) -> None:
        self._logits = logits
        self._vocabulary = vocabulary
        self._device = device
        self._biases: WeakKeyDictionary[Sequence, Tensor] = WeakKeyDictionary()

    def select(self, hidden: Tensor, selections: list[Selection]) -> list[Shortlist]:
        """The tensors are on their way to the host. `rank` reads them once they are there."""
        shortlists: list[Shortlist] = []
        for pieces in _batches(selections):
            rows = [one.selection.first_row + np.asarray(one.beams) for one in pieces]
            logits = self._logits(hidden[upload(np.concatenate(rows), self._device)])
            logprobs = logits.log_softmax(1, dtype=torch.float32)
            groups = [list(group) for _, group in groupby(pieces, lambda piece: piece.shape)]
            sizes = [len(group) * len(group[0].beams) for group in groups]
            shortlists += map(self._shortlist, groups, logprobs.split(sizes))
        return shortlists

    def rank(self, shortlists: list[Shortlist]) -> list[Ranked]:
        parts = defaultdict(list)
        for pieces, tensors in shortlists:
            scores, cells, logprobs, top_logprobs, top_tokens = (one.numpy() for one in tensors)
            candidates = np.zeros(scores.shape, CANDIDATE)
            candidates["parent"], candidates["token"] = np.divmod(cells, self._vocabulary)
            candidates["parent"] += np.array([[piece.beams.start] for piece in pieces])
            candidates["score"], candidates["logprob"] = scores, logprobs
            alternatives = np.empty(top_tokens.shape, ALTERNATIVE)
            alternatives["token"], alternatives["logprob"] = top_tokens, top_logprobs
            for index, piece in enumerate(pieces):
                part = piece, candidates[index], alternatives[index]
                parts[piece.selection.sequence].append(part)
        return [_join(found) for found in parts.values()]

    def _shortlist(self, pieces: list[_Piece], logprobs: Tensor) -> Shortlist:
        beams, kept, alternatives = pieces[0].shape
        logprobs = logprobs.view(len(pieces), beams, -1)
        running = np.stack([piece.selection.scores[piece.beams] for piece in pieces])
        running_scores = upload(running, self._device)[:, :, None]
        totals = logprobs + running_scores
        for index, piece in enumerate(pieces):
            if piece.selection.sequence.request.sampling.adjusted:
                adjusted = self._adjust(logprobs[index], piece)
                torch.add(adjusted, running_scores[index], out=totals[index])
        scores, cells = totals.flatten(1).topk(min(kept, beams * self._vocabulary))
        top = logprobs.topk(min(alternatives, self._vocabulary))
        tensors = [scores, cells, logprobs.flatten(1).gather(1, cells), *top]
        return Shortlist(pieces, [tensor.to("cpu", non_blocking=True) for tensor in tensors])

    def _adjust(self, logprobs: Tensor, piece: _Piece) -> Tensor:
        """The request's bias, masks, penalties and min_tokens, in the sampler's order."""
        selection, device = piece.selection, self._device
        sequence, sampling = selection.sequence, selection.sequence.request.sampling
        if sequence not in self._biases:
            self._biases[sequence] = logprobs.new_empty(self._vocabulary)
            write_bias(self._biases[sequence], sampling)
        scores = logprobs + self._biases[sequence]
        if selection.masks is not None:
            masks = selection.masks[piece.beams]
            scores.masked_fill_(barred(masks, self._vocabulary, device), -torch.inf)
        if sampling.penalised:
            outputs = upload(selection.outputs[piece.beams], device)
            prompt = upload(np.unique(sequence.request.prompt).astype(np.int64), device)
            seen = torch.cat([prompt.expand(len(outputs), -1), outputs], dim=1)
            ones = torch.ones_like(outputs, dtype=scores.dtype)
            times = torch.zeros_like(scores).scatter_add_(1, outputs, ones).gather(1, seen)
            score, repetition = scores.gather(1, seen), repetition_penalty(sampling)
            score = torch.where(score > 0, score / repetition, score * repetition)
            score -= times * sampling.frequency_penalty + (times > 0) * sampling.presence_penalty
            scores.scatter_(1, seen, score)  # A token that is seen twice gets one value twice.
        if selection.length < sampling.min_tokens:
            stops = upload(np.array(sampling.stop_token_ids, np.int64), device)
            scores.index_fill_(1, stops, -torch.inf)
        return scores


def _candidates_kept(selection: Selection) -> int:
    """Enough for a full width to go on, even if every beam offers every stop token."""
    request = selection.sequence.request
    return max(2, 1 + len(request.sampling.stop_token_ids)) * request.width


def _batches(selections: list[Selection]) -> Iterator[list[_Piece]]:
    pieces = [
        _Piece(selection, range(start, min(start + MAX_ROWS, len(selection.scores))))
        for selection in selections
        for start in range(0, len(selection.scores), MAX_ROWS)
    ]
    batch: list[_Piece] = []
    rows = 0
    for piece in sorted(pieces, key=lambda piece: piece.shape):
        if rows + len(piece.beams) > MAX_ROWS:
            yield batch
            batch, rows = [], 0
        batch.append(piece)
        rows += len(piece.beams)
    if batch:
        yield batch


def _join(parts: list[tuple[_Piece, Candidates, np.ndarray]]) -> Ranked:
    piece, candidates, alternatives = parts[0]
    if len(parts) > 1:
        parts.sort(key=lambda part: part[0].beams.start)
        candidates = np.concatenate([part[1] for part in parts])
        best = np.argsort(-candidates["score"], kind="stable")[: _candidates_kept(piece.selection)]
        candidates, alternatives = candidates[best], np.concatenate([part[2] for part in parts])
    return Ranked(piece.selection, candidates[candidates["score"] > -np.inf], alternatives)
