"""The scales with which a checkpoint wants its keys and values kept in an FP8 cache."""

import math
from typing import NamedTuple

from engine.config import StartupError
from engine.layers.context import Scope

# Within an attention layer, as llmcompressor, ModelOpt, Quark, AutoFP8 and vLLM have named them.
KEY_SCALE_NAMES, _VALUE_SCALE_NAMES = (
    (
        f"{part}_scale",
        f"attn.{part}_scale",
        f"{part}_proj.{part}_scale",
        f"qkv_proj.{part}_scale",
        f"{part}_proj.output_scale",
        "kv_scale",
    )
    for part in "kv"
)


class CacheScales(NamedTuple):
    """The cache holds each number divided by its scale."""

    key: float = 1.0
    value: float = 1.0

    @classmethod
    def read(cls, attention: Scope) -> "CacheScales":
        return cls(*(_read(attention, names) for names in (KEY_SCALE_NAMES, _VALUE_SCALE_NAMES)))


def _read(attention: Scope, names: tuple[str, ...]) -> float:
    for name in names:
        if (shape := attention.shape_of(name)) is not None:
            # If each head has its own, the largest clips none of them.
            scale = float(attention.read(name, *shape).float().max())
            if not 0 < scale < math.inf:
                raise StartupError(
                    f"{attention.prefix}{name} is {scale}, so kv_cache_dtype cannot be fp8"
                )
            return scale
    return 1.0
