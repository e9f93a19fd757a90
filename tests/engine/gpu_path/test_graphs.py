"""Steps in recorded graphs, on the Triton kernels in the interpreter."""

import numpy as np
import pytest
import torch

from engine.execution import graphs
from engine.execution.outputs.pending import PendingResult
from engine.kernels.gpu.attention.tasks import TaskPlanner
from engine.messages import Constraint
from harness.engine.beams import assert_same_beams, exhaustive, scored, search
from harness.engine.catalogues import allowed_items
from harness.engine.driving import (
    FLAT_COSTS,
    capture_stand_in_graphs,
    generate,
    logits_seen,
    random_prompts,
    start,
)
from harness.models.adapters import save_adapter
from harness.models.text import save_tiny
from harness.models.vision import chat, noise
from tests.engine.test_draft_heads import assert_drafts_equal, save_with_head
from tests.imaging import prepare

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_on_a_gpu.py captures real ones"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.fixture
def replays(triton_unchecked, monkeypatch):
    """The decodes and chunks of each replayed step."""
    steps, plan, forward = [], TaskPlanner.plan, graphs.StepGraphs.forward
    planned = []

    def planning(self, positions, chunk_lengths, shared):
        planned[:] = len(positions) - chunk_lengths.sum(), chunk_lengths.tolist()
        return plan(self, positions, chunk_lengths, shared)

    def replaying(self, *inputs):
        steps.append(tuple(planned))
        return forward(self, *inputs)

    monkeypatch.setattr(TaskPlanner, "plan", planning)
    monkeypatch.setattr(graphs.StepGraphs, "forward", replaying)
    return steps


@pytest.mark.parametrize("shortest_part", [256, 32], ids=["whole contexts", "split"])
def test_mixed_steps_equal_transformers(tmp_path, replays, shortest_part, monkeypatch):
    for name in ("_SHORTEST_ROW_PART", "_SHORTEST_BLOCK_PART"):
        monkeypatch.setattr(f"engine.kernels.gpu.attention.tasks.{name}", shortest_part)
    monkeypatch.setattr("engine.kernels.gpu.attention.tasks._PART_ALIGNMENT", 16)
    monkeypatch.setattr("engine.kernels.gpu.attention.tasks._PROGRAMS_WANTED", 16)
    monkeypatch.setattr(graphs, "_MAX_ROWS", 49)
    reference = save_tiny(tmp_path, "mistral", sliding_window=60)
    engine = start(tmp_path, max_num_seqs=3, max_num_beams=1, max_num_batched_tokens=50)
    capture_stand_in_graphs(engine)
    prompts = random_prompts([3, 5, 49 + 42, 45, 2, 9])
    jobs = [
        {"prompt": one, "max_tokens": n} for one, n in zip(prompts, [4, 2, 4, 1, 2, 2], strict=True)
    ]
    assert generate(engine, jobs) == [reference.greedy(**job) for job in jobs]
    # The first two steps have too many rows for a graph.
    assert replays == [(1, [1, 45]), (2, [2]), (2, [9]), (2, [])]


@pytest.mark.long
def test_states_go_from_tiles_to_decodes_and_to_the_prefix_cache(tiny_family, replays):
    reference, [prompt] = tiny_family("qwen3_5_text"), random_prompts([27])
    settings = {"max_num_seqs": 1, "max_num_beams": 1, "max_num_batched_tokens": 31}
    engine = start(reference.name, block_size=16, **settings)
    capture_stand_in_graphs(engine)
    job = {"prompt": prompt, "max_tokens": 2}
    for _ in range(2):
        assert generate(engine, [job]) == [reference.greedy(**job)]
    assert replays == [(0, [27]), (1, []), (0, [11]), (1, [])]


