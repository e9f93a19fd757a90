"""What LoRA adapters need from a device.

An adapter adds `x @ A.T @ B` to the output of a matrix, where A has only a few rows. Their number
is its rank. The device has room for some adapters, each in an adapter slot.

The rows of a step may all use different adapters. Those that use the same one are gathered into
groups, so that a kernel reads an adapter's weights once for each group.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.experts import Routing

# Fills the table of groups where it has no slot or no row.
NOTHING = -1
# Past an adapter's rank, A and B hold zeros up to a multiple of this, and then anything finite.
RANK_MULTIPLE = 4


class AdapterMatrices(NamedTuple):
    """Every slot's weights for one product. A fused product, such as QKV, has several parts."""

    # [slots, experts, parts, rank, inputs] and [slots, experts, rank, outputs]. A product that is
    # not a stack of experts counts as one.
    a: Tensor
    b: Tensor
    # [slots, parts], int32. It is 0 where an adapter leaves that part alone.
    ranks: Tensor
    # The first output of each part, and then the end of the last, as int32.
    bounds: Tensor
    widest_part: int
    # Whether the stack is one of heads, and not of experts.
    by_head: bool = False


class AdapterKernels(Protocol):
    # The most rows in a group.
    adapter_group_rows: int
    adapter_dtype: torch.dtype

    def add_adapters(
        self,
        output: Tensor,
        x: Tensor,
        matrices: AdapterMatrices,
        groups: Tensor,
        routing: Routing | None = None,
    ) -> None:
        """Add to each row of a product's output what the row's adapter makes of its input.

        `groups` is as from `group_rows`. With a routing, input and output have a row for each pair.
        Without one, they may have heads, each of which has its own place in the stack of experts.
        """


def count_groups(rows: int, group_size: int, num_slots: int) -> int:
    """The most that a step of so many rows can have."""
    return min(rows, rows // group_size + num_slots)


def group_rows(slots: NDArray[np.int64], group_size: int, count: int) -> NDArray[np.int32]:
    """`count` lines, each with a slot and then rows. A row whose slot is negative is in none."""
    rows = np.flatnonzero(slots >= 0)
    rows = rows[np.argsort(slots[rows], kind="stable")]
    in_order = slots[rows]
    places = (np.arange(len(rows)) - in_order.searchsorted(in_order)) % group_size
    lines = (places == 0).cumsum() - 1
    groups = np.full((count, 1 + group_size), NOTHING, np.int32)
    groups[lines, 0], groups[lines, 1 + places] = in_order, rows
    return groups
