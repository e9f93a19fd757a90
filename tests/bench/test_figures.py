import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bench.commands import RateSearch
from bench.load.client import Answer, ClientLoad
from bench.load.run import Run, arrival_times
from bench.results.figures import TimedRequest, summarise, warnings


def timed(sent, chunks, tokens, error=""):
    times = [100 + chunk for chunk in chunks]
    return TimedRequest(
        Answer(0, 100, 100 + sent, times, times[-1], True, error=error), 100, 10, tokens
    )


def test_figures_equal_those_worked_by_hand_and_leave_failures_out():
    requests = [
        timed(0, [0.1, 0.3, 0.9], tokens=5),
        timed(0.5, [0.8], tokens=1),
        timed(1, [1.5, 4], tokens=2),
        timed(0, [3, 3.5], tokens=99, error="broke"),
    ]
    figures = summarise(requests, [50, 99.9], {"ttft": 400, "tpot": 250})
    expected = {
        "duration": 4,
        "completed": 3,
        "failed": 1,
        "total_input_tokens": 30,
        "total_output_tokens": 8,
        "request_throughput": 0.75,
        "request_goodput": 0.5,
        "attainment": 0.5,
        "output_throughput": 2,
        "total_token_throughput": 9.5,
        "max_output_tokens_per_s": 6,
        "max_concurrent_requests": 2,
        "mean_ttft_ms": 300,
        "p99.9_ttft_ms": 499.6,
        "mean_tpot_ms": 1350,
        "std_tpot_ms": 1150,
        "median_itl_ms": 600,
        "p50_e2el_ms": 900,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert figures["latencies"] == pytest.approx([0.9, 0.3, 3, None])
    assert figures["queue_times"] == [0, 0.5, 1, 0]


def test_the_timeline_has_load_goodput_and_latency_by_when_requests_were_sent():
    early = [timed(0, [0.1, 0.3], tokens=3)] * 5 + [timed(1, [1.1], tokens=1, error="broke")]
    late = [timed(3, [3.5, 4], tokens=2)] * 2
    timeline = summarise(early + late, [], {"ttft": 400})["timeline"]
    expected = {
        "seconds": [1, 3],
        "request_rate": [3, 1],
        "request_goodput": [2.5, 0],
        "failed": [1, 0],
        "median_ttft_ms": [100, 500],
        "p99_tpot_ms": [100, 500],
    }
    for key, values in expected.items():
        assert timeline[key] == pytest.approx(values)


def test_a_run_without_answers_has_no_latencies():
    figures = summarise([], [99], {})
    assert (figures["completed"], figures["output_throughput"]) == (0, 0)
    assert figures["mean_ttft_ms"] is figures["request_goodput"] is None


@pytest.mark.parametrize("burstiness", [0.3, 1, 5])
def test_gaps_are_gamma_distributed_and_span_prompts_over_rate(burstiness):
    times = arrival_times(np.full(4000, 8.0), burstiness, np.random.default_rng(0))
    assert times[-1] == pytest.approx(500)
    gaps = stats.gamma(burstiness, scale=1 / 8 / burstiness)
    assert stats.kstest(np.diff(times), gaps.cdf).pvalue > 0.01


def test_even_ramped_and_unlimited_arrivals():
    rng = np.random.default_rng(0)
    assert arrival_times(np.array([1.0, 2, 4]), math.inf, rng) == [1, 1.5, 1.75]
    assert arrival_times(np.full(3, math.inf), 1, rng) == [0, 0, 0]


@given(st.floats(0.01, 3000), st.floats(0.01, 3000))
def test_the_search_brackets_any_capacity_in_few_steps(capacity, start):
    search, steps = RateSearch(start, 0.1, 1024, 0.1), 0
    while rate := search.next_rate():
        search.record(rate, rate <= capacity)
        steps += 1
        assert steps <= 19
    if capacity < 0.1:
        assert search.passed is None
    else:
        assert min(capacity / 1.1, 1024) <= search.passed <= capacity


@pytest.mark.parametrize(
    ("strain", "warned"), [((0.5, 0.01), False), ((0.9, 0), True), ((0.3, 0.4), True)]
)
def test_one_strained_client_process_brings_a_warning(strain, warned):
    run = Run(client_loads=[ClientLoad(0.1, 0), ClientLoad(*strain)])
    assert any("bottleneck" in one for one in warnings(run, [])) == warned
