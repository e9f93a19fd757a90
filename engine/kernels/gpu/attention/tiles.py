"""How much of a task one program of attention holds at once, and so how tasks are to be cut."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.kernels.gpu.attention.tasks import TaskPlanner
from engine.kv_cache import KVCacheSpec

_WIDEST_USUAL_HEAD = 256


class Tile(NamedTuple):
    """How much a program holds at once. A query is one head of one row."""

    queries: int
    keys: int
    warps: int
    # How far ahead keys are fetched. They wait for the block table, so 3 is one round and 5 is two.
    stages: int

    def fitted_to(self, cache: KVCacheSpec) -> "Tile":
        """With the widest heads, a larger one would overflow the registers."""
        if cache.value_dim <= _WIDEST_USUAL_HEAD:
            return self
        return Tile(min(self.queries, 32), min(self.keys, 32), 8, min(self.stages, 3))


class TileChoice(NamedTuple):
    """`tuning.py` finds the fastest for a card and a model."""

    # Few rows want large programs that end soon, and many want small ones that never synchronize.
    few_rows: Tile = Tile(16, 64, 4, 2)
    many_rows: Tile = Tile(16, 32, 1, 2)
    block_tasks: Tile = Tile(64, 64, 4, 2)

    def planner(self, caches: Sequence[KVCacheSpec]) -> TaskPlanner:
        """Its tasks suit the layers of all these caches."""
        sizes = [(self.block_tasks.fitted_to(one).queries, one) for one in caches]
        rows = max(queries // one.heads_at_once(queries) for queries, one in sizes)
        programs = max(one.num_heads // one.heads_at_once(self.few_rows.queries) for one in caches)
        return TaskPlanner(
            num_kv_heads=programs, rows_per_block=min(rows, *(queries for queries, _ in sizes))
        )
