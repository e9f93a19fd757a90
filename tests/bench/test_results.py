import json
from pathlib import Path

import pytest

from bench.results import stored
from bench.results.plot import draw, draw_timeline
from tests.bench.running import bench

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["run-1.json", "sweep-1.json"])
def test_a_file_of_each_format_version_opens_whole_and_is_drawn(name):
    result = stored.load(STORED / name)
    assert result == json.loads((STORED / name).read_text())
    runs = sorted(result.get("runs", [result]), key=lambda run: run["request_rate"])
    first_token, *_, throughput, _, _ = draw({Path(name): result}).axes
    assert first_token.lines[1].get_xydata().tolist() == [
        [run["output_throughput"], run["p99_ttft_ms"]] for run in runs
    ]
    [shown] = [run for run in runs if result.get("highest_rate") in (None, run["request_rate"])]
    assert list(throughput.lines[0].get_ydata()) == shown["timeline"]["output_throughput"]


@pytest.mark.parametrize("name", ["run-1.json", "sweep-1.json"])
def test_an_older_timeline_is_drawn_with_the_panels_that_it_has(name):
    figure = draw_timeline({Path(name): stored.load(STORED / name)})
    assert [axes.get_ylabel() for axes in figure.axes] == ["requests", "ms"]


def test_a_file_without_a_timeline_is_named(tmp_path):
    (file := tmp_path / "vllm.json").write_text('{"output_throughput": 1}')
    assert "vllm.json has no timeline" in bench("plot", file, "--plot-timeline")


def test_runs_join_by_label_which_stays_text_and_vllms_files_are_drawn(tmp_path):
    label = r"_$5 an hour, $\x"
    for number, own in enumerate([label, label, None]):
        run = {"label": own, "output_throughput": 9.0, "median_ttft_ms": 3, "request_rate": "inf"}
        (tmp_path / f"{number}.json").write_text(json.dumps(run), "utf-8-sig")
    files = sorted(tmp_path.iterdir())
    assert bench("plot", *files, "--output", tmp_path / "out.svg") == 0
    [legend] = draw({file: stored.load(file) for file in files}).legends
    assert [text.get_text() for text in legend.texts] == [label, "2", "median", "p99"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 2}', "has format version 2; upgrade"),
        ('{"a": 1}', "is not a benchmark result"),
        ("{\n,", "is not valid JSON: .* line 2"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(stored.BenchError, match=rf"a\.json {message}"):
        stored.load(tmp_path / "a.json")


@pytest.mark.parametrize(
    "flag", ["--goodput=itl:5", "--request-rate=0", "--random-range-ratio=1", "--extra-body=[]"]
)
def test_a_bad_flag_is_named(flag, capsys):
    assert bench("serve", flag) == 2
    assert f"argument {flag.split('=')[0]}: must be" in capsys.readouterr().err
