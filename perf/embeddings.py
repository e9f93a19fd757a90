"""all-MiniLM-L6-v2 over HTTP, beside sentence-transformers in its own process, both in float32.

python -m perf.embeddings
"""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pydoc_data.topics import topics
from statistics import median

import numpy as np

from harness.models.embedding import MINILM, sentence_transformer
from harness.serving.server import Server

TEXTS, ROUNDS = 500, 3


def mixed_texts() -> list[str]:
    """Passages of 4 to 256 words from Python's manual, with short ones as common as long ones."""
    rng, words = random.Random(0), " ".join(topics.values()).split()
    starts = (rng.randrange(len(words) - 256) for _ in range(TEXTS))
    return [" ".join(words[start : start + int(2 ** rng.uniform(2, 8))]) for start in starts]


def over_http(server: Server, texts: list[str], per_request: int, users: int) -> np.ndarray:
    def ask(start: int) -> list[list[float]]:
        some, cut = texts[start : start + per_request], {"truncate_prompt_tokens": -1}
        reply = server.client.embeddings.create(model=MINILM, input=some, extra_body=cut)
        return [one.embedding for one in reply.data]

    with ThreadPoolExecutor(users) as pool:
        return np.array(list(chain(*pool.map(ask, range(0, len(texts), per_request)))))


def main() -> None:
    texts, library = mixed_texts(), sentence_transformer(MINILM)
    print(f"{sum(map(len, library.tokenizer(texts, truncation=True).input_ids))} tokens")
    expected, rates = library.encode(texts), {}

    def timed(name: str, embed: Callable[[], np.ndarray]) -> None:
        began = time.monotonic()
        found = embed()
        rates.setdefault(name, []).append(len(texts) / (time.monotonic() - began))
        differences.append(np.abs(found - expected).max())

    differences: list[float] = []
    # The library has the machine to itself, before the server starts and after it has ended.
    for _ in range(2):
        timed("sentence-transformers", partial(library.encode, texts))
    with Server(show_log=False) as server:
        server.serve_run(model=MINILM, dtype="float32")
        for _ in range(ROUNDS):
            for per_request, users in ((TEXTS, 1), (32, 4), (1, 32)):
                name = f"{users} users, {per_request} texts a request"
                timed(name, partial(over_http, server, texts, per_request, users))
    timed("sentence-transformers", partial(library.encode, texts))
    for name, found in rates.items():
        ratio = median(found) / median(rates["sentence-transformers"])
        print(
            f"{name}: {median(found):.0f} texts/s ({min(found):.0f} to {max(found):.0f}), "
            f"{ratio:.2f} times"
        )
    print(f"largest difference: {max(differences):.1e}")


if __name__ == "__main__":
    main()
