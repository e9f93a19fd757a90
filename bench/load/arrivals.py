"""When each request is due, in seconds from the start."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

RAMPS: dict[str, Callable[..., NDArray[np.float64]]] = {
    "linear": np.linspace,
    "exponential": np.geomspace,
}


def arrival_times(rates: NDArray[np.float64], burstiness: float, rng: Generator) -> list[float]:
    """Each gap is gamma-distributed around one over its request's rate."""
    means = 1 / rates
    if math.isinf(burstiness) or not means.any():
        return means.cumsum().tolist()
    # A very bursty draw can round to zero.
    times = (np.maximum(rng.gamma(burstiness, size=len(rates)), 1e-300) * means).cumsum()
    # Rescaled, so that the seed does not change the rate of the whole run.
    return (times * (means.sum() / times[-1])).tolist()
