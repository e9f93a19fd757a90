"""The dtypes of a CPU engine, and its recorded forward pass."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.compiler.target import host_target
from harness.engine.driving import generate, logits_seen, random_prompts, start
from harness.models.text import save_tiny
from tests.engine.kernels.conftest import CPU_TARGETS

TEXT = (
    "A loom holds one set of threads under tension, so that a second set can be woven across "
    "them. The first set is called the warp, and the second the weft. In 1804, Joseph Marie "
    "Jacquard patented a machine that chose the threads with punched cards, one card for each row "
    "of the pattern. Charles Babbage later planned to use such cards in his Analytical Engine."
)


def test_bfloat16_is_no_further_from_float32_than_transformers_own(smollm, monkeypatch):
    ids = smollm.tokenizer.encode(TEXT)
    exact = smollm.logits(ids).log_softmax(1)

    def errors(logits):
        logprobs = logits.float().log_softmax(1)
        of_the_text = (logprobs - exact)[range(len(ids) - 1), ids[1:]].abs()
        divergence = (exact.exp() * (exact - logprobs)).sum(1)
        return torch.stack([of_the_text.mean(), of_the_text.max(), divergence.mean()])

    model = AutoModelForCausalLM.from_pretrained(smollm.name, dtype=torch.bfloat16)
    with torch.inference_mode():
        theirs = errors(model(torch.tensor([ids])).logits[0])
    # With the dot instruction, the inputs of each product are rounded too.
    for target in (CPU_TARGETS["host"], CPU_TARGETS["wide"]):
        kernels = CpuKernels(torch.bfloat16, torch.get_num_threads(), target)
        monkeypatch.setattr(
            "engine.execution.startup.runner.first_kernels", lambda *_, kernels=kernels: kernels
        )
        engine = start(smollm.name, dtype="bfloat16", max_model_len=256, block_size=16)
        ours = errors(logits_seen(engine, {"prompt": ids, "max_tokens": 1})[0])
        print(f"mean and worst error, and divergence: {ours.tolist()}, against {theirs.tolist()}")
        assert (ours <= theirs).all()


@pytest.mark.parametrize(("has_dot", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_is_bfloat16_where_the_cpu_multiplies_it(tiny_llama, monkeypatch, has_dot, dtype):
    target = replace(host_target(), bfloat16_dot=has_dot)
    monkeypatch.setattr("engine.execution.startup.device.host_target", lambda: target)
    assert start(tiny_llama.name, dtype="auto").executor.runner.kernels.cache_dtype == dtype


@pytest.mark.parametrize(
    ("dtype", "target"),
    [("float32", "host"), ("bfloat16", "host"), ("float16", "host"), ("bfloat16", "wide")],
)
def test_logits_have_the_same_bits_eager_or_replayed_and_in_any_chunks(
    tiny_llama, monkeypatch, dtype, target
):
    kernels = CpuKernels(getattr(torch, dtype), torch.get_num_threads(), CPU_TARGETS[target])
    monkeypatch.setattr("engine.execution.startup.runner.first_kernels", lambda *_: kernels)
    job = {"prompt": random_prompts([150])[0], "max_tokens": 20}
    eager = start(tiny_llama.name, dtype=dtype, enforce_eager=True)
    chunked = start(tiny_llama.name, dtype=dtype, max_num_batched_tokens=7)
    assert eager.executor.runner._cpu_graph is None
    assert chunked.executor.runner._cpu_graph is not None
    logits, output = logits_seen(eager, job)
    assert torch.equal(logits_seen(chunked, job)[0], logits)
    # As after a preemption or a recovery, when the output so far is prefilled.
    again = {"prompt": job["prompt"] + output[:-1], "max_tokens": 1}
    fresh = start(tiny_llama.name, dtype=dtype)
    assert torch.equal(logits_seen(fresh, again)[0], logits)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_every_path_runs_in_bfloat16(tiny_llama, model_impl):
    [prompt] = random_prompts([40])
    engine = start(tiny_llama.name, dtype="bfloat16", model_impl=model_impl)
    [output] = generate(engine, [{"prompt": prompt, "max_tokens": 20}])
    logits = tiny_llama.logits(prompt + output[:-1])[len(prompt) - 1 :]
    assert (logits.max(1).values - logits[range(20), output]).max() < 0.3


def test_a_matrix_of_odd_depth_is_replayed_right_beside_bfloat16_pairs(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama", intermediate_size=135)
    kernels = CpuKernels(torch.bfloat16, target=CPU_TARGETS["wide"])
    monkeypatch.setattr("engine.execution.startup.runner.first_kernels", lambda *_: kernels)
    job = {"prompt": random_prompts([20])[0], "max_tokens": 3}
    engines = (start(tmp_path, dtype="bfloat16", enforce_eager=eager) for eager in (True, False))
    assert torch.equal(*(logits_seen(engine, job)[0] for engine in engines))
