"""`rayloom check` with several ranks, each a process. With GPUs, this is what tries NCCL."""

import os
import subprocess

import pytest
import torch

from harness.serving.server import BIN

ON_GPUS = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs"),
]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda", marks=ON_GPUS)]
)
def test_two_ranks_pass(small_model, device):
    flags = ["-tp", "2", "--device", device, "--max-model-len", "256"]
    result = subprocess.run(
        [BIN / "rayloom", "check", small_model.name, *flags],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "No faults."), result
    assert "ok    steps with graphs" in result.stdout
