"""Applies each row's bias, penalties and mask to its scores. A row pays only for what it has."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import sampling
from engine.kernels.gpu.launching import FUSED_ARITHMETIC
from engine.kernels.sampling import SamplingTables
from engine.masks import MASK_WORD_BITS, count_mask_words

# A kernel may read only globals that are marked as constants.
_MASKED = tl.constexpr(sampling.MASKED)
_ADJUSTED = tl.constexpr(sampling.ADJUSTED)
_REPETITION_PENALTY = tl.constexpr(sampling.REPETITION_PENALTY)
_PRESENCE_PENALTY = tl.constexpr(sampling.PRESENCE_PENALTY)
_FREQUENCY_PENALTY = tl.constexpr(sampling.FREQUENCY_PENALTY)
_MIN_LENGTH = tl.constexpr(sampling.MIN_LENGTH)
_NUM_SETTINGS = tl.constexpr(sampling.NUM_SETTINGS)
_STOP_FLAG = tl.constexpr(sampling.STOP_FLAG)
_PROMPT_FLAG = tl.constexpr(sampling.PROMPT_FLAG)
_OUTPUT_UNIT = tl.constexpr(sampling.OUTPUT_UNIT)
_MASK_WORD_BITS = tl.constexpr(MASK_WORD_BITS)

_BLOCK = 4096


@triton.jit
def adjusted(
    score: tl.tensor,
    tokens: tl.tensor,
    slot: tl.tensor,
    position: tl.tensor,
    settings: tl.tensor,
    bias: tl.tensor,
    history: tl.tensor,
    masks: tl.tensor,
    VOCABULARY: tl.constexpr,
    MASK_WORDS: tl.constexpr,
) -> tl.tensor:
    inside = tokens < VOCABULARY
    setting = settings + slot * _NUM_SETTINGS
    if tl.load(setting + _ADJUSTED) > 0:
        score += tl.load(bias + slot * VOCABULARY + tokens, inside, other=0.0)
        entry = tl.load(history + slot * VOCABULARY + tokens, inside, other=0)
        repetition = tl.load(setting + _REPETITION_PENALTY).to(tl.float32)
        repeated = tl.where(score > 0, score / repetition, score * repetition)
        score = tl.where(entry >= _PROMPT_FLAG, repeated, score)
        times = (entry // _OUTPUT_UNIT).to(tl.float32)
        score -= times * tl.load(setting + _FREQUENCY_PENALTY).to(tl.float32)
        score -= tl.minimum(times, 1.0) * tl.load(setting + _PRESENCE_PENALTY).to(tl.float32)
        too_short = position + 1 < tl.load(setting + _MIN_LENGTH).to(tl.int64)
        score = tl.where(too_short & ((entry & _STOP_FLAG) > 0), float("-inf"), score)
    if tl.load(setting + _MASKED) > 0:
        words = tl.load(masks + slot * MASK_WORDS + tokens // _MASK_WORD_BITS, inside, other=0)
        score = tl.where((words >> tokens % _MASK_WORD_BITS) & 1 != 0, score, float("-inf"))
    return score


@triton.jit
def _adjust_scores(
    scores: tl.tensor,
    settings: tl.tensor,
    bias: tl.tensor,
    history: tl.tensor,
    masks: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    VOCABULARY: tl.constexpr,
    MASK_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    score = tl.load(scores + row * VOCABULARY + tokens, tokens < VOCABULARY, other=0.0)
    score = adjusted(
        score, tokens, slot, position, settings, bias, history, masks, VOCABULARY, MASK_WORDS
    )
    tl.store(scores + row * VOCABULARY + tokens, score, tokens < VOCABULARY)


def adjust_scores(scores: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor) -> None:
    rows, vocabulary = scores.shape
    _adjust_scores[rows, triton.cdiv(vocabulary, _BLOCK)](
        scores,
        *tables,
        slots,
        positions,
        VOCABULARY=vocabulary,
        MASK_WORDS=count_mask_words(vocabulary),
        BLOCK=_BLOCK,
        num_warps=8,
        **FUSED_ARITHMETIC,
    )
