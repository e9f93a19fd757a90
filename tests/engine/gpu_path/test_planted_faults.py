"""Plants faults in a copy of the source, and sees a stand-in for the GPU catch each."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU takes the stand-ins' place"),
]
ROOT = Path(__file__).parents[3]
FLASH, TILED = "kernels/gpu/attention/flash.py", "kernels/gpu/products/tiled.py"
LAYERS, RUNNER = "kernels/gpu/layers.py", "execution/runner.py"

# Each is a file under tests/engine, and the words that choose its tests.
ACTIVATION = "kernels/test_layers.py", "gated_activation and triton-bfloat16"
ATTENTION = "kernels/test_attention.py", "(batches or split) and triton-bfloat16"
FP8_CACHE = "kernels/test_attention.py", "fp8 and triton"
ADAPTERS = "kernels/test_adapters.py", "triton-bfloat16"
PRODUCTS = "kernels/test_products.py", "triton-bfloat16"
WIDE_SUMS = "kernels/test_wide_sums.py", "triton-bfloat16"
LARGE_OFFSETS = "kernels/test_large_offsets.py", "keys_and_values"
GRAPHS = "gpu_path/test_graphs.py", "split or peft"
META_STEPS = "gpu_path/test_meta_card.py", "gpu_forbids and graphs-1b"
META_PAGES = "gpu_path/test_meta_card.py", "pages_move and 8b"
MACHINE_CODE = "gpu_path/test_compilation.py", "plain"

# What the failing test prints.
OUTSIDE, RACE, WRONG = "an access outside the tensors", "A race in", "are not close"
NAN, OTHER_TOKENS = "Greatest absolute difference: nan", "At index"

# A file under engine/, some text in it, what replaces that, and which tests must then print what.
FAULTS = {
    "an unmasked load": (
        *(LAYERS, "UP_STRIDE + columns, inside)", "UP_STRIDE + columns)"),
        *(ACTIVATION, OUTSIDE),
    ),
    "a masked load that is taken for zero": (
        *(FLASH, "wanted, other=0)", "wanted)"),
        *(ATTENTION, NAN),
    ),
    "output that is never written": (
        *(LAYERS, "(tokens * triton.cdiv(width,", "((tokens - 1) * triton.cdiv(width,"),
        *(ACTIVATION, NAN),
    ),
    "a counter that is never cleared": (
        *(FLASH, "_arrivals = torch.zeros(", "_arrivals = torch.empty("),
        *(ATTENTION, NAN),
    ),
    "a counter that is not reset": (
        *(FLASH, "tl.store(counter, 0, is_last)", ""),
        *(GRAPHS, OTHER_TOKENS),
    ),
    "reliance on the order of programs": (
        *(FLASH, "if _is_last(", "if tl.load(task + _PART) == num_parts - 1:  # ("),
        *(ATTENTION, NAN),
    ),
    "no barrier before a part is counted": (FLASH, "tl.debug_barrier()", "", ATTENTION, RACE),
    "no barrier between two sums in memory": (
        *("kernels/gpu/adapters.py", "tl.debug_barrier()", ""),
        *(ADAPTERS, RACE),
    ),
    "an atomic that orders nothing": (TILED, 'sem="acq_rel"', 'sem="relaxed"', PRODUCTS, RACE),
    "a 32-bit offset": (
        *(FLASH, "// BLOCK_SIZE).to(tl.int64)", "// BLOCK_SIZE).to(tl.int32)"),
        *(LARGE_OFFSETS, OUTSIDE),
    ),
    "attention that sums in bfloat16": (
        *(FLASH, "weighted *= decay[:, None]", "weighted = weighted.to(v.dtype) * decay[:, None]"),
        *(WIDE_SUMS, WRONG),
    ),
    "a product that sums in bfloat16": (
        *(TILED, "operand.T, total,", "operand.T, total.to(operand.dtype).to(tl.float32),"),
        *(WIDE_SUMS, WRONG),
    ),
    "FP8 on a card that has none": (
        *("kernels/gpu/minifloats.py", "capability_geq(8, 9)", "capability_geq(8, 0)"),
        *(FP8_CACHE, "this card has no FP8"),
    ),
    "a stale pointer in a graph": (
        *(RUNNER, ".view(-1).index_copy_(0, cells,", " = self._block_table.put(cells,"),
        *(GRAPHS, "a graph uses freed memory"),
    ),
    "a host's value frozen into a graph": (
        *("execution/row_inputs.py", "_max_adapters else", "_num_groups_written else"),
        *(GRAPHS, OTHER_TOKENS),
    ),
    "a capture that waits for the device": (
        *(RUNNER, "np.zeros(len(slots), np.int64)", "np.full(len(slots), positions[0].item())"),
        *(META_STEPS, "host sync"),
    ),
    "no wait for a step's tokens": (
        *("execution/outputs/pending.py", "self.arrival.wait()", ""),
        *(META_STEPS, "a download is read too soon"),
    ),
    "no wait for the steps that write a page": (
        *("execution/page_moves.py", "self._stream.wait_stream(", "("),
        *(META_PAGES, "before the steps that write it"),
    ),
    "spilled registers": (
        *(FLASH, "num_warps=tile.warps,", "num_warps=tile.warps, maxnreg=64,"),
        *(MACHINE_CODE, "attend spills registers"),
    ),
    "no prefetching": (
        *(FLASH, "num_stages=tile.stages", "num_stages=1"),
        *(MACHINE_CODE, "attend prefetches 0"),
    ),
    "one product without tensor cores": (
        *(FLASH, "tl.dot(weights.to(v.dtype), v,", "tl.dot(weights, v.to(tl.float32),"),
        *(MACHINE_CODE, "attend multiplies without tensor cores"),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stand_in_catches(fault, tmp_path):
    file, right, wrong, (tests, words), sign = FAULTS[fault]
    shutil.copytree(ROOT, copy := tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "*.pyc"))
    source = (path := copy / "engine" / file).read_text()
    assert right in source, f"{file} no longer has {right!r}, so plant this fault in another way"
    path.write_text(source.replace(right, wrong))
    options = "-x", "-vv", "--tb=line", "-m", "long or not long", "-k", words
    result = subprocess.run(
        [sys.executable, "-m", "pytest", f"tests/engine/{tests}", *options],
        cwd=copy,
        capture_output=True,
        text=True,
    )
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout
    assert sign in result.stdout, result.stdout
