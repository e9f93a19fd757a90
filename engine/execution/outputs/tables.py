"""Writes a request's `Adjustments` into the tables that the sampling kernels read.

Sequences and beams both come through here, so a bias or a penalty means the same for both. A rank's
tables have a column for each of its `own` tokens, and leave out the others.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.execution.outputs.vocabulary import own_columns
from engine.kernels import sampling as column
from engine.kernels.interface import upload, upload_rows
from engine.kernels.sampling import OUTPUT_UNIT, PROMPT_FLAG, STOP_FLAG, SamplingTables
from engine.masks import MASK_WORD_BITS, Masks, count_mask_words
from engine.step.plan import Adjustments, Indices, TokenBias, no_indices

# Beyond these, float32 scores would overflow. The outcome is already all or nothing here.
_LEAST_REPETITION, _MOST_REPETITION = 1e-9, 1e9


def new_tables(rows: int, vocabulary: int, device: torch.device) -> SamplingTables:
    return SamplingTables(
        settings=torch.zeros(rows, column.NUM_SETTINGS, dtype=torch.float64, device=device),
        # A row of these three is read only if its settings say that it has been written.
        bias=torch.empty(rows, vocabulary, dtype=torch.float32, device=device),
        history=torch.empty(rows, vocabulary, dtype=torch.int32, device=device),
        masks=torch.empty(rows, count_mask_words(vocabulary), dtype=torch.int32, device=device),
    )


def adjustment_settings(adjustments: Adjustments | None, masked: bool) -> NDArray[np.float64]:
    """A row of settings, in which the columns for drawing a token are left at zero."""
    row = np.zeros(column.NUM_SETTINGS)
    row[column.MASKED] = masked
    if adjustments:
        repetition = min(max(adjustments.repetition_penalty, _LEAST_REPETITION), _MOST_REPETITION)
        row[column.ADJUSTED] = True
        row[column.REPETITION_PENALTY] = repetition
        row[column.PRESENCE_PENALTY] = adjustments.presence_penalty
        row[column.FREQUENCY_PENALTY] = adjustments.frequency_penalty
        row[column.MIN_LENGTH] = adjustments.min_length
    return row


def write_bias(row: Tensor, bias: TokenBias, own: range) -> None:
    if (allowed := bias.allowed_tokens) is None:
        row.zero_()
    else:
        row.fill_(-torch.inf)
        if len(allowed := allowed[_is_in(allowed, own)]):
            row.index_fill_(0, upload(allowed - own.start, row.device), 0)
    _add_at(row, bias.tokens, bias.values, own)


def write_history(row: Tensor, adjustments: Adjustments, outputs: Indices, own: range) -> None:
    parts = adjustments.stop_tokens, adjustments.prompt_tokens, outputs
    amounts = np.array([STOP_FLAG, PROMPT_FLAG, OUTPUT_UNIT], np.int32)
    _add_at(row.zero_(), np.concatenate(parts), amounts.repeat(list(map(len, parts))), own)


def _add_at(row: Tensor, tokens: Indices, amounts: NDArray[np.generic], own: range) -> None:
    if (kept := _is_in(tokens, own)).any():
        columns = upload(tokens[kept] - own.start, row.device)
        row.index_add_(0, columns, upload(amounts[kept], row.device))


def _is_in(tokens: Indices, own: range) -> NDArray[np.bool]:
    return (own.start <= tokens) & (tokens < own.stop)


def upload_masks(masks: list[Masks], own: range, device: torch.device) -> Tensor:
    """As rows for `tables.masks`. A model's head may be narrower than its config's vocabulary."""
    first, words = own.start // MASK_WORD_BITS, count_mask_words(len(own))
    rows = [mask[first : first + words] for mask in masks]
    if missing := words - len(rows[0]):
        rows = list(np.pad(rows, ((0, 0), (0, missing))))
    return upload_rows(rows, device)


def beam_tables(
    adjustments: Adjustments | None,
    output_tokens: Tensor,
    masks: list[Masks],
    own: range,
    scores: Tensor,
) -> tuple[SamplingTables, Tensor]:
    """Tables for some beams of one search, and each beam's row in them.

    They last for one step. Lasting ones would take two vocabulary-sized rows for every beam,
    and each fork would have to copy its rows anyway.
    """
    (beams, vocabulary), device = scores.shape, scores.device
    beams_differ = bool(masks) or output_tokens.numel() > 0
    tables = new_tables(beams if beams_differ else 1, vocabulary, device)
    tables.settings[:] = upload(adjustment_settings(adjustments, bool(masks)), device)
    if masks:
        tables = tables._replace(masks=upload_masks(masks, own, device))
    if adjustments:
        write_bias(tables.bias[0], adjustments.bias, own)
        write_history(tables.history[0], adjustments, no_indices(), own)
        tables.bias[1:], tables.history[1:] = tables.bias[0], tables.history[0]
    if output_tokens.numel():
        columns, is_own = own_columns(output_tokens, own)
        tables.history.scatter_add_(1, columns, is_own.int() * OUTPUT_UNIT)
    rows = torch.arange(beams, device=device)
    return tables, rows if beams_differ else rows.zero_()
