"""The sizes that the scheduler must keep to. They are fixed when the engine starts."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from engine.config import SpeculativeConfig
from engine.messages import VisionSpec

# Past this position a chunk's attention takes longer than all else in its step.
_LONG_CONTEXT = 16384
# Only so many sequences of a step have drafts, which bounds the host's work.
MOST_DRAFTS = 64


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much one step may hold.

    A slot is a row number in the tables that describe running work, on the host and on the device.
    Sequences have the first slots, and the last is spare. A search's beams all use its slot.
    """

    max_model_len: int
    max_sequences: int
    max_step_tokens: int
    block_size: int
    max_beams: int = 0
    # For each group of layers that has blocks of its own: its window, or 0 if it has none.
    windows: tuple[int, ...] = (0,)
    # The most tokens that must share a chunk, as those of an image do if they see each other.
    shortest_chunk: int = 1
    # With longrope: a sequence of more tokens than this is computed with other frequencies.
    short_context: int | None = None
    # Whether an image's tokens have positions on several axes.
    has_rope_axes: bool = False
    # The most draft tokens that a step verifies, over all its sequences.
    max_draft_tokens: int = 0
    # The most states of linear attention that drafts hold at once, to go back to.
    max_draft_states: int = 0
    # With a draft head: the most tokens by which a planned position may be past the real one.
    max_tokens_ahead: int = 0
    # How many LoRA adapters the device holds.
    max_adapters: int = 0

    @property
    def max_samples(self) -> int:
        return self.max_sequences + self.max_draft_tokens

    @property
    def has_rope_offsets(self) -> bool:
        """Whether a token's place in the RoPE table may be another than its position."""
        return self.has_rope_axes or self.short_context is not None

    @property
    def max_drafts(self) -> int:
        return max(min(MOST_DRAFTS, self.max_sequences, self.max_step_tokens // 2), 1)

    @property
    def draft_slots(self) -> range:
        """Each draft token is sampled in a slot, which has no blocks."""
        return range(self.spare_slot + 1, self.spare_slot + 1 + self.max_draft_tokens)

    @property
    def beam_tokens(self) -> range:
        """Where the device keeps the inputs of a step's beams, after each slot's last token."""
        return range(self.draft_slots.stop, self.draft_slots.stop + self.max_beams)

    @property
    def spare_slot(self) -> int:
        """The slot of the rows that pad a step to the size of a CUDA graph."""
        return self.max_sequences

    @property
    def num_slots(self) -> int:
        return self.max_sequences + 1

    @property
    def blocks_per_sequence(self) -> int:
        return self.blocks_for(self.max_model_len)

    @property
    def group_columns(self) -> int:
        """A slot's row of the block table has so many for each group. They start on 16 bytes."""
        return self.blocks_per_sequence + -self.blocks_per_sequence % 4

    def longest_chunk(self, start: int) -> int:
        """Of a prefill. Chunks shrink in a long context, to keep the other sequences' pace."""
        return self.max_step_tokens * _LONG_CONTEXT // max(start, _LONG_CONTEXT) or 1

    def is_long(self, num_tokens: int) -> bool:
        return self.short_context is not None and num_tokens > self.short_context

    def blocks_for(self, num_tokens: int) -> int:
        """In one group that keeps them all."""
        return -(-num_tokens // self.block_size)

    def blocks_in_group(self, num_tokens: int, window: int) -> int:
        """The most that a sequence of this length holds at once. A window bounds it."""
        if not window:
            return self.blocks_for(num_tokens)
        # Neither the window nor a chunk need start where a block does.
        in_reach = self.blocks_for(window + max(self.max_step_tokens, self.shortest_chunk)) + 2
        return min(self.blocks_for(num_tokens), in_reach)

    def blocks_in_all_groups(self, num_tokens: int) -> int:
        return sum(self.blocks_in_group(num_tokens, window) for window in self.windows)

    def longest_sequence(self, num_blocks: int) -> int:
        lengths = range(1, self.max_model_len + 1)
        return bisect_right(lengths, num_blocks, key=self.blocks_in_all_groups)


@dataclass(frozen=True, kw_only=True)
class ImageTileLimits:
    spec: VisionSpec
    # How many tokens' embeddings the device keeps, and how many tiles it encodes in one step.
    cache_tokens: int
    per_step: int


class StepCosts(NamedTuple):
    """How long a step takes on the device, as it was timed for some numbers of rows."""

    rows: tuple[int, ...]
    timings: tuple[float, ...]

    def seconds(self, rows: ArrayLike) -> NDArray[np.float64]:
        beyond = np.maximum(np.divide(rows, self.rows[-1]), 1)
        return np.interp(np.asarray(rows, float), self.rows, self.timings) * beyond


@dataclass(frozen=True, kw_only=True)
class DraftModel:
    capacity: "Capacity"
    costs: StepCosts
    # Of the tokens that both it and the served model have.
    vocab_size: int


@dataclass(frozen=True, kw_only=True)
class Speculation:
    config: SpeculativeConfig
    costs: StepCosts
    draft: DraftModel | None = None
    # Of a draft head's pass, which drafts one token for each row.
    head_costs: StepCosts | None = None
    # What it takes to save one state of linear attention.
    state_copy_s: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """All that the scheduler needs to know of the device."""

    limits: Limits
    # A block serves one group of layers.
    num_blocks: int
    # Of linear attention. If there are any, there are more than there are slots.
    num_states: int = 0
    # Of blocks and of states: how many host memory holds, and the size of one over all ranks.
    host_pages: tuple[int, ...] = (0, 0)
    page_bytes: tuple[int, ...] = (0, 0)
    # None for a model that takes no images.
    image_tiles: ImageTileLimits | None = None
    speculation: Speculation | None = None

    @property
    def num_whole_blocks(self) -> int:
        """The cache's size as operators count it, in blocks that span all the layers."""
        return self.num_blocks // (len(self.limits.windows) or 1)
