"""Draws against the distribution that transformers' logits processors give."""

import struct
from hashlib import blake2b
from unittest.mock import patch

import hypothesis
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, chisquare

from engine.execution.outputs.sampler import Sampler
from engine.execution.outputs.tables import beam_tables
from engine.execution.outputs.vocabulary import ShardedVocabulary
from engine.kernels.cpu.backend import CpuKernels
from engine.masks import mask_of
from engine.messages import NO_TOKEN
from engine.scheduling.sampling import adjustments_of, sampler_setups
from engine.scheduling.sequence import Sequence
from engine.sharding.ranks import ALONE
from harness.engine.driving import request

CPU = CpuKernels(torch.float32)
PROMPT = [1, 2, 2, 3]
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.4},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 1.0, "top_p": 0.7},
    {"temperature": 1.5, "min_p": 0.2},
    {"temperature": 1.3, "top_k": 12, "top_p": 0.8, "min_p": 0.1},
    {"temperature": 1.0, "repetition_penalty": 2.5, "logit_bias": {0: 1.5, 9: -100.0}},
    {"temperature": 1.0, "allowed_token_ids": np.array([2, 5, 11, 30]), "top_k": 9},
    {"temperature": 1.0, "min_tokens": 2, "stop_token_ids": (4, 2), "top_p": 0.95},
]
EXTREMES = [
    {"temperature": 1.0, "top_k": 1},
    {"temperature": 1.0, "top_p": 1e-300},
    {"temperature": 2.0, "min_p": 1.0},
    {"temperature": 0.0, "top_k": 2**62},
]


def draw(kernels, logits, settings, positions=None, output=()):
    """One token per row, each row being another sample of its request."""
    rows, device = len(settings), logits.device
    sampler = Sampler(ShardedVocabulary(kernels, ALONE, logits.shape[-1]), rows, device)
    tokens = np.array([*PROMPT, *output], np.int32)
    sequences = [
        Sequence(id=row, request=request(PROMPT, 99, **one), tokens=tokens, slot=row)
        for row, one in enumerate(settings)
    ]
    sampler.set_up(sampler_setups(sequences))
    positions = torch.full((rows,), len(tokens) - 1) if positions is None else positions
    given = logits.expand(rows, -1).clone()
    drawn = sampler.draw(given, torch.arange(rows, device=device), positions.to(device))
    unchanged = torch.allclose(given, logits.expand(rows, -1), rtol=0, atol=0, equal_nan=True)
    assert unchanged, "the logits may be scored afterwards"
    return drawn.cpu()


