"""Writes a request's `Adjustments` into the tables that the sampling kernels read.

Sequences and beams both come through here, so a bias or a penalty means the same for both.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels import sampling as column
from engine.kernels.interface import upload
from engine.kernels.sampling import OUTPUT_UNIT, PROMPT_FLAG, STOP_FLAG, SamplingTables
from engine.step.plan import Adjustments, Indices, Masks, TokenBias, no_indices

# Beyond these, float32 scores would overflow. The outcome is already all or nothing here.
_LEAST_REPETITION, _MOST_REPETITION = 1e-9, 1e9


def new_tables(rows: int, vocabulary: int, device: torch.device) -> SamplingTables:
    return SamplingTables(
        settings=torch.zeros(rows, column.NUM_SETTINGS, dtype=torch.float64, device=device),
        # A row of these two is read only if its settings say that it has been written.
        bias=torch.empty(rows, vocabulary, dtype=torch.float32, device=device),
        history=torch.empty(rows, vocabulary, dtype=torch.int32, device=device),
    )


def adjustment_settings(adjustments: Adjustments | None) -> NDArray[np.float64]:
    """A row of settings, in which the columns for drawing a token are left at zero."""
    row = np.zeros(column.NUM_SETTINGS)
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


def apply_masks(bias: Tensor, masks: Masks) -> None:
    """Bar the tokens that each row's mask leaves out. Masks cross to the device as bits."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=bias.device)
    barred = (upload(masks, bias.device)[:, :, None] & bits == 0).flatten(1)
    bias.masked_fill_(barred[:, : bias.shape[1]], -torch.inf)


def beam_tables(
    adjustments: Adjustments, output_tokens: Indices, masks: Masks | None, scores: Tensor
) -> tuple[SamplingTables, Tensor]:
    """Tables for some beams of one search, and each beam's row in them.

    They last for one step. Lasting ones would take two vocabulary-sized rows for every beam slot,
    and each fork would have to copy its rows anyway.
    """
    (beams, vocabulary), device = scores.shape, scores.device
    beams_differ = masks is not None or output_tokens.size > 0
    tables = new_tables(beams if beams_differ else 1, vocabulary, device)
    tables.settings[:] = upload(adjustment_settings(adjustments), device)
    write_bias(tables.bias[0], adjustments.bias)
    write_history(tables.history[0], adjustments, no_indices())
    if not beams_differ:
        return tables, torch.zeros(beams, dtype=torch.int64, device=device)

    tables.bias[1:], tables.history[1:] = tables.bias[0], tables.history[0]
    if masks is not None:
        apply_masks(tables.bias, masks)
    if output_tokens.size:
        tokens = upload(output_tokens, device)
        units = torch.full_like(tokens, OUTPUT_UNIT, dtype=torch.int32)
        tables.history.scatter_add_(1, tokens, units)
    return tables, torch.arange(beams, device=device)
