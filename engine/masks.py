"""A mask has a bit for each token id, which is set if that token may come next.

It stays packed from the grammar to the kernel: int32 words, each with its lowest id in bit 0.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

MASK_WORD_BITS = 32
# [words] for one mask, or [rows, words].
Masks = NDArray[np.int32]


def count_mask_words(vocabulary: int) -> int:
    """With room for one id past the vocabulary, which llguidance has as its own end of text."""
    return vocabulary // MASK_WORD_BITS + 1


def allows(mask: Masks, token: int) -> bool:
    word, bit = divmod(token, MASK_WORD_BITS)
    return bool(mask[word] >> bit & 1)


def mask_of(tokens: ArrayLike, vocabulary: int) -> Masks:
    """The mask that allows just these tokens."""
    words, bits = np.divmod(np.asarray(tokens, np.int32), MASK_WORD_BITS)
    mask = np.zeros(count_mask_words(vocabulary), np.int32)
    np.bitwise_or.at(mask, words, 1 << bits)
    return mask
