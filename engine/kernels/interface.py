"""What the layers and the runner need from a device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.sampling import SamplingKernels
from engine.kv_cache import LayerCache


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """How one layer's queries weigh their keys."""

    # What a dot product is multiplied by. It is usually head_dim ** -0.5.
    scale: float
    # How many tokens a query sees, itself included. 0 is all of them.
    window: int = 0
    # If set, tanh bends each scaled score to within this distance of 0.
    softcap: float = 0.0


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor
    eps: float


class SharedPrefix(NamedTuple):
    """Adjacent decode rows of one position, which share the full blocks of their first tokens."""

    first_row: int
    rows: int
    tokens: int


class TaskCounts(NamedTuple):
    """How large the GPU's launches of attention are. `gpu/tasks.py` explains the words."""

    row_tasks: int
    block_tasks: int
    partials: int


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchLayout:
    """Which sequence each row of a step belongs to: decode rows first, then prefill chunks."""

    slots: Tensor
    positions: Tensor
    # The same, for a back end that plans its work without waiting for the device.
    host_positions: NDArray[np.int64]
    block_table: Tensor
    block_size: int
    chunk_lengths: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    # A back end may use these to read less.
    shared_prefixes: Sequence[SharedPrefix] = ()
    # The last position that each row sees, if not its own. It lies within the row's chunk.
    last_visible: Tensor | None = None
    # In a CUDA graph: the table of attention's tasks, which the host rewrites for each replay.
    tasks: tuple[Tensor, TaskCounts] | None = None

    @property
    def num_decodes(self) -> int:
        return len(self.host_positions) - int(self.chunk_lengths.sum())


class Attention(Protocol):
    """Causal attention over the paged cache, prepared once for all the layers of a step."""

    def rotate_and_store(
        self, heads: Tensor, rope_table: Tensor | None, norms: HeadNorms | None, cache: LayerCache
    ) -> Tensor:
        """Normalises and rotates queries and keys, caches keys and values, and returns queries.

        `heads` is [rows, heads, head_dim], with the query, key and value heads side by side. A
        row of `rope_table` has one position's cosines, and then its sines.
        """

    def attend(self, queries: Tensor, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        """[rows, heads, head_dim] in and out."""


class Matrix(Protocol):
    """A weight of [outputs, inputs] and its bias, in the form that the device computes with."""

    def multiply(self, x: Tensor) -> Tensor:
        """As `torch.nn.functional.linear`."""

    def rows(self, indices: Tensor) -> Tensor:
        """The weight's rows, as an embedding looks them up."""


class Kernels(SamplingKernels, Protocol):
    """Each back end chooses the dtypes of what it returns. None is narrower than the model's."""

    device: torch.device
    cache_dtype: torch.dtype
    # Whether its attention reads keys with the tokens of a block as their last axis.
    transposed_keys: bool

    def pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        """Takes them in any float dtype and on any device."""

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Adds the update to the residual in place, and returns the normalised sum.

        The weight is float32.
        """

    def silu_multiply(self, gate_up: Tensor) -> Tensor: ...

    def attention(self, layout: BatchLayout, group_size: int, num_kv_heads: int) -> Attention:
        """`group_size` is the number of query heads for each KV head."""

    def copy_blocks(self, memory: Tensor, sources: Tensor, targets: Tensor) -> None:
        """`memory` is a `KVCache`'s. No block may be both a source and a target."""


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy to the device without waiting for the steps that it is still running."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cpu":
        return tensor
    # torch keeps a pinned buffer from reuse until the copy that reads it is done.
    return tensor.pin_memory().to(device, non_blocking=True)


def upload_rows(rows: list[NDArray[np.int32]], device: torch.device) -> Tensor:
    """As `upload` of the rows stacked, but with one copy less on the host."""
    pinned = device.type != "cpu"
    staged = torch.empty(len(rows) * len(rows[0]), dtype=torch.int32, pin_memory=pinned)
    np.concatenate(rows, out=staged.numpy())
    return staged.to(device, non_blocking=True).view(len(rows), -1)


def upload_into(target: Tensor, array: NDArray[np.generic]) -> None:
    """As `upload`, but into a tensor whose address a CUDA graph knows."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    target.copy_(tensor if target.is_cpu else tensor.pin_memory(), non_blocking=True)
