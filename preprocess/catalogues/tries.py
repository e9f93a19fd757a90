"""Sorts codes into a `Trie`, and finds them there again. All of it works on flat arrays."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.messages import TokenIds, Trie

Numbers = NDArray[np.int32]
_NO_NODE = -1
_SORTED_AT_ONCE = 2**18


class StartsAnother(Exception):
    """One code is the start of another, so they need endings."""


class Codes(NamedTuple):
    """End to end."""

    tokens: TokenIds
    lengths: NDArray[Any]

    def starts(self) -> Numbers:
        return self.lengths.cumsum(dtype=np.int32) - self.lengths.astype(np.int32)

    def column(self, starts: Numbers, rows: NDArray[Any], level: int) -> TokenIds:
        """The token of each of these codes at a level, or END for one that has just ended."""
        places = starts[rows] + level
        tokens = self.tokens[places.clip(max=len(self.tokens) - 1, out=places)]
        tokens[self.lengths[rows] == level] = Trie.END
        return tokens


class _Level(NamedTuple):
    tokens: TokenIds
    spans: Numbers
    # For each node of the level before.
    num_children: Numbers


def sort_codes(codes: Codes, with_endings: bool) -> tuple[Trie, Numbers]:
    """The trie, without a version or subsets, and which code each of its items is.

    Each level sorts the codes that go on, within their node. Equal codes keep their order.
    """
    starts, order = codes.starts(), np.arange(len(codes.lengths), dtype=np.int32)
    # The places in `order` whose codes go on, and the node that each is in.
    places, nodes = order.copy(), np.zeros_like(order)
    levels = [_Level(np.zeros(1, np.int32), np.array([[0, len(order)]], np.int32), order[:0])]
    for level in count():
        if not len(places):
            break
        tokens, goes_on = np.empty_like(places), np.empty(len(places), bool)
        # Some whole nodes at a time, which takes less memory.
        sampled = nodes[::_SORTED_AT_ONCE]
        cuts = np.union1d(
            nodes.searchsorted(sampled), nodes.searchsorted(sampled, "right")
        ).tolist()
        for part in map(slice, cuts, [*cuts[1:], len(nodes)]):
            rows = order[places[part]]
            rows = rows[_sorting(nodes[part], codes.column(starts, rows, level))]
            order[places[part]], tokens[part] = rows, codes.column(starts, rows, level)
            goes_on[part] = codes.lengths[rows] + with_endings > level + 1
        is_first = np.append(True, (tokens[1:] != tokens[:-1]) | (nodes[1:] != nodes[:-1]))
        if ((goes_on[1:] != goes_on[:-1]) & ~is_first[1:]).any():
            raise StartsAnother
        spans = np.column_stack([places[is_first], places[np.roll(is_first, -1)] + 1])
        children = np.bincount(nodes[is_first], minlength=len(levels[-1].tokens)).astype(np.int32)
        levels.append(_Level(tokens[is_first], spans, children))
        places, nodes = places[goes_on], is_first.cumsum(dtype=np.int32)[goes_on] - 1
        del rows, tokens
    del starts
    distinct = [np.flatnonzero(np.bincount(one.tokens + 1)) - 1 for one in levels[1:]]
    of_leaves = np.zeros_like(levels[-1].tokens)
    num_children = [np.ones(1, np.int32), *(one.num_children for one in levels), of_leaves]
    trie = Trie(
        version="",
        tokens=np.concatenate([one.tokens for one in levels]),
        spans=np.concatenate([one.spans for one in levels]),
        first_child=np.concatenate(num_children).cumsum(dtype=np.int32),
        members=order[:0].copy(),
        level_tokens=np.concatenate(distinct).astype(np.int32),
        level_starts=np.cumsum([0, *map(len, distinct)]).tolist(),
        fanouts=[int(one.num_children.max()) for one in levels[1:]],
    )
    return trie, order


def _sorting(nodes: Numbers, tokens: TokenIds) -> NDArray[Any]:
    """By node and then by token, and stable. One node may be a whole catalogue."""
    if not len(nodes) or nodes[0] != nodes[-1]:
        return np.lexsort((tokens, nodes))
    keys = np.left_shift(tokens, 32, dtype=np.int64)
    del tokens
    keys |= np.arange(len(keys), dtype=np.int32)
    keys.sort()
    return keys.astype(np.int32)


def levels_of(trie: Trie) -> Iterator[slice]:
    """The nodes of each level, from those of the first tokens on."""
    start, end = 0, 1
    for _ in trie.fanouts:
        yield slice(start := end, end := int(trie.first_child[start]))


def items_in(spans: Numbers) -> Numbers:
    sizes = spans[:, 1] - spans[:, 0]
    offsets = (spans[:, 1] - sizes.cumsum(dtype=np.int32)).repeat(sizes)
    return offsets + np.arange(len(offsets), dtype=np.int32)


def codes_of(trie: Trie) -> Codes:
    """Of its items in order, without their endings."""

    def columns() -> Iterator[tuple[Numbers, TokenIds]]:
        for nodes in levels_of(trie):
            is_token = trie.tokens[nodes] != Trie.END
            tokens, spans = trie.tokens[nodes][is_token], trie.spans[nodes][is_token]
            yield items_in(spans), tokens.repeat(spans[:, 1] - spans[:, 0])

    lengths = np.zeros(trie.spans[0, 1], np.int16)
    for items, _ in columns():
        lengths[items] += 1
    starts = (codes := Codes(np.empty(lengths.sum(), np.int32), lengths)).starts()
    for level, (items, tokens) in enumerate(columns()):
        codes.tokens[starts[items] + level] = tokens
    return codes


def spans_of(trie: Trie, codes: Codes, with_endings: bool) -> Numbers:
    """The items that have each code. The span is empty if none does."""
    lengths, starts = codes.lengths + with_endings, codes.starts()
    nodes = np.where((codes.lengths > 0) & (lengths <= len(trie.fanouts)), 0, _NO_NODE)
    for level, fanout in enumerate(trie.fanouts):
        if not len(rows := np.flatnonzero((nodes != _NO_NODE) & (lengths > level))):
            break
        wanted, end = codes.column(starts, rows, level), trie.first_child[nodes[rows] + 1]
        # A binary search among each node's children, for the last whose token is not too high.
        found = trie.first_child[nodes[rows]]
        for bit in reversed(range((fanout - 1).bit_length())):
            further = found + 2**bit
            is_low = (further < end) & (trie.tokens.take(further, mode="clip") <= wanted)
            found = np.where(is_low, further, found)
        is_there = (found < end) & (trie.tokens.take(found, mode="clip") == wanted)
        nodes[rows] = np.where(is_there, found, _NO_NODE)
    is_leaf = (nodes != _NO_NODE) & (trie.first_child[nodes] == trie.first_child[nodes + 1])
    return trie.spans[nodes] * is_leaf[:, None]


def spans_with(trie: Trie, word: list[int]) -> Numbers:
    """The items that have these tokens in a row."""
    if not np.isin(word, trie.level_tokens).all():
        return trie.spans[:0]
    last = nodes = np.flatnonzero(trie.tokens[1:] == word[-1]).astype(np.int32) + 1
    for token in word[-2::-1]:
        nodes = trie.first_child.searchsorted(nodes, "right").astype(np.int32) - 1
        matches = (nodes > 0) & (trie.tokens[nodes] == token)
        last, nodes = last[matches], nodes[matches]
    return trie.spans[last]
