"""The ways in which checkpoints store their matrices. Each becomes a `Weight`.

Which layers are quantized is read off the tensors that are there. So a layer on an ignore list
stays as it is, however the list spells its name.
"""

from collections.abc import Callable
from typing import Any

from engine.config import StartupError
from engine.kernels.quantized import Encoding
from engine.models.formats.awq import Awq
from engine.models.formats.compressed_tensors import CompressedTensors
from engine.models.formats.fp4 import Mxfp4
from engine.models.formats.fp8 import Fp8
from engine.models.formats.gptq import Gptq
from engine.models.formats.modelopt import ModelOpt
from engine.models.formats.tensors import Floats
from engine.models.refusals import refuse_unless

# The keys are the `quant_method` of config.json's `quantization_config`.
FORMATS: dict[str, Callable[[dict[str, Any]], Floats]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
    **dict.fromkeys(ModelOpt.names, ModelOpt),
}
# What the `quantization` setting can make of a float checkpoint.
AT_LOAD = {"fp8": Encoding("fp8"), "int8": Encoding("int8")}


def format_of(settings: dict[str, Any]) -> Floats:
    """The format that a `quantization_config` describes. An empty one means floats."""
    if not settings:
        return Floats()
    try:
        refuse_unless("quant_method", settings.get("quant_method"), tuple(FORMATS))
        return FORMATS[settings["quant_method"]](settings)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(
            f"cannot read the quantization_config: {type(error).__name__}: {error}"
        ) from error
