import json
import re
import subprocess
import sys
from itertools import combinations, takewhile
from operator import eq

import numpy as np
import pytest

from bench import BenchError
from bench.workload import requests
from bench.workload.traces import read_trace
from deployments.cli import make_parser
from harness.models.text import SMOLLM
from harness.models.tokenizing import tokenizer_of
from tests.bench.running import bench

TRACE = [(0, 1100, 9, (0, 1, 2)), (0, 600, 20, (0, 3)), (1.5, 1300, 1, (0, 1, 4)), (4, 7, 3, (5,))]
MOONCAKE = [
    json.dumps(
        {"timestamp": 70 + at * 1000, "input_length": i, "output_length": o, "hash_ids": ids}
    )
    for at, i, o, ids in TRACE
]
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
AZURE = ["2023-11-16 23:59:59.9799600,48,10", "2023-11-17 00:00:01.0000000,48,8"]


@pytest.fixture(autouse=True)
def _load_each_tokenizer_once(monkeypatch):
    monkeypatch.setattr(requests, "load_tokenizer", lambda name, _: tokenizer_of(name))


@pytest.fixture
def written(tmp_path):
    def write(lines):
        (tmp_path / "trace").write_bytes("\n".join(lines).encode())
        return tmp_path / "trace"

    return write


def replayed(file, flags="", context=None, command="serve", more=0):
    words = ["bench", command, "--dataset-name=timed_trace", f"--dataset-path={file}"]
    options = make_parser().parse_args([*words, *flags.split()])
    workload = requests.Workload(options, "m", SMOLLM, context)
    count = workload.count_for(options.num_prompts) + more
    found = workload.requests(count, np.random.default_rng(0))
    return workload.arrivals, [json.loads(one.body) for one in found]


def shared(bodies):
    pairs = combinations([one["prompt"] for one in bodies], 2)
    return [sum(takewhile(bool, map(eq, *pair))) for pair in pairs]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda head, rows: head + rows,
        lambda head, rows: head + rows[::-1],
        lambda head, rows: [f"\ufeff{line}\r" for line in head + rows],
        lambda head, rows: ["", *head, " ", ",,", *rows, "", ""],
        lambda head, rows: [line.replace(",", " , ") for line in head + rows],
    ],
)
def test_files_as_people_have_them_read_as_clean_ones(written, spoil):
    assert read_trace(written(spoil([], MOONCAKE))) == TRACE
    assert read_trace(written(spoil([HEADER], AZURE))) == [(0, 48, 10, ()), (1.02004, 48, 8, ())]


def test_azures_times_may_have_a_zone_and_its_columns_any_order(written):
    times = ["2024-05-10 00:00:00+00:00", "2024-05-10T02:00:00.009930+02:00", "2024-05-10 00:00:02"]
    lines = ["generatedtokens,TIMESTAMP,ContextTokens,Region", *(f'1,"{at}",2.0,' for at in times)]
    assert read_trace(written(lines)) == [(at, 2, 1, ()) for at in (0, 0.00993, 2)]


