"""The real runner at real sizes, on a stand-in for a GPU."""

from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig

triton = pytest.importorskip("triton")

from engine.execution.runner import Runner  # noqa: E402
from engine.kernels.gpu import FUSED_ARITHMETIC  # noqa: E402
from engine.layers.attention import CacheScales  # noqa: E402
from engine.messages import SearchParams  # noqa: E402
from harness.engine.driving import random_prompts, request  # noqa: E402
from harness.engine.meta_card import META, meta_card  # noqa: E402
from harness.models.adapters import save_zero_adapter  # noqa: E402
from harness.models.heads import Eagle3  # noqa: E402
from harness.models.shapes import save_config  # noqa: E402
from tests.engine.gpu_path.traffic import run_every_kind, token_bytes  # noqa: E402

pytestmark = pytest.mark.usefixtures("few_graphs")


@pytest.mark.parametrize("shape", ["1b", "8b"])
@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_no_step_does_what_a_gpu_forbids(tmp_path, shape, eager):
    with meta_card() as card:
        engine = card.start(save_config(shape, tmp_path), token_bytes(128256), enforce_eager=eager)
        assert run_every_kind(engine) > 20
    assert card.faults == set()
    assert engine.executor.fallbacks == ()
    assert engine.snapshot.kv_blocks * engine.executor.runner.cache_layout.block_bytes > 60e9
    assert bool(card.launches["graph"]) != eager


@pytest.mark.parametrize(
    ("shape", "format", "settings", "products"),
    [
        ("gemma3-4b", "awq", {"kv_cache_dtype": "fp8"}, ["cublas"]),
        ("gpt-oss-20b", "mxfp4", {}, []),
        ("glm4.5-air", "nvfp4", {}, ["cublas"]),
        ("gpt-oss-20b", None, {"enforce_eager": True}, ["grouped_mm"]),
        ("olmo3-7b", None, {"quantization": "int8"}, ["cublas"]),
        ("phi4-mini", "fp8", {}, ["cublas", "scaled_mm", "tiled_fp8_product"]),
        ("glm4.5-air", "fp8", {}, ["cublas", "scaled_mm", "tiled_fp8_product"]),
        ("qwen3.5-35b", None, {}, ["grouped_mm"]),
        ("nemotron3-nano", None, {}, ["grouped_mm"]),
        (
            "deepseek-v3",
            "fp8-block",
            {"kv_cache_dtype": "fp8"},
            ["cublas", "scaled_mm", "tiled_fp8_product"],
        ),
        ("gemma4-e4b", "awq", {"kv_cache_dtype": "fp8"}, ["cublas"]),
        pytest.param("gemma4-26b", None, {}, ["grouped_mm"], marks=pytest.mark.long),
    ],
    ids=str,
)
def test_nor_does_one_with_experts_states_or_codes(tmp_path, shape, format, settings, products):
    with meta_card() as card:
        folder = save_config(shape, tmp_path, format)
        engine = card.start(
            folder, token_bytes(AutoConfig.from_pretrained(folder).vocab_size), **settings
        )
        assert run_every_kind(engine) > 20
    assert (card.faults, engine.executor.fallbacks) == (set(), ())
    assert card.products == {"tiled_product", *products}
    assert bool(card.launches["graph"]) != ("enforce_eager" in settings)


def step_until_idle(engine, prompts):
    for number, prompt in enumerate(prompts):
        engine.receive(request(prompt, 2, first_id=number))
        while not engine.idle:
            engine.step()


@pytest.mark.parametrize("shape", ["8b", "gpt-oss-20b", "qwen3.5-35b"])
def test_pages_move_on_a_stream_of_their_own_and_no_step_waits(tmp_path, shape):
    settings = {"num_gpu_blocks_override": 64, "max_model_len": 900, "enforce_eager": True}
    with meta_card() as card:
        engine = card.start(save_config(shape, tmp_path), kv_offloading_size=2, **settings)
        assert card.page_copies == {"save": 1, "load": 1}, "the check at start"
        first, *others = random_prompts([801] * 3)
        step_until_idle(engine, [first, *others, first])
        # A few pages may have stayed on the device. A checkpoint is a block short of the end.
        hits = engine.scheduler.lifecycle.hits_by_tier
        assert hits.total() == (784 if engine.scheduler.kv.states else 800)
        assert hits["host"] > hits["device"]
        engine.receive(request([1], 40))
        card.ends_copies = False
        assert sum(bool(engine.step()) for _ in range(50)) == 40
    assert (card.faults, engine.executor.fallbacks) == (set(), ())
    assert min(card.page_copies.values()) > 40
    assert card.launches["pages"] < card.page_copies.total() / 4, "adjacent pages share a copy"


def test_an_engine_whose_pages_come_back_changed_keeps_them_on_the_device(tmp_path):
    with meta_card() as card, patch("torch.equal", lambda *_: False):
        engine = card.start(save_config("tiny", tmp_path), num_gpu_blocks_override=64)
        step_until_idle(engine, random_prompts([200] * 9))
    assert (engine.executor.fallbacks, card.page_copies.total()) == (("page moves",), 2)
    assert not card.registered


