"""The tiles that attention may use, and the steps that they are timed on."""

from functools import cache, partial

import torch
from torch import Tensor

from engine.kernels.gpu import tuning
from engine.kernels.gpu.attention.flash import PagedAttention, Tile, TileChoice
from engine.kernels.interface import BatchLayout
from engine.kernels.reference.backend import TorchKernels
from engine.kernels.reference.verification import Verdict, verify_kernel
from engine.kernels.reference.workload import KernelWorkload
from engine.kv_cache import LayerCache

# A tile that needs more shared memory than the card has is passed over.
ROW_TILES = (Tile(16, 64, 4, 3), Tile(16, 64, 4, 5), Tile(16, 32, 2, 3), Tile(16, 32, 4, 5))
BLOCK_TILES = (Tile(128, 64, 8, 3), Tile(128, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 2))
# In float32 or before Ampere, Triton uses no tensor cores, and takes minutes over large tiles.
PLAIN_TILES = (Tile(16, 32, 4, 1),)
# This one is used if none of those fits, as with large heads on a small card.
SMALLEST_TILE = Tile(16, 16, 4, 1)

_CONTEXT = 512
# Several times a GPU's own cache, so that decoding reads from memory, as it does in a real step.
_DECODE_BYTES = 256 * 2**20


def choose_tiles(workload: KernelWorkload) -> TileChoice:
    is_plain = workload.dtype == torch.float32 or torch.cuda.get_device_capability() < (8, 0)
    row_tiles, block_tiles = (PLAIN_TILES, PLAIN_TILES) if is_plain else (ROW_TILES, BLOCK_TILES)
    format = workload.block_format
    context_bytes = sum(workload.cache.sizes(format)) // format.block_size * _CONTEXT
    decodes = [_CONTEXT - 1] * min(max(_DECODE_BYTES // context_bytes, 8), 512)
    # A trial has tasks of both kinds, so each kind is tried beside a tile that is known to fit.
    choice = TileChoice(SMALLEST_TILE, SMALLEST_TILE)
    choices = [choice._replace(row_tasks=tile) for tile in row_tiles]
    choice = _fastest(workload, choices, decodes, []) or choice
    choices = [choice._replace(block_tasks=tile) for tile in block_tiles]
    return _fastest(workload, choices, [], [range(_CONTEXT)] * 8) or choice


def _fastest(
    workload: KernelWorkload, choices: list[TileChoice], decodes: list[int], chunks: list[range]
) -> TileChoice | None:
    spec, format = workload.cache, workload.block_format

    @cache
    def timed_step() -> tuple[BatchLayout, Tensor, LayerCache]:
        layout, num_blocks = workload.layout(decodes, chunks)
        queries = workload.random(len(layout.slots), spec.num_heads, spec.head_dim)
        return layout, queries, workload.random_cache(num_blocks, transposed_keys=False).layers[0]

    def trial(tiles: TileChoice) -> tuple[Verdict, tuning.Launch]:
        kernels = TorchKernels(workload.device, workload.dtype, format.dtype)
        kernels.paged_attention = partial(PagedAttention, tiles=tiles)
        layout, *inputs = timed_step()
        attend = partial(kernels.paged_attention(layout, *spec.heads), *inputs)
        return (
            verify_kernel("paged_attention", kernels, workload),
            lambda: [attend(one, workload.sinks) for one in workload.attention_specs],
        )

    job = spec, format, workload.dtype, workload.attention_specs, workload.sinks is None
    return tuning.fastest(job, choices, trial)
