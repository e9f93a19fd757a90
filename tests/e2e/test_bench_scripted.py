"""`rayloom bench` against a server whose timings and faults are known."""

import json
import os
import signal
import subprocess

import pytest

from bench.load.replicas import watching_replicas
from bench.load.target import find_target
from bench.results.plot import draw_timeline
from deployments.cli import make_parser
from harness.models.text import SMOLLM
from harness.serving.server import BIN, free_port, wait_until
from tests.bench.running import bench, result_of
from tests.bench.scripted import scripted_server
from tests.certificates import Authority

VLLM_KEYS = """date backend label model_id tokenizer_id num_prompts request_rate burstiness
    max_concurrency duration completed failed total_input_tokens total_output_tokens
    request_throughput request_goodput output_throughput total_token_throughput
    max_output_tokens_per_s max_concurrent_requests latencies queue_times input_lens output_lens
    start_times ttfts itls generated_texts errors"""


@pytest.fixture(scope="module")
def port():
    with scripted_server() as port:
        yield port


def flags(port, words="", **script):
    lengths = ["--random-input-len=40", "--random-output-len=6"]
    extra = json.dumps({"script": {"first_s": 0} | script})
    return [
        f"--port={port}",
        f"--tokenizer={SMOLLM}",
        *lengths,
        "--extra-body",
        extra,
        *words.split(),
    ]


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_metrics_equal_the_scripted_timings(port, tmp_path, backend, capsys):
    words = f"--backend {backend} --num-prompts 10 --max-concurrency 5 --num-processes 2 "
    words += "--goodput ttft:900 e2el:1900"
    script = {"first_s": 0.4, "gap_s": 0.25, "tokens_per_chunk": 2, "usage_s": 0.2}
    result = result_of(tmp_path, "serve", *flags(port, words, **script))
    expected = {"ttft": 400, "itl": 250, "e2el": 900, "tpot": 100}
    assert {name: result[f"median_{name}_ms"] for name in expected} == pytest.approx(
        expected, rel=0.1
    )
    assert result["duration"] == pytest.approx(2.2, rel=0.15)
    assert result["output_throughput"] == pytest.approx(60 / result["duration"])
    assert result["request_goodput"] == result["request_throughput"]
    assert (result["max_concurrent_requests"], result["total_input_tokens"]) == (5, 400)
    assert [wait > 1 for wait in result["queue_times"]] == [False] * 5 + [True] * 5
    assert result["generated_texts"] == [" the" * 6] * 10
    assert result.keys() >= {*VLLM_KEYS.split(), "std_itl_ms", "p99_e2el_ms"}
    assert (result["format_version"], result["request_rate"]) == (1, "inf")
    assert f"{result['median_tpot_ms']:.2f}" in capsys.readouterr().out
    assert any("other prompt lengths" in one for one in result["warnings"]) == ("chat" in backend)


def test_a_ramp_sends_on_time_however_slow_the_answers(port, tmp_path):
    words = "--num-prompts 3 --burstiness inf --ramp-up-strategy exponential "
    words += "--ramp-up-start-rps 1 --ramp-up-end-rps 4 --num-warmups 1"
    result = result_of(tmp_path, "serve", *flags(port, words, first_s=0.8, usage=False))
    assert result["start_times"] == pytest.approx([1, 1.5, 1.75], abs=0.1)
    assert result["output_lens"] == [6] * 3
    assert "3 answers had no usage" in result["warnings"][-1]


@pytest.mark.parametrize("has_gauge", [True, False])
def test_a_trace_is_replayed_and_drawn_over_time(port, tmp_path, has_gauge):
    rows = [f"2024-05-10 00:00:{at:02}+00:00,{100 + at},4" for at in (0, 10, 30, 50)]
    (trace := tmp_path / "t.csv").write_text(
        "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows])
    )
    words = f"--dataset-name timed_trace --dataset-path {trace} --num-prompts 3 --num-warmups 1 "
    words += "--timed-trace-speedup 20 --timed-trace-input-scale 0.1 --goodput e2el:600000 "
    words += "--plot-timeline" + " --header x-replicas=2" * has_gauge
    result = result_of(tmp_path, "serve", *flags(port, words))
    # A busy machine sends late, and the wait in the client says by how much.
    due = [
        sent - wait for sent, wait in zip(result["start_times"], result["queue_times"], strict=True)
    ]
    assert due == pytest.approx([0, 0.5, 1.5], abs=0.01)
    assert (result["input_lens"], result["output_lens"]) == ([10, 11, 13], [4, 4, 4])
    assert result["request_goodput"] == result["request_throughput"]
    assert result["trace"].items() >= {"file": "t.csv", "speedup": 20, "input_scale": 0.1}.items()
    assert (tmp_path / "result.timeline.png").read_bytes().startswith(b"\x89PNG")
    units = [axes.get_ylabel() for axes in draw_timeline({trace: result}).axes]
    assert units == ["requests/s", "requests", *["replicas"] * has_gauge, "ms", "ms"]


