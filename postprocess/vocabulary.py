"""What each token id stands for, worked out from the tokenizer the first time it is seen."""

import json
import re
from collections.abc import Collection
from itertools import chain
from typing import NamedTuple

from tokenizers import Tokenizer

_REPLACEMENT = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + rank): byte for rank, byte in enumerate(others)
    }


_ALPHABET = _byte_level_alphabet()


class Token(NamedTuple):
    # Its bytes in the middle of a text. Empty for an id that the tokenizer lacks.
    bytes: bytes
    # Whether the tokenizer's decoder gets it right whatever its neighbours are.
    whole: bool
    special: bool


class Vocabulary(dict[int, Token]):
    def __init__(self, serialized_tokenizer: str) -> None:
        self.tokenizer = Tokenizer.from_str(serialized_tokenizer)
        self._added = self.tokenizer.get_added_tokens_decoder()
        decoder = self.tokenizer.decoder
        steps = json.loads(decoder.__getstate__()) if decoder else {}
        kinds = {step.get("type") for step in steps.get("decoders", [steps])}
        self._byte_level = "ByteLevel" in kinds
        # Whether a token's text depends on which token is before it, not just on there being one.
        self.looks_back = bool(kinds & {"BPEDecoder", "CTC"})
        # Decoders treat the start of a text specially. This token stands in for earlier text.
        self.anchor = self._find_anchor()

    def __missing__(self, token_id: int) -> Token:
        self[token_id] = token = self._describe(token_id)
        return token

    def for_grammars(self, size: int, eos_token_ids: Collection[int]) -> list[bytes]:
        """Each token's bytes, behind the byte 0xFF if it is not text."""
        tokens = map(self._describe, range(size))
        return [
            b"\xff" * (token.special or token_id in eos_token_ids) + token.bytes
            for token_id, token in enumerate(tokens)
        ]

    def _find_anchor(self) -> int:
        """A word is best, since a decoder may join other tokens to their neighbours."""
        token_ids = range(self.tokenizer.get_vocab_size())
        words = (one for one in token_ids if self._decode(one).isalnum())
        # The vocabulary of a recommender may have nothing but tokens such as <a_0>.
        whole = (
            one
            for one in token_ids
            if (text := self._decode(one)).strip() and _REPLACEMENT not in text
        )
        return next(chain(words, whole), 0)

    def _describe(self, token_id: int) -> Token:
        if (spelling := self.tokenizer.id_to_token(token_id)) is None:
            return Token(b"", whole=False, special=False)
        added = self._added.get(token_id)
        special = added is not None and added.special
        text = self._decode(self.anchor, token_id).removeprefix(self._decode(self.anchor))
        if _REPLACEMENT not in text:
            return Token(text.encode(), whole=True, special=special)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            raw = bytes.fromhex(byte[1])
        elif added is not None:
            raw = added.content.encode()
        elif self._byte_level and _ALPHABET.keys() >= set(spelling):
            raw = bytes(_ALPHABET[letter] for letter in spelling)
        else:
            raw = text.encode()
        return Token(raw, whole=False, special=special)

    def _decode(self, *token_ids: int) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=False)
