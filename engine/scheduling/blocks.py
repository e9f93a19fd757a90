"""Reference-counted KV blocks, and the cache of full blocks by the prefix that they end."""

from collections import OrderedDict, defaultdict
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from engine.messages import Generate, TokenIds

# Padding rows of a batch write their KV here, so it is never handed out.
SCRATCH_BLOCK = 0


def extend_hashes(
    hashes: list[bytes], tokens: TokenIds, block_size: int, request: Generate
) -> None:
    """Append a hash for each full block of `tokens` that lacks one.

    Each covers everything before it, and the image tiles that start in it. A collision would serve
    one user another's KV, so the hash is a cryptographic one.
    """
    tiles: dict[int, bytes] = defaultdict(bytes)
    for image in request.images:
        for position, tile_hash in zip(image.starts, image.hashes, strict=True):
            tiles[position // block_size] += position.to_bytes(8) + tile_hash
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        parent = hashes[-1] if hashes else blake2b(request.salt).digest()
        content = tokens[start : start + block_size].tobytes() + tiles.get(len(hashes), b"")
        hashes.append(blake2b(parent + content, digest_size=16).digest())


class BlockPool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.references = np.zeros(capacity + 1, np.int32)
        self._blank = list(range(capacity, SCRATCH_BLOCK, -1))
        # Unreferenced blocks that still hold a prefix, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def used(self) -> int:
        return self.capacity - self.available

    def allocate(self, count: int) -> list[int]:
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.references[blocks] = 1
        return blocks

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
        self.references[blocks] += 1

    def release(self, blocks: NDArray[np.int32]) -> None:
        """Drop one sequence's references. Its tail is evicted before the prefix it hangs on."""
        self.references[blocks] -= 1
        for block in blocks[self.references[blocks] == 0][::-1].tolist():
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def narrow(self, held: NDArray[np.int32], kept: NDArray[np.int32]) -> None:
        """Free the held blocks that are not kept. Both may repeat; none is cached or shared."""
        self.references[held] = 0
        self.references[kept] = 1
        self._blank += set(held[self.references[held] == 0].tolist())

    def publish(self, hashes: list[bytes], blocks: list[int]) -> None:
        for prefix_hash, block in zip(hashes, blocks, strict=True):
            if prefix_hash not in self._block_by_hash:
                self._block_by_hash[prefix_hash] = block
                self._hash_by_block[block] = prefix_hash

    def longest_prefix(self, hashes: list[bytes]) -> list[int]:
        blocks = []
        for prefix_hash in hashes:
            if (block := self._block_by_hash.get(prefix_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
