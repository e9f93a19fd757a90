"""A CPU step's time by kernel, beside its floor: python -m perf.steps"""

import argparse
import time
from collections import defaultdict
from functools import partial
from statistics import median
from unittest.mock import patch

import torch

from engine.core import Engine
from engine.kernels.cpu.compiler.functions import multiply_add, vector
from engine.kernels.cpu.compiler.memory import forget_loads
from engine.kernels.cpu.compiler.packed import dot_pairs
from engine.kernels.cpu.compiler.values import Variable, loop, target
from engine.kernels.cpu.launcher import Grid, Kernel, Launcher, Launches
from engine.kernels.cpu.products.integers import Rounding, dot_for
from engine.kernels.cpu.products.matrices import MULTIPLY
from engine.kernels.cpu.threads import LAUNCH_WORDS
from engine.messages import Abort, SearchParams
from harness.engine.driving import random_prompts, request, start
from harness.engine.footprint import bytes_held
from harness.models.text import SMOLLM

ROUNDS = 5
# Requests, their prompts' tokens, and their other fields. The step after the prefill is timed.
DECODES = {
    "1 user": (1, 96, {}),
    "8 users": (8, 96, {}),
    "32 users": (32, 96, {}),
    "32 users with top_p": (32, 96, {"temperature": 1, "top_p": 0.9}),
    "30 beams": (1, 512, {"search": SearchParams(width=30)}),
    "128 beams": (1, 512, {"search": SearchParams(width=128)}),
}
_ITERATIONS, _TASKS, _TASK_FLOATS = 10**5, 512, 2**18
# What may add a product to a sum: the bits of an operand, and the instruction for a target.
INSTRUCTIONS = {
    "float32": (32, lambda _: multiply_add),
    "bfloat16": (16, lambda _: dot_pairs),
    "16-bit integers": (16, partial(dot_for, Rounding(16, 0, 0))),
    "8-bit integers": (8, partial(dot_for, Rounding(8, 0, 0))),
}


def _count_sums(target) -> int:
    return 3 * target.registers // 4


