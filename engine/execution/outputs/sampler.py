"""Each slot's sampling state, kept on the device so that a decode step uploads none of it."""

import struct
from enum import IntEnum
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.execution.outputs.tables import (
    adjustment_settings,
    new_tables,
    upload_masks,
    write_bias,
    write_history,
)
from engine.execution.outputs.vocabulary import ShardedVocabulary, own_columns
from engine.kernels import sampling as column
from engine.kernels.interface import upload, upload_together
from engine.kernels.sampling import OUTPUT_UNIT, SamplingTables
from engine.step.plan import Indices, MaskPlan, SamplerSetup


class Sampler:
    # How many ways it has to draw. A CUDA graph holds one of them.
    num_methods = 1

    def __init__(self, vocabulary: ShardedVocabulary, slots: int, device: torch.device) -> None:
        self._kernels = vocabulary.kernels
        self._vocabulary = vocabulary
        self._device = device
        self._tables = new_tables(slots, len(vocabulary.own), device)
        self._is_adjusted = np.zeros(slots, bool)
        self._is_greedy = np.zeros(slots, bool)
        is_mask = np.arange(column.NUM_SETTINGS) == column.MASKED
        self._all_but_masks = upload((~is_mask).astype(np.float64), device)
        self._unit = torch.full((1,), OUTPUT_UNIT, dtype=torch.int32, device=device)

    def set_up(self, setups: list[SamplerSetup]) -> None:
        """Give slots to new sequences, in place of whatever their last holders left."""
        settings = np.stack([self._settings(setup) for setup in setups])
        slots = upload(np.array([setup.slot for setup in setups]), self._device)
        self._tables.settings.index_copy_(0, slots, upload(settings, self._device))
        tables, own = self._tables, self._vocabulary.own
        for setup in setups:
            self._is_adjusted[setup.slot] = setup.adjustments is not None
            self._is_greedy[setup.slot] = not (
                setup.temperature or setup.adjustments or setup.masked
            )
            if adjustments := setup.adjustments:
                write_bias(tables.bias[setup.slot], adjustments.bias, own)
                write_history(tables.history[setup.slot], adjustments, setup.output_tokens, own)

    def lend_slots(self, borrowed: Indices, owners: Indices, tokens: Tensor) -> None:
        """Make each slot what its owner's would be if the draft were right up to its token.

        `tokens` has the draft tokens, by the slots that they have borrowed.
        """
        tables = self._tables
        self._copy_rows(owners, borrowed, tables.settings)
        if (is_adjusted := self._is_adjusted[owners]).any():
            self._copy_rows(owners[is_adjusted], borrowed[is_adjusted], tables.bias, tables.history)
            later, earlier = np.nonzero(np.tril(owners[:, None] == owners) & is_adjusted)
            sources, slots = upload_together(self._device, borrowed[earlier], borrowed[later])
            self.count_in_history(tokens.index_select(0, sources), slots)

    def set_masks(self, plan: MaskPlan) -> None:
        if plan.masks:
            masks = upload_masks(plan.masks, self._vocabulary.own, self._device)
            self._tables.masks.index_copy_(0, upload(plan.slots, self._device), masks)

    def are_greedy(self, slots: Indices) -> bool:
        """Whether each takes the token with the largest logit, and keeps no history."""
        return bool(self._is_greedy[slots].all())

    def keep_history(self, slots: Indices) -> bool:
        """Whether any of them does."""
        return bool(self._is_adjusted[slots].any())

    def method_for(self, slots: Indices) -> int:
        return 0

    def draw(self, logits: Tensor, slots: Tensor, positions: Tensor, method: int = 0) -> Tensor:
        return self._draw(self._tables, logits, slots, positions, method)

    def draw_drafts(self, logits: Tensor, slots: Tensor, positions: Tensor, method: int) -> Tensor:
        """With the noise that the model will have there, but no masks, which are not known yet."""
        unmasked = self._tables._replace(settings=self._tables.settings * self._all_but_masks)
        return self._draw(unmasked, logits, slots, positions, method).clamp(min=0)

    def count_in_history(self, tokens: Tensor, slots: Tensor) -> None:
        cells = torch.add(tokens, slots, alpha=self._vocabulary.size)
        self._tables.history.view(-1).index_add_(0, cells, self._unit.expand(len(slots)))

    def _draw(
        self, tables: SamplingTables, logits: Tensor, slots: Tensor, positions: Tensor, method: int
    ) -> Tensor:
        return self._kernels.sample(logits, tables, slots, positions)

    def _copy_rows(self, sources: Indices, targets: Indices, *tables: Tensor) -> None:
        source_rows, target_rows = upload_together(self._device, sources, targets)
        for table in tables:
            table.index_copy_(0, target_rows, table.index_select(0, source_rows))

    def _settings(self, setup: SamplerSetup) -> NDArray[np.float64]:
        identity = struct.pack("<qq", setup.seed, setup.sample_index)
        row = adjustment_settings(setup.adjustments, setup.masked)
        row[column.TEMPERATURE] = setup.temperature
        row[column.TOP_K] = setup.top_k if setup.top_k < self._vocabulary.size else 0
        row[column.TOP_P] = setup.top_p
        row[column.MIN_P] = setup.min_p
        row[column.SEED_LOW], row[column.SEED_HIGH] = struct.unpack(
            "<II", blake2b(identity, digest_size=8).digest()
        )
        return row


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
    """For when each rank has the logits of only some tokens.

    The token drawn has the best score plus noise, among those that the filters keep. Its noise
    depends on nothing but its id and its request. So each rank can name a few candidates, and a
    draw among all those ends as a draw from the whole row would. Every rank makes that last draw.
    """

    num_methods = len(Method)

    def __init__(self, vocabulary: ShardedVocabulary, slots: int, device: torch.device) -> None:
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

    def _draw(
        self, tables: SamplingTables, logits: Tensor, slots: Tensor, positions: Tensor, method: int
    ) -> Tensor:
        scores = logits.to(torch.float32, copy=True)
        self._kernels.adjust_scores(scores, tables, slots, positions)
        settings = tables.settings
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
        # `expand` would give a lone row another stride, for which Triton compiles anew.
        ids = self._own_ids.as_strided(scores.shape, (0, 1))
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
