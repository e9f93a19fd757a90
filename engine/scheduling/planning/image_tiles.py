"""Which image tiles a step encodes, which of its rows take their embeddings, and where those lie.

A request keeps its pixels. An image tile may therefore be evicted from the encoder cache, and is
encoded again if it is needed.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.scheduling.sequence import Sequence
from engine.scheduling.slots import SlotTable
from engine.step.limits import ImageTileLimits
from engine.step.plan import ImageTilePlan, Indices, no_indices


@dataclass(slots=True, kw_only=True)
class ImageTileBuilder:
    """An `ImageTilePlan` in the making. Each of its lists has an array per image tile."""

    pixels: list[NDArray[np.uint8]] = field(default_factory=list)
    cache_places: list[Indices] = field(default_factory=list)
    rows: list[Indices] = field(default_factory=list)
    embeddings: list[Indices] = field(default_factory=list)
    last_visible: list[Indices] = field(default_factory=list)
    coordinates: list[Indices] = field(default_factory=list)
    # The hashes of the image tiles that the step reads.
    used: set[bytes] = field(default_factory=set)
    # A slot's RoPE offset is for the tokens after all its images. These rows are not past one.
    rope_corrections: list[tuple[slice, int]] = field(default_factory=list)

    def finish(self) -> ImageTilePlan | None:
        if not self.rows:
            return None
        return ImageTilePlan(
            pixels=self.pixels,
            cache_places=np.concatenate([no_indices(), *self.cache_places]),
            rows=np.concatenate(self.rows),
            embeddings=np.concatenate(self.embeddings),
            last_visible=np.concatenate(self.last_visible),
            coordinates=np.concatenate(self.coordinates) if self.coordinates else None,
        )

    def correct(self, rope_positions: Indices) -> Indices:
        for rows, amount in self.rope_corrections:
            rope_positions[rows] += amount
        return rope_positions


class ImageTileCache:
    """The host's account of the encoder cache, whose embeddings are on the device."""

    def __init__(
        self, limits: ImageTileLimits, running: SlotTable, prefilling: list[Sequence]
    ) -> None:
        self._limits, self._running, self._prefilling = limits, running, prefilling
        # Where each image tile's embeddings are, by its hash. Least recently used first.
        self._places: OrderedDict[bytes, Indices] = OrderedDict()
        self._free = np.arange(limits.cache_tokens)

    def fit_chunk(
        self, sequence: Sequence, start: int, end: int, first_row: int, builder: ImageTileBuilder
    ) -> int:
        """Add the image tiles of a prefill chunk to the builder. Returns where the chunk must end.

        The chunk covers the positions from `start` to `end`, and begins at the step's `first_row`.
        """
        spec, to_row, saved = self._limits.spec, first_row - start, 0
        for image in sequence.request.images:
            for key, pixels, tile in zip(image.hashes, image.tiles, image.positions, strict=True):
                positions = tile.ravel().astype(np.int64)
                first, ends = max(int(positions[0]), start), int(positions[-1]) + 1
                if first < min(ends, end) and spec.two_way and ends > end:
                    # Its tokens see each other, so they must share a step, if need be a longer one.
                    end = first if first > start else ends
                inside = np.arange(*positions.searchsorted([start, end]))
                if not len(inside):
                    continue
                if (places := self._find_or_encode(key, pixels, tile.size, builder)) is None:
                    end = first
                    continue
                builder.rows.append(to_row + positions[inside])
                builder.embeddings.append(places[inside])
                visible = np.full_like(inside, ends - 1) if spec.two_way else positions[inside]
                builder.last_visible.append(visible)
                if spec.rope_axes:
                    within = np.stack([0 * inside, *np.divmod(inside, tile.shape[1])], axis=1)
                    builder.coordinates.append(positions[0] - saved + within)
            saved += image.saved_positions
            if spec.rope_axes and start < (before := min(ends, end)):
                rows = slice(first_row, to_row + before)
                builder.rope_corrections.append((rows, image.saved_positions))
        return end

    def _find_or_encode(
        self, key: bytes, pixels: NDArray[np.uint8], tokens: int, builder: ImageTileBuilder
    ) -> Indices | None:
        """The image tile's places in the cache, or None if this step has no room to encode it."""
        if key not in self._places:
            if len(builder.pixels) == self._limits.per_step or not self._make_room(tokens, builder):
                return None
            self._places[key], self._free = self._free[:tokens].copy(), self._free[tokens:]
            builder.pixels.append(pixels)
            builder.cache_places.append(self._places[key])
        self._places.move_to_end(key)
        builder.used.add(key)
        return self._places[key]

    def _make_room(self, tokens: int, builder: ImageTileBuilder) -> bool:
        if len(self._free) >= tokens:
            return True
        # Two long prefills would otherwise evict each other's image tile in every step.
        needed = builder.used.union(self._half_read())
        if (
            sum(len(self._places.get(key, ())) for key in needed) + tokens
            > self._limits.cache_tokens
        ):
            return False
        while len(self._free) < tokens:
            oldest = next(key for key in self._places if key not in needed)
            self._free = np.append(self._free, self._places.pop(oldest))
        return True

    def _half_read(self) -> Iterator[bytes]:
        """The hashes of the image tiles that a prefill is in the middle of."""
        for sequence in self._prefilling:
            computed = self._running.num_computed[sequence.slot]
            for image in sequence.request.images:
                for key, tile in zip(image.hashes, image.positions, strict=True):
                    if tile.flat[0] < computed <= tile.flat[-1]:
                        yield key
