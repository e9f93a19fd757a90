"""Steps with prefill at a graph's fixed shapes, on the Triton kernels in the interpreter."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from engine.execution import graphs, startup
from tests.engine.driving import capture_stand_in_graphs, generate, random_prompts, start
from tests.imaging import prepare
from tests.models import save_tiny
from tests.vision import chat, noise

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py captures real ones"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.fixture
def replays(monkeypatch):
    """The decodes and chunks of each replayed step. Rows that attention skips hold NaN."""
    kernels = pytest.importorskip("engine.kernels.gpu.backend").TritonKernels
    monkeypatch.setattr(startup, "choose_kernels", kernels)
    poisoned = SimpleNamespace(
        empty_like=partial(torch.full_like, fill_value=torch.nan), float32=torch.float32
    )
    monkeypatch.setattr("engine.kernels.gpu.attention.torch", poisoned)
    steps, replay = [], graphs.PrefillGraphs.replay

    def noting(self, plan, *inputs):
        steps.append((plan.num_decodes, plan.chunk_lengths.tolist()))
        return replay(self, plan, *inputs)

    monkeypatch.setattr(graphs.PrefillGraphs, "replay", noting)
    monkeypatch.setattr(graphs, "_MAX_CHUNKS", 2)
    return steps


@pytest.mark.parametrize("programs", [1, 16], ids=["whole contexts", "split"])
def test_mixed_steps_equal_transformers(tmp_path, replays, programs, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.attention._PROGRAMS_WANTED", programs)
    reference = save_tiny(tmp_path, "mistral", sliding_window=20)
    engine = start(tmp_path, max_num_seqs=3, max_num_beams=1, max_num_batched_tokens=50)
    capture_stand_in_graphs(engine, with_prefill=True)
    prompts = random_prompts([3, 5, 49 + 42, 45, 2, 9])
    jobs = [
        {"prompt": one, "max_tokens": n} for one, n in zip(prompts, [4, 2, 2, 1, 2, 2], strict=True)
    ]
    assert generate(engine, jobs) == [reference.greedy(**job) for job in jobs]
    # The first step has too many chunks for a graph.
    assert replays == [(2, [48]), (1, [1, 45]), (2, [2]), (1, [9])]


def test_an_image_is_seen_both_ways(tiny_vision_models, replays):
    reference, messages = tiny_vision_models("gemma3"), chat(["a", noise(50, 40)])
    (prompt, vision), (ids, inputs) = prepare(reference.name, messages), reference.inputs(messages)
    engine = start(reference.name, vision, max_num_seqs=1, max_num_beams=1)
    capture_stand_in_graphs(engine, with_prefill=True)
    generate(engine, [{"prompt": prompt.token_ids, "images": prompt.images, "max_tokens": 1}])
    assert replays == [(0, [len(ids)])]
    with torch.inference_mode():
        logits = engine.executor.runner.model.logits(
            engine.executor.runner._prefill_graphs._rows[: len(ids)]
        )
    torch.testing.assert_close(logits, reference.logits(ids, **inputs), atol=3e-4, rtol=1e-4)
