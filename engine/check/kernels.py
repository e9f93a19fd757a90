"""Single kernels, beyond what a start tries: long contexts, and each format of weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from engine.check.floor import Floor, input_dtype, least_seconds
from engine.check.report import Report, Timing
from engine.config import EngineConfig
from engine.execution import graphs
from engine.execution.runner import Runner
from engine.execution.startup.kernels import KernelChooser
from engine.execution.startup.observing import observe
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface import Kernels, Matrix
from engine.kernels.quantized import NVFP4, Encoding, QuantizedWeight, Weight, quantize
from engine.kernels.reference.backend import TorchKernels
from engine.kernels.reference.verification import (
    FP8_TOLERANCE,
    TOLERANCES,
    Verdict,
    compare,
    kernels_used,
    verify_kernel,
)
from engine.kernels.reference.workload import KernelWorkload
from engine.sharding.ranks import ALONE

LONG_CONTEXTS = 8000, 32_000
# A matrix's outputs and inputs, and the rows that it is tried on.
_MATRIX = {"cuda": (8192, 4096), "cpu": (2048, 1024)}
_ROWS = {"cuda": (1, 16, 32, 64, 2048), "cpu": (1, 64)}
# Copies of a matrix take turns, which have so many bytes between them that no cache holds them.
_TIMED_BYTES = {"cuda": 256 * 2**20, "cpu": 32 * 2**20}
_GROUP = 128


def _in_blocks(floats: Tensor) -> QuantizedWeight:
    weight = quantize(floats, Encoding("fp8", _GROUP))
    return replace(weight, scales=weight.scales[::_GROUP].repeat_interleave(_GROUP, 0))


def _with_zeros(floats: Tensor) -> QuantizedWeight:
    weight = quantize(floats, Encoding("int4", _GROUP))
    zeros = torch.randint_like(weight.scales, 6, 10, dtype=torch.int8)
    return replace(weight, scales=weight.scales.half(), zeros=zeros)


FORMATS: dict[str, Callable[[Tensor], Weight]] = {
    "float": lambda floats: floats,
    "fp8": partial(quantize, encoding=Encoding("fp8")),
    "block fp8": _in_blocks,
    "int8": partial(quantize, encoding=Encoding("int8")),
    "int4": _with_zeros,
    "mxfp4": partial(quantize, encoding=Encoding("fp4", 32)),
    "nvfp4": partial(quantize, encoding=NVFP4),
}


def check_kernels(runner: Runner, report: Report) -> None:
    if runner.ranks is not ALONE:  # A forward pass on one rank would wait for the others.
        return
    workload = observe(runner.model, runner.kernels, runner.limits.block_size)
    if isinstance(runner.kernels, CpuKernels):  # A GPU's are verified at every start.
        for kernel in kernels_used(workload):
            report.add(kernel, verify_kernel(kernel, runner.kernels, workload))
        report.add("page moves", runner.host_pages.verify())
    reference = TorchKernels(runner.device, runner.kernels.dtype, runner.kernels.cache_dtype)
    for tokens in LONG_CONTEXTS:
        outputs = (_attend(one, workload, tokens) for one in (runner.kernels, reference))
        verdict = compare(list(zip(*outputs, strict=True)), TOLERANCES[runner.kernels.dtype])
        report.add(f"attention at {tokens:,} tokens", verdict)


def _attend(kernels: Kernels, workload: KernelWorkload, tokens: int) -> list[Tensor]:
    """A decode row and a chunk. In whole steps of a random model, far keys count for too little."""
    layout, num_blocks = workload.layout([tokens - 1], [range(tokens - 20, tokens)])
    outputs = []
    for layers in workload.attentions:
        cache = workload.random_keys(layers.cache, num_blocks, kernels.transposed_keys)
        queries = workload.random_queries(layers.cache, len(layout.slots))
        attend = partial(kernels.attention(layout, layers.cache).attend, queries, cache)
        outputs += [attend(one, layers.sinks).clone() for one in layers.specs]
    return outputs


def check_format(
    name: str, config: EngineConfig, runner: Runner, floor: Floor, report: Report
) -> None:
    """Verifies and times the product that a checkpoint's matrix in this format would get."""
    device, kernels = runner.device, runner.kernels
    outputs, inputs = _MATRIX[device.type]
    torch.manual_seed(0)
    weight = FORMATS[name]((torch.randn(outputs, inputs, device=device) / 32).to(kernels.dtype))
    stored = weight if isinstance(weight, Tensor) else weight.codes
    floats = weight.float() if isinstance(weight, Tensor) else weight.dequantized()
    chooser = KernelChooser(config, kernels)
    copies = [kernels.pack(weight, None) for _ in range(_TIMED_BYTES[device.type] // stored.nbytes)]
    pairs = []
    for rows in _ROWS[device.type]:
        x = torch.randn(rows, inputs, device=device).to(input_dtype(runner))
        pairs.append((copies[0].multiply(x).clone(), x.float() @ floats.T))
        least = floor.seconds(stored.nbytes, rows * floats.numel())
        label = f"{name} weights, {rows:,} row{'s' * (rows > 1)}"
        report.add_timing(label, _time_product(copies, x, least))
    verdict = compare(pairs, FP8_TOLERANCE if "fp8" in name else TOLERANCES[kernels.dtype])
    for product, (passed, finding) in chooser.verdicts.items():
        verdict = verdict if passed else Verdict(False, f"{product} {finding}")
    report.add(f"{name} weights", verdict)


def _time_product(copies: list[Matrix], x: Tensor, floor: float) -> Timing:
    def multiply() -> None:
        for matrix in copies:
            matrix.multiply(x)

    def seconds(work: Callable[[], None]) -> float:
        return least_seconds(work, x.device) / len(copies)

    with_graph = None if x.is_cpu else seconds(graphs.capture(multiply, None).replay)
    return Timing(floor, with_graph, seconds(multiply))