@pytest.mark.parametrize("kind", ["paper", pytest.param("qwen3_5", marks=pytest.mark.long)])
def test_a_head_drafts_in_graphs_while_the_engine_runs_ahead(tmp_path, replays, kind, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.attention.tasks._PROGRAMS_WANTED", 4)
    monkeypatch.setattr(
        "engine.execution.startup.runner._quickest", lambda jobs, _: [1] * len(jobs)
    )
    monkeypatch.setattr(PendingResult, "ready", lambda _: False)
    served = save_with_head(tmp_path, kind, layers=3)
    engine = served.start(max_num_seqs=1, max_num_beams=1, max_num_batched_tokens=16)
    capture_stand_in_graphs(engine)
    job, allowed = {"prompt": [5, 6, 5], "max_tokens": 9}, [97, 98]
    others = [token for token in range(211) if token not in allowed]
    output = assert_drafts_equal(served, engine, job, allowed)
    assert output == served.reference.greedy(**job, suppress_tokens=others)
    assert replays[:6] == [(0, [3]), *[(0, [1])] * 3, (0, [4]), (0, [1])]


def test_drafts_and_adapters_equal_peft(tiny_llama, tmp_path, replays, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.attention.tasks._PROGRAMS_WANTED", 4)
    monkeypatch.setattr("engine.execution.startup.runner.measure_costs", lambda _: FLAT_COSTS)
    modules = ["v_proj", "down_proj"]
    tuned = save_adapter(tiny_llama, tmp_path, seed=2, strength=2, target_modules=modules)
    settings = {"max_num_seqs": 2, "max_num_beams": 1, "max_num_batched_tokens": 16}
    speculation = {"prompt_lookup_min": 1, "num_speculative_tokens": 2}
    engine = start(tiny_llama.name, enable_lora=True, speculative_config=speculation, **settings)
    capture_stand_in_graphs(engine)
    job, allowed = {"prompt": [5, 6, 5], "max_tokens": 6}, [5, 6]
    others = [token for token in range(211) if token not in allowed]
    with_it, without = (one.greedy(**job, suppress_tokens=others) for one in (tuned, tiny_llama))
    assert with_it != without, "or a graph that left out the adapter would pass"
    for expected, adapter in ((with_it, tuned.adapter), (without, None)):
        fields = {"adapter": adapter, "allowed_token_ids": np.array(allowed)}
        assert generate(engine, [job | fields]) == [expected]
    stats = engine.snapshot.stats()
    assert 0 < stats["accepted_tokens"] < stats["draft_tokens"]
    assert (0, [3]) in replays[1:]


def test_beams_equal_transformers(tiny_llama, replays, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.attention.tasks._PROGRAMS_WANTED", 4)
    engine = start(tiny_llama.name, max_num_seqs=2, max_num_beams=4, max_num_batched_tokens=40)
    capture_stand_in_graphs(engine)
    job = {"prompt": random_prompts([21])[0], "width": 3, "max_tokens": 4}
    [beams] = search(engine, [job])
    assert_same_beams(scored(beams), tiny_llama.beams(**job))
    assert replays == [(0, [21]), (3, []), (3, []), (3, [])]


def test_a_search_over_a_catalogue_runs_ahead_and_equals_scoring_each_item(
    tiny_llama, replays, monkeypatch
):
    monkeypatch.setattr("engine.kernels.gpu.attention.tasks._PROGRAMS_WANTED", 4)
    monkeypatch.setattr(PendingResult, "ready", lambda _: False)
    engine = start(tiny_llama.name, max_num_seqs=1, max_num_beams=4, max_num_batched_tokens=12)
    capture_stand_in_graphs(engine)
    codes, prompt = [(5, 6, 7, 8), (5, 6, 7, 9), (5, 10, 7, 8)], [3, 4]
    job = {"prompt": prompt, "width": 3, "max_tokens": 4}
    [beams] = search(engine, [job | {"constraint": Constraint(items=allowed_items(codes))}])
    assert_same_beams(scored(beams), exhaustive(tiny_llama, prompt, codes))
    assert replays == [(0, [3]), (4, [])]


def test_an_image_is_seen_both_ways(tiny_vision_models, replays):
    reference, messages = tiny_vision_models("gemma3"), chat(["a", noise(50, 40)])
    (prompt, vision), (ids, inputs) = prepare(reference.name, messages), reference.inputs(messages)
    settings = {"max_num_seqs": 1, "max_num_beams": 1, "max_num_batched_tokens": 64}
    engine = start(reference.name, vision, **settings)
    job = {"prompt": prompt.token_ids, "images": prompt.images, "max_tokens": 1}
    capture_stand_in_graphs(engine)
    logits, _ = logits_seen(engine, job)
    assert replays == [], "a graph's rows see nothing past their own positions"
    torch.testing.assert_close(logits, reference.logits(ids, **inputs), atol=3e-4, rtol=1e-4)
