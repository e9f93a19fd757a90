"""Quantizes a model with another project's tool, and saves what that tool takes the weights to be.

    python quantize.py SCHEME FOLDER [MODEL]

Run it in an environment that has the tool, and not Rayloom. Without a model it makes a tiny one,
and keeps only its logits, as in the folders beside this file. With one, the dequantized weights go
into FOLDER/dequantized. The folders here are from auto-round 0.16.1, ModelOpt 0.49.0 and
llmcompressor 0.15.0. But w4a16-ordered is from llmcompressor 0.8.1, since later releases do not
write activation order.
"""

import json
import shutil
import sys
import tempfile
from copy import deepcopy
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
LLMCOMPRESSOR = {
    "fp8-tensor": "FP8",
    "fp8-channel": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "nvfp4": "NVFP4",
    "w8a8": "W8A8",
    "w8a16": {"num_bits": 8, "type": "int", "strategy": "channel"},
    "w4a16": _INT4 | {"symmetric": False},
    "w4a16-ordered": _INT4 | {"actorder": "group"},
}
AUTO_ROUND = {
    "awq": ("auto_awq", {"bits": 4, "group_size": 64, "sym": False}),
    "gptq": ("auto_gptq", {"bits": 4, "group_size": 128, "sym": True}),
    "gptq-8": ("auto_gptq", {"bits": 8, "group_size": 64, "sym": True}),
}
MODELOPT = {
    "modelopt-fp8": "FP8_DEFAULT_CFG",
    "modelopt-fp8-channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "modelopt-fp8-block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "modelopt-nvfp4": "NVFP4_DEFAULT_CFG",
}
TINY = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1, "vocab_size": 32}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}


def with_llmcompressor(model, tokenizer, scheme, folder):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from transformers import CompressedTensorsConfig

    settings = {"targets": "Linear", "scheme": LLMCOMPRESSOR[scheme]}
    if isinstance(weights := LLMCOMPRESSOR[scheme], dict):
        settings = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
    ignored = ["lm_head", *["re:.*layers.0.self_attn.k_proj"] * (scheme == "w8a16")]
    modifier = GPTQModifier if scheme == "w4a16-ordered" else QuantizationModifier
    calibration = {}
    if scheme in ("fp8-tensor", "nvfp4", "w4a16-ordered"):
        ids = torch.tensor(tokenizer(" ".join(topics.values()))["input_ids"][:4096]).view(16, -1)
        columns = {"input_ids": ids % model.config.vocab_size, "attention_mask": ids * 0 + 1}
        calibration = {"dataset": Dataset.from_dict(columns), "num_calibration_samples": 16}
    recipe = modifier(**settings, ignore=ignored)
    oneshot(model=model, processor=tokenizer, recipe=recipe, **calibration)
    rounded = {name: one.clone() for name, one in model.state_dict().items()}
    model.save_pretrained(folder, save_compressed=True)
    if modifier is GPTQModifier:  # It alone leaves the model's own weights rounded.
        return rounded
    if scheme == "nvfp4":
        return rounded | nvfp4_as_floats(load_file(folder / "model.safetensors"))
    as_floats = CompressedTensorsConfig(run_compressed=False)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=as_floats
    ).state_dict()


def nvfp4_as_floats(saved):
    """By compressed-tensors' own steps. Its loader would round the weights to bfloat16."""
    from compressed_tensors.compressors.nvfp4.base import dequantize, unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme, weights = preset_name_to_scheme("NVFP4", ["Linear"]).weights, {}
    for name in [one.removesuffix("_packed") for one in saved if one.endswith("_packed")]:
        pairs, scale, whole = (
            saved[f"{name}_{end}"] for end in ("packed", "scale", "global_scale")
        )
        codes = unpack_fp4_from_uint8(pairs, len(pairs), 2 * pairs.shape[1]).float()
        weights[name] = dequantize(codes, scale.float(), args=scheme, global_scale=whole)
    return weights


def with_auto_round(model, tokenizer, scheme, folder):
    from auto_round import AutoRound

    layout, settings = AUTO_ROUND[scheme]
    tool = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    weights = {name: one.clone() for name, one in tool.quantize()[0].state_dict().items()}
    with tempfile.TemporaryDirectory() as scratch:
        tool.save_quantized(scratch, format=layout)
        shutil.copytree(next(Path(scratch).rglob("config.json")).parent, folder, dirs_exist_ok=True)
    return weights


def with_modelopt(model, tokenizer, scheme, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    ids = torch.tensor(tokenizer(" ".join(topics.values()))["input_ids"][:1024]).view(16, -1)
    settings = deepcopy(getattr(mtq, MODELOPT[scheme]))
    settings["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    if scheme == "modelopt-nvfp4":
        settings["quant_cfg"].append(
            {"quantizer_name": "*layers.0.self_attn.o_proj*", "enable": False}
        )
    weights = {name: one.clone() for name, one in model.state_dict().items()}
    mtq.quantize(model, settings, lambda model: model(ids % model.config.vocab_size))
    export_hf_checkpoint(model, export_dir=folder)
    for name, codes in (saved := load_file(folder / "model.safetensors")).items():
        if (scale := saved.get(f"{name}_scale")) is None:
            continue
        if codes.dtype == torch.uint8:
            weights[name] = NVFP4QTensor(weights[name].shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=saved[f"{name}_scale_2"], block_sizes={-1: 16}
            )
        else:
            blocks = {-1: 128, -2: 128} if scale.ndim == 4 else None
            scale = scale[:, 0, :, 0] if blocks else scale.reshape(-1, 1)
            stored = FP8QTensor(codes.shape, torch.float32, codes)
            weights[name] = stored.dequantize(scale=scale, block_sizes=blocks)
    return weights


def main(scheme, folder, name=None):
    folder, scratch = Path(folder), tempfile.TemporaryDirectory()
    if name is None:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(LlamaConfig(**TINY)).save_pretrained(scratch.name)
    tokenizer = AutoTokenizer.from_pretrained(name or "HuggingFaceTB/SmolLM2-135M-Instruct")
    model, plain = (
        AutoModelForCausalLM.from_pretrained(name or scratch.name, dtype=torch.float32)
        for _ in range(2)
    )
    tool = with_auto_round if scheme in AUTO_ROUND else with_llmcompressor
    tool = with_modelopt if scheme in MODELOPT else tool
    weights = tool(model, tokenizer, scheme, folder)
    plain.load_state_dict({key: weights[key] for key in plain.state_dict()})
    if name:
        tokenizer.save_pretrained(folder)
        plain.save_pretrained(folder / "dequantized")
        return
    for file in folder.iterdir():
        if file.name not in ("config.json", "hf_quant_config.json", "model.safetensors"):
            file.unlink()
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text())) + "\n")
    tokens = torch.arange(TINY["vocab_size"])
    save_file({"logits": plain(tokens[None]).logits[0].detach()}, folder / "logits.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
