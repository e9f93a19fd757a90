"""What the runner needs from a decoder."""

from typing import NamedTuple, Protocol

from torch import Tensor

from engine.kernels.interface import Attention


class Shape(NamedTuple):
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int


class Model(Protocol):
    shape: Shape

    def embed(self, token_ids: Tensor) -> Tensor: ...

    def forward(
        self, embeddings: Tensor, positions: Tensor, attention: Attention, kv_cache: Tensor
    ) -> Tensor:
        """The final hidden state of each token. Writes the tokens' KV, and may reuse its input."""

    def logits(self, hidden: Tensor) -> Tensor: ...
