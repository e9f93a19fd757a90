"""Sampling when each rank has the logits of only some tokens.

The token drawn is the one with the best score plus noise, among those that the filters keep. Its
noise depends on nothing but its id and its request. So each rank can name a few candidates, and a
draw among all those ends as a draw from the whole row would. Every rank makes that last draw.
"""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.sampler import Sampler
from engine.execution.outputs.vocabulary import Vocabulary, own_columns
from engine.kernels import sampling as column
from engine.kernels.interface import upload
from engine.kernels.sampling import OUTPUT_UNIT
from engine.step.plan import Indices, SamplerSetup

# Top-k also keeps the tokens that tie with its last, so a shortlist has room for as many again.
LARGEST_SHORTLISTED_K = 64
_SHORTLIST = 2 * LARGEST_SHORTLISTED_K


class Method(IntEnum):
    """What each rank sends for a row. A later method also serves the rows of an earlier one."""

    # Without filters: the winner of a draw among its own tokens.
    WINNER = 0
    # With a small top-k: its likeliest tokens too.
    SHORTLIST = 1
    # Otherwise any number of tokens may pass the filters.
    ALL = 2


class ShardedSampler(Sampler):
    num_methods = len(Method)

    def __init__(self, vocabulary: Vocabulary, slots: int, device: torch.device) -> None:
        super().__init__(vocabulary, slots, device)
        self._ranks, own = vocabulary.ranks, vocabulary.own
        self._own_ids = torch.arange(own.start, own.stop, dtype=torch.int32, device=device)
        # A rehearsal, in a slot that was never set up, takes the method that needs most memory.
        self._methods = np.full(slots, Method.ALL)
        columns = range(column.NUM_SETTINGS)
        self._is_filter = upload(
            np.isin(columns, [column.TOP_K, column.TOP_P, column.MIN_P]), device
        )
        self._no_filters = upload(np.isin(columns, column.TOP_P).astype(np.float64), device)

    def set_up(self, setups: list[SamplerSetup]) -> None:
        super().set_up(setups)
        for setup in setups:
            self._methods[setup.slot] = _method_of(setup)

    def method_for(self, slots: Indices) -> int:
        return int(self._methods[slots].max())

    def draw(self, logits: Tensor, slots: Tensor, positions: Tensor, method: int = 0) -> Tensor:
        scores = logits.to(torch.float32, copy=True)
        self._kernels.adjust_scores(scores, self._tables, slots, positions)
        settings = self._tables.settings
        if method == Method.ALL:
            return self._kernels.draw(self._side_by_side(scores), settings, slots, positions, None)

        candidates = self._side_by_side(self._candidates(scores, slots, positions, method))
        # The ids are copied, as Triton compiles anew for an address that is not aligned.
        values, ids = candidates[0].view(torch.float32), candidates[1].clone()
        winners = self._kernels.draw(values, settings, slots, positions, ids)
        return ids.gather(1, winners.clamp(min=0)[:, None])[:, 0].where(winners >= 0, winners)

    def count_in_history(self, tokens: Tensor, slots: Tensor) -> None:
        columns, is_own = own_columns(tokens, own := self._vocabulary.own)
        cells = torch.add(columns, slots, alpha=len(own))
        self._tables.history.view(-1).index_add_(0, cells, is_own.int() * OUTPUT_UNIT)

    def _candidates(self, scores: Tensor, slots: Tensor, positions: Tensor, method: int) -> Tensor:
        """[2, rows, candidates] of int32, for one collective: their scores' bits, and their ids."""
        unfiltered = self._no_filters.where(self._is_filter, self._tables.settings)
        ids = self._own_ids.expand_as(scores)
        winners = self._kernels.draw(scores, unfiltered, slots, positions, ids)[:, None]
        columns = winners.clamp(min=0)
        # A row that is unusable on one rank must be so in the last draw too.
        values = scores.gather(1, columns).where(winners >= 0, torch.nan)
        if method == Method.SHORTLIST:
            best, others = self._kernels.top_k(scores, min(_SHORTLIST, scores.shape[1]))
            # The filters must not count the winner twice.
            values = torch.cat([values, best.where(others != columns, -torch.inf)], dim=1)
            columns = torch.cat([columns, others], dim=1)
        tokens = (columns + self._vocabulary.own.start).clamp(max=self._vocabulary.size - 1)
        return torch.stack([values.view(torch.int32), tokens.int()])

    def _side_by_side(self, own: Tensor) -> Tensor:
        """The last axes of all the ranks' tensors, joined in the order of the ranks."""
        return torch.cat(list(self._ranks.all_gather(own)), dim=-1)


def _method_of(setup: SamplerSetup) -> Method:
    if setup.temperature == 0 or (setup.top_k <= 0 and setup.top_p >= 1 and setup.min_p <= 0):
        return Method.WINNER
    return Method.SHORTLIST if 0 < setup.top_k <= LARGEST_SHORTLISTED_K else Method.ALL
