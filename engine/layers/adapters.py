"""The device's memory for LoRA adapters. Each product that can take one has a share of it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.config import StartupError
from engine.kernels.adapters import RANK_MULTIPLE, AdapterMatrices
from engine.kernels.interface import Kernels, Table
from engine.kv_cache import lazy_zeros
from engine.layers.table_adapters import TableAdapters, TableWeights
from engine.sharding.shard import Shard

# A stack of experts has these two matrices, whatever its checkpoint calls them.
EXPERTS_GATE_UP, EXPERTS_DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
# This stands for the first if the experts have no gates.
EXPERTS_UP = "mlp.experts.up_proj"

# What stands before a module's name within the text model.
MODEL_PREFIX = r"^.*?(?=layers\.\d+\.|per_layer_model_projection)"


class MatrixShape(NamedTuple):
    experts: int
    outputs: int
    inputs: int


class Source(NamedTuple):
    """Which of the checkpoint's matrices a part of a product is, and which piece of that."""

    name: str
    shape: MatrixShape
    # The indices that it has, in its order. Where experts differ, there is a line for each.
    outputs: Tensor
    inputs: Tensor
    # For a product with a matrix for each head. It makes the heads' factors of the whole matrix's,
    # and the indices above, with a line for each head, are then into those.
    by_head: "Callable[[Factors], Factors] | None" = None


class Factors(NamedTuple):
    """An adapter's weights for one whole matrix, with its scale multiplied in."""

    # [experts, rank, inputs] and [experts, outputs, rank]
    a: Tensor
    b: Tensor


class AdapterWeights(NamedTuple):
    # What makes each matrix's factors, so that they can be read one at a time.
    matrices: Mapping[str, Callable[[], Factors]]
    tables: dict[str, TableWeights]


def matrix_name(module: str) -> str:
    """One name for a module, where checkpoints and the releases of transformers have several."""
    name = re.sub(MODEL_PREFIX, "", module.removesuffix(".")).replace("router.layer", "router")
    name = re.sub(r"(?<=\d\.)(?=experts)", "mlp.", name)
    return re.sub(r"block_sparse_moe|mixer(?=\.experts)", "mlp", name)


def rank_limit(name: str, max_rank: int) -> int:
    """PEFT writes the experts' gates and ups as one matrix, of twice the rank."""
    return 2 * max_rank if name.endswith(EXPERTS_GATE_UP) else max_rank


class AdapterStore:
    tables: TableAdapters

    def __init__(
        self, kernels: Kernels, num_slots: int, max_rank: int, targets: Collection[str] = ()
    ) -> None:
        """If there are `targets`, only the matrices that have one in their names get room."""
        self.num_slots, self.max_rank = num_slots, max_rank
        self._kernels, self._targets = kernels, targets
        self.products: list[tuple[AdapterMatrices, Sequence[Source]]] = []
        # Of each whole matrix that an adapter may change, by its `matrix_name`.
        self.shapes: dict[str, MatrixShape] = {}

    def reserve(self, sources: Sequence[Source]) -> AdapterMatrices | None:
        """Room in every slot for one product, which has these parts."""
        if not any(self._is_target(source.name) for source in sources):
            return None
        first, device = sources[0], self._kernels.device
        rank = _padded(rank_limit(first.name, self.max_rank))
        widths = [source.outputs.shape[-1] for source in sources]
        count = len(first.outputs) if first.by_head else first.shape.experts
        stack, dtype = (self.num_slots, count), self._kernels.adapter_dtype
        matrices = AdapterMatrices(
            a=lazy_zeros((*stack, len(sources), rank, first.inputs.shape[-1]), dtype, device),
            b=lazy_zeros((*stack, rank, sum(widths)), dtype, device),
            ranks=torch.zeros(self.num_slots, len(sources), dtype=torch.int32, device=device),
            bounds=torch.from_numpy(np.cumsum([0, *widths], dtype=np.int32)).to(device),
            widest_part=max(widths),
            by_head=bool(first.by_head),
        )
        self.products.append((matrices, sources))
        self.shapes |= {one.name: one.shape for one in sources if self._is_target(one.name)}
        return matrices

    def add_tables(
        self, bases: dict[str, Table | None], shard: Shard, tokens: int, width: int
    ) -> None:
        """The embedding and the head, which need no room until an adapter changes them."""
        self.tables = TableAdapters(self._kernels, self.num_slots, bases, shard, tokens)
        self.shapes |= dict.fromkeys(bases, MatrixShape(1, tokens, width))

    def write(self, slot: int, adapter: AdapterWeights, free_bytes: Callable[[], int]) -> None:
        """No step may be using the slot."""
        self.tables.write(slot, adapter.tables, free_bytes)
        for matrices, sources in self.products:
            ranks, start = [], 0
            for part, source in enumerate(sources):
                end, rank = start + source.outputs.shape[-1], 0
                if source.name in adapter.matrices:
                    a, b = self._own_pieces(adapter.matrices[source.name](), source)
                    rank = a.shape[1]
                    matrices.a[slot, :, part, :rank] = a
                    matrices.b[slot, :, :rank, start:end] = b
                ranks.append(rank)
                start = end
            matrices.ranks[slot] = torch.tensor(ranks, dtype=torch.int32)

    def _is_target(self, name: str) -> bool:
        return not self._targets or any(one in name.split(".") for one in self._targets)

    def _own_pieces(self, factors: Factors, source: Source) -> tuple[Tensor, Tensor]:
        """A and B as the kernels read them, still on the host."""
        pieces, factors = [], source.by_head(factors) if source.by_head else factors
        for whole, indices in ((factors.a, source.inputs), (factors.b.mT, source.outputs)):
            piece = whole.to(self._kernels.adapter_dtype)
            if not piece.sum(dtype=torch.float32).isfinite():
                raise StartupError(f"its weights for {source.name} are not finite in {piece.dtype}")
            piece = piece.take_along_dim(indices.view(-1, 1, indices.shape[-1]), 2)
            padding = _padded(piece.shape[1]) - piece.shape[1]
            pieces.append(torch.nn.functional.pad(piece, (0, 0, 0, padding)))
        return pieces[0], pieces[1]


def _padded(rank: int) -> int:
    return rank + -rank % RANK_MULTIPLE
