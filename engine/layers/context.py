"""What a layer is given when it is loaded, and what it is given in each step."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

from torch import Tensor

from engine.kernels.interface import Attention, Kernels
from engine.kv_cache import KVCache


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor in the dtype that it is stored in. The caller copies what it keeps."""


@dataclass(frozen=True)
class Scope:
    """A place among a checkpoint's names, as in `scope / "model.layers.0" / "mlp"`."""

    weights: Weights
    kernels: Kernels
    prefix: str = ""

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(self.prefix + name, shape)


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardContext:
    """All that a forward pass knows of its step, beside the embeddings."""

    positions: Tensor
    attention: Attention
    kv_cache: KVCache
