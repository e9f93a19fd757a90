"""The methods that are worth timing for a weight. Each tile takes about a second to compile."""

import math

import torch

from engine.kernels.gpu.products.operators import Cublas, GroupedMM, ScaledMM
from engine.kernels.gpu.products.stored import StoredWeight
from engine.kernels.gpu.products.tiled import Tiled
from engine.kernels.gpu.products.tuned import Method

# The numbers of rows that are timed: of a single matrix, and of an average expert.
_ROWS = 1, 16, 32, 64, 128, 256, 512, 2048
_EXPERT_ROWS = 1 / 16, 4, 16, 64, 256
# With fewer rows than this, cuBLAS cannot make up for writing out quantized weights.
_FEWEST_CUBLAS_ROWS = 512

# By the most rows that they are for. Each list's last fits the shared memory of any card.
_Tiles = dict[float, list[Tiled]]
FOR_4_BITS: _Tiles = {
    16: [Tiled(16, 128, 256, 4, 3, 400), *(Tiled(16, 64, 256, 4, 3, most) for most in (270, 540))],
    32: [Tiled(32, 64, 256, 4, 3, 400), Tiled(32, 128, 128, 4, 4, 400)],
    64: [Tiled(64, 128, 128, 8, 4, 270), Tiled(64, 64, 128, 4, 4, 270)],
    # With NVFP4's many scales, the second spills a few registers on cards before Hopper.
    math.inf: [Tiled(128, 256, 64, 8, 4), *(Tiled(rows, 128, 64, 8, 4, 140) for rows in (128, 64))],
}
FOR_8_BITS: _Tiles = {
    16: [Tiled(16, 64, 256, 4, 3, 270), *(Tiled(16, 64, 128, 4, 4, most) for most in (270, 540))],
    64: [Tiled(64, 64, 128, 4, 4, 270), Tiled(32, 64, 128, 4, 4, 400)],
    math.inf: [Tiled(128, 128, 64, 8, 4, 140)],
}
FOR_FP8_INPUTS: _Tiles = {
    16: [Tiled(16, 64, 128, 4, 6, 400, True)],
    64: [Tiled(64, 64, 128, 4, 4, 270, True)],
    math.inf: [Tiled(128, 128, 128, 8, 4, 0, True), Tiled(64, 64, 128, 4, 4, 270, True)],
}
FOR_FLOATS: _Tiles = {
    16: [Tiled(16, 32, 256, 2, 4, 140), *(Tiled(16, 64, 128, 4, 4, most) for most in (140, 270))],
    32: [Tiled(32, 64, 128, 4, 4, 270)],
    math.inf: [Tiled(128, 256, 64, 8, 4), Tiled(64, 128, 64, 4, 4)],
}
# Without tensor cores, as in float32 or before Ampere, a large tile takes minutes to compile.
_SMALL_TILE = Tiled(16, 32, 64, 4, 1, programs=128)


def candidates(weight: StoredWeight, dtype: torch.dtype) -> dict[int, list[Method]]:
    """For each number of rows or pairs that is timed. A matrix of floats needs only cuBLAS."""
    is_single = len(weight.shape) == 2
    if is_single and weight.kind == "float":
        return {}
    # On a CPU, Triton's interpreter runs the kernels, and its times would say nothing.
    if (
        weight.values.is_cpu
        or dtype == torch.float32
        or torch.cuda.get_device_capability() < (8, 0)
    ):
        if not is_single:
            return {2 * weight.shape[0]: [_SMALL_TILE]}
        return {32: [_SMALL_TILE], 33: [Cublas()]}
    if is_single:
        return {rows: _for_a_matrix(weight, dtype, rows) for rows in _ROWS}
    return {
        math.ceil(rows * weight.shape[0]): _for_experts(weight, dtype, 2 * rows)
        for rows in _EXPERT_ROWS
    }


def _for_a_matrix(weight: StoredWeight, dtype: torch.dtype, rows: int) -> list[Method]:
    methods = _tiles(weight, rows)
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    has_blocks = is_hopper and weight.group_size == 128 and weight.shape[1] % 128 == 0
    has_recipe = dtype == torch.bfloat16 and (has_blocks or not weight.group_size)
    if has_recipe and _takes_fp8_inputs(weight):
        methods.append(ScaledMM())
    return [*methods, Cublas()] if rows >= _FEWEST_CUBLAS_ROWS else methods


def _for_experts(weight: StoredWeight, dtype: torch.dtype, rows: float) -> list[Method]:
    is_usable = weight.kind == "float" and dtype == torch.bfloat16 and _is_aligned(weight)
    # On other cards the operator would wait for the device.
    is_usable &= torch.cuda.get_device_capability()[0] in (9, 10)
    return [*_tiles(weight, rows), GroupedMM()] if is_usable else _tiles(weight, rows)


def _tiles(weight: StoredWeight, rows: float) -> list[Method]:
    table = {"float": FOR_FLOATS, "int4": FOR_4_BITS, "fp4": FOR_4_BITS}.get(
        weight.kind, FOR_8_BITS
    )
    tables = [table, FOR_FP8_INPUTS] if _takes_fp8_inputs(weight) else [table]
    tiles = [one for table in tables for one in table[min(most for most in table if rows <= most)]]
    # Only these cards multiply straight from shared memory. Others spill with the widest tiles.
    takes_wide_tiles = torch.cuda.get_device_capability()[0] in (9, 10)
    return [tile for tile in tiles if tile.columns <= 128 or takes_wide_tiles]


def _takes_fp8_inputs(weight: StoredWeight) -> bool:
    is_plain = weight.kind == "fp8" and weight.order is None and weight.group_size in (0, 128)
    return is_plain and _is_aligned(weight) and torch.cuda.get_device_capability() >= (8, 9)


def _is_aligned(weight: StoredWeight) -> bool:
    return all(size % 16 == 0 for size in weight.shape[-2:])
