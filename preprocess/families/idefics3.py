"""Idefics3 and SmolVLM: a grid of tiles, each named by its place, and then the whole image."""

from collections.abc import Callable
from functools import cache
from math import ceil
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from engine.messages import TokenIds
from preprocess.families.family import Options, Size, VisionFamily

_EDGE = "<fake_token_around_image>"
_LONGEST_SIDE = 4096


class Idefics3(VisionFamily):
    model_types = ("idefics3", "smolvlm")
    low_detail: ClassVar = {"is_split": 0}

    def patch_tokens(self) -> int:
        vision = self.config.vision_config
        return (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2

    def content(self, size: Size, options: Options) -> TokenIds:
        return self._content_of_grid(*self._tiling(size) if options.get("is_split", 1) else (1, 1))

    def resize(self, image: Image.Image, num_tiles: int, tile: Size) -> NDArray[np.uint8]:
        whole = {"do_image_splitting": False} if num_tiles == 1 else {}
        return self.run_processor(image, do_pad=False, **whole)

    @cache  # noqa: B019 - there is one instance, for the life of the process
    def _content_of_grid(self, columns: int, rows: int) -> TokenIds:
        run, lines = self.marker * self.spec.patch_tokens, []
        if columns * rows > 1:
            for row in range(1, rows + 1):
                places = (f"<row_{row}_col_{column}>" for column in range(1, columns + 1))
                lines.append("".join(_EDGE + place + run for place in places))
            lines.append("")
        return self.encoder.from_text(
            "\n".join([*lines, f"{_EDGE}<global-img>{run}{_EDGE}"]), False
        )

    def _tiling(self, size: Size) -> tuple[int, int]:
        """Columns and rows of tiles, rounded at each stage as the processor's resizing is."""
        if not self.processor.do_image_splitting:
            return 1, 1
        tile = self.spec.patch_size
        if self.processor.do_resize:
            edge = self.processor.size["longest_edge"]
            size = _scaled(size, edge, lambda short: max(short + short % 2, 1))
            if max(size) > _LONGEST_SIDE:
                size = _scaled(size, _LONGEST_SIDE, lambda short: max(short, 1))
        width, height = _scaled(size, ceil(max(size) / tile) * tile, int)
        return ceil(width / tile), ceil(height / tile)


def _scaled(size: Size, long: int, round_short: Callable[[int], int]) -> Size:
    ratio = size[0] / size[1]
    if ratio >= 1:
        return long, round_short(int(long / ratio))
    return round_short(int(long * ratio)), long
