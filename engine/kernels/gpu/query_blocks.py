"""How attention cuts prefill chunks into query blocks. One program computes one of those."""

import numpy as np
from numpy.typing import NDArray

_QUERIES = 128


def queries_per_block(group_size: int) -> int:
    """A query is one head of one token."""
    return max(1 << (group_size - 1).bit_length(), _QUERIES)


def tokens_per_block(group_size: int) -> int:
    return queries_per_block(group_size) // group_size


def split_chunks(first_row: int, lengths: NDArray[np.int64], group_size: int) -> NDArray[np.int64]:
    """Each query block's first row and length. A chunk's last ones read most, so they go first."""
    tokens = tokens_per_block(group_size)
    counts = -(-lengths // tokens)
    chunk = np.repeat(np.arange(len(lengths)), counts)
    ends = (first_row + lengths.cumsum())[chunk]
    index_in_chunk = np.arange(len(chunk)) - (counts.cumsum() - counts)[chunk]
    firsts = ends - lengths[chunk] + index_in_chunk * tokens
    return np.stack([firsts, np.minimum(ends - firsts, tokens)], axis=1)[::-1].copy()