def test_replicas_are_added_up_over_models_and_a_failed_scrape_is_passed_over(port):
    words = ["bench", "serve", f"--port={port}", "--header=x-replicas=-,0,2"]
    with watching_replicas(find_target(make_parser().parse_args(words)), samples := {}):
        wait_until(lambda: len(samples) >= 2)
    assert list(samples.values())[:2] == [{"Engine": 1, "Ingress": 1}, {"Engine": 3, "Ingress": 1}]


def test_failures_are_counted_and_explained(port, tmp_path, capsys):
    faults = [None, "refuse", "error", "cut", "garbage"]
    result = result_of(tmp_path, "serve", *flags(port, "--num-prompts 10", faults=faults))
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (2, 8, 12)
    assert [one is None for one in result["latencies"]] == list(map(bool, result["errors"]))
    printed = capsys.readouterr().out
    for cause in ("'HTTP 429: full", "'in mid-answer: lost", "'the stream ended", '"the answer is'):
        assert f"2 failed: {cause}" in printed
    assert "\x1b" not in printed

    words = "--num-prompts 2 --request-timeout 0.2"
    result = result_of(tmp_path, "serve", *flags(port, words, first_s=60), status=1)
    assert result["failures"] == [{"count": 2, "example": "not answered in 0.2 s"}]


def test_a_server_that_is_down_is_named_at_once():
    assert "the server is not ready" in bench("serve", f"--port={free_port()}")


def test_an_interrupt_reports_what_has_finished(port, tmp_path):
    words = f"--num-prompts 500 --max-concurrency 4 --num-processes 2 --result-dir {tmp_path}"
    command = [BIN / "rayloom", "bench", "serve", *flags(port, words, first_s=0.3), "--save-result"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        seen = b""
        while b"request/s]" not in seen.replace(b"?request/s]", b""):
            assert process.poll() is None, seen
            seen += process.stderr.read1()
        os.killpg(process.pid, signal.SIGINT)
        printed, complaints = process.communicate(timeout=30)
    [file] = tmp_path.glob("openai-infqps-scripted-*.json")
    result = json.loads(file.read_text())
    assert (process.returncode, result["interrupted"], result["failed"]) == (130, True, 0)
    assert f"Interrupted after {result['completed']} of 500" in printed.decode()
    assert result["completed"] > 0
    assert b"Traceback" not in complaints


def test_a_sweep_finds_the_capacity_and_plots(port, tmp_path):
    # One request each 0.1 s. A second at 16 a second queues the last for 0.6 s.
    words = "--goodput ttft:450 --burstiness inf --start-rate 8 --step-seconds 1 --precision 0.5"
    result = result_of(tmp_path, "sweep", *flags(port, words, first_s=0.1, serial=True))
    assert [run["request_rate"] for run in result["runs"]] == [8, 16, 11.31]
    assert result["highest_rate"] == 11.31
    assert bench("plot", tmp_path / "result.json", "--output", tmp_path / "sweep.png") == 0
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_second_run_with_the_same_seed_finds_nothing_cached(port, tmp_path):
    words = flags(port, "--served-model-name salted --num-prompts 2", refuses_repeats=True)
    assert [result_of(tmp_path, "serve", *words)["completed"] for _ in range(2)] == [2, 2]


def test_requests_carry_their_ids_and_the_clients_queue_is_reported(port, tmp_path):
    words = "--num-prompts 2 --max_concurrency 1 --request-id-prefix run-"
    result = result_of(tmp_path, "serve", *flags(port, words, refuses_by_id=True), status=1)
    assert result["errors"] == ["HTTP 400: run-0", "HTTP 400: run-1"]
    words += " --percentile-metrics client_queue_time,e2el_including_client_queue"
    result = result_of(tmp_path, "serve", *flags(port, words, first_s=0.2))
    waited = result["mean_client_queue_time_ms"]
    assert waited >= 100
    whole = result["mean_e2el_including_client_queue_ms"]
    assert whole == pytest.approx(waited + result["mean_e2el_ms"])


def test_a_certificate_of_ones_own_is_taken_only_with_insecure(tmp_path):
    authority = Authority(tmp_path, "127.0.0.1")
    with scripted_server(authority.certfile, authority.keyfile) as port:
        words = flags(port, f"--num-prompts 1 --base-url https://127.0.0.1:{port}")
        assert "certificate" in bench("serve", *words)
        assert result_of(tmp_path, "serve", *words, "--insecure")["completed"] == 1
