"""The two kinds of `DraftHead`. Each is a decoder layer, and they differ in what they feed it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from engine.layers.context import ForwardContext
from engine.layers.decoder import Decoder, DecoderLayer, RMSNorm
from engine.layers.linear import Linear
from engine.layers.vocabulary import Embedding


class _Caching(Protocol):
    def store(self, x: Tensor, context: ForwardContext) -> object: ...


class _LayerInputs(NamedTuple):
    residual: Tensor
    for_attention: Tensor


@dataclass(frozen=True, kw_only=True)
class _OneLayer:
    embedding: Embedding
    embedding_norm: RMSNorm
    features_norm: RMSNorm
    layer: DecoderLayer
    final_norm: RMSNorm
    tokens: Tensor | None = None

    def store(self, token_ids: Tensor, features: Tensor, context: ForwardContext) -> None:
        _, x = self._inputs(token_ids, features)
        cast(_Caching, self.layer.attention).store(x, context)

    def make_room(self, rows: int) -> None:
        """Most features need none."""

    def no_features(self, rows: int) -> Tensor:
        tokens = torch.zeros(rows, dtype=torch.int64, device=self.layer.kernels.device)
        return self.embedding.table.rows(tokens).zero_()

    def _run(
        self, token_ids: Tensor, features: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """The layer's output, before and after the final norm."""
        (residual, x), layer = self._inputs(token_ids, features), self.layer
        assert layer.mlp is not None
        assert layer.mlp_norm is not None
        layer.ranks.all_reduce(update := layer.attention(x, context))
        layer.ranks.all_reduce(update := layer.mlp(layer.mlp_norm(residual, update), context))
        return residual, self.final_norm(residual, update)

    def _side_by_side(self, token_ids: Tensor, normed_features: Tensor) -> Tensor:
        embeddings = self.embedding_norm(self.embedding.look_up(token_ids, ()))
        return torch.cat([embeddings, normed_features], dim=1)

    def _inputs(self, token_ids: Tensor, features: Tensor) -> _LayerInputs:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MtpHead(_OneLayer):
    """Multi-token prediction. Its features are final hidden states, for the model's own head."""

    shares_rope: ClassVar[bool] = True
    model: Decoder
    projection: Linear

    def features(self, hidden: Tensor) -> Tensor:
        return hidden

    def forward(self, token_ids: Tensor, features: Tensor, context: ForwardContext) -> Tensor:
        return self._run(token_ids, features, context)[1]

    def logits(self, features: Tensor) -> Tensor:
        return self.model.logits(features)

    def _inputs(self, token_ids: Tensor, features: Tensor) -> _LayerInputs:
        residual = self.projection(self._side_by_side(token_ids, self.features_norm(features)))
        return _LayerInputs(residual, self.layer.attention_norm(residual))


@dataclass(frozen=True, kw_only=True)
class Eagle3Head(_OneLayer):
    """Its features are made of the inputs of some of the model's layers."""

    shares_rope: ClassVar[bool] = False
    # [rows, layers, width]: those inputs, from the model's last forward pass.
    tapped: Tensor
    projection: Linear
    lm_head: Linear
    norm_before_residual: bool

    def make_room(self, rows: int) -> None:
        self.tapped.resize_(rows, *self.tapped.shape[1:])

    def features(self, hidden: Tensor) -> Tensor:
        return self.projection(self.tapped[: len(hidden)].flatten(1))

    def forward(self, token_ids: Tensor, features: Tensor, context: ForwardContext) -> Tensor:
        return self._run(token_ids, features, context)[0]

    def logits(self, features: Tensor) -> Tensor:
        return self.lm_head(self.final_norm(features))

    def _inputs(self, token_ids: Tensor, features: Tensor) -> _LayerInputs:
        normed = self.features_norm(features)
        residual = normed.to(features.dtype) if self.norm_before_residual else features
        return _LayerInputs(residual, self._side_by_side(token_ids, normed))


@dataclass(frozen=True, kw_only=True)
class _TappedNorm(RMSNorm):
    """It also keeps the sum that it normalises."""

    keep: Callable[[Tensor], None]

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        normed = super().__call__(residual, update)
        self.kernels.change_rows(self.kernels.add_rms_norm(residual, None, None, 0.0), self.keep)
        return normed


def _keep(tapped: Tensor, places: slice, rows: Tensor) -> None:
    tapped[: len(rows), places] = rows[:, None]


def tap_layers(model: Decoder, indices: list[int]) -> Tensor:
    """Where each pass now leaves the inputs of these layers, which ascend and may repeat.

    The final norm counts as the layer after the last.
    """
    tokens = torch.zeros(len(indices), dtype=torch.int64, device=model.final_norm.kernels.device)
    tapped = model.embedding.table.rows(tokens)[None].clone()
    for index in set(indices):
        places = [place for place, one in enumerate(indices) if one == index]
        keep = partial(_keep, tapped, slice(places[0], places[-1] + 1))
        if index == len(model.layers):
            model.final_norm = _TappedNorm(**vars(model.final_norm), keep=keep)
        else:
            norm = _TappedNorm(**vars(model.layers[index].attention_norm), keep=keep)
            model.layers[index] = replace(model.layers[index], attention_norm=norm)
    return tapped
