"""What each method of speculation gains and costs, over HTTP: python -m perf.speculation

One Rayloom serves the model once for each method, so they take turns at every request. With --peer,
a program that takes vLLM's command line is measured too, with one server after another.
`perf.train_head` makes a head for --head.
"""

import argparse
import json
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, cycle, islice
from typing import NamedTuple

import numpy as np
from transformers import AutoTokenizer

from engine.core import Engine
from engine.scheduling.scheduler import Scheduler
from harness.engine.driving import generate, start
from harness.models.text import SMOLLM
from harness.serving.server import Server, wait_until
from perf.train_head import TASKS

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
METHODS = {
    "off": None,
    "ngram": {"method": "ngram", "num_speculative_tokens": 5},
    "draft": {"method": "draft_model", "model": SMOLLM, "num_speculative_tokens": 5},
    "eagle3": {"method": "eagle3", "num_speculative_tokens": 5},
}
# Of draft tokens, in the names of the counters.
KINDS = "accepted", "draft"
EDITS = [
    "Correct the spelling in this text, and change nothing else.\n\nThe harbour town wakes early. "
    "Fishing boats leave before dawn, and by seven the market is allready full of buyers from the "
    "restaurants. The old lighthouse, which was bilt in 1874, still stands at the end of the pier, "
    "although it no longer guides any ships. Visitors can climb its ninety steps for a view of the "
    "whole bay. In winter the storms are so fierce that the ferry often stays in port for days, "
    "and the islanders must relie on their own stores of food and fuel.",
    "Rename the variable `acc` to `total` in this function, and give the whole function.\n\n"
    "```python\ndef weighted_mean(values, weights):\n    if len(values) != len(weights):\n"
    '        raise ValueError("there must be one weight for each value")\n    acc = 0.0\n'
    "    for value, weight in zip(values, weights):\n        if weight < 0:\n"
    '            raise ValueError("a weight may not be negative")\n        acc += value * weight\n'
    "    return acc / sum(weights)\n```",
    "Change every Tuesday to Thursday in this notice, and give the whole notice.\n\nThe library "
    "will be closed on Tuesday while the heating is repaired. Books that are due on Tuesday may be "
    "returned a day later without a fine. The reading group, which usually meets on Tuesday "
    "evening, will gather in the community hall across the road instead. We are sorry for the "
    "trouble, and we thank you for your patience while the work is done.",
]
QUESTIONS = [
    "Explain how a bicycle stays upright.",
    "Give me three tips for a job interview.",
    "Write a short note to a neighbour about a lost cat.",
    "What is the difference between a list and a tuple in Python?",
    "What should I see on a weekend in Lisbon?",
    "Why did the Roman Empire split in two?",
]
NEW_TOPICS = "whales", "knitting", "tea", "Rome", "recycling", "football", "bridges", "painting"


class Workload(NamedTuple):
    users: int
    # None stands for a prompt of random tokens.
    prompts: list[str | None]
    max_tokens: int
    temperature: float = 0


WORKLOADS = {
    "editing": Workload(1, EDITS, 160),
    "chat": Workload(1, QUESTIONS, 100),
    # The kinds of question that `perf.train_head` asks, on topics that it does not.
    "familiar chat": Workload(1, list(map(str.format, TASKS.split("|"), NEW_TOPICS)), 100),
    "sampled chat": Workload(1, QUESTIONS, 100, 0.7),
    "random prompts": Workload(1, [None] * 12, 32, 1),
    "32 users, chat": Workload(32, list(islice(cycle(QUESTIONS), 32)), 48, 0.7),
    "32 users, random prompts": Workload(32, [None] * 32, 48, 1),
}