def _only_arithmetic(task, numbers, *, operands):
    add_product, lanes = INSTRUCTIONS[operands][1](target()), target().lanes
    factors = numbers if operands == "float32" else numbers.view(torch.int32)
    totals = factors if "integers" in operands else numbers
    sums = [Variable(totals.vector(index)) for index in range(_count_sums(target()))]
    left = factors.vector(0)
    for _ in loop(0, _ITERATIONS):
        forget_loads()  # LLVM would otherwise multiply integers once, ahead of the loop.
        for index, total in enumerate(sums):
            total.set(add_product(left, factors.vector(index * lanes), total))
    for index, total in enumerate(sums):
        (totals + (task.first_row + 1) * _TASK_FLOATS // 2)[index * lanes] = total


def _only_reading(task, numbers):
    streams = [Variable(vector(0.0)) for _ in range(4)]
    part, first = _TASK_FLOATS // len(streams), numbers + task.first_row * _TASK_FLOATS
    for at in loop(0, part, target().lanes):
        for index, total in enumerate(streams):
            total += first.vector(index * part + at)
    first[0] = sum(streams)


def only(kernel: Kernel, launches: Launches) -> Launches:
    chosen = Launches()
    for index, (one, grid) in enumerate(zip(launches.kernels, launches.grids, strict=True)):
        if one is kernel:
            chosen.add(one, grid, list(launches.words[index * LAUNCH_WORDS :][:LAUNCH_WORDS]))
    return chosen


class Profiler:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.runner = engine, engine.executor.runner
        self.launcher: Launcher = self.runner.kernels.launcher
        # One thread's own time is right on a busy machine too.
        self.clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
        numbers, target = torch.rand(_TASKS * _TASK_FLOATS), self.launcher.target

        def quickest_s(function, **constants) -> float:
            launch = partial(self.launcher.launch, Kernel(function), Grid(_TASKS), **constants)
            return min(self.timed(launch, numbers) for _ in range(5))

        self.bandwidth = numbers.nbytes / quickest_s(_only_reading)
        names = ["float32", *["bfloat16"] * target.bfloat16_dot]
        names += ["16-bit integers", "8-bit integers"] * target.multiplies_bytes
        bits_in_all = 32 * target.lanes * _count_sums(target) * _ITERATIONS * _TASKS
        self.rates = {
            name: 2
            * bits_in_all
            / INSTRUCTIONS[name][0]
            / quickest_s(_only_arithmetic, operands=name)
            for name in names
        }

    def timed(self, work, *arguments) -> float:
        began = self.clock()
        work(*arguments)
        return self.clock() - began

    def next_step(self) -> dict[str, float]:
        """Seconds by kernel. The step's graph runs once more for each of its kernels alone."""
        runs, seconds, run = [], defaultdict(float), self.launcher.run_launches

        def noting(launches: Launches, rows: int) -> None:
            runs.append((launches, rows, self.timed(run, launches, rows)))

        with patch.object(self.launcher, "run_launches", noting):
            seconds["step"] = self.timed(self.engine.step) + self.timed(self.engine.step)
        seconds["host and torch"] = seconds["step"] - sum(took for *_, took in runs)
        for launches, rows, took in runs:
            # Products alone overflow, so they come after the kernel that fills the cache.
            for kernel in sorted(dict.fromkeys(launches.kernels), key=lambda one: one is MULTIPLY):
                name, is_graph = kernel.function.__name__.strip("_"), len(launches.kernels) > 1
                seconds[name] += self.timed(run, only(kernel, launches), rows) if is_graph else took
        return seconds

    def decode(self, count: int, tokens: int, fields: dict) -> list[dict[str, float]]:
        prompts = random_prompts([tokens] * count, 49000)
        for number, prompt in enumerate(prompts):
            self.engine.receive(request(prompt, 17, first_id=number, **fields))
        for _ in range(2 * (count * tokens // self.runner.limits.max_step_tokens + 2)):
            self.engine.step()
        steps = [self.next_step() for _ in range(ROUNDS)]
        self.engine.receive(Abort(range(count)))
        return steps

    def prefill(self, tokens: int) -> list[dict[str, float]]:
        self.engine.receive(request(random_prompts([tokens], 49000, seed=1)[0], 1))
        return [self.next_step() for _ in range(tokens // self.runner.limits.max_step_tokens)]

    def floor_s(self, rows: int, head_rows: int) -> float:
        """The matrices alone, bound by their instruction or by memory, whichever is slower."""
        shape, model = self.runner.model.shape, self.runner.model
        products = [
            (model.layers[0].attention._qkv._matrix, shape.layer_parameters * rows),
            (model.head.matrix, shape.vocab_size * shape.hidden_size * head_rows),
        ]
        arithmetic_s = sum(2 * work / self.rates[operands_of(matrix)] for matrix, work in products)
        layers = [(layer.attention, layer.mlp) for layer in model.layers]
        # The RoPE table is the one tensor here of which a step reads next to nothing.
        size = bytes_held([layers, model.head]) - layers[0][0]._rope_table.nbytes
        return max(arithmetic_s, size / self.bandwidth)


def operands_of(matrix) -> str:
    if rounding := matrix._rounding:
        return f"{rounding.bits}-bit integers"
    return "bfloat16" if matrix.packed.dtype == matrix._input_dtype == torch.bfloat16 else "float32"


def show(name: str, steps: list[dict[str, float]], floor_s: float) -> None:
    parts = (f"{key} {1e3 * median(step[key] for step in steps):.1f}" for key in steps[-1])
    print(f"{name}, ms: floor {1e3 * floor_s:.1f},", ", ".join(parts), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--only", nargs="+", choices=[*DECODES, "prefill"])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    settings = {"block_size": 16, "max_model_len": 2048, "num_gpu_blocks_override": 400}
    settings |= {"dtype": options.dtype, "quantization": options.quantization}
    profiler = Profiler(start(options.model, **settings))
    rates = (f"{rate / 1e9:.0f} in {name}" for name, rate in profiler.rates.items())
    print(
        f"the machine: {profiler.bandwidth / 1e9:.1f} GB/s. Billions of operations a second:",
        ", ".join(rates),
    )
    for name in options.only or [*DECODES, "prefill"]:
        if name == "prefill":
            show(
                "512 tokens of a prompt of 1,536", profiler.prefill(1536), profiler.floor_s(512, 0)
            )
        else:
            count, _, fields = DECODES[name]
            rows = fields["search"].width if "search" in fields else count
            show(name, profiler.decode(*DECODES[name]), profiler.floor_s(rows, rows))


if __name__ == "__main__":
    main()
