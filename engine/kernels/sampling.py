"""What the engine needs from a device to turn logits into tokens and log-probabilities."""

from typing import NamedTuple, Protocol

from torch import Tensor

# The columns of `SamplingTables.settings`. Float64 holds the integers among them exactly.
(
    TEMPERATURE,
    TOP_K,
    TOP_P,
    MIN_P,
    SEED_LOW,
    SEED_HIGH,
    MASKED,  # whether the slot's mask applies
    ADJUSTED,  # whether the columns below, and the slot's bias and history, apply
    REPETITION_PENALTY,
    PRESENCE_PENALTY,
    FREQUENCY_PENALTY,
    MIN_LENGTH,  # stop tokens are barred while the sequence is shorter than this
    NUM_SETTINGS,
) = range(13)

# An entry of `SamplingTables.history` is two flags, plus OUTPUT_UNIT per time it was generated.
STOP_FLAG, PROMPT_FLAG, OUTPUT_UNIT = 1, 2, 4


class SamplingTables(NamedTuple):
    settings: Tensor  # [slots, NUM_SETTINGS], float64
    bias: Tensor  # [slots, vocabulary], float32
    history: Tensor  # [slots, vocabulary], int32
    masks: Tensor  # [slots, words], int32, as in `engine/masks.py`


def with_offsets(scores: Tensor, offsets: Tensor | None) -> Tensor:
    """Cuts each row into equal parts, and adds one of the row's offsets to each."""
    if offsets is None:
        return scores
    return (scores.unflatten(1, (offsets.shape[1], -1)) + offsets[:, :, None]).flatten(1)


class SamplingKernels(Protocol):
    """`slots` and `positions` have an entry per row: its row of the tables, and its position."""

    def adjust_scores(
        self, scores: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor
    ) -> None:
        """Apply bias, then penalties, then min_tokens and masks, in place.

        `scores` is contiguous float32 [rows, vocabulary]. Several rows may name the same slot.
        """

    def sample(
        self, logits: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor
    ) -> Tensor:
        """The next token of each row. The logits stay as they are, since they may be scored next.

        What `adjust_scores` does comes first, and then temperature, top-k, top-p and min-p. The
        draw is the argmax of scores plus Gumbel noise. The noise is a hash of seed, position and
        token id alone, and is the same on every device.

        A row whose adjusted scores have a NaN or a positive infinity gets NO_TOKEN.
        """

    def draw(
        self,
        scores: Tensor,
        settings: Tensor,
        slots: Tensor,
        positions: Tensor,
        token_ids: Tensor | None,
    ) -> Tensor:
        """As `sample`, from float32 scores that are adjusted already. Gives each row's column.

        If they are of only some tokens, the int32 `token_ids` says which each is, for the noise.
        Its rows may all be one in memory.
        """

    def log_softmax(self, logits: Tensor) -> Tensor:
        """A new float32 [rows, vocabulary] of log-probabilities, whatever the logits' dtype."""

    def top_k(self, scores: Tensor, k: int, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The k largest values of each row, best first, and their int64 indices.

        `scores` is contiguous float32 [rows, n], and may hold -inf. k is from 1 to n.
        The values are those of `with_offsets`, which a back end may spare itself most of.
        """
