"""One sequence's place in each kind of constraint."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import Protocol, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from engine.messages import Catalogue, Constraint, TokenIds

Allowed = NDArray[np.bool_]


class Matcher(Protocol):
    def fork(self) -> Self: ...

    def consume(self, token: int) -> None: ...

    def narrow(self, allowed: Allowed) -> None:
        """Clear the tokens that may not come next."""


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, ending: int) -> None:
        self._matcher = matcher
        self._ending = ending

    def fork(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._ending)

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)

    def narrow(self, allowed: Allowed) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        fitting = np.unpackbits(bits, count=len(allowed), bitorder="little").view(bool)
        fitting[self._ending] = self._matcher.is_accepting() and not self._matcher.is_error()
        allowed &= fitting


class TrieMatcher:
    """Sorted items need no nodes: those that start alike are a range, in order of what follows."""

    def __init__(self, catalogue: Catalogue, ending: int) -> None:
        self._tokens = catalogue.tokens
        self._ending = ending
        self._move_to(catalogue.starts)

    def fork(self) -> Self:
        return copy(self)

    def consume(self, token: int) -> None:
        first, end = self._next.searchsorted(np.array([token, token + 1], np.int32))
        self._move_to(self._places[first:end] + 1)

    def narrow(self, allowed: Allowed) -> None:
        fitting = np.zeros_like(allowed)
        fitting[np.where(self._next == Catalogue.END, self._ending, self._next)] = True
        allowed &= fitting

    def _move_to(self, places: TokenIds) -> None:
        self._places, self._next = places, self._tokens[places]


class BadWordsMatcher:
    def __init__(self, words: Sequence[tuple[int, ...]]) -> None:
        self._last_tokens = defaultdict(list)
        for word in words:
            self._last_tokens[word[:-1]].append(word[-1])
        self._lengths = sorted(set(map(len, self._last_tokens)))
        self._recent: tuple[int, ...] = ()

    def fork(self) -> Self:
        return copy(self)

    def consume(self, token: int) -> None:
        self._recent = (*self._recent, token)[-self._lengths[-1] - 1 :]

    def narrow(self, allowed: Allowed) -> None:
        for length in self._lengths:
            start = self._recent[max(len(self._recent) - length, 0) :]
            allowed[self._last_tokens.get(start, [])] = False


class Compiler:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        """A token that is not text starts with the byte 0xFF, and no grammar yields it."""
        # llguidance gets an EOS of its own, past the real ids, as each request names its own.
        self.tokens = [*token_bytes, b"\xff<end>"]
        self.eos_token_id, self.bos_token_id = len(token_bytes), None
        self._tokenizer = LLTokenizer(TokenizerWrapper(self))
        del self.tokens
        self._compiled = lru_cache(64)(self._compile)

    def __call__(self, text: bytes) -> list[int]:
        """llguidance wants a way to tokenize, although our grammars force no tokens."""
        return self._tokenizer.greedy_tokenize(text.decode())

    def matchers(self, constraint: Constraint) -> list[Matcher]:
        found: list[Matcher] = []
        if constraint.grammar is not None:
            matcher = self._compiled(constraint.grammar).deep_copy()
            found.append(GrammarMatcher(matcher, constraint.ending))
        if constraint.catalogue is not None:
            found.append(TrieMatcher(constraint.catalogue, constraint.ending))
        if constraint.bad_words:
            found.append(BadWordsMatcher(constraint.bad_words))
        return found

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
