"""Floats of 4 bits.

MXFP4, as gpt-oss has its experts, has a power of two for every 32. NVFP4 has an FP8 scale for every
16, and a global scale that brings those into FP8's range.
"""

from typing import Any

import torch

from engine.kernels.quantized import FP8, NVFP4, Encoding, Part, QuantizedWeight, Weight, take_part
from engine.layers.context import Scope, Shape
from engine.models.formats.fp8 import read_scales
from engine.models.formats.tensors import Floats, count_groups, read_typed

_GROUP_SIZE = 32


class Mxfp4(Floats):
    names = ("mxfp4",)
    only_experts = True
    encoding = Encoding("fp4", _GROUP_SIZE)

    def __init__(self, settings: dict[str, Any]) -> None:
        """It has no settings that change how it is read."""

    def read_matrix(self, module: Scope, shape: Shape, part: Part) -> Weight:
        if module.shape_of("blocks") is None:
            return super().read_matrix(module, shape, part)
        groups = *shape[:-1], shape[-1] // _GROUP_SIZE
        codes = read_typed(module, "blocks", (torch.uint8,), *groups, _GROUP_SIZE // 2)
        exponents = read_typed(module, "scales", (torch.uint8,), *groups)
        scales = exponents.view(torch.float8_e8m0fnu).bfloat16()
        whole = QuantizedWeight(
            kind="fp4", codes=codes.flatten(-2), scales=scales, group_size=_GROUP_SIZE
        )
        return take_part(whole, part)


def read_nvfp4(module: Scope, shape: Shape, codes: str, global_scale: str) -> QuantizedWeight:
    """Tools differ in what they call these two tensors. The global scale is taken as a factor."""
    (*outputs, inputs), size = shape, NVFP4.group_size
    assert size is not None
    return QuantizedWeight(
        kind="fp4",
        codes=read_typed(module, codes, (torch.uint8,), *outputs, inputs // 2),
        scales=read_typed(module, "weight_scale", (FP8,), *outputs, count_groups(inputs, size)),
        output_scales=read_scales(module, global_scale, shape, [])[0].float(),
        group_size=size,
    )
