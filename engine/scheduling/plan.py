"""One step's work, as the scheduler hands it to the device."""

import time
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from engine.messages import Generate, TokenIds

Indices = NDArray[np.int64]


@dataclass(slots=True, eq=False)
class Sequence:
    """One sample of a request."""

    id: int
    request: Generate
    # What a prefill must cover: the prompt, and the output made before a preemption.
    tokens: TokenIds
    block_hashes: list[bytes] = field(default_factory=list)
    slot: int | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    seated_at: float = 0.0
    first_token_at: float = 0.0

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.request.prompt)


def _no_indices() -> Indices:
    return np.empty(0, np.int64)


@dataclass(slots=True)
class StepPlan:
    """A step's tokens are laid out as one row per decoding sequence, then the prefill chunks."""

    slots: Indices
    positions: Indices
    # The rows whose logits are needed, and the slot that each is sampled for. Forks repeat a row.
    sample_rows: Indices
    sample_slots: Indices
    chunk_lengths: Indices = field(default_factory=_no_indices)
    # Decode rows take the token last sampled for their slot, which the host may not have yet.
    chunk_token_ids: Indices = field(default_factory=_no_indices)

    # Before the forward pass: block table cells (flat indices) to set, and blocks to copy.
    table_cells: Indices = field(default_factory=_no_indices)
    table_blocks: Indices = field(default_factory=_no_indices)
    copy_sources: Indices = field(default_factory=_no_indices)
    copy_targets: Indices = field(default_factory=_no_indices)
    # Sequences that sample in their slot for the first time.
    starting: list[Sequence] = field(default_factory=list)
    # Who held each sampled slot, so that a token for a sequence that has left is dropped.
    sample_tickets: Indices = field(default_factory=_no_indices)

    @property
    def num_decodes(self) -> int:
        return len(self.slots) - len(self.chunk_token_ids)

    @classmethod
    def rehearsal(cls, slot: int, decodes: int, chunk_lengths: list[int], samples: int) -> Self:
        """A step of a given shape that touches only one spare slot, for warming and measuring."""
        positions = np.concatenate([np.zeros(decodes, np.int64), *map(np.arange, chunk_lengths)])
        return cls(
            slots=np.full(len(positions), slot),
            positions=positions,
            sample_rows=np.zeros(samples, np.int64),
            sample_slots=np.full(samples, slot),
            chunk_lengths=np.array(chunk_lengths, np.int64),
            chunk_token_ids=np.zeros(sum(chunk_lengths), np.int64),
        )
