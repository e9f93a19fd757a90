"""What the runner needs from a model, whether it is native or a transformers class."""

from typing import Protocol

from torch import Tensor

from engine.layers.adapters import AdapterStore
from engine.layers.context import ForwardContext
from engine.layers.shape import ModelShape


class Model(Protocol):
    shape: ModelShape
    # None if it takes no adapters.
    adapters: AdapterStore | None

    def embed(self, token_ids: Tensor) -> Tensor: ...

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        """The final hidden state of each token. Writes the tokens' KV, and may reuse its input."""

    def logits(self, hidden: Tensor) -> Tensor:
        """A column for each of `shape.tokens`."""
