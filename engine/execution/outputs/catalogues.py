"""Walks catalogues on the device: from each beam's node, the tokens that lead to allowed items."""

import warnings
from itertools import groupby
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from engine.kernels.interface import upload
from engine.messages import LEAF, NO_TOKEN, AllowedItems, Trie
from engine.sharding.ranks import Ranks
from engine.step.plan import SearchPlan

# A CPU reads a trie where it lies in the object store, and nothing writes to it.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class DeviceTrie(NamedTuple):
    """These are as in a `Trie`."""

    tokens: Tensor
    spans: Tensor
    first_child: Tensor
    members: Tensor


class Catalogues:
    """Only rank 0 has them, and it tells the other ranks what it finds."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self._tries: WeakKeyDictionary[Trie, DeviceTrie] = WeakKeyDictionary()

    def on_device(self, trie: Trie) -> DeviceTrie:
        """It stays there for as long as the host has it."""
        if trie not in self._tries:
            arrays = (getattr(trie, name) for name in DeviceTrie._fields)
            self._tries[trie] = DeviceTrie(*(upload(one, self._device) for one in arrays))
        return self._tries[trie]

    def children(self, searches: list[SearchPlan], nodes: Tensor) -> Tensor:
        """For nodes of [searches, beams], tokens and nodes as [2, searches, beams, fanout].

        The token is NO_TOKEN past a node's last child, and for a child that has no allowed item.
        """
        fanout, parts, done = searches[0].fanout, [], 0
        if searches[0].items is None:
            found = nodes.new_zeros(2, *nodes.shape, fanout)
        else:
            each = (cast(AllowedItems, search.items) for search in searches)
            for _, alike in groupby(each, lambda items: (items.trie, items.ending)):
                parts.append(self._walk(some := list(alike), nodes[done:][: len(some)], fanout))
                done += len(some)
            found = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        self._ranks.all_reduce(found)
        return found

    def _walk(self, searches: list[AllowedItems], nodes: Tensor, fanout: int) -> Tensor:
        trie = self.on_device(searches[0].trie)
        # Once a search has no live beam, its spare rows may be at a leaf.
        first, end = _children_of(trie, nodes.clamp(min=0))
        children = first[..., None] + torch.arange(fanout, device=self._device)
        is_open = children < end[..., None]
        children *= is_open
        for number, items in enumerate(searches):
            if items.subset or len(items.excluded):
                is_open[number] &= self._count(items, trie, _at(trie.spans, children[number])) > 0
        tokens = _at(trie.tokens, children).long()
        tokens = tokens.where(tokens != Trie.END, searches[0].ending).where(is_open, NO_TOKEN)
        goes_on = torch.lt(*_children_of(trie, children))
        return torch.stack([tokens, children.where(goes_on, LEAF)])

    def _count(self, items: AllowedItems, trie: DeviceTrie, spans: Tensor) -> Tensor:
        """As `AllowedItems.count`."""
        places = torch.searchsorted(trie.members[items.subset], spans) if items.subset else spans
        if len(items.excluded):
            places = places - torch.searchsorted(upload(items.excluded, self._device), spans)
        return places[..., 1] - places[..., 0]


def _children_of(trie: DeviceTrie, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """The first of each, and the one past its last."""
    return _at(trie.first_child, nodes), _at(trie.first_child[1:], nodes)


def _at(table: Tensor, indices: Tensor) -> Tensor:
    """As `table[indices]`, which takes a CPU several times as long."""
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)
