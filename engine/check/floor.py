"""The least time that some work could take on this device, by its bytes or by its arithmetic."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from engine.execution.outputs.pending import Milestone
from engine.execution.runner import Runner
from engine.kv_cache import KVCacheSpec
from engine.models.loading import WeightBytes


class StepShape(NamedTuple):
    """Sequences or beams that decode after so many tokens, or else a whole prompt."""

    tokens: int
    sequences: int = 1
    are_beams: bool = False
    is_prefill: bool = False

    def __str__(self) -> str:
        if self.is_prefill:
            return f"a prompt of {self.tokens:,} tokens"
        kind = "beams" if self.are_beams else "decoding"
        return f"{self.sequences} {kind} at {self.tokens:,} tokens"


def least_seconds(work: Callable[[], object], device: torch.device) -> float:
    best, repeats = float("inf"), 1 if device.type == "cpu" else 20
    for _ in range(5):
        Milestone(device).wait()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        Milestone(device).wait()
        best = min(best, time.perf_counter() - began)
    return best / repeats


def input_dtype(runner: Runner) -> torch.dtype:
    """Of the rows that a matrix multiplies."""
    return torch.float32 if runner.device.type == "cpu" else runner.kernels.dtype


class Floor:
    def __init__(self, runner: Runner, weight_bytes: WeightBytes) -> None:
        self._shape, self._bytes = runner.model.shape, weight_bytes
        self._block_format, device = runner.cache_layout.format, runner.device

        numbers = torch.ones(2**26, device=device)
        self.bytes_per_s = numbers.nbytes / least_seconds(numbers.sum, device)
        size = 1024 if device.type == "cpu" else 4096
        rows = torch.randn(size, size, device=device).bfloat16()
        matrix, rows = runner.kernels.pack_table(rows), rows.to(input_dtype(runner))
        self.flops = 2 * size**3 / least_seconds(lambda: matrix.multiply(rows), device)

    def seconds(self, read_bytes: float, multiplications: float) -> float:
        return max(read_bytes / self.bytes_per_s, 2 * multiplications / self.flops)

    def of_step(self, step: StepShape) -> float:
        rows = step.tokens if step.is_prefill else step.sequences
        shape, sizes, format = self._shape, self._bytes, self._block_format
        # A row goes through this share of the experts. The fewest are read if all rows agree.
        share = shape.router.top_k / shape.router.num_experts if shape.router else 0
        parameters = shape.layer_parameters - shape.expert_parameters * (1 - share)
        multiplications = parameters * rows + len(shape.tokens) * shape.hidden_size * step.sequences
        read = sizes.head + sizes.other_layers + sizes.experts * share
        for spec in shape.caches:
            seen = min(step.tokens, spec.window or step.tokens)
            # Beams share the blocks of their prompt.
            blocks = seen / format.block_size * (1 if step.are_beams else step.sequences)
            read += (step.sequences if spec.per_sequence else blocks) * sum(spec.sizes(format))
            if isinstance(spec, KVCacheSpec):
                # The first rows of a prompt see fewer tokens.
                pairs = rows * seen - step.is_prefill * seen * (seen - 1) // 2
                multiplications += pairs * spec.num_heads * (spec.head_dim + spec.value_dim)
        return self.seconds(read, multiplications)
