"""Hands out KV blocks, counts their references, and finds full ones again by prefix hash."""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from engine.step.plan import BlockCopies, Indices, no_indices

# The rows that pad a step write their KV here, so this block is never handed out.
SCRATCH_BLOCK = 0

Blocks = NDArray[np.int32]


class BlockAllocator:
    """A block with no references is free. If it holds a prefix, it is reused as late as can be."""

    def __init__(self, capacity: int) -> None:
        self.references = np.zeros(capacity + 1, np.int64)
        self._blank = list(range(capacity, SCRATCH_BLOCK, -1))
        # Free blocks that still hold a prefix, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._copy_sources = self._copy_targets = no_indices()

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def allocate(self, count: int) -> Blocks:
        taken = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        blocks = np.array(taken, np.int32)
        self.references[blocks] = 1
        return blocks

    def claim_cached(self, blocks: list[int]) -> None:
        """Take a reference to blocks that `longest_prefix` found. They may be free."""
        for block in blocks:
            self._evictable.pop(block, None)
        self.references[blocks] += 1

    def retain(self, blocks: Blocks, times: int = 1) -> None:
        """Add references to blocks that are in use. A block may be listed more than once."""
        np.add.at(self.references, blocks, times)

    def release(self, blocks: Blocks, times: int = 1) -> None:
        """Drop references. A block may be listed more than once."""
        np.subtract.at(self.references, blocks, times)
        # Backwards, so that the end of a prefix is evicted before the start that it depends on.
        for block in dict.fromkeys(blocks[self.references[blocks] == 0][::-1].tolist()):
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def remember(self, prefix_hashes: list[bytes], blocks: list[int]) -> None:
        for prefix_hash, block in zip(prefix_hashes, blocks, strict=True):
            if prefix_hash not in self._block_by_hash:
                self._block_by_hash[prefix_hash] = block
                self._hash_by_block[block] = prefix_hash

    def find(self, prefix_hash: bytes) -> int | None:
        return self._block_by_hash.get(prefix_hash)

    def forget(self, prefix_hash: bytes) -> None:
        """Take a block out of the prefix cache, whether it is in use or not."""
        if (block := self._block_by_hash.pop(prefix_hash, None)) is None:
            return
        del self._hash_by_block[block]
        if block in self._evictable:
            del self._evictable[block]
            self._blank.append(block)

    def must_copy(self, blocks: Blocks, sharers: Indices) -> Indices:
        """Of these indices of shared `blocks`, those whose writer needs a copy.

        That is all of them, except that if every user of a block writes now, one keeps it.
        """
        if not len(sharers):
            return sharers
        shared, first, count = np.unique(blocks[sharers], return_index=True, return_counts=True)
        return np.delete(sharers, first[count == self.references[shared]])

    def plan_copies(self, sources: Blocks, targets: Blocks) -> None:
        self._copy_sources = np.append(self._copy_sources, sources)
        self._copy_targets = np.append(self._copy_targets, targets)

    def take_copies(self) -> BlockCopies:
        copies = BlockCopies(sources=self._copy_sources, targets=self._copy_targets)
        self._copy_sources = self._copy_targets = no_indices()
        return copies

    def longest_prefix(self, prefix_hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for prefix_hash in prefix_hashes:
            if (block := self._block_by_hash.get(prefix_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
