"""What a mixture of experts needs from a device.

A router sends each row to a few experts. A row with one of its experts is a pair. The pairs of a
step are sorted by expert, so that one grouped product serves all the experts. A tensor with an
entry for each pair is [rows, top_k, width], but its entries are in that sorted order.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from engine.kernels.quantized import Weight


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    num_experts: int
    top_k: int
    # Whether an expert's score is the sigmoid of its logit, and not the softmax of all logits.
    sigmoid: bool = False
    # Whether the scores of the chosen are made to sum to 1. They are then multiplied by `scale`.
    renormalize: bool = True
    scale: float = 1.0
    # The experts may form equal groups, of which a row uses only the best few. A group's score is
    # the sum of its two highest.
    num_groups: int = 1
    top_groups: int = 1


class Routing(NamedTuple):
    # [rows, top_k], by row: the float32 weight of each choice, and its place among the pairs.
    weights: Tensor
    places: Tensor
    # [rows, top_k], by pair: its expert and its row.
    experts: Tensor
    sources: Tensor
    # Where each expert's pairs lie, in the form that the back end's products read.
    extents: Tensor


class Experts(Protocol):
    """A stack of matrices, in the form that the device computes with."""

    def multiply(self, pairs: Tensor, routing: Routing) -> Tensor:
        """Each pair times the matrix of its expert."""


class ExpertKernels(Protocol):
    def pack_experts(self, weight: Weight, bias: Tensor | None, is_gated: bool = False) -> Experts:
        """[experts, outputs, inputs] and [experts, outputs]. Otherwise it is as `pack`."""

    def route(
        self, logits: Tensor, bias: Tensor | None, spec: RouterSpec, scales: Tensor | None = None
    ) -> Routing:
        """An expert's float32 bias counts only in the choice, and its scale only in its weight."""

    def spread_to_experts(self, x: Tensor, routing: Routing) -> Tensor:
        """A copy of its row for each pair."""

    def mix_experts(
        self, pairs: Tensor, routing: Routing, shared: Tensor | None, shared_gate: Tensor | None
    ) -> Tensor:
        """Each row's weighted sum, plus a shared expert's output times the sigmoid of its gate."""
