"""Memory, perplexity and one user's speed, for checkpoints of one model. The first is the baseline.

python -m perf.quantized MODEL MODEL,quantization=int8 FOLDER FOLDER,kv_cache_dtype=fp8
"""

import argparse
import math
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from statistics import median

import psutil
import torch
from transformers import AutoTokenizer

from engine.config import EngineConfig
from engine.execution.startup.device import choose_dtype
from engine.kernels.cpu.backend import CpuKernels
from engine.models.info import read_info
from engine.models.loading import Loader
from harness.engine.driving import logits_seen, random_prompts, request, start
from harness.engine.footprint import bytes_held
from harness.serving.server import Server
from perf.measuring import measure

MIB, CONTEXT, TEXTS = 2**20, 512, 8


def memory_of_loading(model: str, settings: dict[str, str]) -> tuple[float, float]:
    """In MiB: the packed weights, and the most that loading adds to the process."""
    config = EngineConfig(model=model, max_model_len=2048, **settings)
    loader = Loader(config, info := read_info(config), None)
    kernels = CpuKernels(
        dtype := choose_dtype(config, torch.device("cpu"), "", info.format.encoding)
    )
    before = psutil.Process().memory_info().rss
    decoder, _ = loader.load(kernels, dtype)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return bytes_held(decoder) / MIB, (peak - before) / MIB


def perplexity(model: str, settings: dict[str, str]) -> float:
    """Of evenly spaced passages from Python's own language reference."""
    tokens = AutoTokenizer.from_pretrained(model).encode(" ".join(topics.values()), verbose=False)
    engine, losses = start(model, max_model_len=CONTEXT + 1, **{"dtype": "auto"} | settings), []
    for number in range(1, TEXTS + 1):
        text = tokens[number * len(tokens) // (TEXTS + 1) :][:CONTEXT]
        logits, _ = logits_seen(engine, {"prompt": text, "max_tokens": 1, "salt": bytes([number])})
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(text[1:])))
    return math.exp(torch.stack(losses).mean())


def step_seconds(cases: list[tuple[str, dict[str, str]]]) -> list[float]:
    """Of one user's decode step with no server. The engines take turns, as memory's pace drifts."""
    sizes = {"block_size": 16, "max_model_len": 256, "num_gpu_blocks_override": 16, "dtype": "auto"}
    engines, seconds = [start(model, **sizes | settings) for model, settings in cases], []
    for engine in engines:
        engine.receive(request(random_prompts([32])[0], 64))
    while not engines[0].idle:
        seconds.append([])
        for engine in engines:
            began = time.perf_counter()
            while not engine.step():
                pass
            seconds[-1].append(time.perf_counter() - began)
    return [median(of_engine) for of_engine in zip(*seconds, strict=True)]


def tokens_per_second(model: str, settings: dict[str, str]) -> float:
    """Through `serve run`, from the median time between one user's tokens."""
    with Server(show_log=False) as server:
        server.serve_run(model=model, max_model_len=2048, **settings)
        return 1e3 / measure(server, 1, 3, 32, 64, model=model)["median_tpot_ms"]


def in_a_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+", help="A model, and settings after commas.")
    parser.add_argument("--rounds", type=int, default=1, help="Turns of each server. 0 for none.")
    parser.add_argument("--perplexity", action=argparse.BooleanOptionalAction, default=True)
    options, cases = parser.parse_args(), {}
    for checkpoint in options.checkpoints:
        model, *settings = checkpoint.split(",")
        cases[checkpoint] = case = model, dict(setting.split("=") for setting in settings)
        packed, peak = in_a_new_process(memory_of_loading, *case)
        print(f"{checkpoint}: {packed:,.0f} MiB, {peak / packed:.2f} times that at the peak")
        if options.perplexity:
            print(f"{checkpoint}: perplexity {in_a_new_process(perplexity, *case):.2f}", flush=True)
    steps = in_a_new_process(step_seconds, list(cases.values()))
    for checkpoint, step in zip(cases, steps, strict=True):
        print(
            f"{checkpoint}: a step takes {1e3 * step:.1f} ms, {steps[0] / step:.2f} times as fast"
        )
    rounds = [[tokens_per_second(*case) for case in cases.values()] for _ in range(options.rounds)]
    for checkpoint, speeds in zip(cases, zip(*rounds, strict=True), strict=False):
        ratios = [speed / one[0] for speed, one in zip(speeds, rounds, strict=True)]
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{checkpoint}: {median(speeds):.1f} tokens/s; times the first, by round: {each}")


if __name__ == "__main__":
    main()
