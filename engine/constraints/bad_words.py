"""Bars the tokens that would complete a word, whichever tokens have spelt the rest of it.

A word that starts with a letter or a digit starts at the start of a token, or after a space or a
sign in one. A word that ends with one ends at the end of a token. So the tokens `concat` and
`category` do not have the word `cat`.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from copy import copy
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from engine.masks import Masks, mask_of

# No UTF-8 has these bytes. The first starts a token that is not text, and sorts after any text.
_NOT_TEXT, _TOKEN_END = b"\xff", b"\xfe"
_LETTER = rb"[0-9A-Za-z\x80-\xfd]"
_POSSIBLE_START = re.compile(rb"(?<!%b)|(?!%b)" % (_LETTER, _LETTER))


class Spellings:
    """The vocabulary, for finding tokens by their bytes."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.token_bytes = token_bytes
        self._in_order = sorted(range(len(token_bytes)), key=token_bytes.__getitem__)

    def between(self, first: bytes, end: bytes) -> list[int]:
        start, stop = (
            bisect_left(self._in_order, one, key=self.token_bytes.__getitem__)
            for one in (first, end)
        )
        return self._in_order[start:stop]

    def containing(self, word: bytes) -> list[int]:
        joined, ends = self._joined
        if word not in joined:
            return []
        # The word comes first in the pattern, since only then is the search a quick one.
        pattern = literal = re.escape(word)
        pattern += rb"(?<!%b%b)" % (_LETTER, literal) if re.match(_LETTER, word) else b""
        pattern += _TOKEN_END * _ends_with_letter(word)
        return ends.searchsorted([one.start() for one in re.finditer(pattern, joined)]).tolist()

    @cached_property
    def _joined(self) -> tuple[bytes, np.ndarray]:
        texts = [b"" if one.startswith(_NOT_TEXT) else one for one in self.token_bytes]
        return _TOKEN_END.join([*texts, b""]), np.cumsum([len(one) + 1 for one in texts]) - 1


class BadWordsMatcher:
    def __init__(self, words: Sequence[bytes], spellings: Spellings, all_tokens: Masks) -> None:
        self._words = sorted(words)
        self._spellings = spellings
        # Forks share this, and the mask that holds where no word has begun.
        self._completing = lru_cache(256)(self._find_completing)
        whole = [token for word in words for token in spellings.containing(word)]
        self._allowed = all_tokens & ~self._mask_of([*whole, *self._find_completing(b"")])
        # The ends of the output that are the start of a word.
        self._begun: set[bytes] = set()

    def fork(self) -> Self:
        return copy(self)

    def consume(self, token: int) -> None:
        spelt = self._spellings.token_bytes[token]
        text = spelt.removeprefix(_NOT_TEXT)
        ends = {begun + text for begun in self._begun}
        if text == spelt:
            ends.update(text[start.start() :] for start in _POSSIBLE_START.finditer(text))
        else:
            # The reply may leave this token out, and so join the text around it.
            ends |= {text, *self._begun}
        self._begun = {end for end in ends if end and self._words_starting(end)}

    def mask(self) -> Masks:
        barred = [token for begun in self._begun for token in self._completing(begun)]
        return self._allowed & ~self._mask_of(barred) if barred else self._allowed

    def _words_starting(self, begun: bytes) -> list[bytes]:
        first, end = (bisect_left(self._words, begun + last) for last in (b"\0", _NOT_TEXT))
        return self._words[first:end]

    def _find_completing(self, begun: bytes) -> list[int]:
        tokens = []
        for word in self._words_starting(begun):
            rest, beyond = word[len(begun) :], b"\0" if _ends_with_letter(word) else _NOT_TEXT
            tokens += self._spellings.between(rest, rest + beyond)
            tokens += self._spellings.between(_NOT_TEXT + rest, _NOT_TEXT + rest + b"\0")
        return tokens

    def _mask_of(self, tokens: list[int]) -> Masks:
        return mask_of(tokens, len(self._spellings.token_bytes))


def _ends_with_letter(word: bytes) -> bool:
    return word.decode(errors="replace")[-1].isalnum()
