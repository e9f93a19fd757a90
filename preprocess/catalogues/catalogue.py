"""One version of a catalogue: its trie, and what else it knows of each item."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.messages import AllowedItems, Trie
from preprocess.catalogues import tries
from preprocess.catalogues.rows import CatalogueError, Ids, Rows, Speller, ids_like
from preprocess.catalogues.tries import Codes, Numbers, items_in

# A code, or else an id if the catalogue has ids, and a text if it has none.
ItemName = list[int] | str | int

_LOW_BITS = np.uint64(2**32 - 1)
_ODD_NUMBER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False, kw_only=True)
class Catalogue:
    """It is flat arrays, so that all processes of a node can read one copy. It never changes."""

    trie: Trie
    # For each item in the trie's order, if the items have ids.
    ids: Ids | None
    # Sorted. Each has a hash of an item's id in its high half, and the item in its low half.
    id_index: NDArray[np.uint64]
    # Where each subset is in `trie.members`.
    subsets: dict[str, slice]
    # If not, no item starts another, and a sequence ends with its item's last token.
    needs_ending: bool
    loses_space: bool

    @classmethod
    def compile(
        cls, parts: list[Rows], eos: Sequence[int], add_eos: bool | None = None
    ) -> "Catalogue":
        """It empties `parts`. `add_eos` is as in the config."""
        tokens, lengths, ids, memberships, names, has_text, loses_space = Rows.join(parts)
        # A model that is trained to write ids learns no EOS after them, unless they need one.
        needs_ending = has_text if add_eos is None else add_eos
        try:
            trie, order = tries.sort_codes(Codes(tokens, lengths), needs_ending)
        except tries.StartsAnother:
            if add_eos is False:
                raise CatalogueError(
                    "has an item that starts another, so it needs add_eos"
                ) from None
            trie, order = tries.sort_codes(Codes(tokens, lengths), needs_ending := True)
        del tokens, lengths
        if needs_ending and np.isin(trie.level_tokens, eos).any():
            raise CatalogueError("has an item that the model cannot write, as EOS would follow EOS")
        ids = None if ids is None else ids[order]
        members, subsets = _sort_subsets(memberships, names, order)
        del memberships, order
        digest = hashlib.sha256(repr((subsets, loses_space)).encode())
        for one in (trie.tokens, trie.spans, trie.first_child, members, ids):
            digest.update(b"" if one is None else one.data)
        return cls(
            trie=replace(trie, version=digest.hexdigest()[:16], members=members),
            ids=ids,
            id_index=np.empty(0, np.uint64) if ids is None else _index(ids),
            subsets=subsets,
            needs_ending=needs_ending,
            loses_space=loses_space,
        )

    def __len__(self) -> int:
        return int(self.trie.spans[0, 1])

    @property
    def longest(self) -> int:
        """The tokens of its longest item, without an ending."""
        return len(self.trie.fanouts) - self.needs_ending

    def find(self, names: Sequence[ItemName], speller: Speller) -> Numbers:
        """The items that go by these names, in any order."""
        is_id = [self.ids is not None and not isinstance(one, list) for one in names]
        others = [one for one, by_id in zip(names, is_id, strict=True) if not by_id]
        if any(isinstance(one, int) for one in others):
            raise CatalogueError("has no ids, so an item is named by its text or a list of tokens")
        codes = (code for code in speller.codes(others) if all(0 <= one < 2**31 for one in code))
        found = items_in(self._spans_of(list(codes)))
        if self.ids is None or not any(is_id):
            return found
        wanted = ids_like(self.ids, (one for one in names if not isinstance(one, list)))
        return np.append(found, self.with_ids(wanted))

    def with_ids(self, wanted: Ids) -> Numbers:
        assert self.ids is not None
        hashes = _hashes(wanted)
        places = np.column_stack([hashes, hashes | _LOW_BITS])
        alike = self.id_index[items_in(self.id_index.searchsorted(places).astype(np.int32))]
        items = (alike & _LOW_BITS).astype(np.int32)
        return items[np.isin(self.ids[items], wanted)]

    def unreachable(self, barred: Iterable[list[int]], max_tokens: int) -> Numbers:
        """The items that are too long or have a barred word, in any order."""
        spans = [self.trie.spans[:0], *(tries.spans_with(self.trie, word) for word in barred)]
        if max_tokens < self.longest:
            nodes = list(tries.levels_of(self.trie))[max_tokens]
            spans.append(self.trie.spans[nodes][self.trie.tokens[nodes] != Trie.END])
        return items_in(np.concatenate(spans))

    def ids_of(self, outputs: Sequence[Sequence[int]], allowed: AllowedItems) -> list[list[Any]]:
        """For each output, the ids of the allowed items that it is, in the order of their rows."""
        assert self.ids is not None
        if self.needs_ending:
            outputs = [one[:-1] if allowed.ending in one[-1:] else one for one in outputs]
        spans = self._spans_of(outputs)
        items = items_in(spans)
        is_allowed = replace(allowed, trie=self.trie).count(np.column_stack([items, items + 1])) > 0
        ids = self.ids[items[is_allowed]].tolist()
        if self.ids.dtype.kind == "S":
            ids = list(map(bytes.decode, ids))
        ends = np.append(0, is_allowed.cumsum())[np.append(0, np.diff(spans).cumsum())].tolist()
        each = [ids[start:end] for start, end in pairwise(ends)]
        # An item may have a row for each of its subsets.
        return [some if len(some) < 2 else list(dict.fromkeys(some)) for some in each]

    def rows_without(self, removed: Numbers) -> Rows:
        (tokens, lengths), is_kept = tries.codes_of(self.trie), np.ones(len(self), bool)
        is_kept[removed] = False
        sizes = [part.stop - part.start for part in self.subsets.values()]
        numbers, members = np.arange(len(sizes), dtype=np.int32).repeat(sizes), self.trie.members
        rows = is_kept.cumsum(dtype=np.int32)[members] - 1
        return Rows(
            tokens[is_kept.repeat(lengths)],
            lengths[is_kept],
            None if self.ids is None else self.ids[is_kept],
            np.column_stack([rows, numbers])[is_kept[members]],
            list(self.subsets),
            has_text=self.needs_ending,
            loses_space=self.loses_space,
        )

    def _spans_of(self, codes: Sequence[Sequence[int]]) -> Numbers:
        tokens = array("i")
        for code in codes:
            tokens.extend(code)
        lengths = np.fromiter(map(len, codes), np.int32, len(codes))
        flat = Codes(np.frombuffer(tokens, np.int32), lengths)
        return tries.spans_of(self.trie, flat, self.needs_ending)


def _sort_subsets(
    memberships: Numbers, names: list[str], order: Numbers
) -> tuple[Numbers, dict[str, slice]]:
    """In the order of their names, and without those that have no item."""
    by_name = sorted(range(len(names)), key=names.__getitem__)
    item_of_row = np.empty_like(order)
    item_of_row[order] = np.arange(len(order), dtype=np.int32)
    keys = (np.argsort(by_name) << 32)[memberships[:, 1]]
    keys |= item_of_row[memberships[:, 0]]
    keys.sort()
    is_new = np.append(True, keys[1:] != keys[:-1])[: len(keys)]
    keys = keys if is_new.all() else keys[is_new]
    bounds = pairwise(keys.searchsorted(np.arange(len(names) + 1) << 32).tolist())
    spans = zip(by_name, bounds, strict=True)
    subsets = {names[number]: slice(start, end) for number, (start, end) in spans if start < end}
    return keys.astype(np.int32), subsets


def _hashes(ids: Ids) -> NDArray[np.uint64]:
    """In the high halves. It takes an id's bytes eight at a time."""
    padded = ids.astype(f"S{ids.itemsize + -ids.itemsize % 8}") if ids.itemsize % 8 else ids
    hashes = np.zeros(len(ids), np.uint64)
    for words in padded.view(np.uint64).reshape(len(ids), padded.itemsize // 8).T:
        hashes ^= words
        hashes *= _ODD_NUMBER
        hashes ^= hashes >> np.uint64(29)
    hashes *= _ODD_NUMBER
    hashes &= ~_LOW_BITS
    return hashes


def _index(ids: Ids) -> NDArray[np.uint64]:
    index = _hashes(ids)
    index |= np.arange(len(ids), dtype=np.uint32)
    index.sort()
    return index
