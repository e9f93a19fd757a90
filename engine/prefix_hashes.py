"""The names of a prompt's blocks, by which every cache finds them and the ingress routes."""

from collections import defaultdict
from collections.abc import Sequence
from hashlib import blake2b

from engine.messages import Adapter, Image, TokenIds

HASH_BYTES = 16
# Computing fewer blocks than this is as quick as waiting for them to be loaded.
FEW_BLOCKS = 4


def root_hash(salt: bytes, adapter: Adapter | None, is_long: bool) -> bytes:
    """Stands before a prompt's first block, for all else that changes or partitions its KV."""
    return blake2b(salt, key=adapter.digest if adapter else b"").digest() + bytes([is_long])


def extend_prefix_hashes(
    hashes: list[bytes], root: bytes, tokens: TokenIds, images: Sequence[Image], block_size: int
) -> list[bytes]:
    """Add a hash for each further full block of these tokens, and return the list.

    A hash covers its tokens and all before them, and the image tiles that start in its block. A
    collision would serve one user another's KV, so the hash is a cryptographic one.
    """
    image_tiles: dict[int, bytes] = defaultdict(bytes)
    for image in images:
        for position, pixel_hash in zip(image.starts, image.hashes, strict=True):
            image_tiles[position // block_size] += position.to_bytes(8) + pixel_hash
    for block in range(len(hashes), len(tokens) // block_size):
        own = tokens[block * block_size : (block + 1) * block_size].tobytes()
        content = (hashes[-1] if hashes else root) + own + image_tiles.get(block, b"")
        hashes.append(blake2b(content, digest_size=HASH_BYTES).digest())
    return hashes
