"""`rayloom run-batch` on models that it starts itself."""

import json
import signal

import psutil
import pytest

from harness.inputs.batches import assert_whole, command, mixed_batch, wait_for_results
from harness.models.embedding import MINILM
from harness.serving.server import Server, living, wait_until


@pytest.mark.long
def test_ten_thousand_lines_that_are_killed_twice_have_each_id_once(small_model, tmp_path):
    mixed_batch(tmp_path / "in.jsonl", 10_000)
    output, models = tmp_path / "out.jsonl", json.dumps([small_model.name, MINILM])
    arguments = command(
        "in.jsonl", "out.jsonl", "--models", models, "--dtype=float32", "--device=cpu"
    )
    for results, ending in (
        (1000, signal.SIGKILL),
        (4000, signal.SIGKILL),
        (7000, signal.SIGINT),
        (8000, None),
    ):
        with Server() as run:
            run.launch(*arguments, cwd=tmp_path)
            wait_for_results(run.process, output, results)
            family = [psutil.Process(run.process.pid), *run.descendants()]
            if ending:
                run.process.send_signal(ending)
            assert (
                run.process.wait(300) == {signal.SIGKILL: -9, signal.SIGINT: 130, None: 0}[ending]
            )
            wait_until(lambda: not living(family), 20)  # noqa: B023
    assert_whole(output, 10_000, small_model)
