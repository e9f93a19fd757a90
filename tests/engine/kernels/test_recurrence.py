"""The kernels of linear attention, against transformers' own loop and torch's convolution."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from engine.kernels import recurrence
from engine.kernels.recurrence import Decays, Runs

LENGTH, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 9, 1, 2, 12, 40
CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
# Each step's runs: positions, a state, and a checkpoint after the run's second row. The second
# feeds a row again, and the last goes on from the checkpoint.
STEPS = [[(range(5), 1, 3), (range(1), 2, 0)], [(range(4, 5), 1, 0), (range(1, 2), 2, 0)]]
STEPS += [[(range(5, 9), 1, 0), (range(2, 7), 3, 0)]]


def in_steps(device, kernel):
    """`kernel` gets positions and runs. Returns its outputs, and their positions."""
    outputs, all_positions = [], []
    for step in STEPS:
        table = [
            [len(run) * (at == 0), position, state, checkpoint * (at == 1)]
            for run, state, checkpoint in step
            for at, position in enumerate(run)
        ]
        table = torch.tensor(table, device=device)
        positions, lengths = table[:, recurrence.POSITION], table[:, recurrence.RUN_LENGTH]
        outputs.append(kernel(positions, Runs(table, np.array(lengths.tolist()))))
        all_positions += positions.tolist()
    return torch.cat(outputs), all_positions


@pytest.mark.parametrize("taps", [3, 4])
def test_the_convolution_is_causal_across_steps(backend, taps):
    x, weight = backend.random(LENGTH, CHANNELS), backend.random(taps, CHANNELS).float()
    rings = torch.full((4, taps, CHANNELS), torch.nan, device=backend.device)
    outputs, positions = in_steps(
        backend.device, lambda at, runs: backend.kernels.convolve(x[at], weight, rings, runs)
    )
    padded = functional.pad(x.double().T, (taps - 1, 0))
    expected = functional.conv1d(padded, weight.double().T[:, None], groups=CHANNELS)
    backend.assert_close(outputs, functional.silu(expected).T[positions])


def test_the_delta_rule_equals_transformers_across_steps(backend):
    heads, gates = backend.random(LENGTH, CHANNELS), backend.random(LENGTH, 2 * HEADS)
    decays = Decays(backend.random(HEADS).float().abs(), backend.random(HEADS).float())
    matrices = torch.full((4, HEADS, KEY_DIM + 1, VALUE_DIM), torch.nan, device=backend.device)
    outputs, positions = in_steps(
        backend.device,
        lambda at, runs: backend.kernels.delta_rule(heads[at], gates[at], decays, matrices, runs),
    )
    query, key, value = heads.float()[None].split([KEY_DIM, KEY_DIM, HEADS * VALUE_DIM], dim=2)
    strengths, steps = gates.float()[None].chunk(2, dim=2)
    expected, _ = torch_recurrent_gated_delta_rule(
        *(one[:, :, None].expand(-1, -1, HEADS, -1) for one in (query, key)),
        value.unflatten(2, (HEADS, -1)),
        g=-decays.rates * functional.softplus(steps + decays.biases),
        beta=strengths.sigmoid(),
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=True,
    )
    backend.assert_close(outputs, expected[0, positions])
