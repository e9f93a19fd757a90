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
    "_gated_activation",
    "attend",
}
OF_EXPERTS = {"_choose_experts", "_mix_experts", "_multiply"}
OF_STATES = {"_convolve", "_delta_rule", "_gated_rms_norm", "_sigmoid_multiply"}
OF_ADAPTERS = {"_shrink", "_expand"}
ALL_KERNELS = (
    KERNELS | OF_EXPERTS | OF_STATES | OF_ADAPTERS | {"_dequantize_tiles", "_quantize_rows"}
)
EVERY_KERNEL = [
    "qwen3.5-35b:bfloat16:fp8",
    "gpt-oss-20b:bfloat16:mxfp4:fp8::16",
    "8b:bfloat16:awq::4",
]
OTHER_SHAPES = ["135m:bfloat16:gptq-8", "qwen3-windowed:bfloat16", "olmo3-7b:bfloat16:fp8-block"]
OLDER = ["gemma3-4b:{}:awq:fp8:2", "qwen3.5-35b:{}", "gpt-oss-20b:{}:mxfp4:::256"]
WITHOUT_OPERATORS = KERNELS | OF_EXPERTS | OF_STATES | OF_ADAPTERS


def older_card(capability, shared_kib, dtype, kernels):
    cases = [case.format(dtype) for case in OLDER]
    return pytest.param(capability, shared_kib, cases, kernels, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("capability", "shared_kib", "cases", "names"),
    [
        (90, 227, EVERY_KERNEL, ALL_KERNELS),
        pytest.param(90, 227, OTHER_SHAPES, KERNELS | {"_multiply"}, marks=pytest.mark.long),
        older_card(89, 99, "bfloat16", WITHOUT_OPERATORS | {"_dequantize_tiles"}),
        older_card(80, 163, "bfloat16", WITHOUT_OPERATORS | {"_dequantize_tiles"}),
        older_card(75, 64, "float16", WITHOUT_OPERATORS),
    ],
    ids=["90", "90, other shapes", "89", "80", "75"],
)
def test_every_kernel_compiles_and_fits_shared_memory(capability, shared_kib, cases, names):
    card = str(capability), str(shared_kib)
    result = subprocess.run(
        [sys.executable, "-m", "tests.engine.gpu_path.compile_for_gpu", *card, *cases],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["cubin"] > 0
        assert kernel["shared"] <= shared_kib * 1024, kernel
