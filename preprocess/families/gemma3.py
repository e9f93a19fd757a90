"""Gemma 3: one tile between blank lines, whose tokens all attend to each other."""

from collections.abc import Sequence

import numpy as np

from engine.messages import TokenIds
from preprocess.families.family import Expanded, Options, Size, VisionFamily


class Gemma3(VisionFamily):
    model_types = ("gemma3",)
    marker = "<start_of_image>"

    def patch_tokens(self) -> int:
        return self.config.mm_tokens_per_image

    def is_two_way(self) -> bool:
        return True

    def content(self, size: Size, options: Options) -> TokenIds:
        opening, closing = self.config.boi_token_index, self.config.eoi_token_index
        return np.array([opening, *super().content(size, options), closing], np.int32)

    def expand(
        self, text: str, images: Sequence[tuple[Size, Options]], add_special_tokens: bool
    ) -> Expanded:
        # They are added as text, since they merge into one token with newlines that are there.
        spaced = text.replace(self.marker, f"\n\n{self.marker}\n\n")
        return super().expand(spaced, images, add_special_tokens)
