"""Every native family against transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.layers.decoder import Decoder
from engine.models import families
from harness.engine.beams import assert_same_beams, plain_search, scored, search
from harness.engine.driving import (
    assert_every_row_equals,
    capture_stand_in_graphs,
    generate,
    random_prompts,
    start,
)
from tests.families import ALSO_SEEING, FAMILIES, SEEING, WRAPPERS, save_family

ALONE = {"prompt": random_prompts([70])[0], "max_tokens": 12}
CROWD = [{"prompt": one, "max_tokens": 30} for one in random_prompts([5, 3, 7, 40, 25], seed=1)]
CROWD.append({"prompt": ALONE["prompt"][:50], "max_tokens": 20, "n": 2, "temperature": 1})


def test_every_family_has_a_tiny_model():
    # These exist only beside a tower, and their tiny models are among those that see.
    with_a_tower = {"qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"}
    assert families.FAMILIES.keys() - FAMILIES.keys() == with_a_tower
    assert families.WRAPPERS.keys() == {*SEEING, *ALSO_SEEING}


@pytest.mark.parametrize("name", [*FAMILIES, *WRAPPERS])
def test_logits_equal_transformers_alone_and_in_a_crowd_that_is_preempted(tiny_family, name):
    reference = tiny_family(name)
    engine = start(reference.name, max_num_batched_tokens=13, num_gpu_blocks_override=12)
    assert isinstance(engine.executor.runner.model, Decoder)
    assert engine.executor.runner.has_graphs
    assert_every_row_equals(reference, engine, [ALONE])
    assert_every_row_equals(reference, engine, CROWD)
    assert engine.snapshot.stats()["preemptions"]


@pytest.mark.parametrize(
    "name", ["deepseek_v3", "gemma3_text", "gemma4_text", "gpt_oss", "mistral", "qwen3_5_moe_text"]
)
def test_beams_equal_transformers(tiny_family, name):
    reference = tiny_family(name)
    jobs = [{"prompt": one, "width": 5, "max_tokens": 25} for one in random_prompts([45, 8])]
    for job, beams in zip(jobs, search(start(reference.name), jobs), strict=True):
        assert_same_beams(scored(beams), reference.beams(**job))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.skipif(torch.cuda.is_available(), reason="test_on_a_gpu.py captures real graphs")
@pytest.mark.parametrize(
    "name",
    [
        "olmo3",
        *(
            pytest.param(one, marks=pytest.mark.long)
            for one in (
                "deepseek_v3",
                "gemma4_text",
                "gpt_oss",
                "granitemoehybrid",
                "nemotron_h",
                "qwen3_5_moe_text",
            )
        ),
    ],
)
def test_triton_at_a_graphs_shapes_equals_transformers(tiny_family, name, triton_unchecked):
    reference = tiny_family(name)
    engine = start(reference.name, max_num_seqs=2, max_num_beams=1, max_num_batched_tokens=21)
    assert engine.executor.fallbacks == ()
    capture_stand_in_graphs(engine)
    jobs = [{"prompt": one, "max_tokens": 2} for one in random_prompts([2, 27])]
    assert_every_row_equals(reference, engine, jobs)


@pytest.mark.parametrize(
    "name",
    [
        "deepseek_v3",
        "gemma2",
        "gemma4_text",
        "glm4_moe",
        "gpt_oss",
        "ministral3",
        "nemotron_h",
        "olmo3",
        "qwen3_5_moe_text",
    ],
)
def test_the_reference_kernels_equal_transformers(tiny_family, name, like_a_gpu):
    engine = start(tiny_family(name).name, gpu_kernels="torch", max_num_batched_tokens=29)
    assert_every_row_equals(tiny_family(name), engine, [ALONE, *CROWD[2:4]])


@pytest.mark.parametrize(
    "name", ["mixtral", "granitemoe", "nemotron_h", "qwen3_moe", "mistral3", "qwen3_vl_moe"]
)
def test_tensors_may_have_the_names_that_transformers_uses_in_memory(tiny_family, name, tmp_path):
    reference = tiny_family(name)
    reference.model.save_pretrained(tmp_path, save_original_format=False)
    assert_every_row_equals(reference, start(tmp_path), [ALONE])


def test_qwen3_vls_experts_are_read_as_their_makers_stack_them(tiny_family, tmp_path):
    reference = tiny_family("qwen3_vl_moe")
    reference.model.save_pretrained(tmp_path, save_original_format=False)
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors |= {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}
    save_file(tensors, file)
    assert_every_row_equals(reference, start(tmp_path), [ALONE])


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    factors = {"short_factor": [1.0, 1.5] * 3, "long_factor": [4.0, 9.0] * 3}
    settings = {"rope_parameters": {"rope_type": "longrope"} | factors, "sliding_window": None}
    folder = tmp_path_factory.mktemp("longrope")
    return save_family(folder, "phi3", original_max_position_embeddings=40, **settings)


@pytest.mark.parametrize("padded", [False, True])
def test_longrope_gives_each_sequence_the_factors_for_its_own_length(longrope, padded):
    [text] = random_prompts([60])
    prompts = [text[:length] for length in (20, 33, 39, 40, 41, 60)]
    engine = start(longrope.name, max_num_batched_tokens=29, max_num_seqs=8, max_num_beams=1)
    if padded:
        capture_stand_in_graphs(engine)
    outputs = generate(engine, [{"prompt": one, "max_tokens": 12} for one in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        best = [int(longrope.logits(prompt + output[:at])[-1].argmax()) for at in range(12)]
        assert output == best


@pytest.mark.parametrize("length", [20, 50])
def test_longropes_beams_equal_transformers(longrope, length):
    job = {"prompt": random_prompts([length])[0], "width": 4, "max_tokens": 8}
    [beams] = search(start(longrope.name), [job])
    assert_same_beams(scored(beams), longrope.beams(**job))


@pytest.mark.parametrize(("length", "stop"), [(33, ()), (37, ("never there",)), (40, ())])
def test_longropes_beams_take_the_long_factors_only_once_they_are_long(longrope, length, stop):
    job = {"prompt": random_prompts([length])[0], "width": 3, "max_tokens": 10, "stop": stop}
    [beams] = search(start(longrope.name), [job], lag=1)
    assert_same_beams(scored(beams), plain_search(longrope, **job))
