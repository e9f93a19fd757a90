"""What scoring and beam search ask of whole rows of logits, of which a rank has some columns.

The ranks trade only a few numbers for each row, and all get the same answers.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels.sampling import SamplingKernels
from engine.sharding.ranks import Ranks
from engine.step.plan import Indices
from engine.step.result import Logprobs


class ShardedVocabulary:
    """Scores come as [groups, rows, own tokens].

    A cell is a row of its group times the size of the vocabulary, plus a token. So in a group of
    one row, it is the token.
    """

    def __init__(self, kernels: SamplingKernels, ranks: Ranks, size: int) -> None:
        self.kernels, self.ranks, self.size = kernels, ranks, size
        self.own = ranks.shard.tokens(size)
        self._is_whole = ranks.shard.size == 1

    def log_softmax(self, logits: Tensor) -> Tensor:
        if self._is_whole:
            return self.kernels.log_softmax(logits)
        totals = self.ranks.all_gather((logits := logits.float()).logsumexp(1, keepdim=True))
        return logits - totals.logsumexp(0)

    def log_softmax_among(self, tokens: Tensor, logits_of: Callable[[Tensor], Tensor]) -> Tensor:
        """A column for each of these tokens, on every rank. `logits_of` takes a rank's columns."""
        if self._is_whole:
            return logits_of(tokens).log_softmax(1, dtype=torch.float32)
        columns, is_own = own_columns(tokens, self.own)
        self.ranks.all_reduce(logits := logits_of(columns).float().where(is_own, 0).contiguous())
        return logits.log_softmax(1)

    def spread(self, scores: Tensor, tokens: Tensor) -> Tensor:
        """Whole rows from the scores of some tokens. The other tokens get -inf."""
        columns, is_own = own_columns(tokens, self.own)
        rows = scores.new_full((len(scores), len(self.own) + 1), -torch.inf)
        return rows.index_copy_(1, columns.where(is_own, len(self.own)), scores)[:, :-1].clone()

    def best(
        self, scores: Tensor, count: int, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each group's best scores and their cells, best first. The count may be 0.

        `offsets` has a number to add to each row.
        """
        (groups, rows, width), count = scores.shape, min(count, scores.shape[1] * self.size)
        if not count:
            nothing = scores.new_empty(groups, 0)
            return nothing, nothing.long()
        values, places = self.kernels.top_k(scores.flatten(1), min(count, rows * width), offsets)
        if self._is_whole:
            return values, places
        # Only a score of -inf is past the vocabulary, and any token may stand for that.
        tokens = (places % width + self.own.start).clamp(max=self.size - 1)
        values, cells = (
            self.ranks.all_gather(one).transpose(0, 1).flatten(1)
            for one in (values, places // width * self.size + tokens)
        )
        values, places = values.topk(count)
        return values, cells.gather(1, places)

    def take(self, scores: Tensor, cells: Tensor) -> Tensor:
        if self._is_whole:
            return scores.flatten(1).gather(1, cells)
        columns, is_own = own_columns(cells % self.size, self.own)
        found = scores.flatten(1).gather(1, cells // self.size * len(self.own) + columns)
        self.ranks.all_reduce(found := found.where(is_own, 0))
        return found

    def count_above(self, scores: Tensor, bounds: Tensor) -> Tensor:
        """For each group, how many of its scores are above its bound."""
        counts = (scores.flatten(1) > bounds[:, None]).sum(1, dtype=torch.int32)
        self.ranks.all_reduce(counts)
        return counts


def own_columns(tokens: Tensor, own: range) -> tuple[Tensor, Tensor]:
    """The nearest column to each token on this rank, and whether that is the token's."""
    places = tokens - own.start
    columns = places.clamp(0, len(own) - 1)
    return columns, columns == places


# Rows scored at once, which bounds the memory taken however long the prompt is.
MAX_ROWS = 128


class Scored(NamedTuple):
    """Some rows of a `Logprobs`, as tensors."""

    tokens: Tensor
    values: Tensor
    ranks: Tensor


def in_pieces(rows: Indices) -> list[Indices]:
    return [rows[start : start + MAX_ROWS] for start in range(0, len(rows), MAX_ROWS)]


def score(
    vocabulary: ShardedVocabulary, logits: Tensor, tokens: Tensor, alternatives: int
) -> Scored:
    """One token of each row, before any bias or penalty. The result is on its way to the host."""
    logprobs = vocabulary.log_softmax(logits)[:, None]
    reported = torch.cat([tokens[:, None], vocabulary.best(logprobs, alternatives)[1]], dim=1)
    values = vocabulary.take(logprobs, reported)
    ranks = vocabulary.count_above(logprobs, values[:, 0]) + 1
    return Scored(*(one.to("cpu", non_blocking=True) for one in (reported, values, ranks)))


def join_scores(pieces: list[Scored]) -> Logprobs | None:
    """Only once the pieces have reached the host."""
    if not pieces:
        return None
    return Logprobs(
        tokens=np.concatenate([piece.tokens.numpy() for piece in pieces]),
        values=np.concatenate([piece.values.numpy() for piece in pieces]),
        ranks=np.concatenate([piece.ranks.numpy() for piece in pieces]),
    )
