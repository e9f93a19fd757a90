"""The two matrices that have a row for each token. A rank holds the rows of `Shard.tokens`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kernels.quantized import Part, Weight, take_outputs
from engine.layers.context import Scope
from engine.layers.table_adapters import TableChange


class LMHead:
    def __init__(self, module: Scope, tokens: int, width: int) -> None:
        weight = _read_own_rows(module, tokens, width)
        # None if it is quantized, as its rows cannot be looked up then.
        self.table = module.kernels.pack_table(weight) if isinstance(weight, Tensor) else None
        self.matrix = self.table or module.kernels.pack(weight, None)

    def __call__(self, x: Tensor) -> Tensor:
        return self.matrix.multiply(x)


class Embedding:
    """Called like a `LMHead`, it is the head of a model that ties the two."""

    def __init__(self, module: Scope, tokens: int, width: int) -> None:
        self._ranks, self._own = module.ranks, module.ranks.shard.tokens(tokens)
        weight = _read_own_rows(module, tokens, width)
        floats = weight if isinstance(weight, Tensor) else weight.dequantized()
        self.matrix = self.table = module.kernels.pack_table(floats)

    def __call__(self, x: Tensor) -> Tensor:
        return self.table.multiply(x)

    def look_up(self, token_ids: Tensor, changes: Sequence[tuple[TableChange, Tensor]]) -> Tensor:
        if self._ranks.shard.size == 1:
            return self._own_rows(token_ids, changes)
        places = token_ids - self._own.start
        nearest = places.clamp(0, len(self._own) - 1)
        rows = self._own_rows(nearest, changes).masked_fill_((places != nearest)[:, None], 0)
        self._ranks.all_reduce(rows)
        return rows

    def _own_rows(self, places: Tensor, changes: Sequence[tuple[TableChange, Tensor]]) -> Tensor:
        embeddings = self.table.rows(places)
        for change, rows in changes:
            change.change_embeddings(embeddings, rows, places)
        return embeddings


def _read_own_rows(module: Scope, tokens: int, width: int) -> Weight:
    """The last token's row fills in for those past the end."""
    own = module.ranks.shard.tokens(tokens)
    real = range(min(own.start, tokens - 1), min(own.stop, tokens))
    weight = module.as_stored.read_matrix((tokens, width), Part(real, range(width)))
    if len(real) == len(own):
        return weight
    return take_outputs(weight, torch.arange(len(own)).clamp(max=len(real) - 1))
