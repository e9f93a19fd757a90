"""The engine on a real GPU. bf16 breaks near ties, so transformers rescores its tokens."""

import gc

import numpy as np
import pytest
import torch

from engine.execution.outputs.stage import OutputStage
from engine.messages import Constraint
from harness.engine.beams import assert_same_beams, scored, search
from harness.engine.catalogues import allowed_items
from harness.engine.driving import generate, random_prompts, start
from harness.models.adapters import save_adapter
from harness.models.text import save_tiny
from harness.models.vision import chat, noise
from tests.families import FAMILIES, save_family
from tests.imaging import prepare
from tests.packing import FORMATS, pack
from tests.pipeline import Pipeline

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
PROMPTS = random_prompts([1, 7, 16, 17, 33, 70, 150, 200, 64, 31, 5])
CRAMPED = {"num_gpu_blocks_override": 40, "max_num_batched_tokens": 48}


@pytest.fixture(params=[False, True], ids=["graphs", "eager"])
def eager(request):
    return request.param


@pytest.fixture(autouse=True)
def _free_the_last_engine():
    gc.collect()


def regrets(reference, prompts, outputs):
    """How far each chosen token's logit is below the best, by the float32 reference."""
    gaps = []
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = reference.logits(prompt + output[:-1])[len(prompt) - 1 :]
        gaps.append(logits.max(dim=1).values - logits[range(len(output)), output])
    return torch.cat(gaps)


@pytest.mark.parametrize("settings", [{}, CRAMPED], ids=["roomy", "cramped"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("mistral", {"sliding_window": 40}), ("qwen3", {"head_dim": 128})],
)
@pytest.mark.parametrize(
    ("dtype", "worst", "mean"), [("float32", 1e-3, 1e-5), ("bfloat16", 0.75, 0.03)]
)
def test_greedy_tokens_are_the_best_by_transformers(
    tmp_path, eager, settings, family, changes, dtype, worst, mean
):
    reference = save_tiny(tmp_path, family, **changes)
    engine = start(
        tmp_path, device="cuda", dtype=dtype, enforce_eager=eager, max_num_seqs=16, **settings
    )
    outputs = generate(engine, [{"prompt": prompt, "max_tokens": 40} for prompt in PROMPTS])
    gaps = regrets(reference, PROMPTS, outputs)
    assert len(gaps) == 40 * len(PROMPTS)
    assert gaps.max() < worst
    assert gaps.mean() < mean


