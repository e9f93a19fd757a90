"""Fused kernels for what lies between a layer's matrix products. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.launching import FUSED_ARITHMETIC

_ACTIVATION_BLOCK = 1024


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + cells, inside, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + cells, inside, other=0.0)).to(x.dtype)
        tl.store(residual + cells, x, inside)
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(output + cells, wide * scale * tl.load(weight + columns, inside), inside)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, width = residual.shape
    output = torch.empty_like(residual)
    _add_rms_norm[(tokens,)](
        residual,
        update,
        weight,
        output,
        eps,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        num_warps=4 if width <= 2048 else 8,
        **FUSED_ARITHMETIC,
    )
    return output


@triton.jit
def _silu_multiply(
    gate_up: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks_per_row: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks_per_row).to(tl.int64)
    columns = tl.program_id(0) % blocks_per_row * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = gate_up + token * 2 * WIDTH + columns
    gate = tl.load(gates, inside).to(tl.float32)
    up = tl.load(gates + WIDTH, inside).to(tl.float32)
    tl.store(output + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_multiply(gate_up: Tensor) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, width)
    grid = (tokens * triton.cdiv(width, _ACTIVATION_BLOCK),)
    _silu_multiply[grid](gate_up, output, width, _ACTIVATION_BLOCK, **FUSED_ARITHMETIC)
    return output
