"""Searches over a catalogue, and what its size costs: python -m perf.catalogues"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv, parquet

from engine.messages import Constraint, SearchParams
from harness.engine.catalogues import allowed_items
from harness.engine.driving import request, start
from harness.serving.server import BIN, Server
from perf.shapes import save_shape
from perf.steps import Profiler, show

LEVELS, CODES, FIRST_TOKEN, PROMPT_TOKENS, USERS = 3, 256, 1000, 256, 8
_rng = np.random.default_rng(0)
# It prints its seconds, its peak memory and the catalogue's own, in a process of its own.
_LOAD = """
import gc, pickle, re, sys, time
from tokenizers import Tokenizer, models
from preprocess.catalogues.changes import CatalogueFile, Speller, load
gc.disable()
began = time.monotonic()
catalogue = load(CatalogueFile(path=sys.argv[1]), Speller(Tokenizer(models.BPE()), 49152, [0]))
seconds, arrays = time.monotonic() - began, []
pickle.dumps(catalogue, 5, buffer_callback=arrays.append)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(seconds, peak, sum(one.raw().nbytes for one in arrays))
"""


def random_codes(count: int) -> np.ndarray:
    return _rng.integers(CODES, size=(count, LEVELS)) + FIRST_TOKEN + CODES * np.arange(LEVELS)


def random_prompt() -> list[int]:
    """Each is new, so no prefix is cached."""
    return (_rng.integers(LEVELS * CODES, size=PROMPT_TOKENS) + FIRST_TOKEN).tolist()


def write_catalogue(file: Path, count: int) -> Path:
    """Random codes, each with a number as its id and with one of 100 categories."""
    codes = random_codes(count)
    tokens = pa.ListArray.from_arrays(np.arange(count + 1) * LEVELS, codes.astype(np.int32).ravel())
    ids, categories = pa.array(np.arange(count)), pa.array(_rng.integers(100, size=count))
    if file.suffix == ".parquet":
        parquet.write_table(pa.table({"id": ids, "tokens": tokens, "category": categories}), file)
        return file
    texts = compute.binary_join(tokens.cast(pa.list_(pa.string())), ", ")
    if file.suffix == ".csv":
        csv.write_csv(pa.table({"id": ids, "tokens": texts, "category": categories}), file)
        return file
    parts = '{"id": ', ids.cast(pa.string()), ', "tokens": [', texts, '], "category": '
    lines = compute.binary_join_element_wise(*parts, categories.cast(pa.string()), "}\n", "")
    file.write_bytes(lines.buffers()[2])
    return file


def search(server: Server, width: int, **fields: object) -> float:
    """Its seconds."""
    prompt = random_prompt()
    body = {"prompt": prompt, "n": width, "max_tokens": LEVELS, "use_beam_search": True} | fields
    began = time.monotonic()
    status, _, reply = server.send("/v1/completions", body, {"Content-Type": "application/json"})
    seconds = time.monotonic() - began
    assert status == 200, reply
    assert len(json.loads(reply)["choices"]) == width
    return seconds


def requests_per_s(server: Server, width: int, requests: int, runs: int, **fields: object) -> str:
    def run() -> float:
        began = time.monotonic()
        with ThreadPoolExecutor(USERS) as users:
            list(users.map(lambda _: search(server, width, **fields), range(requests)))
        return requests / (time.monotonic() - began)

    search(server, width, **fields)
    rates = [run() for _ in range(runs)]
    return f"{median(rates):.3f} requests/s, of {' '.join(f'{one:.3f}' for one in rates)}"


@contextmanager
def serving(program: str, shape: str, folder: Path, *flags: str):
    model = save_shape(shape, folder / shape)
    with Server(show_log=False) as server:
        server.environment["VLLM_NO_USAGE_STATS"] = "1"
        usual = f"--load-format dummy --max-model-len 2048 --host 127.0.0.1 --port {server.port}"
        server.launch(*shlex.split(program), "serve", model, *usual.split(), *flags)
        server.wait_until_healthy()
        yield server


def rayloom(shape: str, folder: Path, flags: str, **files: Path):
    named = {name: {"path": str(file), "updatable": True} for name, file in files.items()}
    program = shlex.quote(str(BIN / "rayloom"))
    return serving(program, shape, folder, "--catalogues", json.dumps(named), *shlex.split(flags))


def speed(folder: Path, options: argparse.Namespace) -> None:
    with rayloom(
        "135m", folder, options.flags, items=write_catalogue(folder / "a.parquet", 100_000)
    ) as server:
        for width in options.widths:
            for normalize in (False, True):
                wanted = {"catalogue": "items", "normalize": normalize}
                rate = requests_per_s(server, width, USERS, options.runs, structured_outputs=wanted)
                print(f"width {width}, normalize {normalize}: {rate}", flush=True)


def peer(folder: Path, options: argparse.Namespace) -> None:
    """vLLM's search takes no catalogue, and asks its engine for twice the width in logprobs."""
    flags = "--max-logprobs", str(2 * max(options.widths)), *shlex.split(options.peer_flags)
    with serving(options.peer, "135m", folder, *flags) as server:
        for width in options.widths:
            rate = requests_per_s(server, width, USERS, options.runs, ignore_eos=True)
            print(f"the peer, width {width}: {rate}", flush=True)