def assert_right_answers(engine, reference):
    outputs = generate(engine, [{"prompt": prompt, "max_tokens": 12} for prompt in PROMPTS])
    assert regrets(reference, PROMPTS, outputs).max() < 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_transformers_answers(tiny_family, name, eager):
    engine = start(tiny_family(name).name, device="cuda", enforce_eager=eager, max_num_seqs=16)
    assert_right_answers(engine, tiny_family(name))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_each_format_passes_its_trials_in_bfloat16(tmp_path, format, cache_dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    reference = pack(save_family(tmp_path / "plain", "qwen3_moe", **sizes), tmp_path, format)
    settings = {"dtype": "bfloat16", "gpu_kernels": "auto", "kv_cache_dtype": cache_dtype}
    engine = start(tmp_path / "packed", device="cuda", max_num_seqs=16, **settings)
    assert engine.executor.fallbacks == ()
    outputs = generate(engine, [{"prompt": prompt, "max_tokens": 12} for prompt in PROMPTS])
    assert regrets(reference, PROMPTS, outputs).median() < 0.05


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_adapters_swap_in_and_drafts_are_verified(tiny_family, tmp_path, family, eager):
    base = tiny_family(family)
    tuned = [save_adapter(base, tmp_path / str(seed), seed) for seed in range(3)]
    speculation = {"model": base.name, "adaptive": False}
    settings = {"enable_lora": True, "max_loras": 2, "speculative_config": speculation}
    engine = start(base.name, device="cuda", enforce_eager=eager, max_num_seqs=16, **settings)
    jobs = [{"prompt": one, "max_tokens": 12} for one in PROMPTS]
    outputs = generate(engine, [job | {"adapter": one.adapter} for one in tuned for job in jobs])
    for reference, own in zip(tuned, np.split(np.array(outputs), 3), strict=True):
        assert regrets(reference, PROMPTS, own.tolist()).max() < 1e-3
    assert engine.snapshot.stats()["accepted_tokens"] > 0


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_pages_come_back_from_host_memory(tiny_family, name, eager):
    reference, prompts = tiny_family(name), random_prompts([150] * 6)
    engine = start(reference.name, device="cuda", enforce_eager=eager, **CRAMPED)
    for _ in range(2):
        outputs = generate(engine, [{"prompt": one, "max_tokens": 8} for one in prompts])
        assert regrets(reference, prompts, outputs).max() < 1e-3
    assert engine.scheduler.lifecycle.hits_by_tier["host"] > 400


def test_the_reference_kernels_alone_give_the_same_answers(tiny_llama):
    engine = start(tiny_llama.name, device="cuda", gpu_kernels="torch")
    assert_right_answers(engine, tiny_llama)


def test_a_wrong_kernel_is_replaced_inside_the_graphs(tiny_llama, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.layers.gated_activation", lambda x, _: x.chunk(2, 1)[0])
    engine = start(tiny_llama.name, device="cuda", gpu_kernels="auto")
    assert engine.executor.fallbacks == ("gated_activation",)
    assert engine.executor.runner.has_graphs
    assert_right_answers(engine, tiny_llama)


def test_the_engine_goes_on_after_a_failed_capture(tiny_llama, monkeypatch):
    sample_from = OutputStage.sample_from

    def waiting_for_the_device(*arguments, method):
        return torch.tensor(sample_from(*arguments, method).tolist(), device="cuda")

    monkeypatch.setattr(OutputStage, "sample_from", waiting_for_the_device)
    engine = start(tiny_llama.name, device="cuda")
    assert engine.executor.fallbacks == ("graphs",)
    assert_right_answers(engine, tiny_llama)


def test_seeded_forks_equal_the_cpu(tiny_llama, eager):
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "presence_penalty": 0.5, "n": 3}
    jobs = [{"prompt": prompt, "max_tokens": 12, **sampling} for prompt in PROMPTS[:5]]
    engine = start(tiny_llama.name, device="cuda", dtype="float32", enforce_eager=eager)
    assert generate(engine, jobs) == generate(start(tiny_llama.name), jobs)


def test_beams_equal_transformers(tiny_llama, eager):
    jobs = [
        {
            "prompt": prompt,
            "width": width,
            "max_tokens": 12,
            "eos": (4, 5),
            "repetition_penalty": 1.2,
        }
        for prompt, width in zip(PROMPTS, [2, 30, 30, 300, 7], strict=False)
    ]
    settings = {"dtype": "float32", "enforce_eager": eager, "num_gpu_blocks_override": 2000}
    found = search(start(tiny_llama.name, device="cuda", **settings), jobs)
    for job, beams in zip(jobs, found, strict=True):
        assert_same_beams(scored(beams), tiny_llama.beams(**job), tolerance=1e-3)


@pytest.mark.parametrize("is_normalized", [False, True])
def test_a_search_over_a_catalogue_equals_the_cpus(tiny_llama, eager, is_normalized):
    codes = [[5, a, 6, b, 7] for a in range(10, 50) for b in range(60, 90)]
    items = allowed_items(codes, range(900), [3, 4], is_normalized)
    job = {"width": 50, "max_tokens": 5, "constraint": Constraint(items=items)}
    jobs = [job | {"prompt": prompt} for prompt in PROMPTS]
    found = search(start(tiny_llama.name, device="cuda", enforce_eager=eager), jobs)
    for beams, expected in zip(found, search(start(tiny_llama.name), jobs), strict=True):
        assert_same_beams(scored(beams), scored(expected), tolerance=1e-3)


def test_a_cache_sized_from_free_memory_leaves_room_for_full_steps(tiny_llama, eager):
    engine = start(
        tiny_llama.name,
        device="cuda",
        dtype="auto",
        enforce_eager=eager,
        num_gpu_blocks_override=None,
        block_size=128,
    )
    jobs = [{"prompt": prompt, "max_tokens": 30} for prompt in random_prompts([200] * 600)]
    assert [len(output) for output in generate(engine, jobs)] == [30] * 600


def test_a_transformers_class_and_images_equal_transformers(tiny_vision, eager):
    messages = chat(["Look", noise(50, 40), "and tell."])
    (prompt, vision), (ids, inputs) = (
        prepare(tiny_vision.name, messages),
        tiny_vision.inputs(messages),
    )
    settings = {"device": "cuda", "dtype": "float32", "model_impl": "transformers"}
    engine = start(tiny_vision.name, vision, enforce_eager=eager, max_num_beams=8, **settings)
    [output] = generate(
        engine, [{"prompt": prompt.token_ids, "images": prompt.images, "max_tokens": 8}]
    )
    assert output == tiny_vision.greedy(ids, 8, **inputs)


def test_masks_and_scores_equal_the_cpus(small_model, eager):
    scored_samples = {"n": 3, "seed": 0, "echo": True, "logprobs": 2}
    bodies = [
        {"prompt": "Say a word:", "structured_outputs": {"regex": "[a-z]{30}"}} | fields
        for fields in (scored_samples, {"n": 4, "use_beam_search": True, "logprobs": 2})
    ]
    on_gpu = Pipeline(small_model.name, device="cuda", dtype="float32", enforce_eager=eager)
    for ours, cpus in zip(
        on_gpu.ask_all(bodies), Pipeline(small_model.name).ask_all(bodies), strict=True
    ):
        for one, other in zip(ours["choices"], cpus["choices"], strict=True):
            assert one["text"] == other["text"]
            values = other["logprobs"]["token_logprobs"]
            assert one["logprobs"]["token_logprobs"] == pytest.approx(values, abs=1e-2)
