import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

KERNELS = {
    "_add_rms_norm",
    "_attend",
    "_draw",
    "_find_cutoff",
    "_merge_splits",
    "_rotate_and_store",
    "_score",
    "_silu_multiply",
}


@pytest.mark.parametrize(
    ("capability", "shared_kib", "cases"),
    [
        (90, 227, ["smollm2:bfloat16", "llama3-8b:bfloat16", "qwen3-windowed:bfloat16"]),
        (90, 227, ["qwen3-windowed:float32"]),
        (89, 99, ["llama3-8b:bfloat16", "gemma-capped:bfloat16"]),
    ],
    ids=str,
)
def test_every_kernel_compiles_and_fits_shared_memory(capability, shared_kib, cases):
    result = subprocess.run(
        [sys.executable, "-m", "tests.engine.kernels.compile_for_gpu", str(capability), *cases],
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