def steps(folder: Path, options: argparse.Namespace) -> None:
    """Those of one search in an engine alone. The first level is the prompt's."""
    settings = {"block_size": 16, "dtype": "auto", "load_format": "dummy", "max_model_len": 2048}
    profiler = Profiler(start(save_shape("135m", folder), **settings))
    codes = np.unique(random_codes(100_000), axis=0).tolist()
    for width, normalize in product(options.widths, (False, True)):
        constraint, runs = Constraint(items=allowed_items(codes, is_normalized=normalize)), []
        for _ in range(options.runs):
            fields = {"search": SearchParams(width), "constraint": constraint}
            profiler.engine.receive(request(random_prompt(), LEVELS, **fields))
            runs.append([profiler.next_step() for _ in range(LEVELS)])
        for level, rows in enumerate([PROMPT_TOKENS, width, width]):
            floor_s = profiler.floor_s(rows, 0 if normalize else width if level else 1)
            name = f"width {width}, normalize {normalize}, level {level}"
            show(name, [run[level] for run in runs], floor_s)


def size(folder: Path, options: argparse.Namespace) -> None:
    """With one layer, so that the model hides nothing of what a catalogue costs."""
    files = {str(n): write_catalogue(folder / f"{n}.parquet", n) for n in (10**5, 10**6, 10**7)}
    with (
        rayloom("one-layer", folder, options.flags, **files) as server,
        ThreadPoolExecutor() as admin,
    ):

        def timed(name: str) -> float:
            return search(server, 256, structured_outputs={"catalogue": name, "normalize": True})

        usual = np.median([list(map(timed, files)) for _ in range(100)], axis=0)
        print(
            "ms for a search, by items:",
            dict(zip(files, (1e3 * usual).round(2).tolist(), strict=True)),
        )
        [keeper] = server.descendants("ray::CatalogueKeeper")
        print(
            *(
                one
                for one in Path(f"/proc/{keeper.pid}/status").read_text().split("\n")
                if "VmHWM" in one
            )
        )
        *_, name = files
        write_catalogue(files[name], int(name))
        for change in ({"reload": True}, {"remove": [5]}):
            began, seconds = time.monotonic(), []
            answer = admin.submit(server.send, "/v1/update_catalogue", {"name": name} | change)
            while not answer.done():
                seconds.append(timed(name))
            took_s, pause_s = time.monotonic() - began, max(*seconds, timed(name)) - usual[-1]
            assert answer.result()[0] == 200, answer.result()
            print(f"{change}: {took_s:.1f} s; the longest pause of a search is {pause_s:.3f} s")


def loading(folder: Path, options: argparse.Namespace) -> None:
    for suffix in options.formats:
        file = write_catalogue(folder / f"items.{suffix}", options.items)
        command = [sys.executable, "-c", _LOAD, file]
        runs = [subprocess.check_output(command).split() for _ in range(options.runs)]
        seconds, peak, held = np.median(np.array(runs, float), axis=0)
        print(f"{suffix}: {seconds:.1f} s, {peak / 2**20:.0f} MiB at most, {held / 2**20:.0f} held")


def main() -> None:
    parts = {one.__name__: one for one in (speed, peer, steps, size, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=parts, default=["speed", "steps", "size", "loading"]
    )
    parser.add_argument("--peer", default="vllm", help="A program that takes vLLM's flags.")
    parser.add_argument("--flags", default="", help="More flags for Rayloom alone.")
    parser.add_argument("--peer-flags", default="", help="More flags for the peer alone.")
    parser.add_argument("--widths", nargs="+", type=int, default=[50, 256])
    parser.add_argument("--formats", nargs="+", default=["parquet", "csv", "jsonl"])
    parser.add_argument("--items", type=int, default=10**7, help="For loading.")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
