"""Each method that a GPU may multiply with, against float64, and the choice among them."""

from dataclasses import dataclass, replace

import pytest
import torch

pytest.importorskip("triton")

from engine.config import EngineConfig
from engine.execution.startup.kernels import KernelChooser
from engine.kernels.experts import RouterSpec
from engine.kernels.gpu import tuning
from engine.kernels.gpu.products import candidates
from engine.kernels.gpu.products.operators import Cublas, GroupedMM, ScaledMM
from engine.kernels.gpu.products.stored import MOST_SHARED_TILES, store
from engine.kernels.gpu.products.tiled import Tiled
from engine.kernels.gpu.products.tuned import TunedProduct
from engine.kernels.gpu.routing import route
from engine.kernels.interface import Activation
from engine.kernels.quantized import FP8, Encoding, quantize, stack
from engine.kernels.reference.backend import TorchKernels
from engine.kernels.reference.layers import gated_activation
from tests.engine.kernels.conftest import HAS_GPU
from tests.engine.kernels.test_products import random_weight

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]
DEVICE, DTYPE = torch.device("cuda" if HAS_GPU else "cpu"), torch.bfloat16
CLIPPED = Activation(slope=1.7, offset=1, limit=0.5)
# Neither is a multiple of a tile's size, and the last group is short.
OUTPUTS, INPUTS = 144, 784
NEEDS_FP8 = pytest.mark.skipif(
    HAS_GPU and torch.cuda.get_device_capability() < (8, 9), reason="this card has no FP8"
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def make(method, kind, group_size, experts=0, inputs=INPUTS):
    """A product with only this method, and its weight and bias in float64."""
    made = [
        random_weight("int8" if kind == "float" else kind, OUTPUTS, inputs, group_size or inputs)
        for _ in range(experts or 1)
    ]
    weight, floats = stack([one for one, _ in made]), torch.stack([one for _, one in made])
    weight, floats = (weight, floats) if experts else (weight[0], floats[0])
    weight, bias = floats.to(DTYPE) if kind == "float" else weight, random(*floats.shape[:-1]) / 4
    stored = store(weight.to(DEVICE), bias, DTYPE)
    return TunedProduct(stored, {1: method}), floats.to(DEVICE), bias.double()


def random(*shape):
    return torch.randn(shape).to(DEVICE, DTYPE)


def as_rounded(x, group_size):
    """What FP8 keeps of each group of a row."""

    def rounded(group):
        scale = group.abs().amax(-1, keepdim=True) / 448
        return (group * (1 / scale)).to(FP8).double() * scale

    return torch.cat(list(map(rounded, x.float().split(group_size or x.shape[-1], -1))), -1)


def assert_rows_close(actual, expected, tolerance=1.5e-2):
    assert (actual.shape, actual.dtype) == (expected.shape, DTYPE)
    assert ((actual - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all()


def every_tile():
    """Each on every kind of weight that it may get. CI has one tile for each kind."""
    tables = [
        (candidates.FOR_FLOATS, [("float", 0)]),
        (candidates.FOR_4_BITS, [("int4", 128), ("fp4", 32), ("int4", 0), ("nvfp4", 16)]),
        (candidates.FOR_8_BITS, [("fp8", 128), ("int8", 48), ("fp8", 0)]),
        (candidates.FOR_FP8_INPUTS, [("fp8", 128), ("fp8", 0)]),
    ]
    for table, kinds in tables:
        tiles = dict.fromkeys(
            tile._replace(programs=tile.programs and 20) for some in table.values() for tile in some
        )
        for number, tile in enumerate(tiles):
            for turn, (kind, group_size) in enumerate(kinds):
                marks = [pytest.mark.long] * (turn != number)
                marks += [NEEDS_FP8] * tile.rounds_inputs
                name = "-".join(map(str, (kind, group_size, *tile)))
                yield pytest.param(tile, kind, group_size, marks=marks, id=name)


@pytest.mark.parametrize(("tile", "kind", "group_size"), list(every_tile()))
def test_each_tile_multiplies_by_a_matrix(tile, kind, group_size):
    product, floats, bias = make(tile, kind, group_size)
    x = random(tile.rows + 3, INPUTS)
    expected = (as_rounded(x, group_size) if tile.rounds_inputs else x.double()) @ floats.T + bias
    assert_rows_close(product.multiply(x), expected)
    assert_rows_close(product.multiply_gated(x, CLIPPED), gated_activation(expected, CLIPPED), 3e-2)


@pytest.mark.parametrize(
    ("tile", "kind", "group_size"),
    [
        (Tiled(16, 64, 128, 4, 3), "float", 0),
        (Tiled(16, 64, 256, 4, 3, programs=200), "int4", 128),
        (Tiled(32, 128, 128, 4, 3), "fp4", 32),
        (Tiled(16, 64, 64, 4, 3, programs=200), "nvfp4", 16),
        pytest.param(Tiled(64, 128, 128, 4, 3, 0, True), "fp8", 128, marks=NEEDS_FP8),
        pytest.param(Tiled(64, 128, 128, 4, 3, 0, True), "fp8", 0, marks=NEEDS_FP8),
    ],
)
def test_experts_gather_their_rows_and_apply_the_activation(tile, kind, group_size):
    """One expert has several tiles of pairs, and one has none."""
    product, floats, bias = make(tile, kind, group_size, experts=5)
    x, logits = random(tile.rows + 5, INPUTS), random(tile.rows + 5, 5)
    logits[:, 1], logits[:, 3] = 9, -9
    routing = route(logits, None, RouterSpec(num_experts=5, top_k=2))
    inputs = as_rounded(x, group_size) if tile.rounds_inputs else x.double()
    expected = (inputs @ floats.mT + bias[:, None])[routing.experts, routing.sources]
    assert_rows_close(product.multiply(x[routing.sources], routing), expected)
    gated = product.multiply_gated(x, CLIPPED, routing)
    assert_rows_close(gated, gated_activation(expected, CLIPPED), 3e-2)


def test_tiles_of_rows_beyond_one_band_are_all_computed():
    product, floats, bias = make(Tiled(16, 64, 64, 4, 3, programs=200), "float", 0, inputs=256)
    x = random(16 * 9 + 1, 256)
    assert_rows_close(product.multiply(x), x.double() @ floats.T + bias)


def test_a_shared_tile_has_the_same_bits_whichever_program_is_last():
    weight = store(torch.randn(64, 4096, device=DEVICE), None, torch.float32)
    tile, x = Tiled(16, 32, 128, 4, 1, programs=14), torch.randn(3, 4096, device=DEVICE)
    assert tile.count_splits(2, 4096) == 7
    first, *others = (tile.multiply(weight, x) for _ in range(4))
    torch.testing.assert_close(first, x @ weight.values.T, atol=1e-3, rtol=1e-4)
    assert all(torch.equal(first, other) for other in others)


def test_every_tile_that_may_be_shared_has_a_counter():
    tables = [table for name, table in vars(candidates).items() if name.startswith("FOR_")]
    programs = [tile.programs for table in tables for some in table.values() for tile in some]
    # A tile is shared by two at least, and a band's spare tiles take no counter.
    assert max(programs) // 2 <= MOST_SHARED_TILES


@NEEDS_FP8
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_rounding_to_fp8_loses_neither_a_fault_nor_the_groups_beside_an_outlier(fault):
    weight = quantize(torch.randn(64, 256).index_fill(1, torch.tensor(0), 0), Encoding("fp8", 128))
    x = random(3, 256)
    x[0, :128], x[0, 0], x[1, 200], x[2, :128] = 0, 1e7, fault, 0
    found = Tiled(16, 64, 128, 4, 3, 0, True).multiply(store(weight.to(DEVICE), None, DTYPE), x)
    assert not found[1].isfinite().any()
    assert_rows_close(
        found[::2], x[::2].double() @ weight.dequantized().to(DEVICE).double().T, 5e-2
    )


@pytest.mark.parametrize("kind", ["int4", "fp4", "nvfp4", "int8", "fp8"])
def test_cublas_gets_the_floats_of_any_codes(kind):
    product, floats, bias = make(Cublas(), kind, {"fp8": 0, "nvfp4": 16}.get(kind, 48), inputs=328)
    x = random(5, 328)
    assert_rows_close(product.multiply(x), x.double() @ floats.T + bias)
    assert product.multiply_gated(x, CLIPPED) is None


@pytest.mark.skipif(HAS_GPU, reason="test_on_a_gpu.py has the real operators")
def test_torchs_scaled_and_grouped_operators_are_called_right():
    """Their CPU versions take the same arguments as the GPU's."""
    (product, floats, bias), x = make(ScaledMM(), "fp8", 0, inputs=64), random(7, 64)
    assert_rows_close(product.multiply(x), as_rounded(x, 0) @ floats.T + bias)
    product, floats, bias = make(GroupedMM(), "float", 0, experts=5, inputs=64)
    routing = route(random(7, 5), None, RouterSpec(num_experts=5, top_k=2))
    expected = (x.double() @ floats.mT + bias[:, None])[routing.experts, routing.sources]
    assert_rows_close(product.multiply(x[routing.sources], routing), expected)


def test_pairs_are_sorted_by_expert_and_then_by_row():
    """There are more than the kernel takes at once."""
    logits = torch.rand(530, 6).argsort().float().index_fill(1, torch.tensor(2), -1).to(DEVICE)
    routing = route(logits, None, RouterSpec(num_experts=6, top_k=4))
    chosen = logits.topk(4).indices
    pairs = sorted((expert, row) for row, some in enumerate(chosen.tolist()) for expert in some)
    assert torch.stack([routing.experts, routing.sources], 2).flatten(0, 1).tolist() == list(
        map(list, pairs)
    )
    assert routing.extents.tolist() == chosen.flatten().bincount().cumsum(0).tolist()
    assert routing.experts.flatten()[routing.places].tolist() == chosen.tolist()
    assert routing.sources.flatten()[routing.places].tolist() == [[row] * 4 for row in range(530)]


@dataclass(frozen=True)
class Scripted:
    """A method with the times that it is said to take for 2 rows and for 8."""

    name: str
    milliseconds: tuple[float, float]
    flaw: str = ""
    rounds_inputs = False
    used = []  # noqa: RUF012

    def multiply(self, weight, x, routing=None):
        self.used.append((self, len(x)))
        if self.flaw == "fails":
            raise RuntimeError("PassManager::run failed")
        return x @ weight.values.T + (self.flaw == "is wrong")


def test_each_number_of_rows_gets_the_fastest_right_method_and_failures_always_count(
    tmp_path, monkeypatch, caplog
):
    few, many, wrong = (
        Scripted("a", (1, 9)),
        Scripted("b", (2, 2)),
        Scripted("a", (0, 0), "is wrong"),
    )
    offered = [wrong, replace(few, milliseconds=(5, 10)), few, many, Scripted("c", (0, 0), "fails")]
    timed = []

    def milliseconds(launch):
        launch()
        timed.append(last := Scripted.used[-1])
        return last[0].milliseconds[last[1] == 8]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "time_launch", milliseconds)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(
        "engine.kernels.gpu.products.tuning.candidates", lambda *_: {2: offered, 8: offered}
    )
    for is_first_start in (True, False):
        kernels = TorchKernels(DEVICE, torch.float32)
        chooser = KernelChooser(EngineConfig(model="m", gpu_kernels="auto"), kernels)
        matrix = [kernels.pack(torch.randn(16, 16), None) for _ in range(2)][1]
        Scripted.used.clear()
        for rows in (1, 2, 3, 99):
            matrix.multiply(torch.randn(rows, 16, device=DEVICE))
        assert Scripted.used == [(few, 1), (few, 2), (many, 3), (many, 99)]
        assert len(timed) == (8 if is_first_start else 0)
        assert chooser.fallbacks == ["c"]
        assert caplog.text.count("The kernel c fails with RuntimeError") == 1
        timed.clear()
        caplog.clear()
