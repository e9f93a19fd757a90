"""SmolLM2 through `serve run` on the CPU, beside transformers: python -m benchmarks.serving"""

import time
from statistics import median

import torch

from benchmarks.measuring import measure
from tests.e2e.server import Server
from tests.engine.driving import random_prompts
from tests.models import SMOLLM, Reference

TOKENS_IN = TOKENS_OUT = 64
USERS = {"single": 1, "busy": 32}
ROUNDS = 3


def transformers_rate(reference: Reference, users: int, seed: int) -> float:
    ids = torch.tensor(random_prompts([TOKENS_IN] * users, 49000, seed))
    began = time.monotonic()
    reference.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        min_new_tokens=TOKENS_OUT,
        max_new_tokens=TOKENS_OUT,
        pad_token_id=0,
    )
    return users * TOKENS_OUT / (time.monotonic() - began)


def served_rate(server: Server, users: int) -> float:
    return measure(server, users, 2 * users, TOKENS_IN, TOKENS_OUT)["output_throughput"]


def main() -> None:
    # With no server up, so that the peer has the cores to itself.
    reference = Reference(SMOLLM)
    transformers_rate(reference, 1, seed=0)
    theirs = {
        name: median(transformers_rate(reference, users, seed) for seed in range(ROUNDS))
        for name, users in USERS.items()
    }
    with Server(show_log=False) as server:
        began = time.monotonic()
        server.serve_run()
        print(f"start to healthy: {time.monotonic() - began:.0f} s")
        for name, users in USERS.items():
            ours = median(served_rate(server, users) for _ in range(ROUNDS))
            print(f"{name}: {ours:.1f} tokens/s, transformers {theirs[name]:.1f}")
        memory = sum(one.memory_full_info().pss for one in server.descendants())
        print(f"memory of all the server's processes: {memory / 2**30:.1f} GiB")
        for users in (1, 8, 64, 512, 2048):
            result = measure(server, users, max(users, 16), 8, 8)
            rate, first = result["output_throughput"], result["median_ttft_ms"]
            print(f"{users} users, 8 in and 8 out: {rate:.0f} tokens/s, first in {first:.0f} ms")


if __name__ == "__main__":
    main()
