"""A whole native model: an embedding, a stack of layers, and a head."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from engine.layers.context import ForwardContext
from engine.layers.linear import Embedding, Linear
from engine.layers.norm import RMSNorm
from engine.layers.shape import ModelShape


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    attention_norm: RMSNorm
    attention: Callable[[Tensor, ForwardContext], Tensor]
    mlp_norm: RMSNorm
    mlp: Callable[[Tensor], Tensor]

    def __call__(self, residual: Tensor, update: Tensor | None, context: ForwardContext) -> Tensor:
        """Returns its own update, which the next norm adds to the residual."""
        update = self.attention(self.attention_norm(residual, update), context)
        return self.mlp(self.mlp_norm(residual, update))


@dataclass(kw_only=True)
class Decoder:
    shape: ModelShape
    embedding: Embedding
    layers: list[DecoderLayer]
    final_norm: RMSNorm
    head: Linear

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding.look_up(token_ids)

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        residual, update = embeddings, None
        for layer in self.layers:
            update = layer(residual, update, context)
        return self.final_norm(residual, update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)
