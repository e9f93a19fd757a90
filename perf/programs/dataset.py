"""One run of `perf.library data`."""

import contextlib
import json
import sys
import threading
import time

import numpy as np
import psutil
import ray

import rayloom

PARAMS = rayloom.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
# A dataset's blocks have the same size however many rows it has.
BLOCK_ROWS = 2500


def prompt_of(number: int) -> str:
    return f"Row {number} of the table says"


def with_prompts(batch: dict) -> dict:
    return batch | {"prompt": list(map(prompt_of, batch["id"]))}


def family(title: str = "") -> list[psutil.Process]:
    found = []
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "".join(process.cmdline()).startswith(title):
                found.append(process)
    return found


def memory_mib() -> float:
    total = 0
    for process in family():
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def through_data(rows: int, kills: bool) -> tuple[float, float]:
    """Gives the rate, and the memory of all processes late in the job, before any kill."""
    dataset = ray.data.range(rows, override_num_blocks=-(-rows // BLOCK_ROWS))
    answers = rayloom.data.generate(dataset.map_batches(with_prompts), llm, PARAMS)
    seen, began, memory = np.zeros(rows, int), time.monotonic(), []
    gauge = threading.Thread(target=lambda: memory.append(memory_mib()))
    for batch in answers.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        np.add.at(seen, batch["id"].to_numpy(), 1)
        assert batch["error"].null_count == len(batch)
        if kills and seen.sum() >= 0.8 * rows:
            family("ray::EngineActor")[0].kill()
            kills = False
        if seen.sum() >= 0.7 * rows and not gauge.ident:
            gauge.start()
    seconds = time.monotonic() - began
    gauge.join()
    assert (seen == 1).all()
    return rows / seconds, memory[0]


model, rows = sys.argv[1], int(sys.argv[2])
ray.init(include_dashboard=False)
# A cache takes its memory as it fills, which would pass for the job's growth.
small_cache = {"kv_cache_memory_bytes": 2**24, "kv_offloading_size": 0}
with rayloom.LLM(model, max_model_len=256, **small_cache) as llm:
    _, memory_of_few = through_data(rows // 10, kills=False)
    rate, memory = through_data(rows, kills=True)
    began = time.monotonic()
    llm.generate(list(map(prompt_of, range(rows, rows + rows // 4))), PARAMS, use_tqdm=False)
    plain_rate = rows // 4 / (time.monotonic() - began)
figures = {
    "rows/s through an engine's death": rate,
    "prompts/s of LLM.generate": plain_rate,
    "times its rate": rate / plain_rate,
    "MiB with a tenth of the rows": memory_of_few,
    "MiB with all": memory,
}
print("figures", json.dumps(figures))
