"""The sizes that the scheduler must keep to. They are fixed when the engine starts."""

from dataclasses import dataclass

from engine.messages import VisionSpec

# Past this position a chunk's attention takes longer than all else in its step.
_LONG_CONTEXT = 16384


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much one step may hold.

    A slot is a row number in the tables that describe running work, on the host and on the device.
    Sequences have the first slots. Then comes one spare slot, and beams have the rest.
    """

    max_model_len: int
    max_sequences: int
    max_step_tokens: int
    block_size: int
    max_beams: int = 0

    @property
    def spare_slot(self) -> int:
        """The slot of the rows that pad a step to the size of a CUDA graph."""
        return self.max_sequences

    @property
    def num_slots(self) -> int:
        return self.max_sequences + 1 + self.max_beams

    @property
    def blocks_per_sequence(self) -> int:
        return self.blocks_for(self.max_model_len)

    def longest_chunk(self, start: int) -> int:
        """Of a prefill. Chunks shrink in a long context, to keep the other sequences' pace."""
        return self.max_step_tokens * _LONG_CONTEXT // max(start, _LONG_CONTEXT) or 1

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)


@dataclass(frozen=True, kw_only=True)
class ImageTileLimits:
    spec: VisionSpec
    # How many encoded image tiles the device keeps, and how many it encodes in one step.
    cache_size: int
    per_step: int


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """All that the scheduler needs to know of the device."""

    limits: Limits
    num_blocks: int
    # None for a model that takes no images.
    image_tiles: ImageTileLimits | None = None
