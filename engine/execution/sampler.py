"""Each slot's sampling state, kept on the device so that a decode step uploads none of it."""

import struct
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from engine.constraints.guides import Masks
from engine.kernels import interface as column
from engine.kernels.interface import (
    OUTPUT_UNIT,
    PROMPT_FLAG,
    STOP_FLAG,
    Kernels,
    SamplingTables,
    upload,
)
from engine.messages import SamplingParams
from engine.scheduling.plan import Sequence

# Beyond these, float32 scores would overflow. The outcome is already all or nothing here.
_REPETITION_RANGE = (1e-9, 1e9)
# Rows whose masks are unpacked at once, which bounds the memory that it takes.
_MASK_ROWS = 64


def repetition_penalty(sampling: SamplingParams) -> float:
    return min(max(sampling.repetition_penalty, _REPETITION_RANGE[0]), _REPETITION_RANGE[1])


def write_bias(row: Tensor, sampling: SamplingParams) -> None:
    """What the mask and logit_bias add to each token's score."""
    if sampling.allowed_token_ids is None:
        row.zero_()
    else:
        allowed = upload(sampling.allowed_token_ids.astype(np.int64), row.device)
        row.fill_(-torch.inf).index_fill_(0, allowed, 0)
    if bias := sampling.logit_bias:
        tokens = upload(np.fromiter(bias, np.int64), row.device)
        row.index_add_(0, tokens, upload(np.fromiter(bias.values(), np.float32), row.device))


def barred(masks: Masks, vocabulary: int, device: torch.device) -> Tensor:
    """[rows, vocabulary]. Masks cross to the device as bits."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=device)
    return (upload(masks, device)[:, :, None] & bits == 0).flatten(1)[:, :vocabulary]


class Sampler:
    def __init__(self, kernels: Kernels, slots: int, vocabulary: int, device: torch.device) -> None:
        self._kernels = kernels
        self._vocabulary = vocabulary
        self._device = device
        self._tables = SamplingTables(
            settings=torch.zeros(slots, column.NUM_SETTINGS, dtype=torch.float64, device=device),
            # A row is written when a sequence that needs it starts, and ignored otherwise.
            bias=torch.empty(slots, vocabulary, dtype=torch.float32, device=device),
            history=torch.empty(slots, vocabulary, dtype=torch.int32, device=device),
        )
        self._units = torch.full((slots,), OUTPUT_UNIT, dtype=torch.int32, device=device)

    def start(self, sequences: list[Sequence]) -> None:
        settings = np.stack([self._settings(sequence) for sequence in sequences])
        slots = upload(np.array([sequence.slot for sequence in sequences]), self._device)
        self._tables.settings.index_copy_(0, slots, upload(settings, self._device))
        for index in np.flatnonzero(settings[:, column.ADJUSTED]):
            sequence = sequences[index]
            write_bias(self._tables.bias[sequence.slot], sequence.request.sampling)
            self._write_history(sequence)

    def mask(self, sequences: list[Sequence]) -> None:
        """Put each one's next mask in its row of the bias, where a CUDA graph finds it too."""
        for start in range(0, len(sequences), _MASK_ROWS):
            some = sequences[start : start + _MASK_ROWS]
            rows = self._tables.bias.new_zeros(len(some), self._vocabulary)
            for index, sequence in enumerate(some):
                if sequence.request.sampling.logit_bias:
                    write_bias(rows[index], sequence.request.sampling)
            masks = np.concatenate([one.guide.masks for one in some if one.guide])
            rows.masked_fill_(barred(masks, self._vocabulary, self._device), -torch.inf)
            slots = upload(np.array([one.slot for one in some]), self._device)
            self._tables.bias.index_copy_(0, slots, rows)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        tokens = self._kernels.sample(logits, self._tables, slots, positions)
        cells = torch.add(tokens, slots, alpha=self._vocabulary)
        self._tables.history.view(-1).index_add_(0, cells, self._units[: len(slots)])
        return tokens

    def _settings(self, sequence: Sequence) -> np.ndarray:
        request, sampling = sequence.request, sequence.request.sampling
        identity = struct.pack("<qq", sampling.seed, sequence.id - request.first_id)
        row = np.empty(column.NUM_SETTINGS)
        row[column.TEMPERATURE] = sampling.temperature
        row[column.TOP_K] = sampling.top_k if sampling.top_k < self._vocabulary else 0
        row[column.TOP_P] = sampling.top_p
        row[column.MIN_P] = sampling.min_p
        row[column.SEED_LOW], row[column.SEED_HIGH] = struct.unpack(
            "<II", blake2b(identity, digest_size=8).digest()
        )
        row[column.REPETITION_PENALTY] = repetition_penalty(sampling)
        row[column.PRESENCE_PENALTY] = sampling.presence_penalty
        row[column.FREQUENCY_PENALTY] = sampling.frequency_penalty
        row[column.MIN_LENGTH] = len(request.prompt) + sampling.min_tokens
        row[column.ADJUSTED] = sampling.adjusted
        return row

    def _write_history(self, sequence: Sequence) -> None:
        request = sequence.request
        stops = np.unique(np.array(request.sampling.stop_token_ids, np.int64))
        parts = (stops, np.unique(request.prompt), sequence.tokens[len(request.prompt) :])
        marks = np.array([STOP_FLAG, PROMPT_FLAG, OUTPUT_UNIT], np.int32)
        self._tables.history[sequence.slot].zero_().index_add_(
            0,
            upload(np.concatenate(parts), self._device),
            upload(marks.repeat([len(part) for part in parts]), self._device),
        )
