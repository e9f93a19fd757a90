"""Which image tiles a step encodes, and which of its rows take their embeddings.

A request keeps its pixels. Any image tile may therefore be evicted from the encoder cache, and is
encoded again if it is needed.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.messages import Image
from engine.step.limits import ImageTileLimits
from engine.step.plan import ImageTilePlan, Indices


@dataclass(slots=True, kw_only=True)
class ImageTileBuilder:
    """An `ImageTilePlan` in the making. The last three lists have an array per image tile."""

    pixels: list[NDArray[np.uint8]] = field(default_factory=list)
    cache_entries: list[int] = field(default_factory=list)
    rows: list[Indices] = field(default_factory=list)
    embeddings: list[Indices] = field(default_factory=list)
    last_visible: list[Indices] = field(default_factory=list)

    def finish(self) -> ImageTilePlan | None:
        if not self.rows:
            return None
        return ImageTilePlan(
            pixels=self.pixels,
            cache_entries=np.array(self.cache_entries, np.int64),
            rows=np.concatenate(self.rows),
            embeddings=np.concatenate(self.embeddings),
            last_visible=np.concatenate(self.last_visible),
        )


class ImageTileCache:
    """The host's account of the encoder cache, whose embeddings are on the device."""

    def __init__(self, limits: ImageTileLimits) -> None:
        self._limits = limits
        # The cache entry of each image tile, by the hash of its pixels. Least recently used first.
        self._entries: OrderedDict[bytes, int] = OrderedDict()

    def fit_chunk(
        self,
        images: tuple[Image, ...],
        start: int,
        end: int,
        first_row: int,
        builder: ImageTileBuilder,
    ) -> int:
        """Add the image tiles of a prefill chunk to the builder. Returns where the chunk must end.

        The chunk covers the positions from `start` to `end`, and begins at the step's `first_row`.
        """
        size, two_way = self._limits.spec.tile_tokens, self._limits.spec.two_way
        for image in images:
            for index, begins in enumerate(image.starts):
                first, ends = max(begins, start), begins + size
                if first >= min(ends, end):
                    continue
                if two_way and ends > end:
                    # Its tokens see each other, so they must share a step, if need be a longer one.
                    if first > start:
                        return first
                    end = ends
                if (entry := self._find_or_encode(image, index, builder)) is None:
                    return first
                positions = np.arange(first, min(ends, end))
                last_visible = np.full_like(positions, ends - 1) if two_way else positions
                builder.rows.append(first_row - start + positions)
                builder.embeddings.append(entry * size - begins + positions)
                builder.last_visible.append(last_visible)
        return end

    def _find_or_encode(self, image: Image, index: int, builder: ImageTileBuilder) -> int | None:
        """The image tile's cache entry, or None if this step has no room to encode it."""
        entries, key, limits = self._entries, image.hashes[index], self._limits
        if key not in entries:
            # While the step uses fewer entries than there are, the evicted one is not among them.
            if len(builder.pixels) == limits.per_step or len(builder.rows) >= limits.cache_size:
                return None
            full = len(entries) == limits.cache_size
            entries[key] = entries.popitem(last=False)[1] if full else len(entries)
            builder.pixels.append(image.tiles[index])
            builder.cache_entries.append(entries[key])
        entries.move_to_end(key)
        return entries[key]
