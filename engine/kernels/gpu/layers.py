"""Fused kernels for what lies between a layer's matrix products. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu import FUSED_ARITHMETIC
from engine.kernels.interface import SILU, Activation

_ACTIVATION_BLOCK = 1024


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: float,
    update_scale: float,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + cells, inside, other=0.0)
    if update is not None:
        added = tl.load(update + cells, inside, other=0.0).to(tl.float32) * update_scale
        x = (x.to(tl.float32) + added).to(x.dtype)
        tl.store(residual + cells, x, inside)
    wide = x.to(tl.float32)
    if weight is not None:
        wide *= tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
        wide *= tl.load(weight + columns, inside)
    tl.store(output + cells, wide, inside)


def add_rms_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor | None,
    eps: float,
    update_scale: float = 1.0,
) -> Tensor:
    tokens, width = residual.shape
    output = torch.empty_like(residual)
    _add_rms_norm[(tokens,)](
        residual,
        update,
        weight,
        output,
        eps,
        float(update_scale),
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        num_warps=4 if width <= 2048 else 8,
        **FUSED_ARITHMETIC,
    )
    return output


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, slope: float, cubic: float, offset: float, limit: float
) -> tl.tensor:
    if limit > 0:
        gate, up = tl.minimum(gate, limit), tl.maximum(tl.minimum(up, limit), -limit)
    return gate * tl.sigmoid(gate * (slope + cubic * gate * gate)) * (up + offset)


@triton.jit
def _gated_activation(
    gate_up: tl.tensor,
    ups: tl.tensor,
    output: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    blocks_per_row: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks_per_row).to(tl.int64)
    columns = tl.program_id(0) % blocks_per_row * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = gate_up + token * GATE_STRIDE + columns
    up = tl.load(ups + token * UP_STRIDE + columns, inside).to(tl.float32)
    if INPUTS == 2:
        activated = activate(tl.load(gates, inside).to(tl.float32), up, SLOPE, CUBIC, OFFSET, LIMIT)
    else:
        activated = tl.maximum(up, 0.0) * up
    tl.store(output + token * WIDTH + columns, activated, inside)


def gated_activation(
    gate_up: Tensor, activation: Activation = SILU, ups: Tensor | None = None
) -> Tensor:
    ups = activation.ups_in(gate_up) if ups is None else ups
    tokens, width = ups.shape[:-1].numel(), ups.shape[-1]
    output = gate_up.new_empty(*gate_up.shape[:-1], width)
    grid = (tokens * triton.cdiv(width, _ACTIVATION_BLOCK),)
    rule = *activation.coefficients, activation.inputs
    _gated_activation[grid](
        gate_up,
        ups,
        output,
        gate_up.shape[-1],
        ups.stride(-2),
        width,
        _ACTIVATION_BLOCK,
        *rule,
        **FUSED_ARITHMETIC,
    )
    return output


@triton.jit
def _sigmoid_multiply(
    x: tl.tensor, gates: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gate = tl.sigmoid(tl.load(gates + cells, inside).to(tl.float32))
    tl.store(output + cells, tl.load(x + cells, inside) * gate, inside)


def sigmoid_multiply(x: Tensor, gates: Tensor) -> Tensor:
    (tokens, width), output = x.shape, torch.empty_like(x)
    grid = tokens, triton.cdiv(width, _ACTIVATION_BLOCK)
    _sigmoid_multiply[grid](x, gates, output, width, _ACTIVATION_BLOCK, **FUSED_ARITHMETIC)
    return output


@triton.jit
def _gated_rms_norm(
    heads: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: float,
    WEIGHTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    weight += tl.program_id(0) % WEIGHTS * WIDTH
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(heads + cells, inside, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + columns, inside)
    if gates is not None:
        gate = tl.load(gates + cells, inside, other=0.0).to(tl.float32)
        x *= gate * tl.sigmoid(gate)
    tl.store(output + cells, x, inside)


def gated_rms_norm(heads: Tensor, gates: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    output, width = torch.empty_like(heads), weight.shape[-1]
    sizes = weight.numel() // width, width, triton.next_power_of_2(width)
    warps = min(triton.cdiv(sizes[2], 256), 8)
    _gated_rms_norm[(heads.numel() // width,)](
        heads, gates, weight, output, eps, *sizes, num_warps=warps, **FUSED_ARITHMETIC
    )
    return output
