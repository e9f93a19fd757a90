"""The states of linear attention, on the device. A state has one size at any length of text.

Which state belongs to which sequence is for the host to know, in `scheduling/kv/states.py`.
"""

import math
from dataclasses import dataclass, replace

import torch

from engine.kv_cache import lazy_zeros
from engine.sharding.shard import Shard


@dataclass(frozen=True, kw_only=True)
class StateSpec:
    num_layers: int
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    # How many tokens the convolution sees.
    taps: int

    def part(self, shard: Shard) -> "StateSpec":
        keys, values = shard.heads(self.num_key_heads), shard.heads(self.num_value_heads)
        return replace(self, num_key_heads=len(keys), num_value_heads=len(values))

    @property
    def channels(self) -> int:
        """Of queries, keys and values together."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def ring_shape(self) -> tuple[int, ...]:
        """The convolution's last inputs. That of position p is at p % taps."""
        return self.taps, self.channels

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """A matrix for each head. An extra row holds the last position that it took in."""
        return self.num_value_heads, self.key_dim + 1, self.value_dim

    @property
    def state_bytes(self) -> int:
        elements = math.prod(self.ring_shape) + math.prod(self.matrix_shape)
        return self.num_layers * elements * torch.float32.itemsize


class StateCache:
    def __init__(self, spec: StateSpec, num_states: int, device: torch.device) -> None:
        self.rings, self.matrices = (
            lazy_zeros((spec.num_layers, num_states, *shape), torch.float32, device)
            for shape in (spec.ring_shape, spec.matrix_shape)
        )
