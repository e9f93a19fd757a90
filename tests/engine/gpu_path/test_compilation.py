import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from tests.engine.gpu_path.machine_code import READABLE

KERNELS = {
    "_add_rms_norm",
    "_adjust_scores",
    "_choose_winner",
    "_copy_blocks",
    "_draw_in_blocks",
    "_rotate_and_store",
    "_gated_activation",
    "_multiply",
    "attend",
}
OF_EXPERTS = {"_choose_experts", "_sort_pairs", "_mix_experts"}
OF_STATES = {"_convolve", "_convolve_rows", "_scan_rows", "_gated_rms_norm", "_sigmoid_multiply"}
OF_STATE_TILES = {"_prepare_tiles", "_scan_tiles"}
OF_ADAPTERS = {"_shrink", "_expand"}
ALL_KERNELS = (
    KERNELS
    | OF_EXPERTS
    | OF_STATES
    | OF_ADAPTERS
    | {"_dequantize", "_quantize_rows", "_store_latents"}
) | OF_STATE_TILES
EVERY_KERNEL = [
    "qwen3.5-35b:bfloat16:fp8",
    "nemotron3-nano:bfloat16",
    "gpt-oss-20b:bfloat16:mxfp4:fp8::16",
    "8b:bfloat16:awq::4",
    "8b:bfloat16:nvfp4",
    "deepseek-v3:bfloat16:::8",
]
OTHER_SHAPES = ["135m:bfloat16:gptq-8", "qwen3-windowed:bfloat16", "olmo3-7b:bfloat16:fp8-block"]
OTHER_SHAPES.append("gemma4-e4b:bfloat16")
OLDER = ["gemma3-4b:{}:awq:fp8:2", "qwen3.5-35b:{}", "gpt-oss-20b:{}:mxfp4:::256"]
OLDER += ["granite4-h-small:{}", "qwen3.5-35b:{}:nvfp4"]
OLDER += ["deepseek-v3:{}::fp8:8", "gemma4-26b:{}"]
WITHOUT_OPERATORS = (
    KERNELS | OF_EXPERTS | OF_STATES | OF_ADAPTERS | {"_dequantize", "_store_latents"}
)
# This loop has only four rounds. It spills only at high ranks, where a smaller tile would have to
# read and write the output twice as often.
ACCEPTED_FLAWS = "_expand prefetches", "_expand spills registers, which moves 8 bytes"


def older_card(capability, shared_kib, dtype, kernels):
    cases = [case.format(dtype) for case in OLDER]
    return pytest.param(capability, shared_kib, cases, kernels, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("capability", "shared_kib", "cases", "names"),
    [
        (90, 227, EVERY_KERNEL, ALL_KERNELS),
        pytest.param(90, 227, ["135m:bfloat16"], KERNELS - {"_multiply"}, marks=pytest.mark.long),
        pytest.param(120, 99, EVERY_KERNEL, ALL_KERNELS, marks=pytest.mark.long),
        pytest.param(100, 227, EVERY_KERNEL, ALL_KERNELS, marks=pytest.mark.long),
        pytest.param(
            90,
            227,
            OTHER_SHAPES,
            KERNELS | {"_dequantize", "_quantize_rows"},
            marks=pytest.mark.long,
        ),
        older_card(89, 99, "bfloat16", WITHOUT_OPERATORS | OF_STATE_TILES),
        older_card(80, 163, "bfloat16", WITHOUT_OPERATORS | OF_STATE_TILES),
        older_card(75, 64, "float16", WITHOUT_OPERATORS),
    ],
    ids=["90", "90, plain", "120", "100", "90, other shapes", "89", "80", "75"],
)
def test_every_kernel_compiles_and_those_that_multiply_have_no_flaws(
    capability, shared_kib, cases, names
):
    report = compile_for(capability, shared_kib, *cases)
    assert set(report["compiled"]) == names
    assert_no_flaws(report, capability)


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("capability", "shared_kib"), [(90, 227), (89, 99), (80, 163)])
def test_every_candidate_has_no_flaws_at_some_shape(capability, shared_kib):
    """A tile that suits small heads may spill with large ones, and then loses when it is timed."""
    cases = [*EVERY_KERNEL, "olmo3-7b:bfloat16:fp8-block"]
    report = compile_for(capability, shared_kib, *cases, "--every-candidate")
    assert_no_flaws(report, capability)
    assert len(report["candidates"]) > 5
    assert {name: found for name, found in report["candidates"].items() if all(found)} == {}


def compile_for(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", "tests.engine.gpu_path.compile_for_gpu", *map(str, arguments)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_no_flaws(report, capability):
    read = [kernel for kernel in report["used"] if kernel["flaws"] is not None]
    assert ("attend" in {kernel["name"] for kernel in read}) == (capability in READABLE)
    flaws = [
        f"{kernel['name']} {flaw}, with {kernel['settings']}"
        for kernel in read
        for flaw in kernel["flaws"]
        if not f"{kernel['name']} {flaw}".startswith(ACCEPTED_FLAWS)
    ]
    assert not flaws, "\n".join(flaws)
