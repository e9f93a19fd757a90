"""The kernels of linear attention, against transformers' own code and torch's convolution."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from engine.kernels import recurrence
from engine.kernels.recurrence import Decays, Runs

LENGTH, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 150, 1, 2, 12, 40
CHANNELS, STATES, PADDING = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM, 8, 3


class Run(NamedTuple):
    """Every sequence has the same inputs at a position."""

    positions: range
    state: int
    # The state that gets a copy after each of some positions.
    checkpoints: dict[int, int] = {}  # noqa: RUF012


STEPS = {
    # The second step feeds a row again, and the third goes on from a checkpoint.
    "short runs": [
        [Run(range(4), 1, {1: 3}), Run(range(1), 2)],
        [Run(range(3, 4), 1), Run(range(1, 2), 2)],
        [Run(range(4, 9), 1), Run(range(2, 6), 3)],
    ],
    # On a GPU, these begin, end and have checkpoints both inside its tiles and on their edges.
    "long runs": [
        [Run(range(1), 1), Run(range(140), 2, {20: 3, 21: 4, 62: 5, 139: 6}), Run(range(9), 7)],
        [Run(range(139, 140), 2), Run(range(139, 150), 6), Run(range(21, 73), 3)],
        [Run(range(22, 23), 4), Run(range(63, 70), 5), Run(range(73, 80), 3), Run(range(9, 11), 7)],
    ],
}
each_case = pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)


def in_steps(device, steps, kernel, as_decodes=False):
    """`kernel` gets positions and runs, with padding. Returns its outputs, and their positions."""
    outputs, all_positions = [], []
    for step in steps:
        rows = [(at, run.state, run.checkpoints.get(at, 0)) for run in step for at in run.positions]
        table = recurrence.table_of_runs([len(run.positions) for run in step], *np.transpose(rows))
        table = np.pad(table, [(0, PADDING), (0, 0)])
        only_decodes = as_decodes or len(rows) == len(step)
        runs = Runs(torch.tensor(table).to(device), table[:, recurrence.RUN_LENGTH], only_decodes)
        outputs.append(kernel(runs.table[:, recurrence.POSITION], runs)[: len(rows)])
        all_positions += [at for at, _, _ in rows]
    return torch.cat(outputs), all_positions


def check_convolution(backend, steps, taps, **options):
    x, weight = backend.random(LENGTH, CHANNELS), backend.random(taps, CHANNELS).float()
    bias = backend.random(CHANNELS).float() if taps == 3 else None
    rings = torch.full((STATES, taps, CHANNELS), torch.nan, device=backend.device)

    def kernel(at, runs):
        return backend.kernels.convolve(x[at], weight, rings, runs, bias)

    outputs, positions = in_steps(backend.device, steps, kernel, **options)
    padded = functional.pad(x.double().T, (taps - 1, 0))
    expected = functional.conv1d(padded, weight.double().T[:, None], groups=CHANNELS)
    backend.assert_close(
        outputs, functional.silu(expected.T + (0 if bias is None else bias))[positions]
    )


class DeltaRule:
    def __init__(self, backend):
        self.backend = backend
        self.heads, self.gates = backend.random(LENGTH, CHANNELS), backend.random(LENGTH, 2 * HEADS)
        # One head remembers over many tiles.
        rates = torch.tensor([0.005, 0.7], device=backend.device)
        self.decays = Decays(rates, backend.random(HEADS).float())

    def run(self, steps, spoil=lambda *_: None, **options):
        device = self.backend.device
        matrices = torch.full((STATES, HEADS, KEY_DIM + 1, VALUE_DIM), torch.nan, device=device)

        def kernel(at, runs):
            heads, gates = self.heads[at], self.gates[at]
            spoil(heads, gates, runs.table)
            return self.launch(heads, gates, self.decays, matrices, runs)

        return in_steps(device, steps, kernel, **options)

    def launch(self, *arguments):
        return self.backend.kernels.delta_rule(*arguments)

    def expected(self):
        query, key, value = self.heads.float()[None].split([KEY_DIM, KEY_DIM, HEADS * VALUE_DIM], 2)
        strengths, steps = self.gates.float()[None].chunk(2, dim=2)
        return torch_recurrent_gated_delta_rule(
            *(one[:, :, None].expand(-1, -1, HEADS, -1) for one in (query, key)),
            value.unflatten(2, (HEADS, -1)),
            g=-self.decays.rates * functional.softplus(steps + self.decays.biases),
            beta=strengths.sigmoid(),
            initial_state=None,
            output_final_state=False,
            use_qk_l2norm_in_kernel=True,
        )[0][0]

    def check(self, steps, unit=1, **options):
        outputs, positions = self.run(steps, **options)
        self.backend.assert_close(outputs / unit, self.expected()[positions] / unit)


class SelectiveScan(DeltaRule):
    def __init__(self, backend, step_limits=(0.0, math.inf)):
        super().__init__(backend)
        self.heads /= 2
        self.gates = backend.random(LENGTH, HEADS * (VALUE_DIM + 1))
        self.skips = backend.random(HEADS).float()
        # The head that remembers takes short steps, as in a trained model.
        self.decays.biases[0] = -3
        self.decays = self.decays._replace(step_limits=step_limits)

    def launch(self, *arguments):
        return self.backend.kernels.selective_scan(*arguments, self.skips)

    def expected(self):
        query, key, value = self.heads.float()[None].split([KEY_DIM, KEY_DIM, HEADS * VALUE_DIM], 2)
        gates, steps = self.gates.float().split([HEADS * VALUE_DIM, HEADS], dim=1)
        answers = mamba2_chunk_scan(
            *(value.unflatten(2, (HEADS, -1)), steps[None], -self.decays.rates),
            *(key[:, :, None], query[:, :, None]),
            chunk_size=8,
            D=self.skips,
            dt_bias=self.decays.biases,
            dt_softplus=True,
            dt_limit=self.decays.step_limits,
        )[0]
        return answers * functional.silu(gates).view(answers.shape)


@each_case
@pytest.mark.parametrize("taps", [3, 4])
def test_the_convolution_is_causal_across_steps(backend, steps, taps):
    check_convolution(backend, steps, taps)


@each_case
def test_the_delta_rule_equals_transformers_across_steps(backend, steps):
    DeltaRule(backend).check(steps)


@each_case
def test_the_selective_scan_equals_transformers_across_steps(backend, steps):
    SelectiveScan(backend, step_limits=(0.04, 0.9)).check(steps)


def test_the_selective_scan_keeps_the_digits_of_short_steps(backend):
    rule = SelectiveScan(backend)
    rule.decays.biases[:], rule.skips[:] = -9, 0
    rule.heads[:, 2 * KEY_DIM :] *= 2048
    rule.check([[Run(range(2), 1), Run(range(9), 2)]])


@pytest.mark.parametrize("kind", [DeltaRule, SelectiveScan])
def test_each_row_of_a_run_may_leave_a_checkpoint(backend, kind):
    """Draft tokens are verified so. To a GPU, the first run is short and the second is long."""
    short, long = Run(range(2), 1, {0: 2, 1: 3}), Run(range(5), 4, {1: 5, 2: 6, 3: 7})
    resumed = [
        Run(range(at, at + 1), state) for at, state in [(1, 2), (2, 3), (2, 5), (3, 6), (4, 7)]
    ]
    kind(backend).check([[short, long], resumed])


def test_a_program_takes_one_run_after_another(triton_backend, monkeypatch):
    for name in ("_RUNS_AT_ONCE", "_LONG_RUNS_AT_ONCE"):
        monkeypatch.setattr(f"engine.kernels.gpu.recurrence.{name}", 2)
    steps = [[Run(range(length), state) for state, length in enumerate([1, 2, 5, 1, 6, 5], 1)]]
    check_convolution(triton_backend, steps, taps=4)
    DeltaRule(triton_backend).check(steps)


def test_a_graph_for_decodes_is_also_right_for_longer_runs(triton_backend):
    steps = [[Run(range(12), 1, {9: 2})], [Run(range(10, 12), 2)]]
    check_convolution(triton_backend, steps, taps=4, as_decodes=True)
    DeltaRule(triton_backend).check(steps, as_decodes=True)


def test_a_strong_decay_neither_overflows_nor_blurs_the_weak_ones_after_it(backend):
    rule = DeltaRule(backend)
    rule.gates[3:70:22, HEADS:] = 3e4
    rule.check([[Run(range(70), 1)]])


def test_a_token_may_repeat_with_writes_of_full_strength(backend):
    """The powers of such a tile's matrix reach 1e17."""
    rule = DeltaRule(backend)
    rule.heads[:, : 2 * KEY_DIM] = rule.heads[0, : 2 * KEY_DIM].clone()
    rule.gates[:, :HEADS], rule.gates[:, HEADS:] = 5, -9
    rule.check([[Run(range(70), 1)]])


