"""Prefix hashes: each names a full block by its tokens and by all the tokens before it."""

from collections import defaultdict
from hashlib import blake2b

from engine.scheduling.sequence import Sequence


def extend_prefix_hashes(sequence: Sequence, num_tokens: int, block_size: int) -> None:
    """Give the sequence a hash for each full block among its first `num_tokens` tokens.

    A hash also covers the image tiles that start in its block, the request's salt and its adapter.
    A collision would serve one user another's KV, so the hash is a cryptographic one.
    """
    hashes, request = sequence.prefix_hashes, sequence.request
    image_tiles: dict[int, bytes] = defaultdict(bytes)
    for image in request.images:
        for position, pixel_hash in zip(image.starts, image.hashes, strict=True):
            image_tiles[position // block_size] += position.to_bytes(8) + pixel_hash
    for block in range(len(hashes), num_tokens // block_size):
        before = hashes[-1] if hashes else _root_hash(sequence)
        tokens = sequence.tokens[block * block_size : (block + 1) * block_size]
        content = before + tokens.tobytes() + image_tiles.get(block, b"")
        hashes.append(blake2b(content, digest_size=16).digest())


def _root_hash(sequence: Sequence) -> bytes:
    request = sequence.request
    salted = blake2b(request.salt, key=request.adapter.digest if request.adapter else b"")
    return salted.digest() + bytes([sequence.is_long])
