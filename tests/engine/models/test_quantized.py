"""Each quantized format against its own dequantized weights in transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.config import StartupError
from engine.kernels.cpu.compiler.target import host_target
from engine.kernels.cpu.products.integers import ROUND_INPUTS
from engine.kernels.quantized import FP8
from harness.engine.driving import (
    assert_every_row_equals,
    generate,
    logits_seen,
    random_prompts,
    start,
)
from harness.models.text import Reference
from harness.models.vision import chat, noise
from tests.families import FAMILIES, save_family
from tests.imaging import prepare
from tests.packing import FORMATS, edit_config, pack, pack_gpt_oss_as_modelopt, pack_mxfp4

JOBS = [{"prompt": one, "max_tokens": 4} for one in random_prompts([40, 3])]
WRITTEN_BY_TOOLS = sorted(Path(__file__).parent.glob("written_by_tools/*/config.json"))
MODELOPT = Path(__file__).parent / "written_by_tools/modelopt-nvfp4"


def assert_packed_equals(reference, folder, **settings):
    engine = start(folder / "packed", max_num_batched_tokens=29, **settings)
    assert_every_row_equals(reference, engine, JOBS, tolerance=5e-4)
    return engine


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_equals_its_dequantized_weights(tiny_llama, tmp_path, format):
    assert_packed_equals(pack(tiny_llama, tmp_path, format), tmp_path)


@pytest.mark.parametrize("config", WRITTEN_BY_TOOLS, ids=lambda file: file.parent.name)
def test_files_of_other_tools_give_what_those_tools_compute(config):
    expected = load_file(config.with_name("logits.safetensors"))["logits"]
    logits, _ = logits_seen(start(config.parent), {"prompt": range(len(expected)), "max_tokens": 1})
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("qwen3_moe", "awq"),
        ("mixtral", "gptq-ordered"),
        ("granitemoe", "w4a16"),
        ("glm4_moe", "fp8-channel"),
        ("glm4", "gptq-ordered"),
        ("phi3", "fp8-block"),
        ("qwen3_5_moe", "fp8-block"),
        ("nemotron_h", "fp8-block"),
        pytest.param("granitemoehybrid", "fp8-block", marks=pytest.mark.long),
        pytest.param("qwen3_next", "fp8-block", marks=pytest.mark.long),
        ("qwen3_vl_moe", "fp8-block"),
        ("qwen2", "w8a16"),
        ("qwen3_moe", "modelopt-nvfp4"),
        ("granitemoe", "nvfp4"),
    ],
)
def test_experts_and_rearranged_heads_are_quantized_too(tiny_family, tmp_path, family, format):
    assert_packed_equals(pack(tiny_family(family), tmp_path, format), tmp_path)


@pytest.mark.skipif(not host_target().multiplies_bytes, reason="needs AVX2")
@pytest.mark.parametrize("name", ["awq", "gptq", "w4a16-ordered"])
def test_4_bits_take_rounded_inputs_by_default_and_stay_near_their_tools_logits(name):
    [folder] = [config.parent for config in WRITTEN_BY_TOOLS if config.parent.name == name]
    expected = load_file(folder / "logits.safetensors")["logits"]
    engine = start(folder, dtype="auto")
    assert ROUND_INPUTS in engine.executor.runner._cpu_graph.program.kernels
    logits, _ = logits_seen(engine, {"prompt": range(len(expected)), "max_tokens": 1})
    assert (logits - expected).norm() < 0.05 * expected.norm()


def test_mxfp4_equals_transformers_reading_of_it(tiny_family, tmp_path):
    assert_packed_equals(pack_mxfp4(tiny_family("gpt_oss"), tmp_path), tmp_path)


def test_gpt_oss_has_its_stacked_experts_from_modelopt(tiny_family, tmp_path):
    assert_packed_equals(pack_gpt_oss_as_modelopt(tiny_family("gpt_oss"), tmp_path), tmp_path)


def test_nvfp4_takes_four_and_a_half_bits_a_weight():
    matrix = start(MODELOPT).executor.runner.model.layers[0].mlp._gate_up._matrix
    assert 8 * (matrix.packed.nbytes + matrix._scales.nbytes) == 4.5 * 2 * 192 * 64


@pytest.mark.parametrize("is_mixed", [False, True])
def test_modelopts_own_file_is_enough(tmp_path, is_mixed):
    """Its older releases leave config.json as it was. The one layer in floats may be in FP8."""
    folder = shutil.copytree(MODELOPT, tmp_path / "model")
    edit_config(folder, quantization_config=None)
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.self_attn.o_proj"
    codes = (tensors[f"{name}.weight"] * 256).to(FP8)
    save_file(tensors | {f"{name}.weight": codes.float() / 256}, folder / "model.safetensors")
    job = {"prompt": range(32), "max_tokens": 1}
    settings = {"quantization_config": FORMATS["modelopt-nvfp4"][0]}
    expected, _ = logits_seen(start(folder, hf_overrides=settings), job)
    if is_mixed:
        layers = {name: {"quant_algo": "FP8"}, "model.layers.0.mlp": {"quant_algo": "NVFP4"}}
        mixed = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
        (folder / "hf_quant_config.json").write_text(json.dumps(mixed))
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale": torch.tensor(1 / 256)}
        save_file(tensors, folder / "model.safetensors")
    found, _ = logits_seen(start(folder, quantization="modelopt_fp4"), job)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_modelopts_kv_scales_serve_an_fp8_cache_if_they_were_made_for_one(tmp_path):
    folder = shutil.copytree(MODELOPT, tmp_path / "model")
    tensors, job = load_file(folder / "model.safetensors"), {"prompt": range(32), "max_tokens": 1}
    expected = load_file(folder / "logits.safetensors")["logits"]

    def error():
        logits, _ = logits_seen(start(folder, kv_cache_dtype="fp8"), job)
        return (logits - expected).norm() / expected.norm()

    assert error() < 0.1
    tensors["model.layers.0.self_attn.v_proj.v_scale"].fill_(1e-5)  # It clips every value.
    save_file(tensors, folder / "model.safetensors")
    assert error() > 0.5
    edit_config(folder, quantization_config={"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"})
    with pytest.raises(StartupError, match="KV scales are for NVFP4"):
        error()


@pytest.mark.parametrize("settings", [{}, {"gpu_kernels": "torch"}], ids=["cpu", "reference"])
def test_ignored_layers_stay_as_they_are_beside_quantized_ones(
    tiny_family, tmp_path, settings, request
):
    if settings:
        request.getfixturevalue("like_a_gpu")
    ignored = "0.self_attn.k_proj", "1.mlp.up_proj", "layers.2."
    assert_packed_equals(pack(tiny_family("qwen2"), tmp_path, "awq", ignored), tmp_path, **settings)


def test_a_vision_model_with_quantized_text_sees_images(tiny_vision_models, tmp_path):
    reference, messages = (
        pack(tiny_vision_models("gemma3"), tmp_path, "w4a16"),
        chat([noise(50, 40)]),
    )
    (prompt, vision), (ids, inputs) = prepare(reference.name, messages), reference.inputs(messages)
    job = {"prompt": prompt.token_ids, "images": prompt.images, "max_tokens": 1}
    logits, _ = logits_seen(start(tmp_path / "packed", vision), job)
    torch.testing.assert_close(logits, reference.logits(ids, **inputs), atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@pytest.mark.parametrize(("setting", "largest"), [("int8", 127), ("fp8", 448)])
def test_a_float_checkpoint_is_rounded_by_output_as_it_loads(
    tiny_family, tmp_path, family, setting, largest
):
    rounded = Reference(tiny_family(family).name)
    for name, weight in rounded.model.named_parameters():
        if "proj" in name:
            scales = weight.abs().amax(-1, keepdim=True) / largest
            codes = (weight / scales).round() if setting == "int8" else (weight / scales).to(FP8)
            weight.data = codes.float() * scales
    assert_every_row_equals(rounded, start(rounded.name, quantization=setting), JOBS)


def test_ministral_3s_fp8_files_run_as_their_makers_write_them(tmp_path):
    reference = save_family(tmp_path, "mistral3", model_type="ministral3", **FAMILIES["ministral3"])
    floats, file = pack(reference, tmp_path, "fp8-tensor"), tmp_path / "packed/model.safetensors"
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        tensors[f"{name}_inv"] = tensors.pop(name)
        tensors[name.replace("weight_scale", "activation_scale")] = torch.tensor(0.1)
    save_file(tensors, file)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_config(file.parent, quantization_config=settings)
    assert_packed_equals(floats, tmp_path)


def test_an_fp8_cache_takes_one_byte_a_number_and_equals_rounded_keys_and_values(
    tiny_llama, monkeypatch
):
    sizes = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 2**20, "dtype": "float16"}
    plain, small = (start(tiny_llama.name, kv_cache_dtype=one, **sizes) for one in ("auto", "fp8"))
    assert small.snapshot.kv_blocks == 2 * plain.snapshot.kv_blocks

    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda q, k, v, **options: attend(q, k.to(FP8).float(), v.to(FP8).float(), **options),
    )
    logits, output = logits_seen(start(tiny_llama.name, kv_cache_dtype="fp8"), JOBS[0])
    errors = (logits - tiny_llama.logits(JOBS[0]["prompt"] + output[:-1])).abs().amax(1)
    # A number on the edge between two codes may round either way, which later rows then see.
    assert errors.median() < 1e-3
    assert errors.max() < 0.1


@pytest.mark.parametrize("format", ["awq", "fp8-block", "nvfp4"])
def test_random_weights_take_the_configs_format(tiny_family, tmp_path, format):
    tiny_family("mixtral").model.config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=FORMATS[format][0])
    engine = start(tmp_path, load_format="dummy")
    experts = engine.executor.runner.model.layers[0].mlp.down.experts
    assert experts.packed.dtype == (FP8 if format == "fp8-block" else torch.int32)
    assert len(set(generate(engine, [{"prompt": [5], "max_tokens": 12, "temperature": 1}])[0])) > 6


def _with_weights(**changes):
    settings = FORMATS["w4a16"][0]
    weights = settings["config_groups"]["all"]["weights"] | changes
    return settings | {"config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is not supported: 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ bits is not supported: 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq"}, "cannot read the quantization_config.*bits"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ version.*gemv"),
        ({"quant_method": "awq", "group_size": 12}, r"size of a quantized group.*12"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt.*e5m2"),
        (FORMATS["w4a16"][0] | {"format": "nvfp4-pack-quantized"}, "nvfp4.*int4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo.*NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "NVFP4 group_size.*32"),
        (FORMATS["w4a16"][0] | {"transform_config": {"config_groups": {"u": {}}}}, "transform"),
        (FORMATS["w4a16"][0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (_with_weights(num_bits=2), "int2"),
        (_with_weights(group_size=16), r"q_proj.weight_scale has shape \[96, 3\]"),
        (FORMATS["awq"][0], "lacks the tensor model.layers.0.self_attn.q_proj.weight"),
    ],
)
def test_any_other_scheme_is_refused_by_name(tiny_llama, tmp_path, settings, named):
    pack(tiny_llama, tmp_path, "w4a16")
    edit_config(tmp_path / "packed", quantization_config=settings)
    with pytest.raises(StartupError, match=named):
        start(tmp_path / "packed")


def test_codes_are_never_taken_for_weights(tiny_llama, tmp_path):
    pack(tiny_llama, tmp_path, "fp8-tensor")
    tensors = load_file(file := tmp_path / "packed/model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight_scale"]
    save_file(tensors, file)
    with pytest.raises(StartupError, match=r"1.mlp.up_proj.weight is of type torch.float8_e4m3fn"):
        start(file.parent)


def test_the_setting_must_agree_with_the_checkpoint(tiny_llama, tmp_path):
    reference = pack(tiny_llama, tmp_path, "awq")
    assert_packed_equals(reference, tmp_path, quantization="awq_marlin")
    with pytest.raises(StartupError, match="quantization is fp8, but the checkpoint is in awq"):
        start(tmp_path / "packed", quantization="fp8")
    with pytest.raises(StartupError, match=r"is not quantized\. Leave it out, or set it to fp8 or"):
        start(tiny_llama.name, quantization="awq")
    with pytest.raises(StartupError, match="quantized weights need a native family"):
        start(tmp_path / "packed", model_impl="transformers")


def test_experts_that_differ_in_format_are_refused(tiny_family, tmp_path):
    pack(tiny_family("mixtral"), tmp_path, "awq", ignored=("gate.", "experts.3."))
    with pytest.raises(StartupError, match=r"layers.0.block_sparse_moe.experts are not all"):
        start(tmp_path / "packed")
