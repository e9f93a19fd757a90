"""What LoRA adapters cost a busy server: python -m perf.adapters

Each adapter has rank 16 on every attention and MLP matrix. With --peer, a program that takes vLLM's
command line is measured too.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from harness.models.adapters import save_adapter
from harness.models.text import SMOLLM, Reference
from harness.serving.load import completion, run_users
from harness.serving.server import BIN, Server, wait_until

USERS, TOKENS, SLOTS = 32, 64, 8
# How many adapters the users are spread over. The last is more than there are slots.
CASES = 0, 1, SLOTS, 2 * SLOTS


def tokens_per_second(server: Server, adapters: int, rng: np.random.Generator) -> float:
    bodies = [
        completion(prompt, TOKENS, model=str(number % adapters) if adapters else "base")
        for number, prompt in enumerate(rng.integers(100, 49000, (2 * USERS, TOKENS)).tolist())
    ]
    began = time.perf_counter()
    outcomes = run_users(server.url, bodies, USERS)
    assert [one.tokens for one in outcomes] == [TOKENS] * len(bodies), outcomes[0].error
    return len(bodies) * TOKENS / (time.perf_counter() - began)


def measure(program: str, folders: list[Path], options: argparse.Namespace) -> None:
    flags = f"--served-model-name base --max-model-len 2048 --enable-lora --max-loras {SLOTS}"
    modules = [f"{folder.name}={folder}" for folder in folders]
    with Server(show_log=False) as server:
        address = "--port", str(server.port)
        server.launch(
            program, "serve", options.model, *address, *flags.split(), "--lora-modules", *modules
        )
        wait_until(server.is_healthy, 1200)
        rng = np.random.default_rng(0)
        tokens_per_second(server, SLOTS, rng)
        rounds = [
            [tokens_per_second(server, adapters, rng) for adapters in CASES]
            for _ in range(options.rounds)
        ]
    print(Path(program).name)
    for adapters, speeds in zip(CASES, zip(*rounds, strict=True), strict=True):
        shares = ", ".join(f"{one / of[0]:.0%}" for one, of in zip(speeds, rounds, strict=True))
        print(f"  {adapters} adapters: {median(speeds):.0f} tokens/s; of the base's: {shares}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--peer", help="A program that takes vLLM's `serve MODEL FLAGS`.")
    parser.add_argument("--rounds", type=int, default=3, help="Turns of each case.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        base, folders = Reference(options.model), [Path(root, str(n)) for n in range(max(CASES))]
        for seed, folder in enumerate(folders):
            save_adapter(base, folder, seed, strength=0.02, r=16)
        del base
        for program in filter(None, (str(BIN / "rayloom"), options.peer)):
            measure(program, folders, options)


if __name__ == "__main__":
    main()
