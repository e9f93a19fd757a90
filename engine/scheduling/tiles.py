"""Which image tiles a step encodes, and which of its rows take their embeddings.

A request keeps its pixels, so any tile may be evicted, and is encoded again if it is needed.
"""

from collections import OrderedDict

import numpy as np

from engine.messages import Image, VisionSpec
from engine.scheduling.plan import TilePlan


class TileCache:
    def __init__(self, spec: VisionSpec, capacity: int, tiles_per_step: int) -> None:
        self._spec = spec
        self._capacity = capacity
        self._tiles_per_step = tiles_per_step
        # Each tile's place in the tower's cache, least recently used first.
        self._places: OrderedDict[bytes, int] = OrderedDict()

    def fit_chunk(
        self, images: tuple[Image, ...], start: int, end: int, first_row: int, plan: TilePlan
    ) -> int:
        """Add a prefill chunk's tiles to the plan. Returns where the chunk must end for them."""
        size = self._spec.tile_tokens
        for image in images:
            for index, begins in enumerate(image.starts):
                first, ends = max(begins, start), begins + size
                if first >= min(ends, end):
                    continue
                if self._spec.two_way and ends > end:
                    # Its tokens see each other, so it takes one step, if need be a longer one.
                    if first > start:
                        return first
                    end = ends
                if (place := self._place(image, index, plan)) is None:
                    return first
                positions = np.arange(first, min(ends, end))
                plan.rows.append(first_row - start + positions)
                plan.cells.append(place * size - begins + positions)
                two_way = self._spec.two_way
                plan.horizons.append(np.full_like(positions, ends - 1) if two_way else positions)
        return end

    def _place(self, image: Image, index: int, plan: TilePlan) -> int | None:
        places, key = self._places, image.hashes[index]
        if key not in places:
            # With fewer tiles in the step than places, the one evicted is not among them.
            if len(plan.pixels) == self._tiles_per_step or len(plan.rows) >= self._capacity:
                return None
            full = len(places) == self._capacity
            places[key] = places.popitem(last=False)[1] if full else len(places)
            plan.pixels.append(image.tiles[index])
            plan.places.append(places[key])
        places.move_to_end(key)
        return places[key]
