"""A transformers vision tower, and the embeddings that it has made of recent tiles."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.config import EngineConfig, StartupError
from engine.kernels.interface import upload
from engine.messages import VisionSpec

# A tile takes a CPU about as long as a step of prefill does.
_DEFAULT_TILES_PER_STEP = {"cuda": 8, "cpu": 1}


class VisionTower:
    def __init__(
        self, model: Any, spec: VisionSpec, config: EngineConfig, dtype: torch.dtype
    ) -> None:
        self.spec = spec
        self._model = model
        self._dtype = dtype
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self._device = device = model.device
        self.tiles_per_step = config.max_encoder_tiles or _DEFAULT_TILES_PER_STEP[device.type]
        self._mean, self._std = torch.tensor([spec.mean, spec.std], device=device)[..., None, None]

        probe = self.rehearse(1)
        if len(probe) != spec.tile_tokens:
            raise StartupError(
                f"the vision tower makes {len(probe)} embeddings of a tile, "
                f"and the model's prompts have room for {spec.tile_tokens}"
            )
        capacity = max(config.encoder_cache_bytes // probe.nbytes, 1)
        # Which tile is where is the scheduler's to know.
        self.cache = probe.new_empty(capacity, *probe.shape)

    def rehearse(self, tiles: int) -> Tensor:
        return self._encode(np.zeros((tiles, 3, *[self.spec.tile_size] * 2), np.uint8))

    def store(self, tiles: list[NDArray[np.uint8]], places: Tensor) -> None:
        self.cache[places] = self._encode(np.stack(tiles)).view(-1, *self.cache.shape[1:])

    def _encode(self, tiles: NDArray[np.uint8]) -> Tensor:
        scaled = upload(tiles, self._device).float() * self.spec.scale
        pixels = ((scaled - self._mean) / self._std).to(self._dtype)
        features = self._model.get_image_features(
            pixel_values=pixels[None] if self.spec.nested else pixels, return_dict=True
        ).pooler_output
        return torch.cat([part.flatten(0, -2) for part in features]).to(self._dtype)
