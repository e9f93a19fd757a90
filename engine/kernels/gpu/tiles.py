"""How attention cuts prefill chunks into the tiles that its programs take."""

import numpy as np
from numpy.typing import NDArray

_ROWS = 128


def tile_rows(group_size: int) -> int:
    """A row is one query head of one token."""
    return max(1 << (group_size - 1).bit_length(), _ROWS)


def tile_tokens(group_size: int) -> int:
    return tile_rows(group_size) // group_size


def prefill_tiles(first_row: int, lengths: NDArray[np.int64], group_size: int) -> NDArray[np.int64]:
    """Each tile's first row and length. A chunk's last tiles read the most, so they go first."""
    tokens = tile_tokens(group_size)
    counts = -(-lengths // tokens)
    chunk = np.repeat(np.arange(len(lengths)), counts)
    ends = (first_row + lengths.cumsum())[chunk]
    index_in_chunk = np.arange(len(chunk)) - (counts.cumsum() - counts)[chunk]
    firsts = ends - lengths[chunk] + index_in_chunk * tokens
    return np.stack([firsts, np.minimum(ends - firsts, tokens)], axis=1)[::-1].copy()
