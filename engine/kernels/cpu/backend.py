"""The CPU's implementation of `Kernels`. It cuts each kernel's work into tasks and launches it."""

import torch
from torch import Tensor

from engine.kernels.cpu.attention.paged import PagedAttention
from engine.kernels.cpu.compiler.target import Target, host_target
from engine.kernels.cpu.launcher import Grid, Launcher
from engine.kernels.cpu.layers import ADD_RMS_NORM, SILU_MULTIPLY
from engine.kernels.cpu.linear import PackedMatrix
from engine.kernels.cpu.sampling import ADJUST_SCORES, LOG_SOFTMAX, SAMPLE, top_k
from engine.kernels.interface import BatchLayout
from engine.kernels.sampling import ADJUSTED, MASKED, SamplingTables


class CpuKernels:
    """The model's dtype applies to the weights and the cache. Sums are always float32.

    So are activations, except that the inputs of matrix products are bfloat16 when the model is
    and the CPU has an instruction to multiply them.
    """

    device = torch.device("cpu")
    transposed_keys = True
    top_k = staticmethod(top_k)

    def __init__(self, dtype: torch.dtype, threads: int = 1, target: Target | None = None) -> None:
        self.launcher = Launcher(target or host_target(), threads)
        self._dtype = dtype
        self.cache_dtype = self._readable(dtype)
        has_dot = dtype == torch.bfloat16 and self.launcher.target.bfloat16_dot
        self._operand_dtype = torch.bfloat16 if has_dot else torch.float32

    def pack(self, weight: Tensor, bias: Tensor | None) -> PackedMatrix:
        if self._dtype.itemsize == 2:
            weight = weight.to(self._dtype)
        elif weight.dtype.itemsize > 2:
            # Products are float32 either way, and a decode step reads half as much from bfloat16.
            narrow = weight.bfloat16()
            weight = narrow if torch.equal(narrow, weight) else weight.float()
        weight = weight.to(self._readable(weight.dtype))
        return PackedMatrix(self.launcher, weight, bias, self._operand_dtype)

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        rows, width = residual.shape
        output = self.launcher.empty(rows, width, self._operand_dtype)
        arguments = residual, update, weight, output, float(eps)
        self.launcher.launch(ADD_RMS_NORM, Grid.by_rows(rows, width), *arguments, width=width)
        return output

    def silu_multiply(self, gate_up: Tensor) -> Tensor:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        output = self.launcher.empty(rows, width, self._operand_dtype)
        self.launcher.launch(SILU_MULTIPLY, Grid.by_rows(rows, width), gate_up, output, width=width)
        return output

    def attention(self, layout: BatchLayout, group_size: int, num_kv_heads: int) -> PagedAttention:
        return PagedAttention(self.launcher, layout, group_size, self._operand_dtype)

    def copy_blocks(self, memory: Tensor, sources: Tensor, targets: Tensor) -> None:
        # One by one, because a gather would move each byte twice.
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            memory[:, target] = memory[:, source]

    def adjust_scores(
        self, scores: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor
    ) -> None:
        rows, vocabulary = scores.shape
        arguments = scores, *tables, slots.contiguous(), positions.contiguous()
        self.launcher.launch(ADJUST_SCORES, Grid(rows), *arguments, vocabulary=vocabulary)

    def sample(
        self, logits: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor
    ) -> Tensor:
        (rows, vocabulary), scores = logits.shape, logits.float().contiguous()
        if tables.settings.numpy()[slots.numpy()][:, [ADJUSTED, MASKED]].any():
            self.adjust_scores(scores := scores.clone(), tables, slots, positions)
        tokens = torch.empty(rows, dtype=torch.int64)
        arguments = scores, tables.settings, slots.contiguous(), positions.contiguous(), tokens
        self.launcher.launch(SAMPLE, Grid(rows), *arguments, vocabulary=vocabulary)
        return tokens

    def log_softmax(self, logits: Tensor) -> Tensor:
        rows, vocabulary = logits.shape
        output = self.launcher.empty(rows, vocabulary, torch.float32)
        scores = logits.float().contiguous()
        self.launcher.launch(LOG_SOFTMAX, Grid(rows), scores, output, vocabulary=vocabulary)
        return output

    def _readable(self, dtype: torch.dtype) -> torch.dtype:
        unreadable = dtype == torch.float16 and not self.launcher.target.converts_float16
        return torch.float32 if unreadable else dtype
