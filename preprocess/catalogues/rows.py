"""A catalogue's items as flat arrays in any order, and how Python's values become those.

A catalogue can have millions of rows, so each check takes a whole batch. Only once one has failed
is its row looked for.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from engine.messages import TokenIds

# Numbers, or else UTF-8 texts that are padded to one width.
Ids = NDArray[Any]
# Each is a text, or a list of token ids and words. Codes of one length may be a matrix.
Items = Sequence[Any] | NDArray[Any]

_MAX_ITEM_TOKENS, _MAX_ID_BYTES = 2**15 - 2, 128
_TEXTS_AT_ONCE = 1024
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class CatalogueError(ValueError):
    """Its message completes a sentence that starts with the catalogue."""


class Batch(NamedTuple):
    """Some rows as they were read."""

    items: Items
    ids: Sequence[Any] | None = None
    # Each is a name, a list of names, or nothing.
    subsets: Sequence[Any] | None = None
    # What to call each row in an error, such as "line" and its number.
    unit: str = "row"
    numbers: Sequence[int] = range(1, 2**62)

    def refuse(self, row: int, problem: str, value: object) -> CatalogueError:
        return CatalogueError(f"has, in {self.unit} {self.numbers[row]}, {problem}: {value!r:.60}")

    def refuse_first(
        self, values: Iterable[Any], is_right: Callable[[Any], object], problem: str
    ) -> CatalogueError:
        row, value = next(one for one in enumerate(values) if not is_right(one[1]))
        return self.refuse(row, problem, value)


class Rows(NamedTuple):
    # The code of each, end to end.
    tokens: TokenIds
    lengths: NDArray[np.int16]
    ids: Ids | None
    # Each pair is a row, and the number of a subset that it is in.
    memberships: NDArray[np.int32]
    subset_names: list[str]
    # Whether any item is a text, and whether each is one whose first space a decoder would drop.
    has_text: bool
    loses_space: bool

    @classmethod
    def join(cls, parts: list["Rows"]) -> "Rows":
        """It empties the list, so that a large catalogue is not held twice for long."""
        if not any(len(part.lengths) for part in parts):
            raise CatalogueError("must have at least one item")
        ids = [part.ids for part in parts if part.ids is not None]
        if 0 < len(ids) < len(parts):
            raise CatalogueError("must have an id for every item, or for none")
        if len({one.dtype.kind for one in ids}) > 1:
            ids = [as_texts(one) for one in ids]
        names = list(dict.fromkeys(chain.from_iterable(part.subset_names for part in parts)))
        number_of, count = {name: number for number, name in enumerate(names)}, 0
        for part in parts:
            numbers = np.array([number_of[name] for name in part.subset_names], np.int32)
            part.memberships[:, 0] += count
            part.memberships[:, 1] = numbers[part.memberships[:, 1]]
            count += len(part.lengths)
        joined = cls(
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate(ids) if ids else None,
            np.concatenate([part.memberships for part in parts]),
            names,
            any(part.has_text for part in parts),
            all(part.loses_space for part in parts),
        )
        parts.clear()
        return joined


class Speller(NamedTuple):
    """Makes a model's token ids of items."""

    tokenizer: Tokenizer
    vocab_size: int
    eos: Sequence[int]

    def rows(self, batch: Batch) -> Rows:
        items = batch.items
        codes: Items
        if isinstance(items, np.ndarray):
            kinds, codes = set[type](), items
            tokens, lengths = items.ravel(), np.full(len(items), items.shape[1])
        else:
            kinds = set(map(type, items))
            are_codes = kinds <= {list} and set(map(type, chain.from_iterable(items))) <= {int}
            if not (are_codes or all(map(_is_item, items))):
                raise batch.refuse_first(
                    items, _is_item, "an item that is neither text nor token ids"
                )
            codes = items if are_codes else self.codes(items)
            tokens = np.array(list(chain.from_iterable(codes)))
            lengths = np.fromiter(map(len, codes), np.int64, len(codes))
        is_usual = (tokens >= 0) & (tokens < self.vocab_size) & ~np.isin(tokens, self.eos)
        if not (is_usual.all() and ((lengths > 0) & (lengths <= _MAX_ITEM_TOKENS)).all()):
            for row, code in enumerate(codes.tolist() if isinstance(codes, np.ndarray) else codes):
                if not self._can_write(code):
                    shown = code if codes is items else items[row]
                    raise batch.refuse(row, "an item that the model cannot write", shown)
        loses_space = kinds == {str} and all(item[0] == " " for item in items)
        return Rows(
            tokens.astype(np.int32),
            lengths.astype(np.int16),
            None if batch.ids is None else _ids_of(batch, batch.ids),
            *_memberships(batch, batch.subsets or ()),
            has_text=str in kinds,
            loses_space=loses_space and not self.tokenizer.decode(codes[0], False).startswith(" "),
        )

    def codes(self, items: Sequence[Any]) -> list[list[int]]:
        """A text that cannot be spelt gets the id -1, as does a word that is not one token."""
        parts = chain.from_iterable((item,) if type(item) is str else item for item in items)
        texts = list({part for part in parts if type(part) is str})
        batches = (texts[at : at + _TEXTS_AT_ONCE] for at in range(0, len(texts), _TEXTS_AT_ONCE))
        spelt = dict(zip(texts, chain.from_iterable(map(self._encode, batches)), strict=True))
        words = {text: _token_of(text, code) for text, code in spelt.items()}
        return [
            spelt[item] if type(item) is str else [words.get(part, part) for part in item]
            for item in items
        ]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        try:
            found = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception:  # This is all that a vocabulary of whole words raises for an unknown one.
            return [self._encode([one])[0] for one in texts] if len(texts) > 1 else [[-1]]
        model = self.tokenizer.model
        unknown = model.token_to_id(model.unk_token) if isinstance(model, WordLevel) else None
        return [[-1] if unknown in (code := one.ids) else code for one in found]

    def _can_write(self, code: list[int]) -> bool:
        """EOS may only end an item."""
        if not (
            0 < len(code) <= _MAX_ITEM_TOKENS and 0 <= min(code) <= max(code) < self.vocab_size
        ):
            return False
        return not any(token in self.eos for token in code[:-1] or code)


