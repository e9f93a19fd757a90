"""One step's work, as the scheduler hands it to the device.

A plan holds only arrays, numbers and small records of those, so it can be sent to another process.
Nothing changes it once it is made.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.masks import Masks
from engine.messages import AllowedItems, Candidates, TokenIds

Indices = NDArray[np.int64]
NO_ADAPTER = -1


def no_indices() -> Indices:
    return np.empty(0, np.int64)


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockTableChanges:
    """Brings the device's block table up to date. The table has a row of block ids per slot."""

    # A cell is an index into the flattened table.
    cells: Indices = field(default_factory=no_indices)
    blocks: Indices = field(default_factory=no_indices)


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockCopies:
    """KV blocks to copy before the forward pass. No block is both a source and a target."""

    sources: Indices = field(default_factory=no_indices)
    targets: Indices = field(default_factory=no_indices)


@dataclass(frozen=True, slots=True, kw_only=True)
class PageMoves:
    """A run of pages to load from host memory, or to save there. No step waits for them."""

    # Runs end in the order of their numbers.
    number: int
    are_loads: bool
    are_states: bool
    pages: Indices
    host_pages: Indices


@dataclass(frozen=True, slots=True, kw_only=True)
class StatePlan:
    """What a step does with the states of linear attention."""

    # Made before the forward pass.
    copies: BlockCopies
    # For each row: the state that takes it in, and one to copy that state to afterwards, or 0.
    states: Indices
    checkpoints: Indices


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenBias:
    """What a request adds to the scores of tokens, the same at every position."""

    tokens: Indices
    values: NDArray[np.float32]
    # If given, every other token is barred.
    allowed_tokens: Indices | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Adjustments:
    """How a request changes the model's scores before a token is chosen."""

    bias: TokenBias
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    # The distinct tokens of the prompt, if the repetition penalty needs them.
    prompt_tokens: Indices
    # The distinct stop tokens. They are barred until prompt and output have `min_length` tokens.
    stop_tokens: Indices
    min_length: int

    @property
    def are_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplerSetup:
    """Settings for a sequence that is about to sample in its slot for the first time."""

    slot: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    # Which of its request's `n` samples the sequence is. Each draws its own noise.
    sample_index: int
    adjustments: Adjustments | None
    # Whether each of its steps brings a mask.
    masked: bool
    # What it generated before it was preempted or moved, which penalties count.
    output_tokens: Indices


@dataclass(frozen=True, slots=True, kw_only=True)
class MaskPlan:
    """The tokens that a step's constrained rows may take. It follows the step's forward pass."""

    # A mask for each of these slots.
    slots: Indices
    masks: list[Masks]
    # Indices into `StepPlan.sample_rows` that have no mask in time. Their slots stay as they are.
    skipped_samples: Indices
    # For each of the step's searches: a mask for each live beam, or none. It is None for one
    # whose masks are late, and whose beams stay as they are.
    beam_masks: list[list[Masks] | None]


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftPlan:
    """A step's drafts. The device verifies them, and leaves each slot after its last right token.

    The row of a draft token is sampled in a borrowed slot, so a wrong one leaves nothing behind.
    """

    # For each draft: the sample of its sequence's last real token, as an index into
    # `StepPlan.sample_rows`, and how many draft tokens follow that.
    first_samples: Indices
    counts: Indices
    # For each draft token: its sample, and its slot.
    samples: Indices
    borrowed_slots: Indices
    # None if the draft head makes them. With `steps`, each is `~i`, for the i-th of all the tokens
    # that those sample.
    tokens: Indices | None
    # What a draft model runs first, if there is one. The host waits for none of these.
    steps: list["StepPlan"]


