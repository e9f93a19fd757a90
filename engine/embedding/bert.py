"""BERT and RoBERTa, on our own matrix products."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from engine.embedding.packing import PackedInputs
from engine.embedding.recipe import POSITIONS_AFTER_PADDING
from engine.layers.context import Scope
from engine.layers.linear import Linear, Projection

_MODEL_TYPES = "bert", "roberta", "xlm-roberta", "camembert"
# The activations that config.json may name, and torch's name for each one's approximation.
_GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}


def is_plain_bert(source: Any) -> bool:
    return (
        source.model_type in _MODEL_TYPES
        # A class from the model's own repository may mean other things by the same fields.
        and not getattr(source, "auto_map", None)
        and source.hidden_act in _GELUS
        and getattr(source, "position_embedding_type", "absolute") == "absolute"
        and not getattr(source, "is_decoder", False)
    )


def count_parameters(source: Any) -> int:
    """Of its matrices, which are all but a sliver."""
    layer = 4 * source.hidden_size + 2 * source.intermediate_size
    return (source.vocab_size + source.num_hidden_layers * layer) * source.hidden_size


class _LayerNorm:
    def __init__(self, scope: Scope, source: Any, dtype: torch.dtype) -> None:
        # The first checkpoints have TensorFlow's names.
        names = ("gamma", "beta") if scope.shape_of("gamma") else ("weight", "bias")
        self._weight, self._bias = (
            scope.read_floats(name, source.hidden_size).to(dtype) for name in names
        )
        self._eps = source.layer_norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class _Layer:
    def __init__(self, scope: Scope, source: Any, dtype: torch.dtype) -> None:
        size, width = source.hidden_size, source.intermediate_size
        self._head_dim, self._gelu = size // source.num_attention_heads, _GELUS[source.hidden_act]
        projections = (
            Projection.read(scope / "attention.self" / name, size, size, bias=True)
            for name in ("query", "key", "value")
        )
        self._qkv = Linear(scope, *projections)
        self._attention_output = Linear.read(scope / "attention.output.dense", size, size, True)
        self._attention_norm = _LayerNorm(scope / "attention.output.LayerNorm", source, dtype)
        self._up = Linear.read(scope / "intermediate.dense", width, size, bias=True)
        self._down = Linear.read(scope / "output.dense", size, width, bias=True)
        self._mlp_norm = _LayerNorm(scope / "output.LayerNorm", source, dtype)

    def __call__(self, x: Tensor, inputs: PackedInputs, starts_only: bool = False) -> Tensor:
        """With `starts_only`, it gives only the first row of each input."""
        queries, keys, values = self._qkv(x).unflatten(1, (3, -1, self._head_dim)).unbind(1)
        scale = self._head_dim**-0.5
        if starts_only:
            x, attended = x[inputs.starts], inputs.attend_from_starts(queries, keys, values, scale)
        else:
            attended = inputs.attend(queries, keys, values, scale, is_causal=False)
        x = self._attention_norm(self._attention_output(attended.flatten(1)).add_(x))
        activated = torch.ops.aten.gelu_(self._up(x), approximate=self._gelu)
        return self._mlp_norm(self._down(activated).add_(x))


class Bert:
    def __init__(self, root: Scope, source: Any, modes: tuple[str, ...]) -> None:
        self._modes = modes
        # A checkpoint with a head has the encoder one level down.
        model = next((root / name for name in ("bert", "roberta") if (root / name).exists), root)
        # A CPU's products give float32, whatever the dtype of their weights.
        dtype = torch.float32 if root.kernels.device.type == "cpu" else root.kernels.dtype

        def table(name: str, rows: int) -> Tensor:
            module = model / f"embeddings.{name}_embeddings"
            return module.read_floats("weight", rows, source.hidden_size).to(dtype)

        self._words = table("word", source.vocab_size)
        self._positions = table("position", source.max_position_embeddings)
        self._types = table("token_type", source.type_vocab_size)
        self._padding = (
            source.pad_token_id if source.model_type in POSITIONS_AFTER_PADDING else None
        )
        self._norm = _LayerNorm(model / "embeddings.LayerNorm", source, dtype)
        self._layers = [
            _Layer(model / f"encoder.layer.{index}", source, dtype)
            for index in range(source.num_hidden_layers)
        ]

    def __call__(self, inputs: PackedInputs) -> Tensor:
        has_types = inputs.token_types is not None and len(self._types) > 1
        x = self._words[inputs.token_ids].add_(self._types[inputs.token_types if has_types else 0])
        x = self._norm(x.add_(self._positions[self._places(inputs)]))
        *layers, last = self._layers
        for layer in layers:
            x = layer(x, inputs)
        if self._modes == ("cls",):
            return last(x, inputs, starts_only=True).float()
        return inputs.pool(self._modes, last(x, inputs))

    def _places(self, inputs: PackedInputs) -> Tensor:
        if self._padding is None:
            return inputs.positions
        # RoBERTa does not count a padding token, even one that the text itself has.
        counts = (inputs.token_ids != self._padding).long()
        before = counts.cumsum(0) - counts
        first_rows = torch.arange(len(counts), device=counts.device) - inputs.positions
        return self._padding + (before - before[first_rows] + 1) * counts
