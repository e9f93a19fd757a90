"""One step's work, as the scheduler hands it to the device."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from engine.constraints.guides import Guide, Masks
from engine.messages import Candidates, Generate, TokenIds

Indices = NDArray[np.int64]


@dataclass(slots=True, eq=False, weakref_slot=True)
class Sequence:
    """One sample of a request, or a whole beam search."""

    id: int
    request: Generate
    # What a prefill must cover: the prompt, and the output made before a preemption.
    tokens: TokenIds
    block_hashes: list[bytes] = field(default_factory=list)
    slot: int | None = None
    guide: Guide | None = None
    # How much of its prompt was cached when it was first seated.
    cached_tokens: int = 0
    arrived_at: float = field(default_factory=time.monotonic)
    seated_at: float = 0.0
    first_token_at: float = 0.0

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.request.prompt)

    @property
    def prompt_logprobs(self) -> int | None:
        unscored = self.id == self.request.first_id and not self.has_output
        return self.request.sampling.prompt_logprobs if unscored else None

    @property
    def awaits_mask(self) -> bool:
        return self.guide is not None and self.guide.place is None


class Selection(NamedTuple):
    """Asks for the best continuations of a search's beams, which are rows of the step."""

    sequence: Sequence
    ticket: int
    # The tokens that each beam has. At 0, the one row is the prompt's last.
    length: int
    first_row: int
    scores: NDArray[np.float32]
    outputs: Indices  # [beams, length], kept only if the request is penalised
    masks: Masks | None = None


class Ranked(NamedTuple):
    selection: Selection
    candidates: Candidates
    alternatives: NDArray[np.void]


_Parts = list[NDArray[np.integer]]


def joined(parts: _Parts) -> Indices:
    return np.concatenate([_no_indices(), *parts])


@dataclass(slots=True)
class BeamPlan:
    """The searches' share of a step. Each list has an array per search."""

    selections: list[Selection] = field(default_factory=list)
    # Block table rows to copy, all at once, and then blocks to copy.
    fork_sources: _Parts = field(default_factory=list)
    fork_targets: _Parts = field(default_factory=list)
    copy_sources: _Parts = field(default_factory=list)
    copy_targets: _Parts = field(default_factory=list)
    # For each beam's row: where it is, the token that it feeds, and the block for that token.
    slots: _Parts = field(default_factory=list)
    positions: _Parts = field(default_factory=list)
    tokens: _Parts = field(default_factory=list)
    blocks: _Parts = field(default_factory=list)


@dataclass(slots=True)
class TilePlan:
    """The images' share of a step."""

    # Tiles to encode, and where in the tower's cache to put each.
    pixels: list[NDArray[np.uint8]] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    # An array per tile: its rows, the cached embedding for each, and the last position each sees.
    rows: _Parts = field(default_factory=list)
    cells: _Parts = field(default_factory=list)
    horizons: _Parts = field(default_factory=list)


class ScorePlan(NamedTuple):
    """The rows whose next token is scored: some that are sampled, and then some of prompts."""

    rows: Indices
    # Their tokens: as places among the step's samples, and then as they are.
    samples: Indices
    prompt_tokens: Indices
    positions: Indices
    alternatives: Indices
    slots: Indices
    tickets: Indices


def _no_indices() -> Indices:
    return np.empty(0, np.int64)


@dataclass(slots=True)
class StepPlan:
    """A step's tokens are laid out as a row per decoding sequence, one per beam, then chunks."""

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
    beams: BeamPlan = field(default_factory=BeamPlan)
    tiles: TilePlan = field(default_factory=TilePlan)
    # The sampled sequences that have a constraint.
    guided: list[Sequence] = field(default_factory=list)
    scores: ScorePlan | None = None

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