def test_nor_does_one_that_scales_its_queries_and_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(CacheScales, "read", lambda _: CacheScales(0.02, 0.01))
    AutoConfig.for_model("ministral3", num_hidden_layers=2).save_pretrained(tmp_path)
    with meta_card() as card:
        engine = card.start(tmp_path, token_bytes(2**17), kv_cache_dtype="fp8", max_model_len=2**15)
        assert run_every_kind(engine) > 20
    assert (card.faults, engine.executor.fallbacks) == (set(), ())
    assert card.launches["graph"]


@pytest.mark.parametrize(
    "settings", [{"gpu_kernels": "torch"}, {"model_impl": "transformers"}], ids=str
)
def test_nor_does_one_on_the_reference_kernels_or_in_a_transformers_class(
    tmp_path, settings, monkeypatch
):
    # The probe for classes that mix tokens outside attention compares values.
    monkeypatch.setattr("engine.models.wrapped.any", lambda _: False, raising=False)
    with meta_card() as card:
        engine = card.start(save_config("tiny", tmp_path), token_bytes(211), **settings)
        assert run_every_kind(engine) > 20
    assert card.faults == set()


@pytest.mark.parametrize(
    ("shape", "format", "settings"),
    [
        ("70b", None, {"tensor_parallel_size": 8, "hf_overrides": {"num_hidden_layers": 2}}),
        ("olmo3-7b", "awq", {"tensor_parallel_size": 4, "rank": 3, "enforce_eager": True}),
        ("qwen3.5-35b", "fp8-block", {"tensor_parallel_size": 4, "rank": 1}),
        ("phi4-mini", "fp8", {"tensor_parallel_size": 2}),
        ("granite4-h-small", "fp8", {"tensor_parallel_size": 4, "rank": 2}),
    ],
    ids=["70b", "olmo3-7b", "qwen3.5-35b", "phi4-mini", "granite4-h-small"],
)
def test_nor_does_one_rank_of_several(tmp_path, shape, format, settings):
    with meta_card() as card:
        folder = save_config(shape, tmp_path, format)
        vocabulary = AutoConfig.from_pretrained(folder).vocab_size
        engine = card.start(folder, token_bytes(vocabulary), **settings)
        assert run_every_kind(engine) > 20
    assert (card.faults, engine.executor.fallbacks) == (set(), ())
    assert bool(card.launches["graph"]) != ("enforce_eager" in settings)


@pytest.mark.parametrize(
    ("shape", "draft", "settings"),
    [
        ("1b", False, {}),
        ("1b", True, {"tensor_parallel_size": 2}),
        ("gpt-oss-20b", False, {"enforce_eager": True}),
        ("tiny", False, {"gpu_kernels": "torch", "max_num_beams": 30, "max_model_len": 512}),
    ],
    ids=str,
)
def test_nor_does_one_with_drafts_and_adapters(tmp_path, shape, draft, settings):
    folder = save_config(shape, tmp_path, num_hidden_layers=2)
    speculation = {"adaptive": False, "prompt_lookup_min": 1, "model": str(folder) * draft or None}
    config = AutoConfig.from_pretrained(folder)
    adapter = save_zero_adapter(config, tmp_path / "adapter")
    with meta_card() as card:
        settings = settings | {"speculative_config": speculation, "enable_lora": True}
        engine = card.start(folder, token_bytes(config.vocab_size), **settings)
        assert run_every_kind(engine, adapter, max_tokens=6) > 20
    assert (card.faults, engine.fallbacks) == (set(), ("graphs",) * ("gpu_kernels" in settings))
    # The card says how many it accepts, and this one has no values.
    assert engine.snapshot.stats()["draft_tokens"] > 10


@pytest.mark.parametrize(("shape", "ranks"), [("tiny", 2), ("qwen3.5-35b", 1)])
def test_nor_does_one_with_a_draft_head(tmp_path, few_graphs, shape, ranks):
    layers = {"num_hidden_layers": 4} if shape == "tiny" else {"num_experts": 16}
    config = AutoConfig.from_pretrained(folder := save_config(shape, tmp_path, **layers))
    speculation = {"method": "mtp", "adaptive": False}
    if shape == "tiny":
        head = Eagle3(config, torch.arange(50), num_key_value_heads=6).save(tmp_path / "head")
        speculation |= {"method": "eagle3", "model": head}
    with meta_card() as card:
        settings = {"speculative_config": speculation, "tensor_parallel_size": ranks}
        engine = card.start(folder, token_bytes(config.vocab_size), **settings)
        assert run_every_kind(engine, max_tokens=6) > 10
    assert (card.faults, engine.fallbacks) == (set(), ())
    assert engine.snapshot.stats()["drafts"] > 10


