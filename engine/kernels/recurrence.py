"""What linear attention needs from a device. `StateSpec` describes its state.

A run is the adjacent rows of one sequence: a prefill chunk, or a single decode row. The result is
as if a kernel took the rows of a run in order, and updated the sequence's state after each.
Position 0 starts from nothing. The last row that a state took in may be fed again, which gives the
same output and changes nothing. That happens to a sequence whose mask was late.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

# The columns of `Runs.table`.
(
    RUN_LENGTH,  # of the run that starts at this row, or 0 if none does
    POSITION,
    STATE,
    CHECKPOINT,  # if not 0, the state is also copied to this one once the row is in it
    ROWS_TO_STOP,  # from this row to the next checkpoint or to its run's end, counting both
    # These two list the runs, longest first, and then have lengths of 0. With them a GPU needs no
    # program for each row.
    LISTED_LENGTH,
    LISTED_ROW,
    NUM_COLUMNS,
) = range(8)


def table_of_runs(
    lengths: ArrayLike, positions: ArrayLike, states: ArrayLike = 0, checkpoints: ArrayLike = 0
) -> NDArray[np.int64]:
    """`lengths` has a number for each run, and the others one for each row."""
    lengths = np.asarray(lengths)
    ends, order = lengths.cumsum(), np.argsort(-lengths, kind="stable")
    rows, starts = np.arange(lengths.sum()), ends - lengths
    table = np.zeros((len(rows), NUM_COLUMNS), np.int64)
    table[starts, RUN_LENGTH] = lengths
    table[:, POSITION], table[:, STATE], table[:, CHECKPOINT] = positions, states, checkpoints
    stops = np.sort(np.append(ends - 1, np.flatnonzero(checkpoints)))
    table[:, ROWS_TO_STOP] = stops[stops.searchsorted(rows)] - rows + 1
    table[: len(lengths), LISTED_LENGTH] = lengths[order]
    table[: len(lengths), LISTED_ROW] = starts[order]
    return table


class Runs(NamedTuple):
    table: Tensor  # [rows, NUM_COLUMNS] of int64. A row of padding is all zeros.
    # Its first column. Only reference kernels read it, so no CUDA graph can hold them.
    host_lengths: NDArray[np.int64]
    # It spares a GPU the launches that only speed up long runs.
    only_decodes: bool = False


class Decays(NamedTuple):
    """With an input of a, a head's step is softplus(a + bias), and it keeps exp(-rate * step)."""

    rates: Tensor
    biases: Tensor
    # The selective scan clips each step to these.
    step_limits: tuple[float, float] = (0.0, math.inf)


class RecurrenceKernels(Protocol):
    def convolve(
        self, x: Tensor, weight: Tensor, rings: Tensor, runs: Runs, bias: Tensor | None = None
    ) -> Tensor:
        """SiLU of a causal convolution of each channel. `weight` is float32 [taps, channels]."""

    def delta_rule(
        self, heads: Tensor, gates: Tensor, decays: Decays, matrices: Tensor, runs: Runs
    ) -> Tensor:
        """The gated delta rule, as [rows, value heads, value_dim].

        A row of `heads` has the queries, then the keys and then the values. A row of `gates` has
        each value head's logit for the strength of its write, and then its input for `decays`.
        """

    def selective_scan(
        self,
        heads: Tensor,
        gates: Tensor,
        decays: Decays,
        matrices: Tensor,
        runs: Runs,
        skips: Tensor,
    ) -> Tensor:
        """Mamba-2's rule. Each back end has one function for this and for `delta_rule`.

        Queries and keys are not scaled, and a row writes its whole value, times its step, whatever
        the state has for its key. The answer gains the value times its head's skip, and is then
        multiplied by the SiLU of a gate. A row of `gates` has those, one for each element of the
        values, and then each head's input for `decays`.
        """

    def gated_rms_norm(
        self, heads: Tensor, gates: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Each head's norm times the SiLU of any gates, which are laid out like the heads.

        The weight is [width], or [heads, width] if each head has its own.
        """
