"""Speculation changes no output of a whole engine, whatever its requests ask for."""

import json
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from engine.config import StartupError
from engine.execution.outputs.pending import Milestone, PendingResult
from engine.messages import Constraint, Finish, ScoreKind, SearchParams
from engine.models.draft import draft_config
from engine.models.info import read_info
from engine.scheduling.speculation.proposers import known_proposal
from harness.engine.driving import (
    FLAT_COSTS,
    capture_on,
    config_for,
    generate,
    random_prompts,
    request,
    start,
)
from harness.models.adapters import save_adapter
from harness.models.text import Reference, save_tiny
from tests.engine.sharding.threads import sharded
from tests.engine.test_not_finite import POISON, poisoned  # noqa: F401
from tests.families import save_family

TOKEN_BYTES = [bytes([token]) for token in range(211)]
PROMPTS = random_prompts([1, 7, 8, 16, 33, 70])
# So few tokens that a random model repeats itself, and n-grams have something to find.
FEW = {"allowed_token_ids": np.array([10, 97, 98, 99])}
SEEDED = {"temperature": 0.8, "seed": 3}
GRAMMAR = LLMatcher.grammar_from_regex("(ab?c){9}[a-c]{4}")
KINDS = [
    {},
    FEW,
    SEEDED | {"n": 3, "top_p": 0.9, "top_k": 30},
    FEW | SEEDED | {"frequency_penalty": 0.2, "presence_penalty": 0.5, "repetition_penalty": 1.3},
    FEW | SEEDED | {"stop_token_ids": (10,), "min_tokens": 17, "logprobs": 2, "prompt_logprobs": 1},
    # A draft model sees no grammar, so the bias makes it offer these letters.
    SEEDED
    | {"constraint": Constraint(grammar=GRAMMAR, ending=10), "stop_token_ids": (10,)}
    | {"logit_bias": dict.fromkeys(b"abc", 9.0)},
    FEW | SEEDED | {"constraint": Constraint(bad_words=(b"aba", b"cc")), "logprobs": 0},
    {"search": SearchParams(2)},
]
JOBS = [
    {"prompt": PROMPTS[number % len(PROMPTS)], "max_tokens": 40 + number}
    | {"first_id": 10 * number}
    | kind
    for number, kind in enumerate(KINDS)
]
CRAMPED = {"num_gpu_blocks_override": 22, "max_model_len": 128, "max_num_batched_tokens": 30}


@pytest.fixture(autouse=True)
def _no_timings(monkeypatch):
    monkeypatch.setattr("engine.execution.startup.runner.measure_costs", lambda _: FLAT_COSTS)
    # Or on a busy machine the masks of drafts would be late.
    monkeypatch.setattr("engine.constraints.states._GRACE_S", 1.0)


@pytest.fixture(scope="module")
def draft(tiny_llama, tmp_path_factory):
    """Near enough to the served model to be right about half of the time."""
    model = Reference(tiny_llama.name).model
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.008 * torch.randn_like(parameter)
    model.save_pretrained(folder := tmp_path_factory.mktemp("draft"))
    return str(folder)


@pytest.fixture(params=["ngram", "draft_model"])
def speculation(request, draft):
    fields = {"prompt_lookup_min": 1} if request.param == "ngram" else {"model": draft}
    return fields | {"num_speculative_tokens": 4, "adaptive": False}


def answers(engine, jobs):
    """By sequence: each token with its finish, the scores of its output, and its beams."""
    found = defaultdict(lambda: {"tokens": [], "scores": [], "beams": {}})
    for job in jobs:
        engine.receive(request(**job))
    while not engine.idle:
        for batch in engine.step().values():
            for row in zip(batch.sequence_ids, batch.token_ids, batch.finishes, strict=True):
                found[row[0]]["tokens"].append(row[1:])
            for step in batch.beams or ():
                found[step.sequence_id]["beams"][step.length] = step.candidates["token"].tolist()
            for row in [] if batch.scores is None else batch.scores:
                # A prompt's scores have positions, and come again after a preemption.
                if row["kind"] != ScoreKind.CACHED and not row["position"]:
                    logprob = pytest.approx(row["logprob"], abs=1e-4)
                    found[row["sequence"]]["scores"].append((row["token"], row["rank"], logprob))
    assert engine.snapshot.kv_blocks_used == 0
    return dict(found)


