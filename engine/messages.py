"""What crosses process boundaries into and out of an engine. Needs only NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How tokens are chosen and when a sequence ends. The sender has validated the values."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: TokenIds | None = None
    # Every id that ends the sequence, EOS included.
    stop_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Generate:
    """Asks for `n` samples of one prompt, as the sequences numbered from `first_id`."""

    first_id: int
    n: int
    prompt: TokenIds
    sampling: SamplingParams
    # The address of the postprocess actor that fetches the tokens.
    destination: int
    # Set for a request that began elsewhere: its unfinished samples, and the output of each.
    outputs: Mapping[int, Sequence[int]] | None = None


@dataclass(frozen=True, slots=True)
class Abort:
    """Ends sequences wherever they are. Ids that have ended already are ignored."""

    sequence_ids: Sequence[int]


class Finish(IntEnum):
    RUNNING = 0
    STOP_TOKEN = 1
    LENGTH = 2
    # The row holds no token. It tells the pool that nothing more will come.
    ABORTED = 3


@dataclass(frozen=True, slots=True)
class TokenBatch:
    """One row per generated token, in order within each sequence."""

    sequence_ids: NDArray[np.int64]
    token_ids: TokenIds
    finishes: NDArray[np.uint8]

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([batch.sequence_ids for batch in batches]),
            np.concatenate([batch.token_ids for batch in batches]),
            np.concatenate([batch.finishes for batch in batches]),
        )

    @classmethod
    def aborted(cls, sequence_ids: Sequence[int]) -> Self:
        count = len(sequence_ids)
        return cls(
            np.array(sequence_ids, np.int64),
            np.zeros(count, np.int32),
            np.full(count, Finish.ABORTED, np.uint8),
        )

    @property
    def nbytes(self) -> int:
        return self.sequence_ids.nbytes + self.token_ids.nbytes + self.finishes.nbytes
