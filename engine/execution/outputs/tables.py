"""Writes a request's `Adjustments` into the tables that the sampling kernels read.

Sequences and beams both come through here, so a bias or a penalty means the same for both.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels import sampling as column
from engine.kernels.interface import upload, upload_rows
from engine.kernels.sampling import OUTPUT_UNIT, PROMPT_FLAG, STOP_FLAG, SamplingTables
from engine.masks import Masks, count_mask_words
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


def write_bias(row: Tensor, bias: TokenBias) -> None:
    if bias.allowed_tokens is None:
        row.zero_()
    else:
        row.fill_(-torch.inf).index_fill_(0, upload(bias.allowed_tokens, row.device), 0)
    if len(bias.tokens):
        row.index_add_(0, upload(bias.tokens, row.device), upload(bias.values, row.device))


def write_history(row: Tensor, adjustments: Adjustments, output_tokens: Indices) -> None:
    parts = adjustments.stop_tokens, adjustments.prompt_tokens, output_tokens
    amounts = np.array([STOP_FLAG, PROMPT_FLAG, OUTPUT_UNIT], np.int32)
    row.zero_().index_add_(
        0,
        upload(np.concatenate(parts), row.device),
        upload(amounts.repeat([len(part) for part in parts]), row.device),
    )


def upload_masks(masks: list[Masks], tables: SamplingTables) -> Tensor:
    """As rows for `tables.masks`. A model's head may be narrower than its config's vocabulary."""
    words = tables.masks.shape[1]
    return upload_rows([mask[:words] for mask in masks], tables.masks.device)


def beam_tables(
    adjustments: Adjustments | None, output_tokens: Indices, masks: list[Masks], scores: Tensor
) -> tuple[SamplingTables, Tensor]:
    """Tables for some beams of one search, and each beam's row in them.

    They last for one step. Lasting ones would take two vocabulary-sized rows for every beam slot,
    and each fork would have to copy its rows anyway.
    """
    (beams, vocabulary), device = scores.shape, scores.device
    beams_differ = bool(masks) or output_tokens.size > 0
    tables = new_tables(beams if beams_differ else 1, vocabulary, device)
    tables.settings[:] = upload(adjustment_settings(adjustments, bool(masks)), device)
    if masks:
        tables = tables._replace(masks=upload_masks(masks, tables))
    if adjustments:
        write_bias(tables.bias[0], adjustments.bias)
        write_history(tables.history[0], adjustments, no_indices())
        tables.bias[1:], tables.history[1:] = tables.bias[0], tables.history[0]
    if output_tokens.size:
        tokens = upload(output_tokens, device)
        units = torch.full_like(tokens, OUTPUT_UNIT, dtype=torch.int32)
        tables.history.scatter_add_(1, tokens, units)
    rows = torch.arange(beams, device=device)
    return tables, rows if beams_differ else rows.zero_()
