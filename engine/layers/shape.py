"""The sizes of a model that its layers, its KV cache and its sampler depend on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    # Of all the layers together, without the embedding and the head.
    layer_parameters: int
    # The width of the gated MLP. None for a transformers class, which has its own norms and MLPs.
    intermediate_size: int | None = None

    @property
    def group_size(self) -> int:
        """How many query heads share a KV head."""
        return self.num_heads // self.num_kv_heads