def probabilities(logits, settings):
    scores = logits.double()[None].clone()
    for token, bias in settings.get("logit_bias", {}).items():
        scores[0, token] += bias
    if "allowed_token_ids" in settings:
        scores[0, ~np.isin(range(len(logits)), settings["allowed_token_ids"])] = -torch.inf
    scores[0, list(settings.get("stop_token_ids", ()))] = -torch.inf
    for name, processor in [
        ("repetition_penalty", transformers.RepetitionPenaltyLogitsProcessor),
        ("temperature", transformers.TemperatureLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
    ]:
        if name in settings:
            scores = processor(settings[name])(torch.tensor([PROMPT]), scores)
    return scores[0].softmax(dim=0).numpy()


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_the_distribution(settings):
    logits = torch.randn(40, generator=torch.Generator().manual_seed(1))
    counts = np.bincount(draw(CPU, logits, [settings] * 10_000), minlength=40)
    expected = 10_000 * probabilities(logits, settings)
    assert counts[expected == 0].sum() == 0
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_draws_at_neighbouring_positions_are_independent():
    logits, settings = torch.zeros(8), [{"temperature": 1.0}] * 10_000
    first, second = (draw(CPU, logits, settings, torch.full((10_000,), p)) for p in (7, 8))
    pairs = np.bincount(first * 8 + second).reshape(8, 8)
    assert chi2_contingency(pairs).pvalue > 1e-3


def test_a_long_tail_of_rare_tokens_keeps_its_mass():
    logits = torch.zeros(20_000)
    logits[0] = np.log(19_999 * 3)
    from_tail = (draw(CPU, logits, [{"temperature": 1.0}] * 1_500) != 0).sum().item()
    assert chisquare([from_tail, 1_500 - from_tail], [375, 1_125]).pvalue > 1e-3


@pytest.mark.parametrize("vocabulary", [40, 5000])
def test_every_backend_draws_the_tokens_checked_above(backend, vocabulary):
    penalised = {"temperature": 0, "presence_penalty": 1.5, "frequency_penalty": -0.9}
    settings = [*SETTINGS, penalised] * (5 if vocabulary == 40 else 2)
    logits = 2 * backend.random(len(settings), vocabulary)
    positions = torch.arange(len(settings)) % 4 + 3
    expected = draw(CPU, logits.cpu(), settings, positions, output=[5, 5, 5, 6])
    actual = draw(backend.kernels, logits, settings, positions, output=[5, 5, 5, 6])
    assert actual.tolist() == expected.tolist()


def test_the_narrowest_filters_leave_the_best_token(backend):
    logits = backend.random(300)
    logits[123] = 5
    assert draw(backend.kernels, logits, EXTREMES).tolist() == [123] * len(EXTREMES)


def test_extreme_repetition_penalties_stay_finite(backend):
    logits = backend.random(300).abs() + 0.1
    logits[2] = 9
    settings = [{"temperature": 0.01, "repetition_penalty": value} for value in (1e-300, 1e300)]
    repeating, avoiding = draw(backend.kernels, logits, settings).tolist()
    assert repeating == 2
    assert avoiding not in PROMPT


def test_a_tie_goes_to_the_lowest_id(backend):
    logits = torch.zeros(9000, device=backend.device, dtype=backend.dtype)
    logits[[4100, 4200, 8500]] = 1
    assert draw(backend.kernels, logits, [{"temperature": 0}]).tolist() == [4100]


@pytest.mark.parametrize("position", [5, 6], ids=["too short to stop", "long enough"])
@pytest.mark.parametrize("outputs", [[[], []], [[5, 5, 2], [7, 8, 4999]]], ids=["alike", "apart"])
def test_adjusted_scores_equal_a_plain_loop(backend, position, outputs):
    settings = {"repetition_penalty": 1.5, "presence_penalty": 0.3, "frequency_penalty": 0.2}
    settings |= {"logit_bias": {2: 4.0, 4500: -1.0}, "min_tokens": 3, "stop_token_ids": (4, 8)}
    scores = backend.random(2, 5000).float()
    expected = scores.cpu().clone()
    for row, output in zip(expected, outputs, strict=True):
        for token, bias in settings["logit_bias"].items():
            row[token] += bias
        for token in {*PROMPT, *output}:
            row[token] *= 1 / 1.5 if row[token] > 0 else 1.5
            row[token] -= 0.3 * (token in output) + 0.2 * output.count(token)
        if position + 1 < len(PROMPT) + 3:
            row[[4, 8]] = -torch.inf

    adjustments = adjustments_of(request(PROMPT, 99, **settings))
    written = torch.tensor(outputs, dtype=torch.int64, device=scores.device)
    tables, rows = beam_tables(adjustments, written, [], range(scores.shape[1]), scores)
    backend.kernels.adjust_scores(scores, tables, rows, torch.full_like(rows, position))
    torch.testing.assert_close(scores.cpu(), expected)


def test_log_softmax_and_top_k_equal_torch(backend):
    logits = backend.random(3, 5000)
    logprobs = backend.kernels.log_softmax(logits)
    torch.testing.assert_close(logprobs, logits.float().log_softmax(1))
    logprobs[0, 4:] = -torch.inf
    for k in (1, 7, 5000):
        values, indices = backend.kernels.top_k(logprobs, k)
        assert torch.equal(values, logprobs.topk(k).values)
        assert torch.equal(values, logprobs.gather(1, indices))
        assert all(len(set(row)) == k for row in indices.tolist())


def exponential_noise(seed, sample, position, vocabulary):
    """What a seed means. A change to it would change every seeded request's text."""

    def mix(x):
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x ^ (x >> 16)

    digest = blake2b(struct.pack("<qq", seed, sample), digest_size=8).digest()
    low, high = np.frombuffer(digest, "<u4")[:, None]
    bits = mix(mix(np.arange(vocabulary, dtype=np.uint32)) ^ mix(low + mix(high + position)))
    return -np.log1p(-(bits + 0.5) / 2**32)


filters = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0.1, 0.7, 1.0, 2.0])},
    optional={
        "top_k": st.integers(1, 1200),
        "top_p": st.floats(0.01, 0.99),
        "min_p": st.floats(0.001, 0.9),
        "repetition_penalty": st.sampled_from([0.5, 1.7]),
        "logit_bias": st.dictionaries(st.integers(0, 1002), st.floats(-9, 9), max_size=4),
    },
)


@hypothesis.settings(max_examples=20)
@given(rows=st.lists(filters, min_size=1, max_size=12), seed=st.integers(0, 2**40))
def test_random_draws_equal_a_sort_and_the_seeds_noise(cpu_backend, rows, seed):
    logits = 2 * torch.randn(1003, generator=torch.Generator().manual_seed(seed))
    drawn = draw(cpu_backend.kernels, logits, [one | {"seed": seed} for one in rows])
    assert drawn.tolist() == sorted_draws(logits, rows, seed)


