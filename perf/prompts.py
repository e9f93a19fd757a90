"""How exact the prompts of `rayloom bench` are, and their cost: python -m perf.prompts"""

import time

import numpy as np

from bench.workload.counting import Ruler
from bench.workload.exact import ExactPrompts
from harness.models.tokenizing import NAMES, as_served, tokenizer_of

BATCH = 500


def misses_and_repeats(name: str) -> tuple[int, int]:
    tokenizer, rng = tokenizer_of(name), np.random.default_rng(0)
    lengths = np.geomspace(16, 4000, 10_000).round().astype(int).tolist()
    texts = ExactPrompts(Ruler(tokenizer, False, {})).texts(lengths, 0, rng)
    misses, seen = 0, set()
    for at in range(0, len(texts), BATCH):
        for ids, length in zip(
            as_served(tokenizer, texts[at : at + BATCH]), lengths[at:], strict=False
        ):
            misses += len(ids) != length
            seen.add(tuple(ids[:16]))
    return misses, len(texts) - len(seen)


def cost(name: str) -> tuple[float, float]:
    tokenizer, began = tokenizer_of(name), time.perf_counter()
    texts = ExactPrompts(Ruler(tokenizer, False, {})).texts(
        [1024] * 6000, 0, np.random.default_rng(0)
    )
    ours, backend = time.perf_counter() - began, tokenizer.backend_tokenizer
    ids = [one.ids for one in backend.encode_batch_fast(texts)]
    began = time.perf_counter()
    backend.encode_batch_fast(backend.decode_batch(ids))
    return ours, time.perf_counter() - began


if __name__ == "__main__":
    for name in NAMES:
        (ours, round_trip), (misses, repeats) = cost(name), misses_and_repeats(name)
        print(
            f"{name}: {misses} misses and {repeats} repeats in 10,000; 6,000 of 1,024 tokens in "
            f"{ours:.1f} s, decode and encode {round_trip:.1f} s, {ours / round_trip:.2f} times"
        )
