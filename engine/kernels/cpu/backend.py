"""The CPU's implementation of `Kernels`. It cuts each kernel's work into tasks and launches it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from engine.kernels.adapters import AdapterMatrices
from engine.kernels.cpu import layers
from engine.kernels.cpu.adapters import ADD_ADAPTERS, GROUP_ROWS
from engine.kernels.cpu.attention.paged import PagedAttention
from engine.kernels.cpu.compiler.target import Target, host_target
from engine.kernels.cpu.launcher import Grid, Launcher
from engine.kernels.cpu.products.heads import HeadMatrices
from engine.kernels.cpu.products.matrices import PackedMatrix, SideBySide
from engine.kernels.cpu.recurrence import CONVOLVE, SCAN
from engine.kernels.cpu.routing import MIX, SPREAD, route
from engine.kernels.cpu.sampling import ADJUST_SCORES, LOG_SOFTMAX, SAMPLE, top_k
from engine.kernels.experts import RouterSpec, Routing
from engine.kernels.interface import SILU, Activation, BatchLayout, Matrix
from engine.kernels.quantized import Weight
from engine.kernels.recurrence import Decays, Runs
from engine.kernels.sampling import ADJUSTED, MASKED, SamplingTables
from engine.kv_cache import KVCacheSpec


class CpuKernels:
    """The model's dtype applies to the weights and the cache. Sums are always float32.

    So are activations, except that the inputs of matrix products are bfloat16 when the model is
    and the CPU has an instruction to multiply them. In such a model, integer codes take inputs
    that are rounded to integers.
    """

    device = torch.device("cpu")
    transposed_keys = True
    adapter_group_rows = GROUP_ROWS
    top_k = staticmethod(top_k)

    def __init__(
        self,
        dtype: torch.dtype,
        threads: int = 1,
        target: Target | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        self.launcher = Launcher(target or host_target(), threads)
        self.dtype = dtype
        self.cache_dtype = self._readable(cache_dtype or dtype)
        self.adapter_dtype = self._readable(dtype)
        has_dot = dtype == torch.bfloat16 and self.launcher.target.bfloat16_dot
        self._operand_dtype = torch.bfloat16 if has_dot else torch.float32
        self._may_round_inputs = dtype == torch.bfloat16 and self.launcher.target.multiplies_bytes

    def pack(self, weight: Weight, bias: Tensor | None, is_gated: bool = False) -> PackedMatrix:
        if isinstance(weight, Tensor):
            weight = self._as_kept(weight)
        else:
            weight = replace(weight, scales=weight.scales.to(self._readable(weight.scales.dtype)))
        return PackedMatrix(
            self.launcher, weight, bias, self._operand_dtype, self._may_round_inputs
        )

    pack_experts = pack

    def pack_table(self, weight: Tensor) -> PackedMatrix:
        return self.pack(weight, None)

    def pack_heads(self, weight: Tensor) -> HeadMatrices:
        (_, outputs, inputs), packed = weight.shape, self.pack(weight, None).packed
        return HeadMatrices(self.launcher, packed, outputs, inputs, self._operand_dtype)

    def side_by_side(self, matrices: Sequence[Matrix]) -> SideBySide:
        return SideBySide(self.launcher, cast(Sequence[PackedMatrix], matrices))

    def add_rms_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor | None,
        eps: float,
        update_scale: float = 1.0,
    ) -> Tensor:
        output, grid = self._operand(*residual.shape)
        arguments = residual, update, weight, output, float(eps), float(update_scale)
        self.launcher.launch(layers.ADD_RMS_NORM, grid, *arguments, width=residual.shape[1])
        return output

    def gated_activation(
        self, gate_up: Tensor, activation: Activation = SILU, ups: Tensor | None = None
    ) -> Tensor:
        ups = activation.ups_in(gate_up) if ups is None else ups
        (output, grid), width = self._operand(*ups.shape), ups.shape[-1]
        strides, parts = (gate_up.shape[-1], ups.stride(-2)), ups.shape[1:-1].numel()
        kernel, arguments = layers.GATED_ACTIVATION, (gate_up, ups, *strides, output, parts)
        self.launcher.launch(kernel, grid, *arguments, width=width, rule=activation)
        return output

    def sigmoid_multiply(self, x: Tensor, gates: Tensor) -> Tensor:
        output, grid = self._operand(*x.shape)
        self.launcher.launch(layers.SIGMOID_MULTIPLY, grid, x, gates, output, width=x.shape[1])
        return output

    def gated_rms_norm(
        self, heads: Tensor, gates: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        output, grid = self._operand(*heads.shape)
        _, num_heads, width = heads.shape
        arguments = heads, gates, weight, output, float(eps), num_heads, weight.numel() // width
        self.launcher.launch(layers.GATED_RMS_NORM, grid, *arguments, width=width)
        return output

    def route(
        self, logits: Tensor, bias: Tensor | None, spec: RouterSpec, scales: Tensor | None = None
    ) -> Routing:
        return route(self.launcher, logits, bias, spec, scales)

    def spread_to_experts(self, x: Tensor, routing: Routing) -> Tensor:
        output, grid = self._operand(*routing.sources.shape, width := x.shape[1])
        self.launcher.launch(SPREAD, grid, x, routing.sources, output, output.shape[1], width=width)
        return output

    def mix_experts(
        self, pairs: Tensor, routing: Routing, shared: Tensor | None, shared_gate: Tensor | None
    ) -> Tensor:
        rows, top_k, width = pairs.shape
        output = self.launcher.empty(rows, width, torch.float32)
        tensors = pairs, routing.places, routing.weights, shared, shared_gate, output
        self.launcher.launch(MIX, Grid.by_rows(rows, top_k * width), *tensors, top_k, width=width)
        return output

    def add_adapters(
        self,
        output: Tensor,
        x: Tensor,
        matrices: AdapterMatrices,
        groups: Tensor,
        routing: Routing | None = None,
    ) -> None:
        a, b, ranks, bounds, *_ = matrices
        _, num_experts, parts, max_rank, depth = a.shape
        top_k = x.shape[1:-1].numel()
        self.launcher.launch(
            ADD_ADAPTERS,
            Grid(len(groups), columns=parts * top_k),
            *(output, x, a, b, ranks, bounds, groups),
            *((routing.places, routing.experts) if routing else (None, None)),
            *(num_experts, top_k, parts, depth),
            max_rank=max_rank,
        )

    def convolve(
        self, x: Tensor, weight: Tensor, rings: Tensor, runs: Runs, bias: Tensor | None = None
    ) -> Tensor:
        taps, channels = weight.shape
        output = self.launcher.empty(len(x), channels, torch.float32)
        arguments = x, weight, bias, rings, runs.table, output, rings.stride(0)
        self.launcher.launch(CONVOLVE, Grid(len(x)), *arguments, taps=taps, channels=channels)
        return output

    def delta_rule(
        self,
        heads: Tensor,
        gates: Tensor,
        decays: Decays,
        matrices: Tensor,
        runs: Runs,
        skips: Tensor | None = None,
    ) -> Tensor:
        num_heads, key_dim, value_dim = matrices.shape[1], matrices.shape[2] - 1, matrices.shape[3]
        num_key_heads = (heads.shape[1] - num_heads * value_dim) // (2 * key_dim)
        output = self.launcher.empty(len(heads), num_heads * value_dim, torch.float32)
        self.launcher.launch(
            SCAN,
            Grid(len(heads), columns=num_heads),
            *(heads, gates, *decays[:2], skips, matrices, runs.table, output),
            *(matrices.stride(0), num_key_heads, num_heads, *map(float, decays.step_limits)),
            key_dim=key_dim,
            value_dim=value_dim,
        )
        return output.view(-1, num_heads, value_dim)

    selective_scan = delta_rule

    def change_rows(self, x: Tensor, change: Callable[[Tensor], None]) -> None:
        self.launcher.call(change, x)

    def attention(self, layout: BatchLayout, spec: KVCacheSpec) -> PagedAttention:
        return PagedAttention(self.launcher, layout, spec, self._operand_dtype)

    def copy_blocks(self, memory: Tensor, sources: Tensor, targets: Tensor) -> None:
        arguments = memory, sources, targets, memory.stride(0), memory.shape[2]
        self.launcher.launch(layers.COPY_PAGES, Grid(len(sources), columns=len(memory)), *arguments)

    def adjust_scores(
        self, scores: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor
    ) -> None:
        rows, vocabulary = scores.shape
        arguments = scores, *tables, slots.contiguous(), positions.contiguous()
        self.launcher.launch(ADJUST_SCORES, Grid(rows), *arguments, vocabulary=vocabulary)

    def sample(
        self, logits: Tensor, tables: SamplingTables, slots: Tensor, positions: Tensor
    ) -> Tensor:
        scores = logits.float().contiguous()
        if tables.settings.numpy()[slots.numpy()[:, None], [ADJUSTED, MASKED]].any():
            self.adjust_scores(scores := scores.clone(), tables, slots, positions)
        return self.draw(scores, tables.settings, slots, positions, None)

    def draw(
        self,
        scores: Tensor,
        settings: Tensor,
        slots: Tensor,
        positions: Tensor,
        token_ids: Tensor | None,
    ) -> Tensor:
        (rows, vocabulary), columns = scores.shape, torch.empty(len(scores), dtype=torch.int64)
        arguments = scores, settings, slots.contiguous(), positions.contiguous(), columns
        ids = token_ids, 0 if token_ids is None else token_ids.stride(0)
        self.launcher.launch(SAMPLE, Grid(rows), *arguments, *ids, vocabulary=vocabulary)
        return columns

    def log_softmax(self, logits: Tensor) -> Tensor:
        rows, vocabulary = logits.shape
        output = self.launcher.empty(rows, vocabulary, torch.float32)
        scores = logits.float().contiguous()
        self.launcher.launch(LOG_SOFTMAX, Grid(rows), scores, output, vocabulary=vocabulary)
        return output

    def _operand(self, rows: int, *shape: int) -> tuple[Tensor, Grid]:
        """Memory for the input of a product, and a grid for the light kernel that fills it."""
        width = math.prod(shape)
        output = self.launcher.empty(rows, width, self._operand_dtype)
        return output.view(rows, *shape), Grid.by_rows(rows, width)

    def _as_kept(self, weight: Tensor) -> Tensor:
        if self.dtype.itemsize == 2:
            weight = weight.to(self.dtype)
        elif weight.dtype.itemsize > 2:
            # Products are float32 either way, and a decode step reads half as much from bfloat16.
            narrow = weight.bfloat16()
            weight = narrow if torch.equal(narrow, weight) else weight.float()
        return weight.to(self._readable(weight.dtype))

    def _readable(self, dtype: torch.dtype) -> torch.dtype:
        unreadable = dtype == torch.float16 and not self.launcher.target.converts_float16
        return torch.float32 if unreadable else dtype
