"""SmolLM2 through `serve run` on the CPU, beside transformers: python -m benchmarks.serving"""

import time
from itertools import count
from statistics import median
from timeit import repeat

import torch

from benchmarks.measuring import measure
from engine.kernels.cpu.backend import CpuKernels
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


def print_limits(reference: Reference) -> None:
    """As if there were only the matrices, each step bound by memory or else by arithmetic."""
    weight, rows, memory = torch.ones(3072, 576), torch.ones(512, 576), torch.ones(2**28)
    multiply = CpuKernels().linear(weight, None, shared=False)
    flops = (
        2 * len(rows) * weight.numel() / min(repeat(lambda: multiply(rows), number=1, repeat=99))
    )
    bandwidth = memory.nbytes / min(repeat(memory.sum, number=1, repeat=9))
    print(f"the machine: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    parameters = reference.model.num_parameters()
    in_layers = reference.model.num_parameters(exclude_embeddings=True)
    for name, users in USERS.items():
        prefill = 2 * in_layers * users * TOKENS_IN / flops
        decode = max(2 * parameters * users / flops, 2 * parameters / bandwidth)
        rate = users * TOKENS_OUT / (prefill + TOKENS_OUT * decode)
        print(f"{name}: at most {rate:.0f} tokens/s with 16-bit weights")


def serve_and_measure() -> dict[str, list[float]]:
    with Server(show_log=False) as server:
        began = time.monotonic()
        server.serve_run()
        print(f"start to healthy: {time.monotonic() - began:.0f} s")
        rates = {
            name: [served_rate(server, users) for _ in range(ROUNDS)]
            for name, users in USERS.items()
        }
        memory = sum(one.memory_full_info().pss for one in server.descendants())
        print(f"memory of all the server's processes: {memory / 2**30:.1f} GiB")
        for users in (1, 8, 64, 512, 2048):
            result = measure(server, users, max(users, 16), 8, 8)
            rate, first = result["output_throughput"], result["median_ttft_ms"]
            print(f"{users} users, 8 in and 8 out: {rate:.0f} tokens/s, first in {first:.0f} ms")
    return rates


def main() -> None:
    reference, seeds = Reference(SMOLLM), count()
    print_limits(reference)
    transformers_rate(reference, 1, next(seeds))

    def peer() -> dict[str, list[float]]:
        return {
            name: [transformers_rate(reference, users, next(seeds)) for _ in range(ROUNDS)]
            for name, users in USERS.items()
        }

    # The peer has the cores to itself, and runs on both sides since a machine's speed drifts.
    before, served, after = peer(), serve_and_measure(), peer()
    for name in USERS:
        ours, theirs = median(served[name]), median(before[name] + after[name])
        print(f"{name}: {ours:.1f} tokens/s, transformers {theirs:.1f}, {ours / theirs:.2f} times")


if __name__ == "__main__":
    main()
