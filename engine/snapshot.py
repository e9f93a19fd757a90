"""What other threads may know of an engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

# Where a prefix's KV comes from. "engine" is another engine, and "prefill" one that computes it.
Tier = Literal["device", "host", "store", "engine", "prefill"]


class PrefixLoad(NamedTuple):
    tier: Tier
    tokens: int
    seconds: float


class EngineCapacity(NamedTuple):
    """The most that one request may ask of an engine, as its memory allows."""

    max_model_len: int
    max_beams: int
    kv_blocks: int


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSummary:
    """What an engine turned out to be, once it has started. It is for the operator."""

    device: str
    dtype: str
    # Of the matrices, on one rank.
    weight_bytes: int
    max_model_len: int
    kv_tokens: int = 0
    full_length_requests: int = 0
    host_tier_bytes: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    """The seconds that a sequence spent in each stage of its life."""

    queue: float
    prefill: float
    decode: float


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSnapshot:
    """The engine at one moment. It never changes, so any thread can read it without a lock."""

    num_running: int
    num_waiting: int
    max_sequences: int
    capacity: EngineCapacity
    kv_blocks_used: int
    # How many engines the running and waiting work would fill: by slots, beams or KV blocks,
    # whichever is most.
    demand: float
    # Totals since the engine started.
    counters: Mapping[str, int]
    # Of the sequences that have ended since the snapshot before this one.
    timings: tuple[Timing, ...]

    @property
    def kv_blocks(self) -> int:
        return self.capacity.kv_blocks

    def stats(self) -> dict[str, int]:
        return {
            **self.counters,
            "running": self.num_running,
            "waiting": self.num_waiting,
            "kv_blocks": self.kv_blocks,
            "kv_blocks_used": self.kv_blocks_used,
        }
