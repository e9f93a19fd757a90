"""How many tokens to draft: as many as give the most tokens for each second of the step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.scheduling.speculation.proposers import Seconds
from engine.step.limits import Speculation
from engine.step.plan import Indices

Rates = NDArray[np.float64]

# The rate of an engine that has no record yet, and how many tokens that assumption counts for.
_FIRST_RATE, _FIRST_RATE_WEIGHT = 0.6, 8
# How many tokens the engine's rate counts for beside a sequence's own record.
_ENGINE_RATE_WEIGHT = 6
# Records fade by so much in each step, so that drafting is tried again after a bad run.
_SEQUENCE_FADING, _ENGINE_FADING = 0.95, 0.998
# A step with drafts takes the host longer, and a GPU idles meanwhile.
_TURNAROUND_S = 0.0003
# The costs are only estimates, so a smaller gain is not worth the risk.
_LEAST_SPEEDUP = 1.03
# With many users, drafts cost more than their rows do. They pull apart sequences that would have
# ended together, which leaves steps half empty. So their time counts for up to this much more.
_CROWD_SURCHARGE, _CROWD = 0.5, 16


class Acceptance:
    """For each slot, the chance that a draft token is right if those before it were."""

    def __init__(self, num_slots: int) -> None:
        # Draft tokens that were accepted, and those that were verified.
        self._of_slots = np.zeros((num_slots, 2))
        self._of_engine = np.zeros(2)

    def rates(self, slots: Indices) -> Rates:
        right, verified = self._of_engine.tolist()
        usual = (right + _FIRST_RATE * _FIRST_RATE_WEIGHT) / (verified + _FIRST_RATE_WEIGHT)
        own_right, own_verified = self._of_slots[slots].T
        return (own_right + usual * _ENGINE_RATE_WEIGHT) / (own_verified + _ENGINE_RATE_WEIGHT)

    def record(self, slot: int, drafted: int, accepted: int) -> None:
        # Those after the first wrong one tell nothing.
        record = accepted, min(accepted + 1, drafted)
        self._of_slots[slot] += record
        self._of_engine += record

    def fade(self) -> None:
        self._of_slots *= _SEQUENCE_FADING
        self._of_engine *= _ENGINE_FADING

    def forget(self, slot: int) -> None:
        self._of_slots[slot] = 0


class Load(NamedTuple):
    """What a step has beside its drafts."""

    decode_rows: int
    # The sequences that will decode too, once they are prefilled.
    joining_rows: int
    # The most draft tokens that it can take.
    room: int


def choose_counts(
    rates: Rates,
    most: Indices,
    surcharges: Seconds,
    load: Load,
    speculation: Speculation,
    seconds_to_draft: Callable[[Indices, Indices], Seconds],
) -> Indices:
    """How many tokens to draft for each sequence. One that has any also pays its surcharge.

    The second draft token of a sequence with a rate of 0.7 is accepted with a chance of 0.7 * 0.7.
    This ranks them all by that chance, and tries the best one, the best two, and so on.
    """
    sequences, depths = np.nonzero(np.arange(most.max(initial=0)) < most[:, None])
    chances = rates[sequences] ** (depths + 1)
    best = np.argsort(-chances, kind="stable")[: load.room]
    if not len(best):
        return np.zeros_like(most)
    sequences, depths, totals = sequences[best], depths[best], np.arange(1, len(best) + 1)

    # A draft delays the prompts that wait, so it must pay at the load that those will bring.
    costs, rows = speculation.costs, load.decode_rows + load.joining_rows
    plain, is_first = costs.seconds(rows), depths == 0
    verifying = costs.seconds(rows + totals) - plain
    drafting = seconds_to_draft(np.maximum.accumulate(depths) + 1, totals)
    # A state is saved after each row of a draft, and one of those is copied back.
    others = surcharges[sequences] * is_first + speculation.state_copy_s * (1 + 2 * is_first)
    weight = 1 + _CROWD_SURCHARGE * min((rows - 1) / _CROWD, 1)
    slowdowns = 1 + weight * (verifying + drafting + others.cumsum() + _TURNAROUND_S) / plain
    speedups = (1 + chances[best].cumsum() / rows) / slowdowns
    total = speedups.argmax() + 1 if speedups.max() > _LEAST_SPEEDUP else 0
    return np.bincount(sequences[:total], minlength=len(most))
