"""LLaVA: one tile, with a token for each of the tower's own small patches."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from preprocess.families.family import Size, VisionFamily


class Llava(VisionFamily):
    model_types = ("llava",)

    def patch_tokens(self) -> int:
        vision = self.config.vision_config
        class_token = vision.model_type == "clip_vision_model"
        first_is_dropped = self.config.vision_feature_select_strategy == "default"
        return (vision.image_size // vision.patch_size) ** 2 + class_token - first_is_dropped

    def is_too_thin(self, size: Size, max_pixels: int) -> bool:
        if getattr(self.processor, "do_pad", False):
            return max(size) ** 2 > max_pixels
        return self.spec.patch_size**2 * max(size) // min(size) > max_pixels

    def resize(self, image: Image.Image, num_tiles: int, tile: Size) -> NDArray[np.uint8]:
        return self.run_processor(image)
