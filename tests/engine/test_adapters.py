"""LoRA adapters in a whole engine, beside `peft`."""

import shutil
import threading
from dataclasses import replace

import pytest
import torch

from engine.layers.adapters import AdapterStore
from engine.messages import Finish
from harness.engine.beams import assert_same_beams, scored, search
from harness.engine.driving import assert_every_row_equals, generate, random_prompts, request, start
from harness.models.adapters import adapter_in, save_adapter, save_tensors
from tests.engine.sharding.test_models import HEADS
from tests.engine.sharding.threads import sharded
from tests.families import FAMILIES, WRAPPERS, save_family
from tests.packing import pack

PROMPTS = random_prompts([3, 21, 9, 40])
SMALL = {"enable_lora": True, "max_num_batched_tokens": 24, "max_num_seqs": 6, "max_num_beams": 2}
STACKED = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(scope="module")
def tuned(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    patterns = {"rank_pattern": {"k_proj": 2, r"1\.mlp\.up_proj": 16}}
    patterns["alpha_pattern"] = {"down_proj": 3, "layers.0.self_attn.k_proj": 20}
    options = [
        {"r": 16, "lora_alpha": 32},
        {"r": 5, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
        {"r": 7} | patterns,
    ]
    return [save_adapter(tiny_llama, folder / str(n), n, **one) for n, one in enumerate(options)]


def jobs_for(references, max_tokens=8):
    adapters = [getattr(one, "adapter", None) for one in references]
    return [
        {"prompt": PROMPTS[number % len(PROMPTS)], "max_tokens": max_tokens, "adapter": adapter}
        for number, adapter in enumerate(adapters)
    ]


def answers(references, jobs):
    pairs = zip(references, jobs, strict=True)
    return [one.greedy(job["prompt"], job["max_tokens"]) for one, job in pairs]


def every_matrix_of(family):
    """`all-linear` finds the experts of only some families."""
    if family in ("gpt_oss", "granitemoe", "granitemoehybrid", "qwen3_5_moe_text", "qwen3_next"):
        router = "gate" if family.startswith("qwen") else "router"
        return {"target_parameters": [*STACKED, f"{router}.weight"]}
    if family == "nemotron_h":  # PEFT refuses the `out_proj` of its Mamba layers.
        stacked = ["experts.up_proj", "experts.down_proj"]
        modules = r".*(mixer|shared_experts)\.(?!out_)\w+_proj"
        return {"target_modules": modules, "target_parameters": stacked}
    if family == "gemma4_text":
        return {"target_parameters": STACKED}
    if family in WRAPPERS:
        return {"target_modules": r".*language_model.*\.(q_proj|o_proj)"}
    return {}


@pytest.mark.parametrize("max_loras", [1, 3])
def test_three_adapters_and_their_base_equal_peft(engine_of, tiny_llama, tuned, max_loras):
    references = [*tuned, tiny_llama, *reversed(tuned)]
    jobs, engine = jobs_for(references, 20), engine_of(max_loras=max_loras, **SMALL)
    assert generate(engine, jobs) == answers(references, jobs)
    assert len({tuple(one.greedy(PROMPTS[1], 20)) for one in references}) == 4


@pytest.mark.parametrize("family", [*FAMILIES, "mistral3", "qwen3_vl"])
def test_every_matrix_of_a_family_equals_peft(tiny_family, tmp_path, family):
    base = tiny_family(family)
    references = [save_adapter(base, tmp_path, **every_matrix_of(family))] * 2 + [base]
    assert_every_row_equals(references, start(base.name, **SMALL), jobs_for(references, 2))


@pytest.mark.parametrize(
    ("family", "format", "ranks"),
    [
        ("llama", "awq", 1),
        ("llama", "fp8-block", 2),
        ("phi3", "gptq-ordered", 4),
        ("mixtral", "gptq-ordered", 2),
        ("qwen3_5_text", None, 4),
        ("gpt_oss", None, 2),
        ("glm4_moe_lite", None, 2),
        pytest.param("deepseek_v3", "fp8-block", 4, marks=pytest.mark.long),
        pytest.param("gemma4_text", None, 4, marks=pytest.mark.long),
        pytest.param("granitemoehybrid", None, 2, marks=pytest.mark.long),
        pytest.param("nemotron_h", None, 4, marks=pytest.mark.long),
        pytest.param("qwen3_next", "fp8-block", 2, marks=pytest.mark.long),
    ],
)
def test_quantized_and_sharded_bases_equal_peft(tmp_path, family, format, ranks):
    base = save_family(tmp_path, family, **HEADS)
    folder, base = (
        (tmp_path / "packed", pack(base, tmp_path, format)) if format else (tmp_path, base)
    )
    options = every_matrix_of(family)
    references = [save_adapter(base, tmp_path / str(n), n, **options) for n in range(2)] + [base]
    jobs, settings = jobs_for(references, 4), SMALL | {"max_loras": 1}
    if ranks == 1:
        assert generate(start(folder, **settings), jobs) == answers(references, jobs)
    else:
        with sharded(folder, ranks, **settings) as engine:
            assert generate(engine, jobs) == answers(references, jobs)


def test_an_adapter_with_a_module_for_each_expert_equals_its_merged_weights(tmp_path):
    """As `peft` wrote them before transformers stacked its experts."""
    base, tensors = save_family(tmp_path, "mixtral"), {}
    experts = base.model.model.layers[1].mlp.experts
    for expert, name, rank in [
        (0, "w1", 2),
        (0, "w3", 3),
        (3, "w3", 16),
        (3, "w2", 4),
        (4, "w2", 1),
    ]:
        gate, up = experts.gate_up_proj.data[expert].chunk(2)
        weight = {"w1": gate, "w3": up, "w2": experts.down_proj.data[expert]}[name]
        a, b = 0.2 * torch.randn(rank, weight.shape[1]), 0.2 * torch.randn(len(weight), rank)
        weight += b @ a * (6 / rank)
        module = f"model.layers.1.block_sparse_moe.experts.{expert}.{name}"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    adapter = save_tensors(tmp_path / "adapter", tensors, lora_alpha=6)
    job = {"prompt": PROMPTS[3], "max_tokens": 2, "adapter": adapter}
    assert_every_row_equals(base, start(tmp_path, **SMALL), [job])


def test_an_adapter_for_one_expert_without_gates_equals_its_merged_weights(tmp_path):
    base, a, b = save_family(tmp_path, "nemotron_h"), torch.randn(2, 64) / 5, torch.randn(96, 2) / 5
    base.model.model.layers[3].mixer.experts.up_proj.data[1] += b @ a * 3
    module = "backbone.layers.3.mixer.experts.1.up_proj"
    tensors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    adapter = save_tensors(tmp_path / "adapter", tensors, lora_alpha=6)
    job = {"prompt": PROMPTS[3], "max_tokens": 2, "adapter": adapter}
    assert_every_row_equals(base, start(tmp_path, **SMALL), [job])


def test_beams_take_their_searchs_adapter(tiny_llama, tuned):
    job = {"prompt": PROMPTS[1], "width": 3, "max_tokens": 5}
    engine = start(tiny_llama.name, enable_lora=True)
    found = search(engine, [job | {"adapter": tuned[0].adapter}, job])
    for beams, reference in zip(found, (tuned[0], tiny_llama), strict=True):
        assert_same_beams(scored(beams), reference.beams(**job))


def test_the_prefix_cache_goes_by_an_adapters_weights(tiny_llama, tuned, tmp_path):
    engine, job = start(tiny_llama.name, **SMALL), {"prompt": PROMPTS[3], "max_tokens": 4}

    def hits_for(reference, adapter):
        before = engine.snapshot.stats()["prefix_cache_hits"]
        assert generate(engine, [job | {"adapter": adapter}]) == [reference.greedy(**job)]
        return engine.snapshot.stats()["prefix_cache_hits"] - before

    changing = replace(tuned[0].adapter, path=str(tmp_path))
    shutil.copytree(tuned[0].adapter.path, tmp_path, dirs_exist_ok=True)
    assert [hits_for(tiny_llama, None), hits_for(tuned[0], changing)] == [0, 0]
    assert [hits_for(tuned[0], changing), hits_for(tuned[0], tuned[0].adapter)] == [32, 32]
    shutil.copytree(tuned[1].adapter.path, tmp_path, dirs_exist_ok=True)
    assert hits_for(tuned[1], adapter_in(tmp_path)) == 0


def test_a_request_that_moves_gets_no_token_from_an_overwritten_adapter(
    tiny_llama, tuned, tmp_path, caplog
):
    began_with = adapter_in(shutil.copytree(tuned[0].adapter.path, tmp_path / "adapter"))
    shutil.copytree(tuned[1].adapter.path, began_with.path, dirs_exist_ok=True)
    engine = start(tiny_llama.name, **SMALL)
    engine.receive(replace(request(PROMPTS[0], 9, adapter=began_with), outputs={0: [5, 6]}))
    while not (batches := engine.step()):
        assert not engine.idle
    assert batches[0].finishes.tolist() == [Finish.NO_ADAPTER]
    assert "its files have changed" in caplog.text


def test_other_streams_go_on_while_an_adapter_loads(tiny_llama, tuned, monkeypatch):
    engine, may_finish, write = (
        start(tiny_llama.name, **SMALL),
        threading.Event(),
        AdapterStore.write,
    )
    monkeypatch.setattr(AdapterStore, "write", lambda *given: (may_finish.wait(60), write(*given)))
    engine.receive(request(PROMPTS[0], 1, first_id=1, adapter=tuned[0].adapter))
    engine.receive(request(PROMPTS[0], 9))
    while len(engine.scheduler.sequences) == 2:
        engine.step()
    assert list(engine.scheduler.sequences) == [1]
    may_finish.set()
    while not (batches := engine.step()):
        assert not engine.idle
    assert batches[0].token_ids.tolist() == tuned[0].greedy(PROMPTS[0], 1)


@pytest.mark.parametrize("fault", ["there is no folder", "not finite"])
def test_an_adapter_that_cannot_be_loaded_fails_alone(tiny_llama, tuned, tmp_path, fault, caplog):
    module = "model.layers.1.mlp.down_proj"
    a, b = torch.full((1, 136), torch.nan), torch.ones(96, 1)
    bad = save_tensors(
        tmp_path / "bad", {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    )
    if fault == "there is no folder":
        shutil.rmtree(bad.path)
    engine = start(tiny_llama.name, max_loras=1, **SMALL)
    engine.receive(request(PROMPTS[0], 5, adapter=bad))
    while not (batches := engine.step()):
        pass
    assert batches[0].finishes.tolist() == [Finish.NO_ADAPTER]
    assert fault in caplog.text
    assert generate(engine, jobs := jobs_for(tuned)) == answers(tuned, jobs)
