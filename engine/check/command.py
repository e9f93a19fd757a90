"""Runs the checks in order, and prints a line for each."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from engine.check import steps
from engine.check.followers import with_followers
from engine.check.steps import Floor
from engine.config import EngineConfig, StartupError
from engine.container import usable_cores
from engine.execution.executor import DeviceExecutor
from engine.execution.runner import Runner
from engine.execution.startup.device import listed_gpus, name_of, why_no_gpu
from engine.execution.startup.kernels import load_triton
from engine.execution.startup.memory import free_bytes
from engine.execution.startup.observing import observe
from engine.execution.startup.runner import start_runner
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.compiler.target import host_target
from engine.kernels.reference.verification import Verdict, kernels_used, verify_kernel
from engine.messages import VisionSpec
from engine.models.checkpoints.files import one_line
from engine.models.info import read_info
from engine.models.loading import Loader
from engine.progress import gib
from engine.sharding.ranks import ALONE, Ranks

# The built-in model has the shape of Llama 3.2 1B on a GPU, and of SmolLM2-135M on a CPU.
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
_HEADS = ("num_attention_heads", "num_key_value_heads")
_BUILT_IN = {"cuda": (16, 2048, 8192, 128256, 32, 8), "cpu": (30, 576, 1536, 49152, 9, 3)}


class Report:
    def __init__(self) -> None:
        self.faults: list[str] = []

    def add(self, name: str, verdict: Verdict) -> None:
        print(f"{'ok' if verdict.passed else 'FAULT':<6}{name:<20}{verdict.finding}", flush=True)
        if not verdict.passed:
            self.faults.append(name)

    def note(self, name: str, finding: str) -> None:
        self.add(name, Verdict(True, finding))


def check(config: EngineConfig, vision: VisionSpec | None, built_in_model: bool) -> int:
    """Returns the exit status. With `built_in_model`, the config's own model is not read."""
    report = Report()
    try:
        device = _check_machine(config, report)
        config = config.model_copy(update={"device": device.type})
        with torch.inference_mode(), _model(config, built_in_model) as with_model:
            read_info(with_model)  # What it refuses, it would refuse on every rank.
            with with_followers(with_model, vision) as ranks:
                _check_engine(with_model, vision, ranks, report)
    except StartupError as error:
        report.add("start", Verdict(False, str(error)))
    except RuntimeError as error:  # CUDA's errors are of this type
        report.add("device", Verdict(False, one_line(error)))
    print(f"Faults: {', '.join(report.faults)}." if report.faults else "No faults.")
    return int(bool(report.faults))


def _check_machine(config: EngineConfig, report: Report) -> torch.device:
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    software = f"torch {torch.__version__}"
    if on_gpu:
        card = "{} (sm_{}{})".format(
            torch.cuda.get_device_name(), *torch.cuda.get_device_capability()
        )
        driver = next(iter(listed_gpus()), ", driver unknown").partition(", ")[2]
        report.note("driver", f"{card}, {driver}, {software}")
        if config.gpu_kernels != "torch":
            report.add("compiler", _try_triton(device))
    else:
        if config.device == "cuda" or (config.device == "auto" and listed_gpus()):
            report.add("driver", Verdict(False, why_no_gpu()))
        target, threads = host_target(), min(torch.get_num_threads(), usable_cores())
        torch.set_num_threads(threads)
        report.note(
            "processor", f"{target.cpu}, {threads} threads of {target.lanes} lanes, {software}"
        )
    report.note("memory", f"{gib(free_bytes(device))} free")
    return device


def _try_triton(device: torch.device) -> Verdict:
    try:
        load_triton(device, torch.float32)
    except StartupError as error:
        return Verdict(False, str(error))
    import triton

    return Verdict(True, f"Triton {triton.__version__} has built its launcher")


@contextmanager
def _model(config: EngineConfig, built_in: bool) -> Iterator[EngineConfig]:
    if not built_in:
        yield config
        return
    fields = dict(zip(_SIZES + _HEADS, _BUILT_IN[config.device], strict=True))
    fixed = {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": 8192}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(fields | fixed))
        yield config.model_copy(update={"model": folder, "load_format": "dummy"})


def _check_engine(
    config: EngineConfig, vision: VisionSpec | None, ranks: Ranks, report: Report
) -> None:
    began = time.monotonic()
    started = start_runner(config, vision, ranks)
    runner, verdicts = started.runner, started.verdicts
    tokens = started.capacity.num_whole_blocks * config.block_size
    dtype = name_of(runner.kernels.cache_dtype)
    report.note("start", f"{time.monotonic() - began:.0f} s, with {dtype} KV for {tokens:,} tokens")
    for name, verdict in (verdicts or _verify_cpu_kernels(runner)).items():
        report.add(name, verdict)

    executor = DeviceExecutor(started)
    if runner.has_graphs:
        report.add("steps with graphs", steps.verify_answers(executor))
    with executor.graphs_off():
        report.add("steps without", steps.verify_answers(executor))
    if executor.capacity.speculation:
        report.add("steps with drafts", steps.verify_drafts(executor))
    if runner.draft:
        report.add("the draft model", steps.verify_draft_model(executor))

    floor = Floor(runner, Loader(config, read_info(config), vision, ranks))
    print(f"\nThe device reads {floor.bytes_per_s / 1e9:,.0f} GB/s,", end=" ")
    print(f"and multiplies at {floor.flops / 1e12:,.2f} TFLOP/s.")
    print(f"{'A step, in ms':<34}{'floor':>9}{'graphs':>9}{'without':>9}")
    for shape in steps.timed_shapes(executor):
        with_graphs = f"{1e3 * steps.time_step(executor, shape):.2f}" if runner.has_graphs else "-"
        with executor.graphs_off():
            without = 1e3 * steps.time_step(executor, shape)
        print(f"{shape!s:<34}{1e3 * floor.seconds(shape):>9.2f}{with_graphs:>9}{without:>9.2f}")
    print()


def _verify_cpu_kernels(runner: Runner) -> dict[str, Verdict]:
    """A GPU's are verified at every start."""
    if not isinstance(runner.kernels, CpuKernels):
        return {}
    if runner.ranks is not ALONE:  # A forward pass on one rank would wait for the others.
        return {}
    workload = observe(runner.model, runner.kernels, runner.limits.block_size)
    kernels = {one: verify_kernel(one, runner.kernels, workload) for one in kernels_used(workload)}
    return kernels | {"page moves": runner.host_pages.verify()}