def random_tokens(seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(100, 49000, 64).tolist()


def ask(server: Server, model: str, load: Workload, prompt: str | None, seed: int) -> list[int]:
    # A salt of its own keeps each round from the prefix cache.
    own = {"return_token_ids": True, "cache_salt": f"{seed}"}
    fields = {"model": model, "max_tokens": load.max_tokens, "temperature": load.temperature}
    if prompt is None:
        reply = server.client.completions.create(
            prompt=random_tokens(seed), seed=seed, extra_body=own | {"ignore_eos": True}, **fields
        )
    else:
        messages = [{"role": "user", "content": prompt}]
        reply = server.client.chat.completions.create(
            messages=messages, seed=seed, extra_body=own, **fields
        )
    return reply.choices[0].token_ids


def run(server: Server, models: list[str], load: Workload, rounds: int) -> dict[str, list]:
    """For each model: the tokens of every answer, and the seconds of every turn."""
    results, seeds = defaultdict(lambda: [[], []]), count()
    with ThreadPoolExecutor(load.users) as users:
        for turn in range(rounds * len(load.prompts) // load.users):
            prompts = list(islice(cycle(load.prompts), turn * load.users, (turn + 1) * load.users))
            jobs = [(load, prompt, next(seeds)) for prompt in prompts]
            for model in np.roll(models, turn).tolist():
                began = time.perf_counter()
                answers = [users.submit(ask, server, model, *job) for job in jobs]
                results[model][0] += [answer.result() for answer in answers]
                results[model][1].append(time.perf_counter() - began)
    return results


def count_drafts(server: Server, model: str) -> np.ndarray:
    """Those that were right, and all."""
    time.sleep(2)  # for the engine's next report
    names = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in KINDS)
    return np.array(server.metrics(*names, model_name=model))


def report(name: str, results: dict[str, list], drafts: dict[str, np.ndarray]) -> None:
    speeds = {key: sum(map(len, one[0])) / sum(one[1]) for key, one in results.items()}
    line = f"  {name}: {speeds['off']:.1f} tokens/s without"
    for method in [one for one in METHODS if one in results and one != "off"]:
        same = np.mean([a == b for a, b in zip(results[method][0], results["off"][0], strict=True)])
        line += f"; {method} {speeds[method] / speeds['off']:.2f} times, {same:.0%} the same"
        line += ", {:.0f} of {:.0f} draft tokens accepted".format(*drafts[method])
    print(line, flush=True)


def chosen_methods(options: argparse.Namespace) -> dict[str, dict | None]:
    methods = METHODS | {"eagle3": METHODS["eagle3"] | {"model": options.head}}
    return {
        name: methods[name] for name in ("off", *options.methods, *["eagle3"] * bool(options.head))
    }


def measure_rayloom(options: argparse.Namespace) -> None:
    methods = chosen_methods(options)
    models = [
        {"model": options.model, "served_model_name": name, "speculative_config": config}
        for name, config in methods.items()
    ]
    with Server(show_log=False) as server:
        server.client.timeout = 1200
        server.serve_run(
            model=None, models=models, engine_cpus=0.25, max_model_len=2048, dtype=options.dtype
        )
        wait_until(lambda: all(map(server.is_healthy, methods)), 600)
        print("Rayloom")
        for name in options.workloads:
            before = {one: count_drafts(server, one) for one in methods}
            results = run(server, list(methods), WORKLOADS[name], options.rounds)
            report(name, results, {one: count_drafts(server, one) - before[one] for one in methods})


def with_and_without(options: argparse.Namespace, config: dict) -> tuple[Engine, Engine]:
    """They share their weights, since two copies in memory can differ in speed by 5%."""
    sizes = {"block_size": 16, "max_model_len": 512, "num_gpu_blocks_override": 400}
    settings = {"dtype": options.dtype, "enable_prefix_caching": False, **sizes}
    engine = start(options.model, speculative_config=config, **settings)
    capacity = engine.executor.capacity
    # With these limits, a head does not fill its cache either.
    plain = replace(capacity, speculation=None, limits=replace(capacity.limits, max_tokens_ahead=0))
    return engine, Engine(Scheduler(plain, prefix_caching=False), engine.executor)


def time_in_process(options: argparse.Namespace) -> None:
    """Only the engine's own thread's time counts, so this can show a cost of a few percent."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def job(load: Workload, prompt: str | None, seed: int) -> dict:
        fields = {"max_tokens": load.max_tokens, "temperature": load.temperature, "seed": seed}
        if prompt is None:
            return fields | {"prompt": random_tokens(seed)}
        chat = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        return fields | {"prompt": tokens, "stop_token_ids": (tokenizer.eos_token_id,)}

    def drafts_of(engine: Engine) -> np.ndarray:
        return np.array([engine.snapshot.counters[f"{one}_tokens"] for one in KINDS])

    print("Rayloom's engine")
    for method, config in list(chosen_methods(options).items())[1:]:
        engines = dict(zip((method, "off"), with_and_without(options, config), strict=True))
        for name in options.workloads:
            load, before = WORKLOADS[name], drafts_of(engines[method])
            results, numbered = (
                defaultdict(lambda: [[], []]),
                enumerate(load.prompts * options.rounds),
            )
            while jobs := [job(load, one, seed) for seed, one in islice(numbered, load.users)]:
                # They take turns to go first.
                for key, engine in (engines := dict(reversed(engines.items()))).items():
                    began = time.thread_time()
                    results[key][0] += generate(engine, jobs)
                    results[key][1].append(time.thread_time() - began)
            report(name, results, {method: drafts_of(engines[method]) - before})


def measure_peer(options: argparse.Namespace) -> None:
    results, drafts = defaultdict(dict), defaultdict(dict)
    for method, config in chosen_methods(options).items():
        flags = ["--served-model-name", method, "--max-model-len", "2048", "--dtype", options.dtype]
        flags += ["--speculative-config", json.dumps(config)] if config else []
        with Server(show_log=False) as server:
            server.client.timeout = 1200
            server.launch(options.peer, "serve", options.model, "--port", f"{server.port}", *flags)
            try:
                wait_until(server.is_healthy, 1200)
            except AssertionError:
                print(f"The peer does not start with {method}:\n{server.log[-3000:]}")
                continue
            ask(server, method, Workload(1, [], 8), QUESTIONS[0], 10**6)
            for name in options.workloads:
                before = count_drafts(server, method)
                results[name] |= run(server, [method], WORKLOADS[name], options.rounds)
                drafts[name][method] = count_drafts(server, method) - before
    print("The peer")
    for name, found in results.items():
        report(name, found, drafts[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="It must have SmolLM2's vocabulary.")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument(
        "--methods", nargs="*", choices=("ngram", "draft"), default=("ngram", "draft")
    )
    parser.add_argument("--head", help="An EAGLE-3 head for the model, to measure too.")
    parser.add_argument("--peer", help="A program that takes vLLM's `serve MODEL FLAGS`.")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=1, help="Of each workload's prompts.")
    parser.add_argument("--no-server", action="store_true", help="Time engines in this process.")
    options = parser.parse_args()
    (time_in_process if options.no_server else measure_rayloom)(options)
    if options.peer:
        measure_peer(options)


if __name__ == "__main__":
    main()
