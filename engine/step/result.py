"""What the device answers to a `StepPlan`. Like the plan, it is plain data."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.messages import Candidates, TokenIds


def no_tokens() -> TokenIds:
    return np.empty(0, np.int32)


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprobs:
    """A row for each token of a `ScorePlan`: the sampled ones, and then those of prompts."""

    # [rows, 1 + alternatives]: the scored token in column 0, and then the likeliest ones.
    tokens: NDArray[np.int64]
    values: NDArray[np.float32]
    # The rank of the scored token, which is 1 for the likeliest.
    ranks: NDArray[np.int32]


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchResult:
    # Best first. The scheduler fills in which of them finish and which survive.
    candidates: Candidates
    # [beams, alternatives] of `ALTERNATIVE`.
    alternatives: NDArray[np.void]
    # False if a beam's logits have a NaN or a positive infinity.
    is_finite: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class StepResult:
    # One for each of the plan's `sample_rows`. They go by row and not by sequence, so the format
    # does not limit a sequence to one token a step. A row whose logits are not finite has NO_TOKEN.
    token_ids: TokenIds = field(default_factory=no_tokens)
    # What the `tokens` of the plan's drafts have turned out to be.
    draft_token_ids: TokenIds = field(default_factory=no_tokens)
    # For each of the plan's drafts: how many of its tokens were right.
    num_accepted: TokenIds = field(default_factory=no_tokens)
    # From a model that gives embeddings: one for each of the plan's chunks.
    vectors: NDArray[np.float32] | None = None
    logprobs: Logprobs | None = None
    # One for each of the plan's `searches`. It is None for one whose masks were late.
    searches: list[SearchResult | None] = field(default_factory=list)
    # The number of the last run of page moves that is over on every rank.
    last_finished_move: int = 0
