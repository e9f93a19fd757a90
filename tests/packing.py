"""Rewrites a tiny float checkpoint in each quantized format, by plain arithmetic on integers.

The codes and scales are random. Each packer returns a module's tensors, and the weight that those
stand for.
"""

import json
import zlib
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

FP8 = torch.float8_e4m3fn


def _words(codes, bits, order=None):
    """Packs the last axis."""
    per_word = 32 // bits
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % per_word))
    codes = codes.unflatten(-1, (-1, per_word))[..., order or list(range(per_word))]
    return (codes << bits * torch.arange(per_word)).sum(-1).int()


def _scales(largest_code, *shape):
    return (0.5 + torch.rand(shape)) * 0.3 / largest_code


def _integers(shape, bits, group, order_seed=None):
    """Codes, zeros, scales, each input's group, and the weight."""
    groups = torch.arange(shape[-1]) // (group or shape[-1])
    if order_seed:
        groups = groups[
            torch.randperm(len(groups), generator=torch.Generator().manual_seed(order_seed))
        ]
    by_group, middle = (*shape[:-1], int(groups.max()) + 1), 2 ** (bits - 1)
    codes, zeros = torch.randint(2**bits, shape), torch.randint(middle - 2, middle + 2, by_group)
    scales = _scales(middle, *by_group).half()
    return (
        codes,
        zeros,
        scales,
        groups.int(),
        (codes - zeros[..., groups]) * scales[..., groups].float(),
    )


