"""A transformers vision tower, and the embeddings that it has made of recent tiles."""

from math import isqrt
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.config import EngineConfig, StartupError
from engine.kernels.interface import upload
from engine.messages import VisionSpec

# A tile takes a CPU at least as long as a step of prefill does.
_DEFAULT_TILES_PER_STEP = {"cuda": 8, "cpu": 1}


class VisionTower:
    def __init__(
        self, model: Any, spec: VisionSpec, config: EngineConfig, dtype: torch.dtype, context: int
    ) -> None:
        """`context` is the model's, which no tile in a prompt can be over."""
        self.spec = spec
        self._model = model
        self._dtype = dtype
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self._device = device = model.device
        self.tiles_per_step = config.max_encoder_tiles or _DEFAULT_TILES_PER_STEP[device.type]
        self._mean, self._std = torch.tensor([spec.mean, spec.std], device=device)[..., None, None]
        self._max_patches = min(spec.max_patches, context)

        probe = self._encode(self._blank(1, patches=1))
        if len(probe) != spec.patch_tokens:
            raise StartupError(
                f"the vision tower makes {len(probe)} embeddings of a patch, "
                f"and the model's prompts have room for {spec.patch_tokens}"
            )
        largest = self._max_patches * spec.patch_tokens
        capacity = max(config.encoder_cache_bytes // probe[0].nbytes, largest)
        # [tokens, 1 + deepstack layers, hidden size]. What is where is the scheduler's to know.
        self.cache = probe.new_empty(capacity, *probe.shape[1:])

    def rehearse(self) -> None:
        """Encode as much at once as a step can."""
        tiles = self.tiles_per_step if self.spec.max_patches == 1 else 1
        self._encode(self._blank(tiles, self._max_patches))

    def store(self, tiles: list[NDArray[np.uint8]], places: Tensor) -> None:
        """`places` has a place in the cache for each token of each tile."""
        # Tiles of any size go one at a time, so the largest one bounds the memory.
        batches = [np.stack(tiles)] if self.spec.max_patches == 1 else [one[None] for one in tiles]
        for embeddings in map(self._encode, batches):
            self.cache[places[: len(embeddings)]] = embeddings
            places = places[len(embeddings) :]

    def _blank(self, tiles: int, patches: int) -> NDArray[np.uint8]:
        rows, size = isqrt(patches), self.spec.patch_size
        return np.zeros((tiles, 3, rows * size, -(-patches // rows) * size), np.uint8)

    def _encode(self, tiles: NDArray[np.uint8]) -> Tensor:
        scaled = upload(tiles, self._device).float() * self.spec.scale
        pixels = ((scaled - self._mean) / self._std).to(self._dtype)
        config, count = self._model.config, len(tiles)
        if config.model_type == "mistral3" and tiles.shape[2:] == (self.spec.patch_size,) * 2:
            # transformers' code fails on a batch that has only one token in all.
            pixels = pixels.repeat(2, 1, 1, 1)
        inputs = tower_inputs(pixels, config)
        output = self._model.get_image_features(**inputs, return_dict=True)
        levels = output.pooler_output, *getattr(output, "deepstack_features", ())
        flat = [torch.cat([part.flatten(0, -2) for part in level[:count]]) for level in levels]
        return torch.stack(flat, dim=1).to(self._dtype)


def tower_inputs(pixels: Tensor, config: Any) -> dict[str, Any]:
    """[tiles, 3, height, width], in the form in which the model's processor would give them."""
    match config.model_type:
        case "gemma4":
            return _gemma4_patches(pixels, config.vision_config.patch_size)
        case "gemma4_unified":
            return _gemma4_patches(pixels, config.vision_config.model_patch_size)
        case "idefics3" | "smolvlm":
            return {"pixel_values": pixels[None]}
        case "mistral3":
            return {"pixel_values": pixels, "image_sizes": [pixels.shape[2:]] * len(pixels)}
        case "qwen2_5_vl" | "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe":
            return _qwen_patches(pixels, config.vision_config)
        case _:
            return {"pixel_values": pixels}


def _gemma4_patches(pixels: Tensor, size: int) -> dict[str, Any]:
    """They go row by row, each with its column and row. A tile by itself needs no padding."""
    cut = pixels.unflatten(3, (-1, size)).unflatten(2, (-1, size)).permute(0, 2, 4, 3, 5, 1)
    places = np.indices(cut.shape[1:3])[::-1].reshape(2, -1).T[None]
    return {
        "pixel_values": cut.flatten(3).flatten(1, 2),
        "image_position_ids": upload(places.repeat(len(pixels), axis=0), pixels.device),
    }


def _qwen_patches(pixels: Tensor, config: Any) -> dict[str, Any]:
    """The small patches that merge into one token are adjacent. An image is a still video."""
    size, merge, frames = config.patch_size, config.spatial_merge_size, config.temporal_patch_size
    count, _, height, width = pixels.shape
    cut = pixels.unflatten(3, (-1, merge, size)).unflatten(2, (-1, merge, size))
    patches = cut.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, 3, 1, size, size)
    grids = np.array([[1, height // size, width // size]] * count)
    return {
        "pixel_values": patches.expand(-1, -1, frames, -1, -1).flatten(1),
        "image_grid_thw": upload(grids, pixels.device),
    }
