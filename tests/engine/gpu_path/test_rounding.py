"""The interpreter rounds as a card does. With a GPU, the card is held to the same numbers."""

import math

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_fp8 = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8"
)


@triton.jit
def _narrow(cell, DTYPE: tl.constexpr):
    tl.store(cell, tl.load(cell).to(DTYPE).to(tl.float32))


@triton.jit
def _square(matrix, output, DTYPE: tl.constexpr):
    cells = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    values = tl.load(matrix + cells).to(DTYPE)
    tl.store(output + cells, tl.dot(values, values))


@triton.jit
def _scale(source, output, factor):
    value = tl.load(source).to(tl.bfloat16)
    tl.store(output, value * value)
    tl.store(output + 1, value * factor)


@pytest.mark.parametrize(
    ("dtype", "rounded"),
    [
        (tl.bfloat16, {257: 256, 259: 260, 257.5: 258, -511.5: -512, math.inf: math.inf}),
        pytest.param(
            tl.float8e4nv,
            {17: 16, 19: 20, 31.5: 32, 500: 448, -math.inf: -448, 2**-10: 0, 3 * 2**-10: 2**-8},
            marks=needs_fp8,
        ),
    ],
    ids=["bfloat16", "fp8"],
)
def test_a_cast_takes_the_nearest_value_or_the_even_one(dtype, rounded):
    for value, expected in (rounded | {math.nan: math.nan}).items():
        _narrow[(1,)](cell := torch.tensor([float(value)], device=DEVICE), dtype)
        assert cell.item() == pytest.approx(expected, rel=0, abs=0, nan_ok=True)


@pytest.mark.parametrize(
    ("dtype", "value", "kept"),
    [
        (tl.float32, 1 + 7 * 2**-12, 1 + 2**-10),
        (tl.bfloat16, 259, 260),
        pytest.param(tl.float8e4nv, 19, 20, marks=needs_fp8),
    ],
    ids=["tf32", "bfloat16", "fp8"],
)
def test_a_dot_takes_narrow_inputs_and_gives_a_wide_sum(dtype, value, kept):
    matrix = torch.eye(32, device=DEVICE)
    _square[(1,)](matrix * value, output := torch.empty_like(matrix), dtype)
    assert torch.equal(output, matrix * kept**2)


def test_arithmetic_stays_in_bfloat16_unless_it_meets_an_argument():
    output = torch.empty(2, device=DEVICE)
    _scale[(1,)](torch.tensor([17.0], device=DEVICE), output, 17.0)
    assert output.tolist() == [288, 289]
