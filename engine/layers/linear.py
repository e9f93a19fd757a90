"""Layers that are one matrix."""

from collections.abc import Mapping

import torch
from torch import Tensor

from engine.layers.context import Scope


class Linear:
    def __init__(
        self, scope: Scope, inputs: int, outputs: Mapping[str, int], bias: bool = False
    ) -> None:
        """`outputs` names projections of one input, each with its width. They run as one."""

        def read_all(kind: str, *columns: int) -> Tensor:
            parts = [(scope / name).read(kind, width, *columns) for name, width in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        weight = read_all("weight", inputs)
        self._matrix = scope.kernels.pack(weight, read_all("bias") if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix.multiply(x)


class Embedding(Linear):
    """A row for each token. Called as a `Linear`, it is the head of a model that ties the two."""

    def look_up(self, token_ids: Tensor) -> Tensor:
        return self._matrix.rows(token_ids)
