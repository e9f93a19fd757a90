"""Kernels over the vocabulary. A task takes one row, and none of them sorts it."""

import math
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from engine.kernels import sampling as column
from engine.kernels.cpu.compiler.functions import (
    LOG2_E,
    any_of,
    exp2,
    lane_numbers,
    log1p,
    max_of,
    maximum,
    minimum,
    sum_of,
    vector,
    where,
)
from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import Value, Variable, loop, spans, target, when
from engine.kernels.cpu.launcher import Kernel
from engine.kernels.cpu.threads import CpuTask
from engine.kernels.sampling import NUM_SETTINGS, OUTPUT_UNIT, PROMPT_FLAG, STOP_FLAG, with_offsets
from engine.masks import MASK_WORD_BITS, count_mask_words
from engine.messages import NO_TOKEN

# A long sum is taken in so many vectors at once, so that no addition waits for the one before.
_PARALLEL_SUMS = 4
_BITS_OF_ONE = int.from_bytes(struct.pack("<f", 1.0), "little")
_SEGMENT = 64


def _wide_lanes() -> int:
    return _PARALLEL_SUMS * target().lanes


def _peak(scores: Pointer, vocabulary: int) -> Value:
    peaks = Variable(vector(-math.inf, _wide_lanes()))
    for span in spans(vocabulary, _wide_lanes()):
        peaks.set(maximum(peaks, scores.load(span, padding=-math.inf)))
    return max_of(peaks)


def _is_usable(scores: Pointer, vocabulary: int) -> Value:
    """Whether all are below infinity, which NaN is not."""
    faults = Variable(vector(0.0, _wide_lanes()))
    for span in spans(vocabulary, _wide_lanes()):
        faults += where(scores.load(span, padding=0.0) < math.inf, vector(0.0, span.lanes), 1)
    return sum_of(faults) == 0


