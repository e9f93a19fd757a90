"""Latency against throughput, and the load, replicas and latency of runs over time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from bench import BenchError
from bench.results.figures import METRICS
from bench.results.stored import load

Result = dict[str, Any]
_STYLES = {"median": "-", "p99": "--"}
_LOAD, _REPLICAS = ("Load", "requests/s"), ("Replicas", "replicas")
# Under each panel's title and unit are the timeline's keys that it draws, with their names.
_PANELS = {
    _LOAD: {"request_rate": "sent", "request_goodput": "goodput"},
    ("Requests in flight", "requests"): {"in_flight": "in flight"},
    _REPLICAS: {},
    **{
        (f"{METRICS[metric]}, by when sent", "ms"): {f"{one}_{metric}_ms": one for one in _STYLES}
        for metric in ("ttft", "tpot")
    },
}


def plot(files: list[Path], output: Path) -> None:
    """Draws latency against throughput, with one colour for each label."""
    _save(draw, files, output)


def plot_timeline(files: list[Path], output: Path) -> None:
    """Draws load, replicas and latency over time, with one column for each file."""
    _save(draw_timeline, files, output)


def _save(drawn: Callable[[dict[Path, Result]], Figure], files: list[Path], output: Path) -> None:
    # A label with dollar signs is not a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = drawn({file: load(file) for file in files})
        try:
            figure.savefig(output, dpi=100)
        except ValueError as error:
            raise BenchError(f"cannot write {output}: {error}") from None


def draw(results: dict[Path, Result]) -> Figure:
    """Results with the same label make one curve. Over time, each label shows its last."""
    runs_of: dict[str, list[Result]] = defaultdict(list)
    shown = {}
    for file, result in results.items():
        label, runs = str(result.get("label") or file.stem), result.get("runs", [result])
        runs_of[label] += runs
        if timeline := _timeline_of(result):
            shown[label] = timeline

    figure = Figure(figsize=(12, 7.5 if shown else 4.2), layout="constrained")
    rows = figure.subplots(2 if shown else 1, 3, squeeze=False)
    keys = []
    for number, (label, runs) in enumerate(runs_of.items()):
        keys.append(Line2D([], [], color=f"C{number}", marker="o", label=label))
        for axes, metric in zip(rows[0], ("ttft", "tpot", "e2el"), strict=True):
            _draw_curve(axes, metric, runs, f"C{number}")
        if label in shown:
            _draw_run(list(rows[1]), shown[label], f"C{number}")
    for axes in rows.flat:
        _finish(axes)
    keys += [Line2D([], [], color="grey", ls=style, label=name) for name, style in _STYLES.items()]
    if any(run.get("failed") for runs in runs_of.values() for run in runs):
        keys.append(Line2D([], [], color="grey", ls="", marker="x", label="with failures"))
    figure.legend(keys, [str(one.get_label()) for one in keys], loc="outside upper center", ncols=6)
    return figure


def draw_timeline(results: dict[Path, Result]) -> Figure:
    """Each result has a column. A row is left out if no result has its figures."""
    lines = defaultdict(list)
    for column, (file, result) in enumerate(results.items()):
        if not (timeline := _timeline_of(result)):
            raise BenchError(f"{file} has no timeline; only `rayloom bench` stores one")
        for panel, *line in _series(timeline):
            lines[panel].append((column, *line))

    panels = [panel for panel in _PANELS if panel in lines]
    figure = Figure(figsize=(4 + 6 * len(results), 0.6 + 1.8 * len(panels)), layout="constrained")
    rows = figure.subplots(len(panels), len(results), sharex=True, squeeze=False)
    for row, panel in zip(rows, panels, strict=True):
        _draw_panel(list(row), panel, lines[panel])
    end = max(axes.dataLim.x1 for axes in rows.flat)
    for top, bottom, (file, result) in zip(rows[0], rows[-1], results.items(), strict=True):
        top.set_title(f"{result.get('label') or file.stem}\n{top.get_title()}")
        bottom.set(xlabel="seconds", xlim=(0, 1.02 * end))
    return figure


def _draw_panel(row: list[Axes], panel: tuple[str, str], lines: list[Any]) -> None:
    names, keys = list(dict.fromkeys(name for _, name, _, _ in lines)), {}
    for column, name, seconds, values in lines:
        rank = names.index(name)
        # Equal counts of replicas would hide each other, so each line is thinner than the last.
        steps = {"drawstyle": "steps-post", "lw": 1.5 * (len(names) - rank)}
        look: dict[str, Any] = steps if panel == _REPLICAS else {"marker": ".", "ms": 4}
        colour = "red" if name == "failed" else f"C{rank}"
        [keys[name]] = row[column].plot(seconds, np.array(values, float), color=colour, **look)
    row[-1].legend(keys.values(), keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    # The columns get one scale, so that they can be compared.
    corners = np.concatenate([axes.dataLim.get_points() for axes in row if axes.lines])
    for axes in row:
        axes.update_datalim(corners)
        axes.set(title=panel[0], ylabel=panel[1])
        if panel == _REPLICAS:
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        _finish(axes)


def _series(timeline: Result) -> Iterator[tuple[tuple[str, str], str, Any, Any]]:
    """Yields each line's panel, name, seconds and values. Older files lack some of them."""
    seconds = timeline["seconds"]
    for panel, names in _PANELS.items():
        for key, name in names.items():
            if any(value is not None for value in timeline.get(key, ())):
                yield panel, name, seconds, timeline[key]
    if any(failed := timeline.get("failed", ())):
        # The first bin's middle is half of a bin's width.
        yield _LOAD, "failed", seconds, np.array(failed) / (2 * seconds[0])
    if replicas := timeline.get("replicas"):
        for name, counts in replicas["counts"].items():
            yield _REPLICAS, name, replicas["seconds"], counts


