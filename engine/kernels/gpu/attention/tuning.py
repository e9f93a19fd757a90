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
FEW_ROWS_TILES = (Tile(16, 64, 4, 3), Tile(16, 64, 4, 5), Tile(16, 128, 4, 3))
MANY_ROWS_TILES = (Tile(16, 32, 1, 5), Tile(16, 64, 2, 3), Tile(16, 32, 4, 3))
BLOCK_TILES = (Tile(128, 64, 8, 5), Tile(128, 64, 4, 3), Tile(64, 64, 4, 5), Tile(64, 32, 8, 3))
# In float32 or before Ampere, Triton uses no tensor cores, and takes minutes over large tiles.
PLAIN_TILES = (Tile(16, 32, 4, 1),)
# This one is used if none of those fits, as with large heads on a small card.
SMALLEST_TILE = Tile(16, 16, 4, 1)

_CONTEXT, _LONG_CONTEXT = 512, 4096
# Several times a GPU's own cache, so that decoding reads from memory, as it does in a real step.
_DECODE_BYTES = 256 * 2**20


def choose_tiles(workload: KernelWorkload) -> TileChoice:
    is_plain = workload.dtype == torch.float32 or torch.cuda.get_device_capability() < (8, 0)
    format, block = workload.block_format, SMALLEST_TILE
    context_bytes = sum(workload.cache.sizes(format)) // format.block_size * _CONTEXT
    many = [_CONTEXT - 1] * min(max(_DECODE_BYTES // context_bytes, 128), 512)
    prompts = [range(_CONTEXT)] * 8 + [range(_LONG_CONTEXT - _CONTEXT, _LONG_CONTEXT)]

    def fastest(
        tiles: tuple[Tile, ...], decodes: list[int], chunks: list[range], rows: Tile | None = None
    ) -> Tile:
        """A trial has tasks of both kinds, so the other kind gets a tile that is sure to fit."""
        choices = {
            TileChoice(rows, rows, tile) if rows else TileChoice(tile, tile, block): tile
            for tile in (PLAIN_TILES if is_plain else tiles)
        }
        best = _fastest(workload, list(choices), decodes, chunks)
        return choices[best] if best else SMALLEST_TILE

    few_rows = fastest(FEW_ROWS_TILES, [_CONTEXT, _CONTEXT, _LONG_CONTEXT], [])
    return TileChoice(
        few_rows, fastest(MANY_ROWS_TILES, many, []), fastest(BLOCK_TILES, [], prompts, few_rows)
    )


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
        (layout, queries, kv), sinks = timed_step(), workload.sinks
        attend = PagedAttention(layout, *spec.heads, tiles)
        return (
            verify_kernel("paged_attention", kernels, workload),
            lambda: [attend(queries, kv, one, sinks) for one in workload.attention_specs],
        )

    job = spec, format, workload.dtype, workload.attention_specs, workload.sinks is None
    return tuning.fastest((job, decodes, chunks), choices, trial)
