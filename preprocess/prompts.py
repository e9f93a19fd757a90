"""Text, token ids and chat messages to the token ids of a prompt."""

import inspect
from array import array
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import groupby, islice
from typing import Any

import numpy as np
from transformers import TokenizersBackend

from engine.messages import TokenIds
from preprocess.catalogues.rows import Speller
from preprocess.special_text import ANCHOR, SpecialText, is_escaped, unescaped
from preprocess.updates import (
    TargetMissing,
    Update,
    Updated,
    apply_updates,
    apply_updates_to_text,
    find_all,
)

_TAIL_TOKENS = 2
# Cutting a text can change the tokens next to the cut, so this many more are taken.
_SPARE_TOKENS = 64
# A template variable with one of these names would set an option of the call that renders it.
RESERVED_TEMPLATE_VARIABLES = frozenset(
    inspect.signature(TokenizersBackend.apply_chat_template).parameters
)


class PromptError(ValueError):
    """The client's mistake, in words meant for the client."""


class ForeignIds(PromptError):
    """Token ids that seem to come from another model's tokenizer."""


class PromptTooLong(Exception):
    """Known from the text's length alone, before any time is spent on tokenizing it."""

    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


class PromptEncoder:
    """Safe to call from several threads. Tokenizing releases the GIL."""

    def __init__(self, tokenizer: TokenizersBackend, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._longest_token = max(map(len, self._backend.get_vocab()))
        added = self._backend.get_added_tokens_decoder()
        self._specials = {token.content: key for key, token in added.items() if token.special}
        self._special_ids = frozenset(self._specials.values())
        # Some tokenizers have thousands, and every chat asks about the same few texts.
        self._special_tokens_in = lru_cache(16)(self._find_special_tokens)
        self.guard_turn_markers(())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tokenizer, self._vocab_size, self._max_model_len)

    def added_tokens_in(self, text: str) -> set[str]:
        added = self._backend.get_added_tokens_decoder().values()
        return {token.content for token in added if token.content.strip() and token.content in text}

    def guard_turn_markers(self, markers: Container[str]) -> None:
        """Treat these added tokens as special. DeepSeek's files do not call them so."""
        guarded = {
            token_id: token
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if token.special or token.content in markers
        }
        self.special_text = SpecialText(self._backend, guarded)

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        if (at_least := len(unescaped(text)) // self._longest_token) > self._max_model_len:
            raise PromptTooLong(at_least)
        if is_escaped(text):
            return self.special_text.encode(text, add_special_tokens)
        return self._encode([text], add_special_tokens)[0].ids

    def from_text(self, text: str, add_special_tokens: bool) -> TokenIds:
        return self.from_ids(self.tokenize(text, add_special_tokens))

    def tokenize_each(
        self, texts: list[str], add_special_tokens: bool, keep: int | None, from_start: bool
    ) -> list[list[int]]:
        """Each is cut to `keep` tokens, the special ones included, as transformers truncates.

        Without `keep`, a text that is over the context may be tokenized only in part.
        """
        wanted = keep or self._max_model_len + 1
        room = wanted - self._backend.num_special_tokens_to_add(False) * add_special_tokens
        if room < 1:
            raise PromptError(f"a truncation to {keep} tokens leaves no room for text")

        # A guess at how much holds enough tokens. White space can make any guess too short.
        letters = 8 * (wanted + _SPARE_TOKENS)
        if not from_start:
            # A long run of one character splits into tokens from its start, wherever that is.
            letters = max(letters, 2**16)
        encodings = self._encode([_end_of(text, letters, from_start) for text in texts])
        token_ids = []
        for text, encoding in zip(texts, encodings, strict=True):
            taken = letters
            while taken < len(text) and len(encoding) < wanted + _SPARE_TOKENS:
                [encoding] = self._encode([_end_of(text, taken := 4 * taken, from_start)])
            if keep:
                encoding.truncate(room, direction="right" if from_start else "left")
            token_ids.append(self._backend.post_process(encoding, None, add_special_tokens).ids)
        return token_ids

    @cached_property
    def pair_frame(self) -> list[tuple[int, int]]:
        """A pair's parts and their token types. A part is a special token, or the text ~0 or ~1."""
        [pair] = self._backend.encode_batch([("a", "a")])
        has_types = "token_type_ids" in self._tokenizer.model_input_names
        parts = zip(pair.ids, pair.sequence_ids, pair.type_ids, strict=True)
        # Special tokens that are the same stay apart, as they have their places in the key.
        keys = (
            (token if text is None else ~text, min(kind, has_types), place if text is None else 0)
            for place, (token, text, kind) in enumerate(parts)
        )
        return [key[:2] for key, _ in groupby(keys)]

    def bare(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self._encode(texts)]

    def speller(self, eos: Sequence[int]) -> Speller:
        return Speller(self._backend, self._vocab_size, eos)

    def _encode(self, texts: list[str], add_special_tokens: bool = False) -> list[Any]:
        try:
            return self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        except Exception as error:  # This is all that `tokenizers` raises.
            if "WordLevel" not in str(error):
                raise
            raise PromptError(
                "it has a word that the tokenizer lacks. With skip_tokenizer_init, the only words "
                "are token ids"
            ) from None

    def enough_of(self, text: str, tokens: int | None, from_start: bool) -> str:
        """Enough of a text for its first or last `tokens`, so the rest need not be tokenized."""
        if not tokens:
            return text
        letters = min(tokens + _SPARE_TOKENS, self._max_model_len) * self._longest_token
        return _end_of(text, letters, from_start)

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        return self._backend.decode_batch([token_ids], skip_special_tokens)[0] if token_ids else ""

    def spell(self, token_ids: list[int]) -> list[str]:
        return [self._backend.id_to_token(token_id) or "" for token_id in token_ids]

    def special_tokens_in(self, texts: Iterable[str]) -> dict[str, int]:
        return self._special_tokens_in("\0".join(texts))

    def _find_special_tokens(self, text: str) -> dict[str, int]:
        return {spelling: token for spelling, token in self._specials.items() if spelling in text}

    def preferred_eos(self, candidates: Sequence[int]) -> int:
        return own if (own := self._tokenizer.eos_token_id) in candidates else candidates[0]

    @property
    def response_template(self) -> dict[str, Any] | None:
        """The checkpoint's own description of how to parse its messages."""
        return getattr(self._tokenizer, "response_template", None)

    def with_updates(
        self, text: str, add_special_tokens: bool, updates: Sequence[Update]
    ) -> Updated:
        """The text must have as many of each target as there are updates that replace it."""
        token_ids = self.from_text(text, add_special_tokens)
        # A tokenizer's normaliser can make a marker of text that is none.
        for target, count in Counter(one.target for one in updates if not one.insert).items():
            if len(find_all(token_ids, target)) > count:
                raise PromptError("the text has something that reads as an image marker")

        def encode(anchored: str) -> TokenIds:
            return np.array(self.special_text.encode(anchored, add_special_tokens), np.int32)

        try:
            return apply_updates(token_ids, updates)
        except TargetMissing:
            return apply_updates_to_text(text, updates, encode, ANCHOR)

    def starts_with_bos(self, text: str) -> bool:
        return text.startswith(self._tokenizer.bos_token or ())

    def from_ids(self, token_ids: list[Any]) -> TokenIds:
        if not token_ids:
            raise PromptError("the prompt is empty")
        try:
            ids = np.frombuffer(array("i", token_ids), np.int32)
        except (TypeError, OverflowError):
            raise PromptError("token ids must be integers in the vocabulary") from None
        if len(outside := ids[(ids < 0) | (ids >= self._vocab_size)]):
            raise ForeignIds(
                f"token id {outside[0]} is outside the vocabulary of {self._vocab_size}"
            )
        return ids

    def render_chat(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        """`options` has the template's variables, and arguments of `apply_chat_template`."""
        if self._tokenizer.chat_template is None and not options.get("chat_template"):
            raise PromptError("this model has no chat template; use /v1/completions")
        options = {"add_generation_prompt": True} | options
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template is the model's code, and may raise anything.
            raise PromptError(f"the chat template refused them: {error!s:.300}") from error
        return str(text)

    def tail(self, prompt: TokenIds, skip_special_tokens: bool) -> list[int]:
        """The last tokens that decoding would show, as context for the output's first word."""
        skipped = self._special_ids if skip_special_tokens else ()
        shown = (
            token_id
            for token_id in map(int, prompt[::-1])
            if token_id not in skipped and self._backend.id_to_token(token_id) is not None
        )
        return list(islice(shown, _TAIL_TOKENS))[::-1]


def _end_of(text: str, letters: int, from_start: bool) -> str:
    return text[:letters] if from_start else text[-letters:]
