"""One sequence's place in each kind of constraint."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Sequence
from copy import copy
from functools import cached_property, lru_cache
from typing import Protocol, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from engine.masks import Masks, count_mask_words, mask_of
from engine.messages import AllowedItems, SamplingParams, ThinkingBudget, TokenIds


class Matcher(Protocol):
    def fork(self) -> Self: ...

    def consume(self, token: int) -> None: ...

    def mask(self) -> Masks:
        """The tokens that may come next. It holds until the next `consume`."""


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, ending: int, vocabulary: int) -> None:
        self._matcher = matcher
        self._ending = ending
        self._vocabulary = vocabulary
        # llguidance fills this in place, several times as fast as it makes a mask of its own.
        self._mask = np.empty(count_mask_words(vocabulary), np.int32)
        self._address, self._bytes = self._mask.ctypes.data, self._mask.data.cast("B")

    def fork(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._ending, self._vocabulary)

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)

    def mask(self) -> Masks:
        """The request's own ending takes the place of llguidance's, which is past the real ids."""
        bits, ending, own_end = self._bytes, self._ending, self._vocabulary
        self._matcher.unsafe_compute_mask_ptr(self._address, len(bits))
        bits[ending >> 3] &= ~(1 << (ending & 7))
        if bits[own_end >> 3] >> (own_end & 7) & 1:
            bits[own_end >> 3] &= ~(1 << (own_end & 7))
            # It offers its end after an error too.
            if self._matcher.is_accepting() and not self._matcher.is_error():
                bits[ending >> 3] |= 1 << (ending & 7)
        return self._mask


class TrieMatcher:
    def __init__(self, items: AllowedItems, vocabulary: int) -> None:
        self._items, self._trie, self._vocabulary = items, items.trie, vocabulary
        self._node = 0

    def fork(self) -> Self:
        return copy(self)

    def consume(self, token: int) -> None:
        children, tokens = self._children()
        self._node = children.start + int((tokens == token).argmax())

    def mask(self) -> Masks:
        children, tokens = self._children()
        return mask_of(tokens[self._items.count(self._trie.spans[children]) > 0], self._vocabulary)

    def ends_with(self, tokens: Sequence[int]) -> bool:
        """Whether these allowed tokens are the rest of an item."""
        last = self.fork()
        for token in tokens:
            last.consume(token)
        return not len(last._children()[1])

    def _children(self) -> tuple[slice, TokenIds]:
        children = slice(*self._trie.first_child[self._node : self._node + 2].tolist())
        return children, self._items.with_ending(self._trie.tokens[children])


class BudgetMatcher:
    """Follows the output's bytes, since a tag has many spellings in tokens."""

    def __init__(
        self, budget: ThinkingBudget, token_bytes: Sequence[bytes], all_tokens: Masks
    ) -> None:
        self._budget = budget
        self._token_bytes = token_bytes
        self._all_tokens = all_tokens
        self._stage = "thinking" if not budget.opener else "opening"
        self._recent = b""
        self._spent = self._forced = 0

    def fork(self) -> Self:
        return copy(self)

    def consume(self, token: int) -> None:
        budget, was_forced = self._budget, self._must_close()
        text = self._recent + self._token_bytes[token].removeprefix(b"\xff")
        if self._stage == "opening":
            self._recent = text = text.lstrip()
            if text.startswith(budget.opener):
                self._stage, self._recent = "thinking", b""
            elif not budget.opener.startswith(text):
                self._stage = "over"
        elif self._stage == "thinking":
            self._spent, self._forced = self._spent + 1, self._forced + was_forced
            self._recent = text[-max(len(budget.closer), 4) :]
            if budget.closer in text or self._forced == len(budget.closing_tokens):
                self._stage = "over"

    def mask(self) -> Masks:
        if not self._must_close():
            return self._all_tokens
        return mask_of([self._budget.closing_tokens[self._forced]], len(self._token_bytes))

    def _must_close(self) -> bool:
        if self._stage != "thinking" or (overdue := self._spent - self._budget.tokens) < 0:
            return False
        # A begun character gets the three tokens that it may need, as grammars insist.
        is_whole = codecs.utf_8_decode(self._recent, "replace", False)[1] == len(self._recent)
        return is_whole or overdue >= 3 or self._forced > 0


class FixedMatcher:
    """Allows the same tokens at every position."""

    def __init__(self, mask: Masks) -> None:
        self._mask = mask

    def fork(self) -> Self:
        return self

    def consume(self, token: int) -> None:
        pass

    def mask(self) -> Masks:
        return self._mask


class Compiler:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        """A token that is not text starts with the byte 0xFF, and no grammar yields it."""
        self._vocabulary = vocabulary = len(token_bytes)
        self._token_bytes = token_bytes
        self._all_tokens = mask_of(np.arange(vocabulary), vocabulary)
        # llguidance gets an EOS of its own, past the real ids, as each request names its own.
        self.tokens = [*token_bytes, b"\xff<end>"]
        self.eos_token_id, self.bos_token_id = vocabulary, None
        self._tokenizer = LLTokenizer(TokenizerWrapper(self))
        del self.tokens
        self._compiled = lru_cache(64)(self._compile)
        spellings = Spellings(token_bytes)
        self._barring = lru_cache(64)(
            lambda words: BadWordsMatcher(words, spellings, self._all_tokens)
        )

    def __call__(self, text: str) -> list[int]:
        """llguidance wants a way to tokenize, although our grammars force no tokens."""
        return self._tokenizer.greedy_tokenize(text)

    def matchers(self, sampling: SamplingParams) -> list[Matcher]:
        constraint, vocabulary = sampling.constraint, self._vocabulary
        assert constraint is not None
        found: list[Matcher] = []
        if constraint.grammar is not None:
            matcher = self._compiled(constraint.grammar).deep_copy()
            found.append(GrammarMatcher(matcher, constraint.ending, vocabulary))
        if constraint.items is not None:
            found.append(TrieMatcher(constraint.items, vocabulary))
        if constraint.bad_words:
            found.append(self._barring(constraint.bad_words).fork())
        if budget := constraint.thinking_budget:
            found.append(BudgetMatcher(budget, self._token_bytes, self._all_tokens))
        # The sampler's bias bars the others too, but only a mask shows that no token is left.
        if sampling.allowed_token_ids is not None:
            found.append(FixedMatcher(mask_of(sampling.allowed_token_ids, vocabulary)))
        return found or [FixedMatcher(self._all_tokens)]

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)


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
    """Bars the tokens that would complete a word, whichever tokens have spelt the rest of it.

    A word that starts with a letter or a digit starts at the start of a token, or after a space or
    a sign in one. A word that ends with one ends at the end of a token. So the tokens `concat` and
    `category` do not have the word `cat`.
    """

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
