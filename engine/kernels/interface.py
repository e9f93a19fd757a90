"""What the decoder and the runner need from a device.

A layer's KV cache is [2, kv_heads, blocks * block_size, head_dim]: keys, then values. A token's
place along the third axis is its location.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.sampling import SamplingKernels

Linear = Callable[[Tensor], Tensor]


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor
    eps: float


class SharedPrefix(NamedTuple):
    """Adjacent decode rows of one position, which share the full blocks of their first tokens."""

    first_row: int
    rows: int
    tokens: int


class PaddedRows(NamedTuple):
    """A step's decodes and chunks as tensors of fixed sizes, which a CUDA graph can hold."""

    # For the first rows. -1 where the row is no decode.
    decode_positions: Tensor
    # As `gpu.tiles.prefill_tiles` gives them, and then zeros.
    tiles: Tensor


@dataclass(frozen=True, slots=True)
class BatchLayout:
    """Which sequence each row of a step belongs to: decode rows first, then prefill chunks."""

    slots: Tensor
    positions: Tensor
    num_decodes: int
    chunk_lengths: NDArray[np.int64]
    block_table: Tensor
    block_size: int
    # A back end may use these to read less.
    shared_prefixes: Sequence[SharedPrefix] = ()
    # The last position that each row sees, if not its own. It lies within the row's chunk.
    horizons: Tensor | None = None
    # Only for the GPU, in place of `num_decodes` and `chunk_lengths`.
    padded: PaddedRows | None = None

    def locations(self) -> Tensor:
        blocks = self.block_table[self.slots, self.positions // self.block_size]
        return blocks * self.block_size + self.positions % self.block_size


class Attention(Protocol):
    """Causal attention over the paged cache, prepared once for all the layers of a step."""

    locations: Tensor

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        window: int,
        scale: float | None = None,
        softcap: float = 0.0,
    ) -> Tensor:
        """[tokens, heads, head_dim] in and out. A window of 0 is the whole context.

        Scores are scaled, by default by head_dim ** -0.5, then bent by tanh to within any softcap.
        """


class Kernels(SamplingKernels, Protocol):
    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool) -> Linear:
        """Takes over the weight, and may repack it unless it is shared with something else."""

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Adds the update to the residual in place, and returns the normalised sum."""

    def silu_multiply(self, gate_up: Tensor) -> Tensor: ...

    def rotate_and_store(
        self,
        heads: Tensor,
        cos: Tensor,
        sin: Tensor,
        norms: HeadNorms | None,
        cache: Tensor,
        locations: Tensor,
    ) -> Tensor:
        """From query, key and value heads side by side: caches K and V, and returns Q."""

    def attention(self, layout: BatchLayout, group_size: int) -> Attention: ...


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy to the device without waiting for the steps that it is still running."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cpu":
        return tensor
    # torch keeps a pinned buffer from reuse until the copy that reads it is done.
    return tensor.pin_memory().to(device, non_blocking=True)