@pytest.mark.parametrize("ranks", [1, 2])
def test_nor_does_one_with_an_adapter_of_the_embedding_and_the_head(tmp_path, ranks):
    config = AutoConfig.from_pretrained(folder := save_config("1b", tmp_path, num_hidden_layers=1))
    adapter = save_zero_adapter(config, tmp_path / "adapter", with_tables=True)
    with meta_card() as card:
        settings = {"enable_lora": True, "tensor_parallel_size": ranks}
        engine = card.start(folder, token_bytes(config.vocab_size), **settings)
        assert run_every_kind(engine, adapter, max_tokens=3) > 10
    assert (card.faults, engine.executor.fallbacks) == (set(), ())
    assert len(engine.executor.runner.model.adapters.tables.slots_that_change("lm_head", [0])) == 1


def test_drafts_are_verified_in_graphs_whichever_adapters_their_rows_have(tmp_path):
    folder = save_config("tiny", tmp_path)
    config, speculation = AutoConfig.from_pretrained(folder), {"adaptive": False}
    with meta_card() as card:
        engine = card.start(folder, speculative_config=speculation, enable_lora=True)
        for number in range(3):
            adapter = save_zero_adapter(config, tmp_path / str(number))
            engine.receive(request([0] * 9, 8000, first_id=number, adapter=adapter))
        while engine.snapshot.num_running < 3 or not engine.step():
            engine.step()
        card.launches.clear()
        while not engine._in_flight:
            engine.step()
        [(step, _)] = engine._in_flight
    assert (len(set(step.plan.adapter_slots)), len(step.plan.drafts.tokens)) == (3, 15)
    assert (card.launches["graph"], card.launches["triton"]) == (2, 0)


def test_a_sharded_decode_step_has_all_its_collectives_in_graphs_and_runs_ahead(tmp_path):
    with meta_card() as card:
        engine = card.start(save_config("tiny", tmp_path), tensor_parallel_size=2)
        engine.receive(request([5], 9))
        while not engine.step():
            pass
        card.launches.clear()
        (broadcasts := engine.executor.runner.ranks.broadcasts).clear()
        engine.step()
        assert (card.launches["graph"], card.launches["collective"], len(broadcasts)) == (2, 0, 1)
        assert engine._in_flight
        with engine.executor.graphs_off():
            engine.step()
    # The embedding, two for each of two layers, and the candidates.
    assert card.launches["collective"] == 1 + 2 * 2 + 1


def test_a_tiny_model_whose_cache_fills_the_card(tmp_path):
    with meta_card() as card:
        engine = card.start(save_config("tiny", tmp_path), token_bytes(211))
        run_every_kind(engine)
    assert engine.executor.runner.kv_cache.pools[0].stride(0) > 2**32
    assert card.faults == set()


@triton.jit
def _narrow_stride(memory, stride: int):
    pass


def _launch_with_a_narrow_stride(runner):
    memory = runner.kv_cache.pools[0]
    _narrow_stride[(1,)](memory, memory.stride(0), **FUSED_ARITHMETIC)


def _on_card():
    return torch.zeros(4, device=META)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("mixed devices", lambda _: _on_card() + torch.ones(4)),
        ("mixed devices", lambda _: _narrow_stride[(1,)](torch.ones(4), 1, **FUSED_ARITHMETIC)),
        ("host sync", lambda _: _on_card()[0].item()),
        ("host sync", lambda _: _on_card().nonzero()),
        ("32-bit overflow", _launch_with_a_narrow_stride),
        ("copy in a capture", lambda _: torch.ones(4).pin_memory().to(META, non_blocking=True)),
        ("fusion left to Triton's default", lambda _: _narrow_stride[(1,)](_on_card(), 1)),
        (
            "unaligned pointer",
            lambda _: _narrow_stride[(1,)](_on_card()[1:], 1, **FUSED_ARITHMETIC),
        ),
    ],
)
def test_a_seeded_fault_is_caught(tmp_path, monkeypatch, kind, fault):
    embed = Runner._embed

    def faulty(runner, *arguments):
        fault(runner)
        return embed(runner, *arguments)

    monkeypatch.setattr(Runner, "_embed", faulty)
    with meta_card() as card:
        card.start(save_config("tiny", tmp_path))
    assert {found for found, _ in card.faults} == {kind}


@pytest.mark.parametrize("copy", [lambda: _on_card().cpu(), lambda: torch.ones(4).to(META)])
def test_a_copy_that_waits_is_caught_in_a_step(tmp_path, copy):
    with meta_card() as card:
        card.start(save_config("tiny", tmp_path), enforce_eager=True)
        copy()
    assert {found for found, _ in card.faults} == {"host sync"}


def test_searches_replay_a_graph_copy_no_block_and_run_ahead(tmp_path):
    with meta_card() as card:
        engine = card.start(save_config("8b", tmp_path, num_hidden_layers=2))
        for number, prompt in enumerate(random_prompts([20] * 4)):
            engine.receive(request(prompt, 4, first_id=number, search=SearchParams(30)))
        while not engine.step():
            pass
        card.launches.clear()
        engine.step()
        [(step, _)] = engine._in_flight
    assert [one.level for one in step.plan.searches] == [2] * 4
    assert [one.length for one in step.searches] == [2] * 4
    assert len(step.plan.block_copies.sources) == 0
    assert (card.launches["triton"], card.launches["graph"]) == (0, 1)
