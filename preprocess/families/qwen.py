"""Qwen's vision models: an image keeps its shape, and its tokens have positions on three axes."""

from math import ceil, sqrt
from typing import ClassVar

from preprocess.families.family import Options, Size, VisionFamily

# The processor refuses an image whose sides differ by more than this factor.
_MAX_RATIO = 200
# Checkpoints allow an image 16,384 tokens. The tower's attention takes time by the square of that,
# and no other request moves meanwhile. So these hold unless `max_pixels` is set.
_TOKENS_ON_GPU, _TOKENS_ON_CPU = 4096, 1280


class QwenVL(VisionFamily):
    model_types = "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
    marker = "<|image_pad|>"
    needs_native_text = True
    aliases: ClassVar = {"size.shortest_edge": "min_pixels", "size.longest_edge": "max_pixels"}
    low_detail: ClassVar = {"min_pixels": 256**2, "max_pixels": 512**2}

    def patch_size(self) -> int:
        vision = self.config.vision_config
        return vision.patch_size * vision.spatial_merge_size

    def rope_axes(self) -> tuple[int, ...]:
        """Qwen2.5 gives each axis a run of frequencies. From Qwen3 on, the axes take turns."""
        kind, rope = self.config.model_type, self.config.text_config.rope_parameters
        if kind == "qwen2_5_vl":
            runs = rope.get("mrope_section", (16, 24, 24))
            return tuple(at % 3 for at, length in enumerate(runs) for _ in range(length))
        counts = rope.get("mrope_section", (24, 20, 20) if "_vl" in kind else (11, 11, 10))
        return tuple(at % 3 if at // 3 < counts[at % 3] else 0 for at in range(3 * max(counts)))

    def default_options(self, is_on_gpu: bool) -> Options:
        size = self.processor.size
        most = (_TOKENS_ON_GPU if is_on_gpu else _TOKENS_ON_CPU) * self.patch_size() ** 2
        return {"min_pixels": size["shortest_edge"], "max_pixels": min(size["longest_edge"], most)}

    def max_patches(self, options: Options) -> int:
        least, most = (options[f"{end}_pixels"] / self.patch_size() ** 2 for end in ("min", "max"))
        # Both sides of a small image are rounded up, and a thin one keeps a whole row.
        rounded_up = (sqrt(least * _MAX_RATIO) + 1) * (sqrt(least / _MAX_RATIO) + 1)
        return max(int(most), int(rounded_up), ceil(sqrt(most * _MAX_RATIO)))

    def grid(self, size: Size, options: Options) -> tuple[int, int]:
        # It is imported late, as a model of another family need not load it.
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        patch = self.spec.patch_size
        height, width = smart_resize(size[1], size[0], patch, **options)
        return height // patch, width // patch

    def is_too_thin(self, size: Size, max_pixels: int) -> bool:
        return max(size) > _MAX_RATIO * min(size)
