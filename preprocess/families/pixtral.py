"""Mistral Small 3, with Pixtral's tower: an image keeps its shape, and a token ends each row."""

from math import ceil
from typing import ClassVar

import numpy as np

from engine.messages import TokenIds
from preprocess.families.family import Options, Size, VisionFamily

_EDGE = "size.longest_edge"


class Pixtral(VisionFamily):
    model_types = ("mistral3",)
    marker = "[IMG]"
    low_detail: ClassVar = {_EDGE: 512}

    def patch_size(self) -> int:
        return self.config.vision_config.patch_size * self.config.spatial_merge_size

    def default_options(self, is_on_gpu: bool) -> Options:
        return {_EDGE: self.processor.size["longest_edge"]}

    def max_patches(self, options: Options) -> int:
        return ceil(options[_EDGE] / self.patch_size()) ** 2

    def grid(self, size: Size, options: Options) -> tuple[int, int]:
        shrink = max(max(size) / options[_EDGE], 1)
        columns, rows = (ceil(max(int(side / shrink), 1) / self.spec.patch_size) for side in size)
        return rows, columns

    def content(self, size: Size, options: Options) -> TokenIds:
        rows, columns = self.grid(size, options)
        row_end, image_end = self.encoder.from_text("[IMG_BREAK][IMG_END]", False)
        tokens = np.full((rows, columns + 1), self.config.image_token_id, np.int32)
        tokens[:, -1], tokens[-1, -1] = row_end, image_end
        return tokens.ravel()
