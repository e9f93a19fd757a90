"""Reference kernels of linear attention. They take one row of every run at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import upload
from engine.kernels.recurrence import CHECKPOINT, POSITION, STATE, Decays, Runs


def _rounds(runs: Runs, states: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some rows, their positions, and their states, which the caller changes in place."""
    for offset in range(runs.host_lengths.max()):
        rows = upload(np.flatnonzero(runs.host_lengths > offset) + offset, states.device)
        table = runs.table[rows]
        own = states[table[:, STATE]]
        own.flatten(1).masked_fill_(table[:, POSITION, None] == 0, 0)
        yield rows, table[:, POSITION], own
        states[table[:, STATE]] = own
        states[torch.where(table[:, CHECKPOINT] > 0, table[:, CHECKPOINT], table[:, STATE])] = own


def convolve(
    x: Tensor, weight: Tensor, rings: Tensor, runs: Runs, bias: Tensor | None = None
) -> Tensor:
    output, taps = torch.zeros_like(x), torch.arange(len(weight), device=x.device)
    for rows, positions, ring in _rounds(runs, rings):
        # The newest input meets the last tap.
        tap_of_place = (taps - positions[:, None] - 1) % len(taps)
        is_newest = (tap_of_place == len(taps) - 1)[:, :, None]
        ring.copy_(torch.where(is_newest, x[rows, None].float(), ring))
        total = (ring * weight[tap_of_place]).sum(dim=1)
        output[rows] = functional.silu(total if bias is None else total + bias).to(x.dtype)
    return output


def scan(
    heads: Tensor,
    gates: Tensor,
    decays: Decays,
    matrices: Tensor,
    runs: Runs,
    skips: Tensor | None = None,
) -> Tensor:
    """The selective scan if there are `skips`, or else the delta rule."""
    num_heads, key_dim, value_dim = matrices.shape[1], matrices.shape[2] - 1, matrices.shape[3]
    values = heads[:, -num_heads * value_dim :].unflatten(1, (-1, value_dim)).float()
    both = heads[:, : -num_heads * value_dim].unflatten(1, (-1, key_dim)).float()
    gates, steps = gates.float().tensor_split([-num_heads], dim=1)
    steps = functional.softplus(steps + decays.biases)
    if skips is None:
        both = both * (both.square().sum(dim=2, keepdim=True) + 1e-6).rsqrt()
        strengths = gates.sigmoid()
    else:
        strengths = steps = steps.clamp(*decays.step_limits)
    queries, keys = both.repeat_interleave(2 * num_heads // both.shape[1], dim=1).chunk(2, dim=1)
    kept = (-decays.rates * steps).exp()

    output = torch.zeros_like(values)
    for rows, positions, state in _rounds(runs, matrices):
        matrix, last_position = state[:, :, :-1], state[:, :, -1]
        is_new = (last_position[:, :, 0] != positions[:, None]) | (positions[:, None] == 0)
        matrix *= torch.where(is_new, kept[rows], 1)[:, :, None, None]
        recalled = (matrix * keys[rows][..., None]).sum(dim=2) if skips is None else 0
        change = (values[rows] - recalled) * (strengths[rows] * is_new)[..., None]
        matrix += keys[rows][..., None] * change[:, :, None]
        last_position.copy_(positions[:, None, None])
        output[rows] = (matrix * queries[rows][..., None]).sum(dim=2)
    if skips is None:
        return (output * key_dim**-0.5).to(heads.dtype)
    output += values * skips[:, None]
    return (output * functional.silu(gates).view_as(output)).to(heads.dtype)
