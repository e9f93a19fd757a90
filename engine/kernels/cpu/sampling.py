"""Sampling in NumPy, whose sort and argmax are vectorised where torch's are not."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels import sampling as column
from engine.kernels.sampling import OUTPUT_UNIT, PROMPT_FLAG, STOP_FLAG, SamplingTables

Scores = NDArray[np.float32]


def adjust_scores(scores: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor) -> None:
    settings, slot_of, values = tables.settings[slots].numpy(), slots.numpy(), scores.numpy()
    if len(rows := np.flatnonzero(settings[:, column.ADJUSTED])):
        biased = tables.bias.numpy()[slot_of[rows]]
        biased += values if len(rows) == len(values) else values[rows]
        history = tables.history.numpy()[slot_of[rows]]
        values[rows] = _penalise(biased, history, settings[rows], positions.numpy()[rows])


def sample(logits: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor) -> Tensor:
    settings = tables.settings[slots].numpy()
    adjusted = bool(settings[:, column.ADJUSTED].any())
    scores = logits.to(torch.float32, copy=adjusted)
    if adjusted:
        adjust_scores(scores, tables, slots, positions)
    values = scores.numpy()
    tokens = values.argmax(axis=1)
    if len(rows := np.flatnonzero(settings[:, column.TEMPERATURE])):
        tokens[rows] = _draw(values[rows], settings[rows], positions.numpy()[rows])
    return torch.from_numpy(tokens)


def _penalise(
    scores: Scores,
    history: NDArray[np.int32],
    settings: NDArray[np.float64],
    positions: NDArray[np.int64],
) -> Scores:
    # NumPy finds true values in a flat array many times faster than integers in a table.
    rows, tokens = np.divmod(np.flatnonzero(history != 0), history.shape[1])
    entry, score = history[rows, tokens], scores[rows, tokens]
    setting = settings.astype(np.float32)[rows].T
    repetition = np.where(entry >= PROMPT_FLAG, setting[column.REPETITION_PENALTY], 1)
    score = np.where(score > 0, score / repetition, score * repetition)
    times = (entry // OUTPUT_UNIT).astype(np.float32)
    score -= times * setting[column.FREQUENCY_PENALTY]
    score -= (times > 0) * setting[column.PRESENCE_PENALTY]
    too_short = positions + 1 < settings[:, column.MIN_LENGTH]
    score[(entry & STOP_FLAG > 0) & too_short[rows]] = -np.inf
    scores[rows, tokens] = score
    return scores


def _draw(
    scores: Scores, settings: NDArray[np.float64], positions: NDArray[np.int64]
) -> NDArray[np.intp]:
    scores /= settings[:, column.TEMPERATURE, None].astype(np.float32)
    scores -= scores.max(axis=1, keepdims=True)
    with np.errstate(divide="ignore"):
        cutoffs = np.log(settings[:, column.MIN_P]).astype(np.float32)
    ranked = (settings[:, column.TOP_K] > 0) | (settings[:, column.TOP_P] < 1)
    if ranked.any():
        cutoffs[ranked] = np.maximum(cutoffs[ranked], _cutoffs(scores[ranked], settings[ranked]))

    seed_low, seed_high = settings[:, [column.SEED_LOW, column.SEED_HIGH]].astype(np.uint32).T
    keys = _mix(seed_low + _mix(seed_high + positions.astype(np.uint32)))
    bits = _mix(_mix(np.arange(scores.shape[1], dtype=np.uint32)) ^ keys[:, None])
    # Tokens win by drawing near 0, where floats are dense, so rare ones keep their true odds.
    uniform = (bits.astype(np.float32) + 0.5) * 2.0**-32
    exponential = -np.log1p(-np.minimum(uniform, 1 - 2.0**-24))
    return np.where(scores >= cutoffs[:, None], scores - np.log(exponential), -np.inf).argmax(1)


def _cutoffs(scores: Scores, settings: NDArray[np.float64]) -> Scores:
    """The lowest score that survives top-k and then top-p. Ties with it survive too."""
    rows, vocabulary = np.arange(len(scores)), scores.shape[1]
    descending = np.sort(scores, axis=1)[:, ::-1]
    top_k = settings[:, column.TOP_K].astype(np.int64)
    kth = descending[rows, np.where(top_k > 0, top_k, vocabulary) - 1]
    weights = torch.from_numpy(np.exp(descending) * (descending >= kth[:, None]))
    mass = weights.cumsum_(dim=1).numpy()
    wanted = settings[:, column.TOP_P].astype(np.float32) * mass[:, -1]
    nucleus = descending[rows, (mass >= wanted[:, None]).argmax(axis=1)]
    return np.where(settings[:, column.TOP_P] < 1, nucleus, kth)


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser, in place: each input bit flips each output bit half of the time."""
    x ^= x >> 16
    x *= np.uint32(0x85EBCA6B)
    x ^= x >> 13
    x *= np.uint32(0xC2B2AE35)
    x ^= x >> 16
    return x
