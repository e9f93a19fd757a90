"""What the layers and the runner need from a device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.adapters import AdapterKernels
from engine.kernels.experts import ExpertKernels, Routing
from engine.kernels.quantized import Weight
from engine.kernels.recurrence import RecurrenceKernels
from engine.kernels.sampling import SamplingKernels
from engine.kv_cache import KVCacheSpec, LayerCache


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """How one layer's queries weigh their keys."""

    # What a dot product is multiplied by. It is usually head_dim ** -0.5.
    scale: float
    # How many tokens a query sees, itself included. 0 is all of them.
    window: int = 0
    # If set, tanh bends each scaled score to within this distance of 0.
    softcap: float = 0.0
    # Whether a query sees no later key, even where the step's `last_visible` would let it.
    always_causal: bool = False


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor
    eps: float
    # Whether a norm spans all the heads of a row, and has a weight for each, or else one head.
    across_heads: bool = False
    # The weight of each value head's norm, if those have one.
    value: Tensor | None = None


class LatentRotation(NamedTuple):
    """What turns a layer's projection into the vector that it caches."""

    rope_table: Tensor
    # The weight of the latent's RMS norm.
    norm: Tensor
    eps: float


@dataclass(frozen=True, kw_only=True)
class Activation:
    """gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + offset). The default is SiLU's."""

    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0
    # If set, the gate is first clipped to below this, and `up` to within this of 0.
    limit: float = 0.0
    # For an MLP without gates it is relu(up) ** 2 instead.
    has_gates: bool = True

    @property
    def coefficients(self) -> tuple[float, float, float, float]:
        return self.slope, self.cubic, self.offset, self.limit

    @property
    def inputs(self) -> int:
        """How many it takes for each output."""
        return 2 if self.has_gates else 1

    def ups_in(self, gate_up: Tensor) -> Tensor:
        return gate_up.chunk(self.inputs, dim=-1)[-1]


SILU, SQUARED_RELU = Activation(), Activation(has_gates=False)
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class SharedPrefix(NamedTuple):
    """Adjacent decode rows of one slot and position: beams, which share their first tokens."""

    first_row: int
    rows: int
    tokens: int


# What stands in `BeamCells.rows` for the shared tokens of a row that is no beam.
ALL_SHARED = 2**30


class BeamCells(NamedTuple):
    """Where beams keep the KV of their own tokens. A fork moves none of it, but copies a list.

    A cell is the place of one token: its block times the block's size, plus its place in there.
    """

    # [rows, 2] of int32: how many of the row's tokens its slot's blocks hold, and an offset. The
    # cell of a later token is in `cells` at that offset plus the token's position.
    rows: Tensor
    cells: Tensor


class TaskCounts(NamedTuple):
    """The sizes of the GPU's launches of attention, in the words of `gpu/attention/tasks.py`."""

    row_tasks: int
    block_tasks: int
    partials: int
    rows_per_block: int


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
    beams: BeamCells
    # The rows of those, as the host knows them.
    shared_prefixes: Sequence[SharedPrefix] = ()
    # The last position that each row sees, if not its own. It lies within the row's chunk.
    last_visible: Tensor | None = None
    # Each row's place in the RoPE table, if that is not its position.
    rope_positions: Tensor | None = None
    # In a CUDA graph: the table of attention's tasks, which the host rewrites for each replay.
    tasks: tuple[Tensor, TaskCounts] | None = None

    @property
    def rope_places(self) -> Tensor:
        return self.positions if self.rope_positions is None else self.rope_positions

    @property
    def num_decodes(self) -> int:
        return len(self.host_positions) - int(self.chunk_lengths.sum())

    def last_visible_with(self, spec: AttentionSpec) -> Tensor:
        if self.last_visible is None or spec.always_causal:
            return self.positions
        return self.last_visible