def test_short_keys_may_have_large_values(backend):
    rule = DeltaRule(backend)
    rule.heads[:, KEY_DIM : 2 * KEY_DIM] /= 1024
    rule.heads[:, 2 * KEY_DIM :] *= 512
    rule.check([[Run(range(70), 1)]], unit=512)


@pytest.mark.parametrize(
    "column",
    [
        pytest.param(KEY_DIM, id="key"),
        pytest.param(-1, id="decay"),
        pytest.param(0, id="query", marks=pytest.mark.long),
        pytest.param(CHANNELS - 1, id="value", marks=pytest.mark.long),
        pytest.param(CHANNELS, id="gate", marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("kind", [DeltaRule, SelectiveScan])
def test_a_nan_stays_in_its_run(backend, kind, column):
    def spoil(heads, gates, table):
        """The second run, and the padding."""
        inputs, at = (heads, column) if 0 <= column < CHANNELS else (gates, min(column, 0))
        inputs[table[:, recurrence.STATE] % 2 == 0, at] = torch.nan

    rule = kind(backend)
    outputs, positions = rule.run([[Run(range(5), state) for state in (1, 2, 3)]], spoil)
    healthy = [*range(5), *range(10, 15)]
    backend.assert_close(outputs[healthy], rule.expected()[positions][healthy])
    assert outputs[5:10].isnan().flatten(1).any(dim=1).all()
