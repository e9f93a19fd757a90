"""From the hidden states of each input to its one vector. All of it is in float32."""

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from engine.config import EngineConfig
from engine.embedding.packing import PackedInputs
from engine.embedding.recipe import Dense, Recipe
from engine.models.checkpoints.weights import open_weights


class Pooler:
    def __init__(self, config: EngineConfig, recipe: Recipe, device: torch.device) -> None:
        self._recipe = recipe
        self._dense_layers = [_DenseLayer(config, dense, device) for dense in recipe.dense_layers]

    def __call__(self, hidden: Tensor, inputs: PackedInputs) -> Tensor:
        vectors = torch.cat([_pool(mode, hidden, inputs) for mode in self._recipe.modes], dim=1)
        for layer in self._dense_layers:
            vectors = layer(vectors)
        if self._recipe.normalizes:
            vectors = normalize(vectors, dim=1)
        return vectors[:, : self._recipe.most_dimensions]


class _DenseLayer:
    def __init__(self, config: EngineConfig, dense: Dense, device: torch.device) -> None:
        weights = open_weights(config, device, dense.folder)

        def read(name: str, *shape: int) -> Tensor:
            return weights.read(f"linear.{name}", shape).to(device, torch.float32, copy=True)

        self._weight = read("weight", dense.outputs, dense.inputs)
        self._bias = read("bias", dense.outputs) if dense.bias else None
        self._activation = getattr(torch.nn, dense.activation)()

    def __call__(self, x: Tensor) -> Tensor:
        return self._activation(linear(x, self._weight, self._bias))


def _pool(mode: str, hidden: Tensor, inputs: PackedInputs) -> Tensor:
    def reduced(rows: Tensor, how: str) -> Tensor:
        # `unsafe` skips a check of the lengths, for which the host would wait for a GPU.
        return torch.segment_reduce(rows.float(), how, lengths=inputs.lengths, unsafe=True)

    match mode:
        case "cls":
            return hidden[inputs.starts].float()
        case "lasttoken":
            return hidden[inputs.starts + inputs.lengths - 1].float()
        case "mean_sqrt_len_tokens":
            return reduced(hidden, "sum") / inputs.lengths[:, None].sqrt()
        case "weightedmean":
            weights = inputs.positions[:, None].float() + 1
            return reduced(hidden * weights, "sum") / reduced(weights, "sum")
    return reduced(hidden, mode)
