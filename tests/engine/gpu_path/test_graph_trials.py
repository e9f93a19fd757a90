"""A start keeps its CUDA graphs only if they equal eager steps, and tells when it has none."""

import copy
import threading
from contextlib import nullcontext
from operator import attrgetter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from engine.execution.startup.graphs import start_graphs, verify_graphs
from engine.kernels.gpu.attention.tasks import TaskPlanner
from engine.kernels.reference.verification import TOLERANCES, Verdict
from engine.layers.decoder import DecoderLayer
from harness.engine.driving import capture_on, generate, random_prompts, start
from harness.engine.meta_card import meta_card
from harness.models.shapes import save_config
from tests.engine.sharding.threads import sharded

SMALL = {"max_num_seqs": 24, "max_num_batched_tokens": 90, "max_num_beams": 6}
SMALL["enforce_eager"] = True
JOBS = [{"prompt": prompt, "max_tokens": 4} for prompt in random_prompts([3, 20, 41])]


@pytest.fixture
def start_stand_in_graphs(monkeypatch):
    """A replay does its work anew, in a context that may plant a fault. Ranks may be threads."""
    own = threading.local()

    def capture(work, _):
        def replay(during_replay=own.during_replay):
            with during_replay(work.args[-1]):
                work()

        return SimpleNamespace(replay=replay, pool=int)

    @torch.inference_mode()
    def start_with(runner, during_replay=nullcontext):
        own.during_replay = during_replay
        planner = TaskPlanner(num_kv_heads=2, rows_per_block=16)
        return start_graphs(runner, planner, is_native=True)

    monkeypatch.setattr("engine.execution.graphs.capture", capture)
    return start_with


def stale(runner, path):
    """Gives a context in which the runner has this attribute in other memory, which is blank."""
    parent, _, name = path.rpartition(".")
    owner = attrgetter(parent)(runner) if parent else runner
    old = copy.deepcopy(getattr(owner, name))
    old = old.zero_() if isinstance(old, torch.Tensor) else old
    return lambda _: patch.object(owner, name, old)


def frozen(runner, name, index, sizes=None):
    """Gives a context in which an argument of the method is zero, as it was at capture."""
    method = getattr(runner, name)

    def with_zeros(*arguments, **keywords):
        zeros = torch.zeros_like(arguments[index])
        return method(*arguments[:index], zeros, *arguments[index + 1 :], **keywords)

    return lambda size: patch.object(
        runner, name, with_zeros if size in (sizes or [size]) else method
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "load_format": "dummy"}),
        ("qwen3_5_moe_text", {"quantization": "int8", "dtype": "bfloat16"}),
        ("gemma2", {"num_gpu_blocks_override": 12, "max_model_len": 64}),
        ("llama", {"max_num_seqs": 1, "max_model_len": 20}),
    ],
    ids=str,
)
def test_right_graphs_are_kept_and_leave_no_trace(
    start_stand_in_graphs, tiny_family, family, settings
):
    engine, fresh = (start(tiny_family(family).name, **SMALL | settings) for _ in range(2))
    runner = engine.executor.runner
    verdict = start_stand_in_graphs(runner)
    assert (verdict.passed, runner.has_graphs) == (True, True)
    assert verdict.finding.endswith("eager steps by at most 0")
    assert not any(pool[:, 1:].any() for pool in runner.kv_cache.pools)
    jobs = [{"prompt": [5, 6, 7], "max_tokens": 6, "temperature": 1, "presence_penalty": 1}]
    assert generate(engine, jobs) == generate(fresh, jobs)


def test_so_are_graphs_that_round_every_sum_another_way(start_stand_in_graphs, tmp_path):
    """As a collective may. A deep model with random weights makes much of that."""
    sizes = {"num_hidden_layers": 24, "hidden_size": 256, "vocab_size": 211, "head_dim": 32}
    sizes |= {"num_experts": 16, "moe_intermediate_size": 64, "num_attention_heads": 4}
    sizes |= {"linear_num_value_heads": 4, "linear_num_key_heads": 2}
    settings = {"load_format": "dummy", "dtype": "bfloat16", "kv_cache_dtype": "fp8"}
    settings |= {"max_model_len": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 42}
    engine = start(save_config("qwen3.5-35b", tmp_path, **sizes), **SMALL | settings)
    torch.manual_seed(0)

    def rounded(_, share):
        return share.mul_(torch.empty_like(share).uniform_(1 - 2**-8, 1 + 2**-8))

    verdict = start_stand_in_graphs(
        engine.executor.runner, lambda _: patch.object(DecoderLayer, "_summed", rounded)
    )
    assert verdict.passed
    assert float(verdict.finding.split()[-1]) > TOLERANCES[torch.bfloat16], "one kernel's limit"


