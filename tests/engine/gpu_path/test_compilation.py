import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

KERNELS = {
    "_add_rms_norm",
    "_adjust_scores",
    "_choose_winner",
    "_copy_blocks",
    "_draw_in_blocks",
    "_rotate_and_store",
    "_silu_multiply",
    "attend",
}


@pytest.mark.parametrize(
    ("capability", "shared_kib", "cases"),
    [
        (90, 227, ["135m:bfloat16", "8b:bfloat16", "qwen3-windowed:bfloat16"]),
        pytest.param(89, 99, ["8b:bfloat16:and-gemma"], marks=pytest.mark.long),
        pytest.param(80, 163, ["8b:bfloat16"], marks=pytest.mark.long),
        pytest.param(75, 64, ["8b:float16"], marks=pytest.mark.long),
    ],
    ids=str,
)
def test_every_kernel_compiles_and_fits_shared_memory(capability, shared_kib, cases):
    card = str(capability), str(shared_kib)
    result = subprocess.run(
        [sys.executable, "-m", "tests.engine.gpu_path.compile_for_gpu", *card, *cases],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["cubin"] > 0
        assert kernel["shared"] <= shared_kib * 1024, kernel
