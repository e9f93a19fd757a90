"""The tiles that attention may use, and the steps that they are timed on."""

from functools import cache, partial

import torch
from torch import Tensor

from engine.kernels.gpu import tuning
from engine.kernels.gpu.attention.flash import PagedAttention
from engine.kernels.gpu.attention.tiles import Tile, TileChoice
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
# Without tensor cores, shared memory holds float32, and 16 latent queries overflow Turing's.
SMALLEST_PLAIN_TILE = Tile(8, 16, 4, 1)

_CONTEXT, _LONG_CONTEXT = 512, 4096
# Several times a GPU's own cache, so that decoding reads from memory, as it does in a real step.
_DECODE_BYTES = 256 * 2**20


def choose_tiles(workload: KernelWorkload) -> TileChoice:
    is_plain = workload.dtype == torch.float32 or torch.cuda.get_device_capability() < (8, 0)
    format, smallest = workload.block_format, SMALLEST_PLAIN_TILE if is_plain else SMALLEST_TILE
    context_bytes = sum(workload.attentions[0].cache.sizes(format)) // format.block_size * _CONTEXT
    many = [_CONTEXT - 1] * min(max(_DECODE_BYTES // context_bytes, 128), 512)
    prompts = [range(_CONTEXT)] * 8 + [range(_LONG_CONTEXT - _CONTEXT, _LONG_CONTEXT)]

    def fastest(
        tiles: tuple[Tile, ...], decodes: list[int], chunks: list[range], rows: Tile | None = None
    ) -> Tile:
        """A trial has tasks of both kinds, so the other kind gets a tile that is sure to fit."""
        choices = {
            TileChoice(rows, rows, tile) if rows else TileChoice(tile, tile, smallest): tile
            for tile in (PLAIN_TILES if is_plain else tiles)
        }
        best = _fastest(workload, list(choices), decodes, chunks)
        return choices[best] if best else smallest

    few_rows = fastest(FEW_ROWS_TILES, [_CONTEXT, _CONTEXT, _LONG_CONTEXT], [])
    return TileChoice(
        few_rows, fastest(MANY_ROWS_TILES, many, []), fastest(BLOCK_TILES, [], prompts, few_rows)
    )


def _fastest(
    workload: KernelWorkload, choices: list[TileChoice], decodes: list[int], chunks: list[range]
) -> TileChoice | None:
    format = workload.block_format

    @cache
    def timed_step() -> tuple[BatchLayout, list[tuple[Tensor, LayerCache]]]:
        layout, num_blocks = workload.layout(decodes, chunks)
        rows = len(layout.slots)
        return layout, [
            (workload.random_queries(one.cache, rows), workload.random_keys(one.cache, num_blocks))
            for one in workload.attentions
        ]

    def trial(tiles: TileChoice) -> tuple[Verdict, tuning.Launch]:
        kernels = TorchKernels(workload.device, workload.dtype, format.dtype)
        kernels.paged_attention = partial(PagedAttention, tiles=tiles)
        layout, inputs = timed_step()
        calls = [
            partial(PagedAttention(layout, one.cache, tiles), *own, spec, one.sinks)
            for one, own in zip(workload.attentions, inputs, strict=True)
            for spec in one.specs
        ]
        return verify_kernel("paged_attention", kernels, workload), lambda: [one() for one in calls]

    layers = [(one.cache, one.specs, one.sinks is None) for one in workload.attentions]
    return tuning.fastest((layers, format, workload.dtype, decodes, chunks), choices, trial)
