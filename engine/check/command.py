"""Runs the checks in order, and prints a line for each."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from engine.check import kernels, steps
from engine.check.floor import Floor, StepShape
from engine.check.followers import with_followers
from engine.check.report import Report, Timing
from engine.config import EngineConfig, StartupError
from engine.container import usable_cores
from engine.execution.executor import DeviceExecutor
from engine.execution.startup.device import listed_gpus, name_of, why_no_gpu
from engine.execution.startup.kernels import load_triton
from engine.execution.startup.memory import free_bytes
from engine.execution.startup.runner import start_runner
from engine.kernels.cpu.compiler.target import host_target
from engine.kernels.reference.verification import Verdict
from engine.messages import VisionSpec
from engine.models.checkpoints.files import one_line
from engine.models.info import read_info
from engine.models.loading import Loader
from engine.progress import gib
from engine.sharding.ranks import Ranks

# The built-in model has the shape of Llama 3.2 1B on a GPU, and of SmolLM2-135M on a CPU.
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
_HEADS = ("num_attention_heads", "num_key_value_heads")
_BUILT_IN = {"cuda": (16, 2048, 8192, 128256, 32, 8), "cpu": (30, 576, 1536, 49152, 9, 3)}


def check(
    config: EngineConfig, vision: VisionSpec | None, built_in_model: bool, report_file: Path | None
) -> int:
    """Returns the exit status. With `built_in_model`, the config's own model is not read."""
    report = Report(config, report_file)
    try:
        device = _check_machine(config, report)
        config = config.model_copy(update={"device": device.type})
        with torch.inference_mode(), _model(config, built_in_model) as with_model:
            read_info(with_model)  # What it refuses, it would refuse on every rank.
            with with_followers(with_model, vision, report) as ranks:
                _check_engine(with_model, vision, ranks, report)
    except StartupError as error:
        report.add("start", Verdict(False, str(error)))
    except RuntimeError as error:  # CUDA's errors are of this type
        report.add("device", Verdict(False, one_line(error)))
    except Exception as error:
        report.add("check", Verdict(False, f"{type(error).__name__}: {one_line(error)}"))
        raise
    report.finish()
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
    fixed = {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": 2**15}
    fixed["dtype"] = "bfloat16"  # As random weights are, which a CPU's floor must know.
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(fields | fixed))
        yield config.model_copy(update={"model": folder, "load_format": "dummy"})


def _check_engine(
    config: EngineConfig, vision: VisionSpec | None, ranks: Ranks, report: Report
) -> None:
    began = time.monotonic()
    started = start_runner(config, vision, ranks)
    runner = started.runner
    tokens = started.capacity.num_whole_blocks * config.block_size
    dtype = name_of(runner.kernels.cache_dtype)
    report.note("start", f"{time.monotonic() - began:.0f} s, with {dtype} KV for {tokens:,} tokens")
    for name, verdict in started.verdicts.items():
        report.add(name, verdict)
    kernels.check_kernels(runner, report)

    executor = DeviceExecutor(started)
    if runner.has_graphs:
        report.add("steps with graphs", steps.verify_answers(executor))
    with executor.graphs_off():
        report.add("steps without", steps.verify_answers(executor))
    if executor.capacity.speculation:
        report.add("steps with drafts", steps.verify_drafts(executor))
    if runner.draft:
        report.add("the draft model", steps.verify_draft_model(executor))
    if runner.drafter:
        report.add("the draft head", steps.verify_draft_model(executor))

    loader = Loader(config, read_info(config), vision, ranks)
    floor = Floor(runner, loader.weight_bytes(runner.device, runner.kernels.dtype))
    speeds = f"{floor.bytes_per_s / 1e9:,.0f} GB/s, and multiplies at {floor.flops / 1e12:,.2f}"
    report.note("speed", f"The device reads {speeds} TFLOP/s")
    for shape in steps.TIMED_SHAPES[runner.device.type]:
        _check_shape(shape, executor, floor, report)
    for name in kernels.FORMATS:
        kernels.check_format(name, config, runner, floor, report)


def _check_shape(shape: StepShape, executor: DeviceExecutor, floor: Floor, report: Report) -> None:
    if not steps.fits(shape, executor.capacity):
        report.note(str(shape), "is left out, as this engine has no room for it")
        return
    with_graphs = steps.run(executor, shape) if executor.runner.has_graphs else None
    with executor.graphs_off():
        without = steps.run(executor, shape)
    seconds = with_graphs.seconds if with_graphs else None
    report.add_timing(str(shape), Timing(floor.of_step(shape), seconds, without.seconds))
    if not shape.is_prefill:
        report.add(str(shape), steps.verify_texts(executor, (with_graphs or without).texts))
