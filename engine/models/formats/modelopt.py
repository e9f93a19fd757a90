"""NVIDIA's ModelOpt: FP8, NVFP4, and mixtures of the two."""

from typing import Any

from engine.kernels.quantized import NVFP4, Encoding, Part, Weight, take_part
from engine.layers.context import Scope, Shape
from engine.models.formats.fp4 import read_nvfp4
from engine.models.formats.fp8 import Block, as_block, read_scaled
from engine.models.formats.tensors import Floats, mismatch
from engine.models.refusals import refuse_unless

# The names also say how the inputs were rounded in calibration. That changes no weight.
_FP8 = "FP8", "FP8_PER_CHANNEL_PER_TOKEN"
_FP8_IN_BLOCKS = "FP8_PB_WO", "FP8_BLOCK_SCALES"
_NVFP4 = "NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"


class ModelOpt(Floats):
    names = "modelopt", "modelopt_fp4", "modelopt_mixed"

    def __init__(self, settings: dict[str, Any]) -> None:
        self._blocks: set[Block] = set()
        schemes = [settings] if settings.get("quant_algo") else []
        if settings.get("quant_algo") == "MIXED_PRECISION":
            schemes = list(settings["quantized_layers"].values())
        # A checkpoint that has only scales for its cache has no scheme.
        encodings = list(map(self._add_scheme, schemes))
        # In a mixture, the narrower codes are those of the large matrices.
        self.encoding = min(encodings, key=lambda one: one.bits, default=None)
        cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme") or "FP8"
        if isinstance(cache, dict):
            cache = f"{'FP' if cache['type'] == 'float' else 'INT'}{cache['num_bits']}"
        self.cache_scales_for = cache

    def _add_scheme(self, scheme: dict[str, Any]) -> Encoding:
        refuse_unless("quant_algo", name := scheme["quant_algo"], (*_FP8, *_FP8_IN_BLOCKS, *_NVFP4))
        if name in _NVFP4:
            refuse_unless("NVFP4 group_size", scheme.get("group_size"), (None, NVFP4.group_size))
            return NVFP4
        if name in _FP8:
            return Encoding("fp8")
        self._blocks.add(block := as_block([scheme.get("group_size") or 128] * 2))
        return Encoding("fp8", block[1])

    def read_matrix(self, module: Scope, shape: Shape, part: Part) -> Weight:
        if module.shape_of("pre_quant_scale") is not None:
            raise mismatch(module, "pre_quant_scale", "scales the inputs")
        if module.shape_of("weight_scale_2") is not None:
            return take_part(read_nvfp4(module, shape, "weight", "weight_scale_2"), part)
        if weight := read_scaled(module, shape, sorted(self._blocks)):
            return take_part(weight, part)
        return super().read_matrix(module, shape, part)