@pytest.fixture(scope="module")
def without(tiny_llama):
    return answers(start(tiny_llama.name, token_bytes=TOKEN_BYTES), JOBS)


def drafting(model, speculation, **settings):
    return start(model, None, TOKEN_BYTES, speculative_config=speculation, **settings)


def accepted(engine):
    return engine.snapshot.stats()["accepted_tokens"]


def test_each_kind_of_request_alone_has_drafts_accepted_and_is_unchanged(
    tiny_llama, speculation, without
):
    engine, found = drafting(tiny_llama.name, speculation), {}
    for job in JOBS:
        before = accepted(engine)
        found |= answers(engine, [job])
        is_free_text = "allowed_token_ids" not in job and "constraint" not in job
        if "search" not in job and not (is_free_text and "model" not in speculation):
            assert accepted(engine) > before, job
    assert found == without
    assert accepted(engine) < engine.snapshot.stats()["draft_tokens"]
    assert [token for token, _ in found[0]["tokens"]] == tiny_llama.greedy(PROMPTS[0], 40)


@pytest.mark.parametrize("settings", [{}, CRAMPED], ids=["roomy", "cramped"])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_crowd_is_unchanged(tiny_llama, speculation, without, settings, as_on_a_gpu, monkeypatch):
    engine = drafting(tiny_llama.name, speculation, **settings)
    if as_on_a_gpu:
        monkeypatch.setattr(PendingResult, "ready", lambda _: False)
        for runner in filter(None, (engine.executor.runner, engine.executor.runner.draft)):
            capture_on(runner)
    assert answers(engine, JOBS) == without
    assert accepted(engine) > 30
    assert bool(engine.snapshot.stats()["preemptions"]) == bool(settings)


def test_a_transformers_class_is_unchanged(tiny_llama, speculation, without):
    engine = drafting(tiny_llama.name, speculation, model_impl="transformers")
    assert answers(engine, JOBS[:5]) == {key: one for key, one in without.items() if key < 50}
    assert accepted(engine) > 30


def test_two_ranks_are_unchanged(tiny_llama, speculation, without):
    with sharded(tiny_llama.name, 2, None, TOKEN_BYTES, speculative_config=speculation) as engine:
        assert answers(engine, JOBS) == without
    assert accepted(engine) > 30


def test_late_masks_cost_drafts_and_no_token(tiny_llama, speculation, without, monkeypatch):
    monkeypatch.setattr("engine.constraints.states._GRACE_S", 0.0)
    monkeypatch.setattr("engine.constraints.states._STALL_S", 0.0)
    assert answers(drafting(tiny_llama.name, speculation), JOBS) == without


def test_a_request_goes_on_in_another_engine_with_the_same_tokens(tiny_llama, speculation, without):
    for job in JOBS[3:7]:
        whole = without[job["first_id"]]["tokens"]
        resumed = job | {"outputs": {0: [token for token, _ in whole[:11]]}}
        [rest] = answers(drafting(tiny_llama.name, speculation), [resumed]).values()
        assert rest["tokens"] == whole[11:]


def test_a_draft_that_equals_the_model_shares_its_noise_and_is_always_right(tiny_llama):
    engine = drafting(tiny_llama.name, {"model": tiny_llama.name, "adaptive": False})
    generate(
        engine, [{"prompt": PROMPTS[3], "max_tokens": 31, "n": 2, "temperature": 2, "seed": 9}]
    )
    assert accepted(engine) == engine.snapshot.stats()["draft_tokens"] == 2 * 25


def test_the_next_turn_finds_the_accepted_tokens_in_the_prefix_cache(tiny_llama, speculation):
    engine = drafting(tiny_llama.name, speculation)
    [output] = generate(engine, [{"prompt": PROMPTS[4], "max_tokens": 30} | FEW])
    again = [*PROMPTS[4], *output, 9, 9]
    assert generate(engine, [{"prompt": again, "max_tokens": 9}]) == [tiny_llama.greedy(again, 9)]
    assert engine.snapshot.stats()["prefix_cache_hits"] == (33 + 29) // 8 * 8


