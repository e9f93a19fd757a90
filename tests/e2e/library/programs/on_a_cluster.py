"""Starts `LLM`s on its own Ray. Its second argument makes it one that joins, and is then killed."""

import gc
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import ray
from ray import serve

import rayloom

NAMES = "bench", "deployments", "engine", "postprocess", "preprocess"
GREEDY = rayloom.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
SETTINGS = {"device": "cpu", "dtype": "float32", "engine_threads": 1}
ROWS = 8000

if sys.argv[2:]:
    llm = rayloom.LLM(sys.argv[1], **SETTINGS)
    assert llm.generate("A")
    os.kill(os.getpid(), signal.SIGKILL)


def processes(*titles):
    found = []
    for one in psutil.Process().children(recursive=True):
        try:
            if "".join(one.cmdline()[:1]).startswith(titles):
                found.append(one)
        except psutil.Error:
            pass
    return found


def wait_until_no_app_is_left():
    deadline = time.monotonic() + 90
    ours = "ray::Serve", "ray::Engine", "ray::Postprocess", "ray::Ledger", "ray::KV", "ray::Janitor"
    while left := processes(*ours):
        assert time.monotonic() < deadline, [one.cmdline() for one in left]
        time.sleep(0.2)


def with_prompt(row):
    assert all(__import__(name).IS_THE_USERS for name in NAMES)
    return row | {"prompt": "word " * 20000 if row["id"] == 7 else f"Row {row['id'] % 50}"}


ray.init(num_cpus=2, include_dashboard=False)
# With so few slots, the rows wait for an engine and not for the ingress.
with rayloom.LLM(sys.argv[1], max_num_seqs=16, engine_max_replicas=2, **SETTINGS) as llm:
    assert not serve.status().proxies
    answers = llm.generate([f"Row {number}" for number in range(50)], GREEDY)
    rows = ray.data.range(ROWS, override_num_blocks=20).map(with_prompt)
    seen, victim, most_engines = Counter(), None, 0
    for row in rayloom.data.generate(rows, llm, GREEDY).iter_rows():
        seen[row["id"]] += 1
        if row["id"] == 7:
            assert "maximum context length" in row["error"]
        else:
            assert row["generated_text"] == answers[row["id"] % 50].outputs[0].text, row
        if len(seen) % 1000 == 0:
            most_engines = max(most_engines, len(processes("ray::EngineActor")))
        if victim is None:
            (victim := processes("ray::EngineActor")[0]).kill()
    assert seen == Counter(range(ROWS))
    assert most_engines == 2
wait_until_no_app_is_left()

# This second app is the dataset's own.
rows = rayloom.data.generate(ray.data.from_items([{"prompt": "A"}]), sys.argv[1], GREEDY)
assert [row["num_generated_tokens"] for row in rows.take_all()] == [8]
del rows
gc.collect()
wait_until_no_app_is_left()

joining = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
joining["RAY_AUTH_MODE"] = os.environ.get("RAY_AUTH_MODE", "token")
assert subprocess.run([sys.executable, *sys.argv, "join"], env=joining).returncode == -9
wait_until_no_app_is_left()
assert all(__import__(name).IS_THE_USERS for name in NAMES)
assert "torch" not in sys.modules
print("All holds.")