@pytest.mark.parametrize(
    ("first", "bad", "message"),
    [
        (MOONCAKE[0], MOONCAKE[1][:-1], "not valid JSON"),
        (MOONCAKE[0], '{"timestamp": 1}', "expected the keys"),
        (MOONCAKE[0], MOONCAKE[1].replace("70", "NaN"), "timestamp must be a number"),
        (MOONCAKE[0], MOONCAKE[1].replace("20", "true"), "output_length must be a whole"),
        (MOONCAKE[0], MOONCAKE[1].replace("3]", "null]"), "hash_ids must be a list"),
        (MOONCAKE[0], MOONCAKE[1].replace("600", "32"), "2 hash_ids .*chunk-hash-size"),
        (HEADER, "2023-11-16 18:17:03,0,1", "ContextTokens must be a whole number from 1"),
        (HEADER, "2023-11-16 18:17:03,4,808,1", "expected 3 cells"),
        (HEADER, "17:04.0,1,1", "TIMESTAMP must be like"),
        ("", AZURE[0], "expected a JSON object or the header"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(written, first, bad, message):
    with pytest.raises(BenchError, match=f"trace, line 3: {message}"):
        read_trace(written([first, "", bad]))


@pytest.mark.parametrize("separator", ";\t")
def test_a_spreadsheets_separators_are_read(written, separator):
    lines = [line.replace(",", separator) for line in (HEADER, AZURE[0], ",,")]
    assert read_trace(written(lines)) == [(0, 48, 10, ())]


def test_a_trace_needs_a_request(written):
    with pytest.raises(BenchError, match="has no requests"):
        read_trace(written([HEADER]))


def test_the_reader_imports_nothing_heavy():
    code = "import sys, bench.workload.traces; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("scale", "lengths", "one_block", "two_blocks"),
    [(1, [1100, 600, 1300, 7], 512, 1024), (0.1, [110, 60, 130, 1], 52, 103)],
)
def test_prompts_share_their_blocks_at_any_scale(written, scale, lengths, one_block, two_blocks):
    _, bodies = replayed(written(MOONCAKE), f"--timed-trace-input-scale {scale}")
    assert [len(one["prompt"]) for one in bodies] == lengths
    assert shared(bodies) == [one_block, two_blocks, 0, one_block, 0, 0]
    assert all(one["ignore_eos"] for one in bodies)


def test_prompts_without_ids_and_those_past_the_traces_end_share_nothing(written):
    assert shared(replayed(written([HEADER, *AZURE]))[1]) == [0]
    assert shared(replayed(written(MOONCAKE[:1]), more=2)[1]) == [0, 0, 0]


@pytest.mark.parametrize(
    ("flags", "arrivals", "outputs"),
    [
        ("--num-prompts 9", [0, 0, 1.5, 4], [9, 20, 1, 3]),
        ("--num-prompts 3 --timed-trace-speedup 3 --output-len 2", [0, 0, 0.5], [2, 2, 2]),
        ("--timed-trace-sec-multiplier 1 --output-len -1", [0, 0, 1500, 4000], [9, 20, 1, 3]),
        ("--no-self-timed --num-prompts 5 --timed-trace-output-scale 0.5", None, [5, 10, 1, 2, 5]),
    ],
)
def test_flags_set_the_times_the_count_and_the_outputs(written, flags, arrivals, outputs, capsys):
    times, bodies = replayed(written(MOONCAKE), flags)
    assert (times, [one["max_tokens"] for one in bodies]) == (arrivals, outputs)
    assert f"Taking {min(len(outputs), 4)} of the 4 requests" in capsys.readouterr().err


def test_a_whole_trace_is_the_default_and_a_sweep_ignores_its_times(written):
    file = written([HEADER, *AZURE * 501])
    assert len(replayed(file)[0]) == 1002
    assert replayed(file, command="sweep")[0] is None


def test_what_does_not_fit_is_refused_with_a_scale_that_does(written):
    file = written(MOONCAKE)
    with pytest.raises(BenchError, match="2 of 4 requests take up to 1,301 tokens") as refusal:
        replayed(file, context=700)
    [advice] = re.findall(r"(--\S+ \S+) would fit", str(refusal.value))
    _, bodies = replayed(file, advice, context=700)
    assert 650 < max(len(one["prompt"]) + one["max_tokens"] for one in bodies) <= 700
    with pytest.raises(BenchError, match="lower --timed-trace-output-scale"):
        replayed(file, context=20)
    with pytest.raises(BenchError, match="need --backend openai"):
        replayed(file, "--backend openai-chat")


@pytest.mark.parametrize(
    "flags", ["--request-rate 2", "--burstiness 2", "--no-self-timed --timed-trace-speedup 2"]
)
def test_flags_that_contradict_each_other_about_the_times_are_refused(flags):
    assert "--no-self-timed" in bench("serve", "--dataset-name=timed_trace", *flags.split())