@dataclass(frozen=True, slots=True, kw_only=True)
class BeamRows:
    """Adjacent rows that feed one more token of each of a search's beams.

    They are for the most beams that there can be. The device knows how many there are, and gives
    the spare rows a score of -inf.
    """

    slot: int
    first_row: int
    # All read the slot's blocks for so many tokens. Each beam has a cell for each later token.
    num_shared_tokens: int
    num_own_tokens: int
    # [groups of layers, beams]: where each row's KV goes, counted in tokens from the first block.
    cells: NDArray[np.int32]
    # The beams, if the host has chosen them. Otherwise they are those that the device has chosen.
    chosen: Candidates | None = None

    @property
    def num_beams(self) -> int:
        return self.cells.shape[1]


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchPlan:
    """Asks for the best continuations of one search's beams, and makes its next beams of them.

    At level 0 it has one beam, whose row is the last of the prompt.
    """

    slot: int
    level: int
    # The beams' rows. They are not read if `among` has only one token.
    first_row: int
    num_beams: int
    position: int
    # How many continuations to return in all, and how many of them may go on.
    num_candidates: int
    width: int
    # How many likely tokens to report for each beam.
    num_alternatives: int = 0
    stop_tokens: tuple[int, ...] = ()
    adjustments: Adjustments | None = None
    # With a catalogue: the most continuations that a beam can have. Only rank 0 gets the items.
    fanout: int = 0
    items: AllowedItems | None = None
    # The tokens that scores are normalized over, in order, if those are not all.
    among: TokenIds | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageTilePlan:
    """An image tile is a rectangle of pixels that stands for some of a prompt's tokens."""

    # The image tiles to encode, and the place in the encoder cache for each of their tokens.
    pixels: list[NDArray[np.uint8]]
    cache_places: Indices
    # The rows that take an image embedding. For each: which of the cache's embeddings it takes,
    # and the last position that it attends to.
    rows: Indices
    embeddings: Indices
    last_visible: Indices
    # [rows, 3]: its position on each axis, for a model that has several.
    coordinates: Indices | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ScorePlan:
    """The tokens whose log-probabilities are wanted."""

    # Tokens sampled in this step, as indices into `StepPlan.sample_rows`.
    samples: Indices
    # Rows of prompts, and the prompt token that follows each.
    prompt_rows: Indices
    prompt_tokens: Indices
    # How many of the likeliest tokens to report beside each.
    num_alternatives: int


@dataclass(frozen=True, slots=True, kw_only=True)
class StepPlan:
    """A row is one token that goes through the model.

    The decode rows come first: those of sequences, and then those of beams. The rows of prefill
    chunks follow. A chunk is a run of one sequence's tokens, and has a row for each. A sequence
    with a draft has no decode row, but a chunk of its last token and the draft tokens.
    """

    # For each row: whose token it is, and the token's position in that sequence.
    slots: Indices
    positions: Indices
    chunk_lengths: Indices
    # The tokens that go in. The decode row of a sequence takes the token last sampled for its
    # slot. That token is still on the device, and the host may not have seen it yet. Nor may it
    # have seen a beam's, which is then `~place`, for its place in `Limits.beam_tokens`.
    chunk_token_ids: Indices
    beam_token_ids: Indices = field(default_factory=no_indices)

    table_changes: BlockTableChanges = field(default_factory=BlockTableChanges)
    block_copies: BlockCopies = field(default_factory=BlockCopies)
    # The new runs. None if the result need not tell of any, new or old.
    page_moves: list[PageMoves] | None = None
    image_tiles: ImageTilePlan | None = None
    states: StatePlan | None = None
    # For each row: its place in the RoPE table. None if that is its position.
    rope_positions: Indices | None = None
    # For each row: its adapter's slot on the device, or NO_ADAPTER. None if no row has one.
    adapter_slots: Indices | None = None
    # For each input to embed: its request, and how many tokens all of that one's inputs open with.
    input_prefixes: list[tuple[int, int]] = field(default_factory=list)

    # For each token to sample: the row whose logits it is drawn from, and the slot that gets it.
    # The rows ascend, and the `n` samples of one prompt repeat a row.
    sample_rows: Indices
    sample_slots: Indices
    sampler_setups: list[SamplerSetup] = field(default_factory=list)
    scores: ScorePlan | None = None
    # A search may have several of each, in the order of its levels.
    beam_rows: list[BeamRows] = field(default_factory=list)
    searches: list[SearchPlan] = field(default_factory=list)
    # The slots whose searches have ended since the last plan.
    ended_searches: Indices = field(default_factory=no_indices)
    drafts: DraftPlan | None = None
    # For each row: whether it was planned before the last step's draft was verified. It is then in
    # a chunk, and the device lowers its position by the number of tokens that were rejected.
    ahead_rows: NDArray[np.bool] | None = None
    # For a draft head: the token after each row. Those of sampled rows are not known yet.
    next_token_ids: Indices | None = None

    @property
    def num_decodes(self) -> int:
        return len(self.slots) - len(self.chunk_token_ids)

    @property
    def token_ids(self) -> Indices:
        """The token of each row, or `~place` for one that the device keeps in that place."""
        sampled = ~self.slots[: self.num_decodes - len(self.beam_token_ids)]
        return np.concatenate([sampled, self.beam_token_ids, self.chunk_token_ids])