FAULTS = {
    "block table": (lambda runner: stale(runner, "_block_table"), "decode step of size 1 "),
    "cache": (lambda runner: stale(runner, "kv_cache"), "decode step of size 1 "),
    "last tokens": (lambda runner: stale(runner, "_outputs.last_tokens"), "decode step of size 1 "),
    "runs": (lambda runner: stale(runner, "_row_inputs._runs"), "decode step of size 1 "),
    "beams": (lambda runner: stale(runner, "_row_inputs._beam_cells"), "a step of 6 beams"),
    "settings": (lambda runner: stale(runner, "_outputs.sampler._tables"), "a draw of size"),
    "noise": (lambda runner: frozen(runner._outputs, "sample", 2), "a draw of size"),
    "positions": (lambda runner: frozen(runner, "_layout", 1, [24]), "decode step of size 24 "),
    "slots": (lambda runner: frozen(runner, "_layout", 0, [64]), "mixed step of size 64 "),
    "tokens": (lambda runner: frozen(runner, "_embed", 0, [96]), "mixed step of size 96 "),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stale_pointer_or_a_frozen_argument_costs_only_the_graphs(
    start_stand_in_graphs, tiny_family, fault, caplog
):
    plant, step = FAULTS[fault]
    reference = tiny_family("qwen3_5_text" if fault == "runs" else "llama")
    runner = (engine := start(reference.name, **SMALL)).executor.runner
    verdict = start_stand_in_graphs(runner, plant(runner))
    assert (verdict.passed, runner.has_graphs) == (False, False)
    assert "CUDA graphs differ from eager steps by" in caplog.text
    assert step in caplog.text
    assert generate(engine, JOBS) == [reference.greedy(**job) for job in JOBS]


def test_all_ranks_give_up_their_graphs_if_one_must(start_stand_in_graphs, tiny_llama):
    verdicts = []

    def prepare(runner):
        verdict = start_stand_in_graphs(runner, during_replay(runner))
        verdicts.append((verdict.passed, runner.has_graphs))

    def during_replay(runner):
        """Only rank 1's hidden states are wrong, as no collective follows the last norm."""
        norm = runner.model.final_norm
        wrong = (lambda *rows: -norm(*rows)) if runner.ranks.shard.rank else norm
        return lambda _: patch.object(runner.model, "final_norm", wrong)

    with sharded(tiny_llama.name, 2, prepare=prepare, **SMALL) as engine:
        assert generate(engine, JOBS) == [tiny_llama.greedy(**job) for job in JOBS]
    assert verdicts == [(False, False)] * 2


def test_a_capture_repeats_no_run_of_the_last_step(tiny_family):
    engine = start(tiny_family("qwen3_5_text").name, **SMALL)
    generate(engine, JOBS)
    states = engine.executor.runner.kv_cache.pools[1]
    before = states.clone()
    capture_on(engine.executor.runner, replayed=lambda work: work())
    assert torch.equal(states, before)


def _no_attention(kernel, *_):
    return Verdict(kernel != "paged_attention", "is wrong")


LOSSES = {
    "cannot hold the reference kernels": (
        "engine.execution.startup.kernels.verify_kernel",
        _no_attention,
    ),
    "cannot hold this transformers class": (
        "engine.execution.runner.Runner.decode_waits_for_the_device",
        lambda _: True,
    ),
    "cannot be compared with eager steps": (
        "engine.execution.startup.graphs.verify_graphs",
        lambda _: torch.ones(2).item(),
    ),
    "differ from": (
        "engine.execution.startup.graphs.verify_graphs",
        lambda _: Verdict(False, "differ from it"),
    ),
}


@pytest.mark.parametrize("cause", LOSSES)
def test_every_loss_of_graphs_is_logged_and_counted(
    tmp_path, few_graphs, monkeypatch, caplog, cause
):
    # The probe for classes that mix tokens outside attention compares values.
    monkeypatch.setattr("engine.models.wrapped.any", lambda _: False, raising=False)
    implementation = "transformers" if "transformers" in cause else "auto"
    with meta_card() as card, patch(*LOSSES[cause]):
        engine = card.start(save_config("tiny", tmp_path), model_impl=implementation)
    assert (engine.fallbacks[-1:], engine.executor.runner.has_graphs) == (("graphs",), False)
    assert f"CUDA graphs {cause}" in caplog.text


def test_the_comparison_does_nothing_that_a_gpu_forbids(tmp_path, few_graphs):
    verdicts = []
    comparing = lambda runner: verdicts.append(verify_graphs(runner)) or verdicts[0]  # noqa: E731
    with meta_card() as card, patch("engine.execution.startup.graphs.verify_graphs", comparing):
        card.start(save_config("tiny", tmp_path), tensor_parallel_size=2)
    # Three sizes of decode steps, of mixed steps, and of each of three ways to draw. And beams.
    assert (card.faults, verdicts[0].finding[:26]) == (set(), "differ from 16 eager steps")