@hypothesis.settings(max_examples=20)
@given(rows=st.integers(1, 9), k=st.integers(1, 30), scale=st.sampled_from([0.0, 1.0, 40.0]))
def test_random_rows_get_torchs_logprobs_and_top_k(cpu_backend, rows, k, scale):
    logits = (scale * torch.randn(rows, 1003)).masked_fill(torch.rand(1003) < 0.1, -torch.inf)
    logprobs = cpu_backend.kernels.log_softmax(logits)
    torch.testing.assert_close(logprobs, logits.log_softmax(1))
    for scores in (logprobs, logprobs.view(1, -1)):
        values, indices = cpu_backend.kernels.top_k(scores, k)
        assert torch.equal(values, scores.topk(k).values)
        assert torch.equal(values, scores.gather(1, indices))


@given(beams=st.integers(1, 9), width=st.sampled_from([640, 1003]), k=st.integers(1, 40))
def test_top_k_adds_each_beams_score_to_its_part_of_the_row(beams, width, k):
    rng = torch.Generator().manual_seed(k)
    logprobs, so_far = (torch.randn(2, beams, n, generator=rng) for n in (width, 1))
    totals = (logprobs + so_far).flatten(1)
    values, indices = CpuKernels.top_k(logprobs.flatten(1), k, so_far[:, :, 0])
    assert torch.equal(values, totals.topk(k).values)
    assert torch.equal(values, totals.gather(1, indices))


def sorted_draws(logits, rows, seed):
    position, vocabulary = len(PROMPT) - 1, len(logits)
    noises = (exponential_noise(seed, row, position, vocabulary) for row in range(len(rows)))
    return [(probabilities(logits, one) / next(noises)).argmax() for one in rows]


@hypothesis.settings(max_examples=5)
@given(rows=st.lists(filters, min_size=1, max_size=4), seed=st.integers(0, 2**40))
@pytest.mark.parametrize("spread", [0.1, 3], ids=["flat", "peaked"])
def test_draws_from_a_shortlist_equal_a_sort(triton_backend, spread, rows, seed):
    """With blocks this small, a large top-k overflows the shortlist and a small one does not."""
    logits = spread * torch.randn(1003, generator=torch.Generator().manual_seed(seed))
    rows = [one | {"seed": seed} for one in rows]
    with patch("engine.kernels.gpu.sampling._BLOCK", 256):
        drawn = draw(triton_backend.kernels, logits.to(triton_backend.device), rows)
    assert drawn.tolist() == sorted_draws(logits, rows, seed)


def test_top_k_is_exact_when_the_best_tokens_share_a_lane(triton_backend):
    logits = torch.randn(2048)
    logits[7::256] += 20
    rows = [{"temperature": 100.0, "top_k": 6}] * 8
    with patch("engine.kernels.gpu.sampling._BLOCK", 256):
        drawn = draw(triton_backend.kernels, logits.to(triton_backend.device), rows)
    assert drawn.tolist() == sorted_draws(logits, rows, seed=0)


@pytest.mark.parametrize("vocabulary", [31, 64, 5000])
def test_a_mask_bars_exactly_the_tokens_that_it_lacks(backend, vocabulary):
    allowed = [
        [0, vocabulary - 1],
        np.flatnonzero(np.random.default_rng(0).random(vocabulary) < 0.5),
    ]
    scores = backend.random(2, vocabulary).float()
    expected = torch.full_like(scores, -torch.inf)
    for row, tokens in enumerate(allowed):
        expected[row, tokens] = scores[row, tokens]
    masks = [mask_of(tokens, vocabulary) for tokens in allowed]
    written = torch.empty((2, 0), dtype=torch.int64, device=scores.device)
    tables, rows = beam_tables(None, written, masks, range(scores.shape[1]), scores)
    backend.kernels.adjust_scores(scores, tables, rows, torch.zeros_like(rows))
    assert torch.equal(scores, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_one_logit_that_is_not_finite_gives_no_token(backend, fault):
    settings = [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 1, "top_k": 5, "top_p": 0.5},
    ]
    for place in (0, 1002):
        logits = torch.zeros(1003, device=backend.device)
        logits[place] = fault
        assert draw(backend.kernels, logits, settings).tolist() == [NO_TOKEN] * 3


def test_logits_that_rule_out_every_token_still_give_an_id_in_the_vocabulary(backend):
    logits = torch.full((1003,), -torch.inf, device=backend.device)
    drawn = draw(backend.kernels, logits, [*SETTINGS, *EXTREMES])
    assert 0 <= drawn.min() <= drawn.max() < 1003


def test_logprobs_count_a_long_tail_of_rare_tokens(cpu_backend):
    logits = torch.full((1, 50_000), -17.0)
    logits[0, 0] = 0
    exact = logits.double().log_softmax(1)[0, 0]
    assert abs(cpu_backend.kernels.log_softmax(logits)[0, 0] - exact) < 5e-7
