"""Where guesses come from. A new method of speculation is a new `Proposer`."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.scheduling.sequence import Sequence
from engine.step.plan import Indices

Seconds = NDArray[np.float64]


class Offer(NamedTuple):
    """What a proposer could do for some slots. Each array has an entry for each."""

    counts: Indices
    # What it must spend once, before its first guess for that sequence.
    preparation: Seconds


class Proposer(Protocol):
    """A wrong guess costs time and nothing else, so a proposer cannot change any output."""

    def seconds_for(self, depths: Indices, totals: Indices) -> Seconds:
        """For each case: the time to make so many guesses in all, and at most so many in a row."""

    def offer(self, slots: Indices, most: Indices) -> Offer:
        """It must be quick, and must not use the device, which may still be running a step."""

    def guess(self, slots: Indices, counts: Indices) -> list[Indices]:
        """The tokens that follow each slot's, up to what it has just offered. It may give fewer."""

    def note_accepted(self, slot: int, count: int) -> None:
        """So many of its last guesses for this slot were right."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has left its slot."""
