"""The log-probabilities that the model gives to chosen tokens, before any bias or penalty."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.vocabulary import Vocabulary
from engine.step.plan import Indices
from engine.step.result import Logprobs

# Rows scored at once, which bounds the memory taken however long the prompt is.
MAX_ROWS = 128


class Scored(NamedTuple):
    """Some rows of a `Logprobs`, as tensors."""

    tokens: Tensor
    values: Tensor
    ranks: Tensor


def in_pieces(rows: Indices) -> list[Indices]:
    return [rows[start : start + MAX_ROWS] for start in range(0, len(rows), MAX_ROWS)]


def score(vocabulary: Vocabulary, logits: Tensor, tokens: Tensor, alternatives: int) -> Scored:
    """Score one token for each row. The result is on its way to the host."""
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
