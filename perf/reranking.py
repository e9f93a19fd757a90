"""ms-marco-MiniLM-L6-v2 through the `cohere` client, beside sentence-transformers, in float32.

python -m perf.reranking
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import cohere
import numpy as np

from harness.models.embedding import MS_MARCO, cross_encoder
from harness.serving.server import Server
from perf.embeddings import mixed_texts

QUERIES = [
    "How do I catch an exception?",
    "what does the yield statement do in a generator",
    "How are class attributes looked up?",
]
DOCUMENTS, ROUNDS = 100, 3
LIBRARY = "sentence-transformers, a call for each query", "sentence-transformers, one call"


def over_http(url: str, searches: list[tuple[str, list[str]]], users: int) -> np.ndarray:
    client = cohere.ClientV2("none", base_url=url)

    def ask(search: tuple[str, list[str]]) -> list[float]:
        results = client.rerank(model=MS_MARCO, query=search[0], documents=search[1]).results
        return [one.relevance_score for one in sorted(results, key=lambda one: one.index)]

    with ThreadPoolExecutor(users) as pool:
        return np.concatenate(list(pool.map(ask, searches)))


def main() -> None:
    texts, library = mixed_texts(), cross_encoder(MS_MARCO)
    searches = [(query, texts[at * DOCUMENTS :][:DOCUMENTS]) for at, query in enumerate(QUERIES)]
    pairs = [[(query, text) for text in documents] for query, documents in searches]
    all_pairs = [pair for some in pairs for pair in some]
    library.predict(all_pairs[:8])
    rates: dict[str, list[float]] = {}
    scores: list[np.ndarray] = []

    def timed(name: str, score: Callable[[], np.ndarray]) -> None:
        began = time.monotonic()
        found = score()
        rates.setdefault(name, []).append(len(found) / (time.monotonic() - began))
        scores.append(found)
        print(f"{name}: {rates[name][-1]:.0f} pairs/s", flush=True)

    def time_the_library() -> None:
        timed(LIBRARY[0], lambda: np.concatenate([library.predict(some) for some in pairs]))
        timed(LIBRARY[1], partial(library.predict, all_pairs))

    # The library has the machine to itself, before the server starts and after it has ended.
    for _ in range(ROUNDS - 1):
        time_the_library()
    with Server(show_log=False) as server:
        server.serve_run(model=MS_MARCO, dtype="float32")
        for _ in range(ROUNDS):
            for users in (1, len(QUERIES)):
                timed(f"{users} users", partial(over_http, server.url, searches, users))
    time_the_library()
    for name, found in rates.items():
        ratios = (f"{median(found) / median(rates[one]):.2f}" for one in LIBRARY)
        print(
            f"{name}: {median(found):.0f} pairs/s ({min(found):.0f} to {max(found):.0f}), "
            f"{' and '.join(ratios)} times the library's two"
        )
    print(f"largest difference: {np.abs(np.stack(scores) - scores[0]).max():.1e}")


if __name__ == "__main__":
    main()