def test_scheduling_runs_no_draft_model_and_a_step_waits_for_none(tiny_llama, draft):
    engine = drafting(tiny_llama.name, {"model": draft, "adaptive": False})
    engine.receive(request(PROMPTS[3], 20))
    while not engine.step():
        pass
    model = engine.executor.runner.draft
    with patch.object(model, "launch", wraps=model.launch) as launch:
        step = engine.scheduler.schedule()
        assert (len(step.plan.drafts.steps), launch.call_count) == (5, 0)
        with patch.object(Milestone, "wait") as wait:
            pending = engine.executor.submit(step.plan)
        assert (launch.call_count, wait.call_count) == (5, 0)
    assert len(pending.result().draft_token_ids) == 5


def test_a_sequence_without_drafts_still_runs_ahead(tiny_llama, monkeypatch):
    monkeypatch.setattr(PendingResult, "ready", lambda _: False)
    engine = drafting(tiny_llama.name, {"prompt_lookup_min": 5})
    engine.receive(request(PROMPTS[3], 9))
    for _ in range(6):
        engine.step()
        assert engine._in_flight


def test_an_adapter_is_unchanged(tiny_llama, speculation, tmp_path):
    tuned, job = save_adapter(tiny_llama, tmp_path, strength=0.05), JOBS[0] | {"max_tokens": 90}
    engine = drafting(tiny_llama.name, speculation, enable_lora=True)
    [found] = answers(engine, [job | {"adapter": tuned.adapter}]).values()
    assert [token for token, _ in found["tokens"]] == tuned.greedy(job["prompt"], 90)
    assert accepted(engine) > 0


@pytest.mark.parametrize("family", ["gpt_oss", "longrope", "qwen3_5_text", "nemotron_h"])
def test_other_kinds_of_cache_are_unchanged(tmp_path, family):
    """The draft model has other windows than the served one, and a larger vocabulary."""
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    changes = {"rope_parameters": factors, "original_max_position_embeddings": 24}
    if family == "longrope":
        save_tiny(tmp_path / "target", "phi3", pad_token_id=None, eos_token_id=2, **changes)
    else:
        save_family(tmp_path / "target", family)
    save_family(tmp_path / "draft", "mistral", vocab_size=256)
    for name in ("target", "draft"):
        (tmp_path / name / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    job = {"prompt": PROMPTS[3], "max_tokens": 40, "temperature": 9, "seed": 1}
    engine = drafting(tmp_path / "target", {"model": str(tmp_path / "draft"), "adaptive": False})
    assert generate(engine, [job]) == generate(start(tmp_path / "target"), [job])
    assert accepted(engine) > 5


def test_a_wrong_draft_whose_embedding_is_nan_harms_nobody(tiny_llama, poisoned):  # noqa: F811
    engine = drafting(poisoned, {"adaptive": False, "prompt_lookup_min": 1})
    proposer = engine.scheduler.speculator.proposer
    proposer.propose = lambda slots, counts: known_proposal(
        {slot: np.full(count, POISON) for slot, count in zip(slots, counts, strict=True)}, []
    )
    [found] = answers(engine, [JOBS[1]]).values()
    assert found == answers(start(tiny_llama.name), [JOBS[1]])[JOBS[1]["first_id"]]
    assert found["tokens"][-1][1] == Finish.LENGTH
    assert engine.snapshot.stats()["drafts"] > 0


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"vocab_size": 300}, "its vocabulary, of 300 tokens, is not that of"),
        ("qwen3_5_text", {}, "its linear attention cannot take back"),
    ],
)
def test_a_draft_model_that_cannot_serve_is_refused(tiny_llama, tmp_path, family, changes, named):
    save_family(tmp_path, family, **changes)
    config = config_for(tiny_llama.name, speculative_config={"model": str(tmp_path)})
    with pytest.raises(StartupError, match=f"the draft model .*: {named}"):
        draft_config(config, read_info(config))