def _fp8(shape, block=None, name="weight_scale"):
    *stack, outputs, inputs = shape
    height, width = block or (outputs, inputs)
    width = width or inputs
    codes = (torch.randn(shape) * 100 * torch.rand(shape) ** 3).clamp(-448, 448).to(FP8)
    scales = _scales(100, *stack, -(-outputs // height), -(-inputs // width))
    spread = scales[..., torch.arange(outputs) // height, :][..., torch.arange(inputs) // width]
    return {"weight": codes, name: scales if block else scales.squeeze()}, codes.float() * spread


def _w8a8(shape):
    codes, scales = torch.randint(-128, 128, shape), _scales(128, *shape[:-1], 1).bfloat16()
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales.float()


def _packed(shape, bits, group):
    codes, zeros, scales, _, weight = _integers(shape, bits, group)
    tensors = {"weight_packed": _words(codes, bits), "weight_scale": scales}
    tensors["weight_zero_point"] = _words(zeros.mT, bits).mT
    return tensors, weight


def _nvfp4(shape, tool):
    """The scales of its groups span all of FP8's range, and so include subnormals and 0."""
    *outputs, inputs = shape
    codes, whole = torch.randint(16, shape), _scales(6 * 100, 1)
    scales = (448 * torch.rand(*outputs, -(-inputs // 16)) ** 5).to(FP8)
    weight = torch.tensor(FP4_VALUES)[codes] * scales.float()[..., torch.arange(inputs) // 16]
    pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
    if tool == "modelopt":
        tensors = {"weight": pairs, "weight_scale_2": whole[0], "input_scale": torch.tensor(0.1)}
    else:
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / whole}
    return tensors | {"weight_scale": scales}, weight * whole


def _awq(shape):
    codes, zeros, scales, _, weight = _integers(shape, 4, 32)
    pack = partial(_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, weight


def _gptq(shape, bits, group, order_seed=None, zero_offset=1):
    codes, zeros, scales, groups, weight = _integers(shape, bits, group, order_seed)
    tensors = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - zero_offset, bits)}
    return tensors | {"scales": scales.T, "g_idx": groups}, weight


def _compressed(layout, kind, bits, **weights):
    group = {"targets": ["Linear"], "weights": {"type": kind, "num_bits": bits} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": group}}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_GROUPED = {"strategy": "group", "group_size": 32, "symmetric": False}
FORMATS = {
    "fp8-tensor": ({"quant_method": "fp8"}, _fp8),
    "fp8-channel": ({"quant_method": "fbgemm_fp8"}, partial(_fp8, block=(1, None))),
    "fp8-block": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        partial(_fp8, block=(128, 128), name="weight_scale_inv"),
    ),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, _awq),
    "gptq": (_GPTQ, partial(_gptq, bits=4, group=32)),
    "gptq-ordered": (_GPTQ | {"desc_act": True}, partial(_gptq, bits=4, group=32)),
    "gptq-8-v2": (
        _GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        partial(_gptq, bits=8, group=None, zero_offset=0),
    ),
    "modelopt-nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        partial(_nvfp4, tool="modelopt"),
    ),
    "nvfp4": (
        _compressed("nvfp4-pack-quantized", "float", 4, strategy="tensor_group", group_size=16),
        partial(_nvfp4, tool="llmcompressor"),
    ),
    "w8a8": (_compressed("int-quantized", "int", 8, strategy="channel"), _w8a8),
    "w8a16": (
        _compressed("pack-quantized", "int", 8, **_GROUPED),
        partial(_packed, bits=8, group=32),
    ),
    "w4a16": (
        _compressed("pack-quantized", "int", 4, **_GROUPED),
        partial(_packed, bits=4, group=32),
    ),
}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _rewrite(reference, folder, settings, convert):
    """Saves `folder / "packed"`, and returns transformers' model of its dequantized weights."""
    torch.manual_seed(0)
    versions = {"packed": {}, "floats": {}}
    for version in versions:
        reference.model.save_pretrained(folder / version)
        if hasattr(reference, "processor"):
            reference.processor.save_pretrained(folder / version)
    for name, tensor in load_file(folder / "floats/model.safetensors").items():
        packed, floats = convert(name, tensor) or ({name: tensor}, tensor)
        versions["packed"] |= packed
        versions["floats"][name] = floats
    for version, tensors in versions.items():
        tensors = {name: one.contiguous() for name, one in tensors.items()}
        save_file(tensors, folder / version / "model.safetensors", {"format": "pt"})
    edit_config(folder / "packed", quantization_config=settings)
    return type(reference)(folder / "floats")


def pack(
    reference,
    folder,
    format,
    ignored=("vision", "visual", "gate.", "router", "in_proj_a", "in_proj_b"),
):
    settings, packer = FORMATS[format]

    def convert(name, tensor):
        is_matrix = ".layers." in name and tensor.ndim > 1 and min(tensor.shape[-2:]) >= 8
        if not is_matrix or any(part in name for part in ignored):
            return None
        options = {}
        if settings.get("desc_act"):
            # An expert's matrices share an order, as they do a real input. Others have one each.
            owner = name.rsplit(".", 2)[0] if "experts" in name else name
            options["order_seed"] = zlib.crc32(owner.encode())
        tensors, weight = packer(tuple(tensor.shape), **options)
        # Experts that share a tensor may have it as a parameter, and not as a module's weight.
        if not name.endswith(".weight"):
            return {name + key.removeprefix("weight"): one for key, one in tensors.items()}, weight
        return {name.removesuffix("weight") + key: one for key, one in tensors.items()}, weight

    return _rewrite(reference, folder, settings, convert)


def pack_gpt_oss_as_modelopt(reference, folder):
    """Its experts are stacked, with the inputs before the outputs."""

    def convert(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        tensors, weight = _nvfp4(tuple(tensor.mT.shape), "modelopt")
        named = {f"{name}_{key}".removesuffix("_weight"): one for key, one in tensors.items()}
        return {key: one.mT if one.ndim else one for key, one in named.items()}, weight.mT

    return _rewrite(reference, folder, FORMATS["modelopt-nvfp4"][0], convert)


def pack_mxfp4(reference, folder):
    """transformers' own code says what the blocks stand for."""

    def convert(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        groups = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, groups, dtype=torch.uint8)
        weight = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, weight

    return _rewrite(reference, folder, {"quant_method": "mxfp4"}, convert)
