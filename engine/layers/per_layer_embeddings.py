"""Gemma 4's second embedding, which gives each layer a short input of its own for each token."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from engine.layers.context import ForwardContext, Scope
from engine.layers.decoder import RMSNorm
from engine.layers.linear import Linear
from engine.layers.shape import ModelShape
from engine.layers.vocabulary import Embedding


class PerLayerEmbeddings:
    """Makes the inputs of all the layers, from each row's token and its usual embedding."""

    def __init__(self, model: Scope, config: Any) -> None:
        self._kernels, self._width = model.kernels, config.hidden_size_per_layer_input
        outputs, hidden = config.num_hidden_layers * self._width, config.hidden_size
        self._table = Embedding(model / "embed_tokens_per_layer", config.vocab_size, outputs)
        self._projection = Linear.read(model / "per_layer_model_projection", outputs, hidden)
        self._norm = (model / "per_layer_projection_norm").read_floats("weight", self._width)
        # The model divides by the root of this size ahead of the norm, which comes to the same.
        self._eps = config.rms_norm_eps * hidden
        self._padding = config.pad_token_id or 0

    def __call__(self, embeddings: Tensor, context: ForwardContext) -> ForwardContext:
        assert context.token_ids is not None
        copy = self._kernels.add_rms_norm(embeddings, None, None, 0)
        inputs = self._projection(copy, context)
        self._kernels.change_rows(inputs, partial(self._add_tokens, context.token_ids))
        return replace(context, per_layer_inputs=inputs.unflatten(1, (-1, self._width)))

    def _add_tokens(self, token_ids: Tensor, projected: Tensor) -> None:
        """A pass that the CPU replays has more tokens than a step has rows."""
        tokens, parts = token_ids[: len(projected)], projected.view(-1, self._width)
        rows = self._table.look_up(tokens.where(tokens >= 0, self._padding), ())
        normed = functional.rms_norm(parts.float(), (self._width,), self._norm, self._eps)
        parts.copy_(normed.add_(rows.view_as(parts), alpha=self._width**0.5).mul_(0.5**0.5))


class PerLayerGate:
    """Turns one layer's input into an update of the residual. Each rank has all of it."""

    def __init__(
        self, layer: Scope, index: int, shape: ModelShape, width: int, norm: RMSNorm
    ) -> None:
        self._kernels, self._activation = layer.kernels, shape.activation
        self._index, self._norm = index, norm
        self._gate = Linear.read(layer / "per_layer_input_gate", width, shape.hidden_size)
        self._output = Linear.read(layer / "per_layer_projection", shape.hidden_size, width)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.per_layer_inputs is not None
        ups = context.per_layer_inputs[:, self._index]
        gated = self._kernels.gated_activation(self._gate(x, context), self._activation, ups)
        return self._norm(self._output(gated, context))