class Attention(Protocol):
    """Causal attention over the paged cache, prepared once for all the layers of a step."""

    def rotate_and_store(
        self, heads: Tensor, rope_table: Tensor | None, norms: HeadNorms | None, cache: LayerCache
    ) -> Tensor:
        """Normalises and rotates queries and keys, caches keys and values, and returns queries.

        `heads` is [rows, heads, head_dim], with the query, key and value heads side by side. A
        row of `rope_table` has one position's cosines, and then its sines. A layer that reads
        the cache of another gives only queries, and stores nothing.
        """

    def store_latents(
        self,
        latents: Tensor,
        heads: Tensor,
        queries: Tensor,
        rule: LatentRotation,
        cache: LayerCache,
    ) -> None:
        """Caches each row of `latents`, with its start normalised and its end rotated.

        It also rotates the end of each of `heads`, and writes that to the end of its query.
        """

    def attend(
        self, queries: Tensor, cache: LayerCache, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        """From [rows, heads, head_dim] to [rows, heads, value_dim].

        A head's sink is a float32 score that joins its softmax, and that has no value.
        """


class Matrix(Protocol):
    """A weight of [outputs, inputs] and its bias, in the form that the device computes with."""

    def multiply(self, x: Tensor) -> Tensor:
        """As `torch.nn.functional.linear`."""


@runtime_checkable
class GatingMatrix(Protocol):
    """A `Matrix` or `Experts` whose kernel can apply the activation before it writes results."""

    def multiply_gated(
        self, x: Tensor, activation: Activation, routing: Routing | None = None
    ) -> Tensor | None:
        """The `gated_activation` of the product, or None if it cannot fuse that for this input.

        Experts take the rows as they are, and not spread.
        """


def as_gating(matrix: object) -> GatingMatrix | None:
    return matrix if isinstance(matrix, GatingMatrix) else None


@runtime_checkable
class FusingMatrix(Protocol):
    """A `Matrix` whose kernel can choose among the results in place of writing them."""

    def argmax(self, x: Tensor) -> NDArray[np.int64]:
        """For each row, what a greedy `sample` would choose from the product."""


def as_fusing(matrix: object) -> FusingMatrix | None:
    return matrix if isinstance(matrix, FusingMatrix) else None


class Table(Matrix, Protocol):
    def rows(self, indices: Tensor) -> Tensor:
        """The weight's rows, as an embedding looks them up."""


class Kernels(SamplingKernels, ExpertKernels, RecurrenceKernels, AdapterKernels, Protocol):
    """Each back end chooses the dtypes of what it returns. None is narrower than the model's."""

    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype
    # Whether its attention reads keys with the tokens of a block as their last axis.
    transposed_keys: bool

    def pack(self, weight: Weight, bias: Tensor | None, is_gated: bool = False) -> Matrix:
        """Takes them in any dtype and on any device. `is_gated` is a hint that it has gates."""

    def pack_table(self, weight: Tensor) -> Table: ...

    def pack_heads(self, weight: Tensor) -> Matrix:
        """[heads, outputs, inputs]. Each multiplies the start of its head in [rows, heads, any]."""

    def side_by_side(self, matrices: Sequence[Matrix]) -> Matrix:
        """One matrix with the outputs of all these, which came from `pack`."""

    def add_rms_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor | None,
        eps: float,
        update_scale: float = 1.0,
    ) -> Tensor:
        """Adds the scaled update to the residual in place, and returns the normalised sum.

        The weight is float32. Without one, it returns a copy of the sum as it is.
        """

    def gated_activation(
        self, gate_up: Tensor, activation: Activation = SILU, ups: Tensor | None = None
    ) -> Tensor:
        """The last axis has the gates, if the activation takes any, and then the ups.

        Or the ups are given apart, as some columns of a wider tensor.
        """

    def sigmoid_multiply(self, x: Tensor, gates: Tensor) -> Tensor: ...

    def change_rows(self, x: Tensor, change: Callable[[Tensor], None]) -> None:
        """Run torch code that changes, in place, the output of an earlier kernel.

        It is how a collective, or a scaling that few models need, gets into a recorded pass.
        """

    def attention(self, layout: BatchLayout, spec: KVCacheSpec) -> Attention: ...

    def copy_blocks(self, memory: Tensor, sources: Tensor, targets: Tensor) -> None:
        """`memory` is one of a `KVCache`'s pools. No page may be both a source and a target."""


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


def upload_together(device: torch.device, *arrays: NDArray[np.int64]) -> list[Tensor]:
    """In one copy. Each starts on a multiple of 16 bytes, or Triton would compile anew for it."""
    if device.type == "cpu":
        return [torch.from_numpy(np.ascontiguousarray(array, np.int64)) for array in arrays]
    starts = np.cumsum([0, *(len(array) + len(array) % 2 for array in arrays)]).tolist()
    parts = [slice(at, at + len(array)) for at, array in zip(starts, arrays, strict=False)]
    packed = np.zeros(starts[-1], np.int64)
    for part, array in zip(parts, arrays, strict=True):
        packed[part] = array
    uploaded = upload(packed, device)
    return [uploaded[part] for part in parts]
