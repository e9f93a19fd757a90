"""Where attention finds a run of keys and values: in the cache's pages, or in copies of them."""

import math
from dataclasses import dataclass, replace

import torch

from engine.kernels.cpu.attention.rows import Row
from engine.kernels.cpu.compiler.functions import minimum, transposed, vector, where
from engine.kernels.cpu.compiler.memory import Pointer
from engine.kernels.cpu.compiler.values import Value, Variable, loop, spans, target, when

# A multiple of every block size.
RUN_KEYS = 128
# A beam's own keys lie apart, so they are asked for so many ahead.
_KEYS_AHEAD = 4


@dataclass(frozen=True, kw_only=True)
class KVHead:
    """One KV head's pages. A page is the head's keys, or its values, in one block."""

    keys: Pointer
    values: Pointer
    block_stride: Value
    head_dim: int
    value_dim: int
    block_size: int


class OwnKeys:
    """A run of one beam's own keys and values, gathered from their cells into pages."""

    def __init__(self, cache: KVHead) -> None:
        self._cache, self._page_size = cache, cache.block_size * cache.head_dim
        self._keys = Pointer.on_stack(RUN_KEYS * cache.head_dim, cache.keys.dtype)
        self._values = Pointer.on_stack(RUN_KEYS * cache.head_dim, cache.values.dtype)
        self.blocks = Pointer.on_stack(RUN_KEYS // cache.block_size, torch.int32)
        # The cell that each key has come from. Beams share their ancestors, which are copied once.
        self._cells = Pointer.on_stack(RUN_KEYS, torch.int32)

    def prepare(self, length: Value) -> None:
        for key in loop(0, length):
            self._cells[key] = Variable(-1)
        for page in loop(0, (length + self._cache.block_size - 1) // self._cache.block_size):
            self.blocks[page] = page
            # Keys past the last are multiplied too, and what the stack had may be slow numbers.
            for span in spans(self._page_size):
                (self._keys + page * self._page_size)[span] = vector(0.0)

    def gather(self, cells: Pointer, length: Value) -> None:
        for key in loop(0, length):
            with when(cells[key] != self._cells[key]):
                self._cells[key] = cells[key]
                self._copy(cells[key], key, cells[minimum(key + _KEYS_AHEAD, length - 1)])

    def _copy(self, cell: Value, key: Value, later_cell: Value) -> None:
        cache, size, dims = self._cache, self._cache.block_size, self._cache.head_dim
        page, later_page = (one // size * cache.block_stride for one in (cell, later_cell))
        source, copy = cache.keys + page + cell % size, self._keys + key // size * self._page_size
        later = cache.keys + later_page + later_cell % size
        for dim in loop(0, dims):
            (copy + key % size).raw()[dim * size] = source.raw()[dim * size]
            later.prefetch(dim * size)
        source, copy = cache.values + page + cell % size * dims, self._values + key * dims
        later = cache.values + later_page + later_cell % size * dims
        for span in spans(dims):
            copy.raw()[span] = source.raw()[span]
            later.prefetch(span.start)

    def unless(self, is_shared: Value) -> KVHead:
        """These pages, or the cache's for a run that is shared."""
        cache = self._cache
        return replace(
            cache,
            keys=cache.keys.or_else(is_shared, self._keys),
            values=cache.values.or_else(is_shared, self._values),
            block_stride=where(is_shared, cache.block_stride, self._page_size),
        )


class Latents:
    """A run of latents as pages of keys and of values. The cache has each once, and in a row."""

    def __init__(self, cache: KVHead) -> None:
        self._cache, page_size = cache, cache.block_size * cache.head_dim
        is_kept = cache.keys.dtype == torch.bfloat16 and target().bfloat16_dot
        dtype = torch.bfloat16 if is_kept else torch.float32
        keys, values = (Pointer.on_stack(RUN_KEYS * cache.head_dim, dtype) for _ in range(2))
        self.head = replace(cache, keys=keys, values=values, block_stride=Variable(page_size))
        self.blocks = Pointer.on_stack(RUN_KEYS // cache.block_size, torch.int32)
        for page in loop(0, RUN_KEYS // cache.block_size):
            self.blocks[page] = page

    def gather(self, row: Row, start: Value, length: Value) -> None:
        cache, head, size = self._cache, self.head, self._cache.block_size
        lanes = math.gcd(target().lanes, size, cache.head_dim, cache.value_dim)
        # The last latent fills the rest of its page.
        for key in loop(0, (length + (size - 1)) // size * size, lanes):
            cells = [row.cell(start + minimum(key + at, length - 1)) for at in range(lanes)]
            sources = [
                cache.keys + one // size * cache.block_stride + one % size * cache.head_dim
                for one in cells
            ]
            page = key // size * head.block_stride
            for dim in loop(0, cache.head_dim, lanes):
                square = [source.vector(dim, lanes) for source in sources]
                with when(dim < cache.value_dim):
                    for at, values in enumerate(square):
                        head.values[page + (key % size + at) * cache.value_dim + dim] = values
                for at, keys in enumerate(transposed(square)):
                    head.keys[page + (dim + at) * size + key % size] = keys
