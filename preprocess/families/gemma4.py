"""Gemma 4: an image keeps its shape, and is scaled up or down to fill a budget of tokens."""

from typing import ClassVar

import numpy as np

from engine.messages import TokenIds
from preprocess.families.family import OptionError, Options, Size, VisionFamily

# It was trained with these, and its processor takes no others.
_BUDGETS = 70, 140, 280, 560, 1120


class Gemma4(VisionFamily):
    model_types = "gemma4", "gemma4_unified"
    marker = "<|image|>"
    needs_native_text = True
    # The unified model's own class needs torchvision. It resizes as this one does.
    processor_class = "Gemma4ImageProcessorPil"
    low_detail: ClassVar = {"max_soft_tokens": _BUDGETS[0]}

    def patch_size(self) -> int:
        vision = self.config.vision_config
        return vision.patch_size * vision.pooling_kernel_size

    def is_two_way(self) -> bool:
        return self.config.text_config.use_bidirectional_attention == "vision"

    def default_options(self, is_on_gpu: bool) -> Options:
        return {"max_soft_tokens": self.processor.max_soft_tokens}

    def max_patches(self, options: Options) -> int:
        if options["max_soft_tokens"] not in _BUDGETS:
            raise OptionError(f"needs one of {', '.join(map(str, _BUDGETS))} as max_soft_tokens")
        return options["max_soft_tokens"]

    def grid(self, size: Size, options: Options) -> tuple[int, int]:
        # It is imported late, as a model of another family need not load it.
        from transformers.models.gemma4 import image_processing_pil_gemma4 as resizing

        patch, budget = self.spec.patch_size, options["max_soft_tokens"]
        height, width = resizing.get_aspect_ratio_preserving_size(*size[::-1], patch, budget, 1)
        return height // patch, width // patch

    def content(self, size: Size, options: Options) -> TokenIds:
        opening, closing = self.config.boi_token_id, self.config.eoi_token_id
        return np.array([opening, *super().content(size, options), closing], np.int32)