def _timeline_of(result: Result) -> Result | None:
    """That of a sweep's highest passing run, or else of the last run."""
    runs = result.get("runs", [result])
    best = (run for run in runs if run.get("request_rate") == result.get("highest_rate"))
    return next(best, runs[-1]).get("timeline")


def _draw_curve(axes: Axes, metric: str, runs: list[Result], colour: str) -> None:
    # Runs are sorted by load, since past its capacity a server's throughput stands still or falls.
    runs = sorted(
        runs,
        key=lambda run: (
            float(run.get("request_rate") or "inf"),
            run.get("max_concurrency") or np.inf,
        ),
    )
    throughput = np.array([run["output_throughput"] for run in runs])
    failed = np.array([bool(run.get("failed")) for run in runs])
    for name, style in _STYLES.items():
        ms = np.array([run.get(f"{name}_{metric}_ms") for run in runs], float)
        face = colour if name == "median" else "white"
        axes.plot(throughput, ms, style, color=colour, marker="o", markerfacecolor=face, ms=5)
        axes.scatter(throughput[failed], ms[failed], 120, colour, marker="x")
    axes.set(title=METRICS[metric], xlabel="output tokens/s", ylabel="ms")


def _draw_run(row: list[Axes], timeline: Result, colour: str) -> None:
    seconds, (tokens, in_flight, waits) = np.array(timeline["seconds"]), row
    tokens.plot(seconds, timeline["output_throughput"], ".-", color=colour)
    tokens.set(title="Throughput over a run", xlabel="seconds", ylabel="output tokens/s")
    requests, failed = np.array(timeline["in_flight"]), np.flatnonzero(timeline["failed"])
    in_flight.plot(seconds, requests, ".-", color=colour)
    in_flight.scatter(seconds[failed], requests[failed], 60, colour, marker="x")
    in_flight.set(title="Requests in flight", xlabel="seconds", ylabel="requests")
    for name, style in _STYLES.items():
        ms = np.array(timeline[f"{name}_ttft_ms"], float)
        known = ~np.isnan(ms)
        waits.plot(seconds[known], ms[known], style, color=colour, marker=".")
    waits.set(title="Time to first token, by when sent", xlabel="seconds", ylabel="ms")


def _finish(axes: Axes) -> None:
    low, high = axes.dataLim.intervaly
    if axes.get_ylabel() == "ms" and 0 < 20 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.08 * high if high > 0 else 1)
    right = axes.dataLim.x1
    axes.set_xlim(0, 1.05 * right if right > 0 else 1)
    axes.grid(alpha=0.3)