def _adjust_scores(
    task: CpuTask,
    scores: Pointer,
    settings: Pointer,
    bias: Pointer,
    history: Pointer,
    masks: Pointer,
    slots: Pointer,
    positions: Pointer,
    *,
    vocabulary: int,
) -> None:
    row = task.first_row
    scores += row * vocabulary
    bias += slots[row] * vocabulary
    history += slots[row] * vocabulary
    setting = settings + slots[row] * NUM_SETTINGS
    repetition = setting[column.REPETITION_PENALTY]
    frequency, presence = setting[column.FREQUENCY_PENALTY], setting[column.PRESENCE_PENALTY]
    barring_flag = where(positions[row] + 1 < setting.integer(column.MIN_LENGTH), STOP_FLAG, 0)
    with when(setting[column.ADJUSTED] > 0):
        for span in spans(vocabulary):
            score, entry = Variable(scores[span] + bias[span]), history[span]
            with when(any_of(entry != 0)):
                repeated = where(score > 0, score / repetition, score * repetition)
                score.set(where(entry >= PROMPT_FLAG, repeated, score))
                times = (entry // OUTPUT_UNIT).to_float()
                score.set(score - times * frequency - minimum(times, 1) * presence)
                score.set(where((entry & barring_flag) != 0, -math.inf, score))
            scores[span] = score
    with when(setting[column.MASKED] > 0):
        masks += slots[row] * count_mask_words(vocabulary)
        for span in spans(vocabulary):
            word = masks[span.start // MASK_WORD_BITS] >> span.start % MASK_WORD_BITS
            allowed = (vector(word) >> lane_numbers()) & 1
            scores[span] = where(allowed != 0, scores[span], -math.inf)


def _sample(
    task: CpuTask,
    scores: Pointer,
    settings: Pointer,
    slots: Pointer,
    positions: Pointer,
    tokens: Pointer,
    token_ids: Pointer | None,
    ids_stride: Value,
    *,
    vocabulary: int,
) -> None:
    row = task.first_row
    scores += row * vocabulary
    setting = settings + slots[row] * NUM_SETTINGS
    peak, temperature = _peak(scores, vocabulary), setting[column.TEMPERATURE]
    is_usable = _is_usable(scores, vocabulary)
    tokens[row] = NO_TOKEN
    with when(is_usable & (temperature == 0)):
        tokens[row] = _first_with_score(scores, peak, vocabulary)
    with when(is_usable & (temperature > 0)):
        # A token's weight is its probability over that of the likeliest.
        weights = Pointer.on_stack(vocabulary)
        for span in spans(vocabulary):
            weights[span] = exp2((scores[span] - peak) / temperature * LOG2_E)
        cutoff = _lowest_surviving_weight(weights, setting, vocabulary)
        ids = token_ids + row * ids_stride if token_ids else None
        tokens[row] = _draw(weights, cutoff, setting, positions[row], ids, vocabulary)


def _first_with_score(scores: Pointer, wanted: Value, vocabulary: int) -> Value:
    first = Variable(vocabulary - 1)
    for span in spans(vocabulary, _wide_lanes()):
        with when(any_of(scores[span] == wanted)):
            for token in loop(span.start, span.start + span.size):
                first.set(where(scores[token] == wanted, minimum(first, token), first))
    return first


def _lowest_surviving_weight(weights: Pointer, setting: Pointer, vocabulary: int) -> Value:
    """Under top-k, then top-p, and then min-p. Ties with it survive too."""

    def total_from(cutoff: Value, counting: bool) -> Value:
        totals = Variable(vector(0.0, _wide_lanes()))
        for span in spans(vocabulary, _wide_lanes()):
            some = weights.load(span, padding=-1)
            totals += where(some >= cutoff, vector(1.0, span.lanes) if counting else some, 0)
        return sum_of(totals)

    cutoff, top_k, top_p = Variable(0.0), setting[column.TOP_K], setting[column.TOP_P]
    with when(top_k > 0):
        cutoff.set(_highest_cutoff(lambda trial: total_from(trial, counting=True) >= top_k))
    with when(top_p < 1):
        wanted = top_p * total_from(cutoff, counting=False)
        nucleus = _highest_cutoff(lambda trial: total_from(trial, counting=False) >= wanted)
        cutoff.set(maximum(cutoff, nucleus))
    return maximum(cutoff, setting[column.MIN_P])


def _highest_cutoff(keeps_enough: Callable[[Value], Value]) -> Value:
    """Exactly, up to 1. Weights order as their bits do, so each trial settles one bit."""
    found, bits = Variable(0), _BITS_OF_ONE.bit_length()
    for settled in loop(0, bits):
        trial = found | (Variable(1 << bits - 1) >> settled)
        found.set(where(keeps_enough(trial.from_bits()), trial, found))
    return minimum(found, _BITS_OF_ONE).from_bits()


def _draw(
    weights: Pointer,
    cutoff: Value,
    setting: Pointer,
    position: Value,
    token_ids: Pointer | None,
    vocabulary: int,
) -> Value:
    """The token with the most weight for its exponential noise, which is the Gumbel-max draw."""
    seed_low, seed_high = setting.integer(column.SEED_LOW), setting.integer(column.SEED_HIGH)
    key = _mix(_mix(vector(seed_high + position)) + seed_low)
    winner, best = Variable(0), Variable(0.0)
    for span in spans(vocabulary):
        weight = weights[span]
        with when(any_of(weight >= cutoff)):
            uniform = _uniform(token_ids[span] if token_ids else lane_numbers() + span.start, key)
            # The noise is at least the uniform draw, so this rules out nearly every token.
            with when(any_of(weight > best * uniform)):
                for lane in loop(0, span.size):
                    odds = weight[lane] / (0 - log1p(0 - uniform[lane]))
                    with when((weight[lane] >= cutoff) & (odds > best)):
                        winner.set(lane + span.start)
                        best.set(odds)
    return winner


def _uniform(tokens: Value, key: Value) -> Value:
    """Tokens win by drawing near 0, where floats are dense, so rare ones keep their true odds."""
    bits = _mix(_mix(tokens) ^ key)
    return minimum((bits.unsigned_to_float() + 0.5) * 2.0**-32, 1 - 2.0**-24)


def _mix(x: Value) -> Value:
    """MurmurHash3's finaliser: each input bit flips each output bit half of the time."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def _log_softmax(task: CpuTask, logits: Pointer, output: Pointer, *, vocabulary: int) -> None:
    logits += task.first_row * vocabulary
    output += task.first_row * vocabulary
    peak = _peak(logits, vocabulary)
    totals, lost = (Variable(vector(0.0, _wide_lanes())) for _ in range(2))
    for span in spans(vocabulary, _wide_lanes()):
        # Kahan's summation. Most terms are too small to change a total that holds the peak's.
        terms = exp2((logits.load(span, padding=-math.inf) - peak) * LOG2_E) + lost
        earlier = totals.get()
        totals += terms
        lost.set(terms - (totals - earlier))
    log_total = log1p(sum_of(totals) - 1)
    for span in spans(vocabulary):
        output[span] = logits[span] - peak - log_total


ADJUST_SCORES, SAMPLE, LOG_SOFTMAX = Kernel(_adjust_scores), Kernel(_sample), Kernel(_log_softmax)


def top_k(scores: Tensor, k: int, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """torch's own `topk` is slow on long rows, so it gets only the segments that can matter.

    The k best scores all lie in the k segments whose own best are highest, or in the ragged end.
    """
    rows, length = scores.shape
    whole, part = length - length % _SEGMENT, length // (1 if offsets is None else offsets.shape[1])
    if offsets is not None and (part % _SEGMENT or k * _SEGMENT >= whole):
        return top_k(with_offsets(scores, offsets), k)
    if k * _SEGMENT >= whole:
        return scores.topk(k)
    peaks = scores[:, :whole].unflatten(1, (-1, _SEGMENT)).amax(2)
    segments = with_offsets(peaks, offsets).topk(k).indices
    inside = (segments[:, :, None] * _SEGMENT + torch.arange(_SEGMENT)).flatten(1)
    shortlist = torch.cat([inside, torch.arange(whole, length).expand(rows, -1)], dim=1)
    listed = scores.gather(1, shortlist)
    values, places = (
        listed if offsets is None else listed + offsets.gather(1, shortlist // part)
    ).topk(k)
    return values, shortlist.gather(1, places)