def as_numbers(texts: Sequence[Any]) -> Sequence[Any]:
    """For a format without types. Ids stay texts unless all would read the same as numbers."""
    with suppress(TypeError):
        if all(map(_WHOLE_NUMBER.fullmatch, texts)):
            return list(map(int, texts))
    return texts


def as_texts(ids: Ids) -> Ids:
    texts = ids.astype(np.bytes_, copy=False)
    return texts.astype(f"S{np.strings.str_len(texts).max(initial=1)}", copy=False)


def ids_like(ids: Ids, wanted: Iterable[object]) -> Ids:
    """Those that could be among `ids`, in its dtype. A number is the same id as its digits."""
    texts = map(str, wanted)
    if ids.dtype.kind == "S":
        encoded = (text.encode() for text in texts)
        return np.array([one for one in encoded if len(one) <= ids.itemsize], ids.dtype)
    numbers = (int(text) for text in texts if re.fullmatch(r"0|-?[1-9][0-9]{0,18}", text))
    return np.array([one for one in numbers if -(2**63) <= one < 2**63], np.int64)


def _token_of(word: str, code: list[int]) -> int:
    if _WHOLE_NUMBER.fullmatch(word):
        return int(word)
    return code[0] if len(code) == 1 else -1


def _is_item(item: object) -> bool:
    return type(item) is str or (
        type(item) is list and all(type(one) in (int, str) for one in item)
    )


def _is_id(one: object) -> bool:
    return type(one) in (int, str) and 0 < len(str(one).encode()) <= _MAX_ID_BYTES


def _ids_of(batch: Batch, ids: Sequence[Any]) -> Ids:
    if (kinds := set(map(type, ids))) <= {int}:
        with suppress(OverflowError):
            return np.array(ids, np.int64)
    if kinds <= {int, str}:
        texts = list(map(str.encode, map(str, ids)))
        if all(texts) and max(map(len, texts)) <= _MAX_ID_BYTES:
            return np.array(texts, np.bytes_)
    problem = f"an id that is neither a whole number nor a text of 1 to {_MAX_ID_BYTES} bytes"
    raise batch.refuse_first(ids, _is_id, problem)


def _memberships(batch: Batch, subsets: Sequence[Any]) -> tuple[NDArray[np.int32], list[str]]:
    rows, names = np.arange(len(subsets), dtype=np.int32), subsets
    if list in set(map(type, subsets)):
        lists = [one if type(one) is list else [one] for one in subsets]
        rows, names = rows.repeat(list(map(len, lists))), list(chain.from_iterable(lists))
    if not set(map(type, names)) <= {int, str, type(None)}:
        at = next(at for at, one in enumerate(names) if type(one) not in (int, str, type(None)))
        raise batch.refuse(rows[at], "a subset that is neither a text nor a number", names[at])
    distinct = [name for name in dict.fromkeys(names) if name not in (None, "")]
    number_of = {name: number for number, name in enumerate(distinct)} | {None: -1, "": -1}
    numbers = np.fromiter(map(number_of.__getitem__, names), np.int32, len(names))
    return np.column_stack([rows, numbers])[numbers >= 0], list(map(str, distinct))
