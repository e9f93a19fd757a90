"""compressed-tensors, as llmcompressor writes it: FP8, NVFP4, W8A8, W8A16 and W4A16."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from engine.kernels.quantized import NVFP4, Encoding, Kind, Part, Weight, take_part
from engine.layers.context import Scope, Shape
from engine.models.formats.fp4 import read_nvfp4
from engine.models.formats.fp8 import Block, as_block, read_scaled, read_scales
from engine.models.formats.tensors import (
    Floats,
    codes_in,
    count_words,
    integer_weight,
    mismatch,
    read_typed,
    read_words,
    unpack,
)
from engine.models.refusals import refuse_unless

_KINDS: dict[str, Kind] = {"float8": "fp8", "int8": "int8", "int4": "int4"}
_NVFP4_LAYOUT = "nvfp4-pack-quantized"
_LAYOUTS = "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"


class CompressedTensors(Floats):
    names = ("compressed-tensors",)

    def __init__(self, settings: dict[str, Any]) -> None:
        refuse_unless("transform_config", settings.get("transform_config") or None, (None,))
        sparsity = (settings.get("sparsity_config") or {}).get("format")
        refuse_unless("sparsity format", sparsity, (None, "dense"))
        self._blocks: list[Block] = []
        self._is_symmetric = True
        for group in (settings.get("config_groups") or {}).values():
            if weights := group.get("weights"):
                self._add_scheme(weights, group.get("format") or settings["format"])

    def _add_scheme(self, weights: dict[str, Any], layout: str) -> None:
        refuse_unless("compressed-tensors format", layout, (*_LAYOUTS, _NVFP4_LAYOUT))
        name, strategy = f"{weights['type']}{weights['num_bits']}", weights.get("strategy")
        if layout == _NVFP4_LAYOUT:
            scheme = name, weights.get("group_size"), weights.get("symmetric", True)
            refuse_unless(f"{layout} type, group and symmetry", scheme, (("float4", 16, True),))
            self.encoding = NVFP4
            return
        packs = layout == "pack-quantized"
        refuse_unless(f"{layout} type", name, ("int4", "int8") if packs else ("float8", "int8"))
        refuse_unless("strategy", strategy, (None, "tensor", "channel", "group", "block"))
        if not weights.get("symmetric", True):
            refuse_unless("format for asymmetric weights", layout, ("pack-quantized",))
            self._is_symmetric = False
        block = None
        if strategy == "block":
            block = as_block(weights["block_structure"])
        elif (weights.get("group_size") or -1) > 0:
            block = as_block([1, weights["group_size"]])
        self._blocks += [block] if block else []
        self.encoding = self.encoding or Encoding(_KINDS[name], block[1] if block else None)

    def read_matrix(self, module: Scope, shape: Shape, part: Part) -> Weight:
        if (stored := module.shape_of("weight_packed")) is None:
            if weight := read_scaled(module, shape, self._blocks):
                return take_part(weight, part)
            return super().read_matrix(module, shape, part)
        if module.shape_of("weight_global_scale") is not None:
            weight = read_nvfp4(module, shape, "weight_packed", "weight_global_scale")
            assert weight.output_scales is not None
            # This tool's global scale divides.
            return take_part(replace(weight, output_scales=1 / weight.output_scales), part)
        *stack, outputs, inputs = shape
        bits = 8 if stored[-1] == count_words(inputs, 8) else 4
        words = read_words(module, "weight_packed", *stack, outputs, count_words(inputs, bits))
        scales, group_size = read_scales(module, "weight_scale", shape, self._blocks)
        zeros = group_of_input = None
        if not self._is_symmetric and module.shape_of("weight_zero_point"):
            sizes = *stack, count_words(outputs, bits), scales.shape[-1]
            by_group = unpack(read_words(module, "weight_zero_point", *sizes).mT, bits)
            zeros = by_group[..., :outputs].mT
        if module.shape_of("weight_g_idx"):
            if stack:
                raise mismatch(module, "weight_g_idx", "orders a stack of experts")
            group_of_input = read_typed(module, "weight_g_idx", (torch.int32, torch.int64), inputs)
        return integer_weight(
            module,
            shape,
            part,
            bits=bits,
            read_codes=partial(codes_in, words, bits),
            scales=scales,
            zeros=zeros,
            group_size=group_size,
            groups=group_of_input,
        )
