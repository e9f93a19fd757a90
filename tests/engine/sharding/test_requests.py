"""Every kind of request gets from several ranks what it gets from one."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from engine.execution import graphs
from engine.execution.outputs.pending import PendingResult
from engine.execution.startup import memory
from engine.messages import Constraint, Finish
from engine.sharding.ranks import GlooGroup
from harness.engine.beams import assert_same_beams, scored, search
from harness.engine.catalogues import allowed_items
from harness.engine.driving import capture_on, generate, random_prompts, request, start
from tests.engine.gpu_path.traffic import token_bytes
from tests.engine.sharding.threads import sharded
from tests.engine.test_images import SEVERAL, greedy, job_for
from tests.engine.test_not_finite import run_to_the_end
from tests.families import save_family

# Each of three ranks has more tokens than a shortlist, and the last has padding too.
VOCABULARY = 1000
SETTINGS = {"max_num_seqs": 12, "max_num_beams": 12, "max_num_batched_tokens": 40}
SETTINGS |= {"token_bytes": token_bytes(VOCABULARY), "num_gpu_blocks_override": 20}
ADJUSTMENTS = [
    {},
    {"repetition_penalty": 1.5, "presence_penalty": 0.7, "frequency_penalty": -1.5},
    {"logit_bias": {3: 4.0, 500: 5.0, 999: 4.0}, "frequency_penalty": 1},
    {"allowed_token_ids": np.array([400, 401, 402, 700])},
    {"min_tokens": 4, "stop_token_ids": (5, 900), "logit_bias": {5: 30.0, 900: 30.0}},
    {
        "constraint": Constraint(ending=7, bad_words=(b"998", b"352352")),
        "logit_bias": {998: 50.0, 352: 20.0},
    },
]
FILTERS = {
    "winner": [{"temperature": 0, "top_p": 0.5}, {"temperature": 1.5}],
    "shortlist": [{"top_k": 64}, {"top_k": 5, "top_p": 0.7}, {"top_k": 30, "min_p": 0.2}, {}],
    "all": [{"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 400}, {"top_k": 3}, {"temperature": 0}],
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    sizes = {"vocab_size": VOCABULARY, "num_key_value_heads": 3, "num_hidden_layers": 1}
    return save_family(tmp_path_factory.mktemp("wide"), "llama", **sizes)


@pytest.fixture(params=["in step", "as on a GPU"])
def engines(request, reference, monkeypatch):
    """Of one rank and of three. As on a GPU, they run ahead and pad their steps for graphs."""
    alone, options = start(reference.name, **SETTINGS), {}
    if request.param == "as on a GPU":
        monkeypatch.setattr(PendingResult, "ready", lambda _: False)
        # The ranks' threads each patch this, and may restore it in any order.
        monkeypatch.setattr(graphs, "capture", stand_in_for_capture)
        options = {"prepare": capture_on}
    with sharded(reference.name, 3, **SETTINGS, **options) as three:
        yield alone, three


def stand_in_for_capture(work, _):
    return SimpleNamespace(replay=work, pool=int)


def test_sampling_is_the_same_and_whole_rows_travel_only_when_they_must(engines, monkeypatch):
    (alone, three), rng, widths, all_gather = engines, random.Random(0), set(), GlooGroup.all_gather

    def noting_widths(group, x):
        widths.add(x.shape[-1])
        return all_gather(group, x)

    monkeypatch.setattr(GlooGroup, "all_gather", noting_widths)
    hidden_size, [text] = 96, random_prompts([20], VOCABULARY)
    for method, width in {"winner": 1, "shortlist": 129, "all": 352}.items():
        cases = [filters | more for filters in FILTERS[method] for more in ADJUSTMENTS]
        prompts = [[*text[: rng.randint(1, 20)], rng.randrange(VOCABULARY)] for _ in cases]
        jobs = [
            {"prompt": prompt, "max_tokens": 6, "n": 2, "seed": seed, "temperature": 1} | case
            for seed, (prompt, case) in enumerate(zip(prompts, cases, strict=True))
        ]
        widths.clear()
        assert generate(three, jobs) == generate(alone, jobs)
        assert max(widths - {hidden_size}) == width
    assert three.snapshot.stats()["prefix_cache_hits"]


def test_preempted_sequences_keep_their_penalties(engines):
    (alone, three), prompts = engines, random_prompts([2] * 8, VOCABULARY)
    jobs = [{"prompt": one, "max_tokens": 40} | ADJUSTMENTS[1] for one in prompts]
    assert generate(three, jobs) == generate(alone, jobs)
    assert three.snapshot.stats()["preemptions"]


def test_beams_are_the_same(engines, reference):
    (alone, three), prompts = engines, random_prompts([9] * len(ADJUSTMENTS), VOCABULARY)
    jobs = [
        {"prompt": prompt, "width": 4, "max_tokens": 5, "logprobs": 2} | more
        for prompt, more in zip(prompts, ADJUSTMENTS, strict=True)
        if "min_tokens" not in more
    ]
    found = search(three, jobs)
    for beams, wanted in zip(found, search(alone, jobs), strict=True):
        assert_same_beams(scored(beams), scored(wanted))
    assert_same_beams(scored(found[0]), reference.beams(prompts[0], 4, 5))


def test_so_are_those_over_a_catalogue_which_only_the_first_rank_has(engines):
    codes = [[5, a, 400, b, 999] for a in (1, 350, 700, 998) for b in (2, 340, 690)]
    (alone, three), [prompt] = engines, random_prompts([9], VOCABULARY)
    jobs = [
        {"prompt": prompt, "width": 5, "max_tokens": 5, "logit_bias": bias}
        | {"constraint": Constraint(items=allowed_items(codes, range(10), [1], is_normalized))}
        for is_normalized in (False, True)
        for bias in ({}, {700: 2.0})
    ]
    for beams, wanted in zip(search(three, jobs), search(alone, jobs), strict=True):
        assert len(beams) == 5
        assert_same_beams(scored(beams), scored(wanted))


def test_a_logit_that_is_not_finite_on_one_rank_ends_only_its_request(reference):
    def poison_the_last_rank(runner):
        def logits(hidden):
            found = head(hidden)
            found[0, 5] = torch.nan if len(found) == 2 else found[0, 5]
            return found

        if runner.model.shape.shard.rank == 2:
            head, runner.model.head = runner.model.head, logits

    with sharded(reference.name, 3, prepare=poison_the_last_rank, **SETTINGS) as three:
        for filters in ({}, {"top_k": 5}, {"top_p": 0.5}):
            for number in range(2):
                three.receive(request([5], 4, first_id=number, temperature=1, **filters))
            outputs, finishes = run_to_the_end(three)
            assert finishes == {0: Finish.NOT_FINITE, 1: Finish.LENGTH}
            assert len(outputs[1]) == 4


def test_images(tiny_vision):
    job, vision = job_for(tiny_vision, SEVERAL)
    with sharded(tiny_vision.name, 2, vision, max_num_beams=1) as engine:
        assert generate(engine, [job]) == [greedy(tiny_vision, SEVERAL)]


def test_ranks_agree_on_the_smallest_cache(reference, monkeypatch):
    def budget(config, runner, activations):
        return [50, 20, 30][runner.model.shape.shard.rank] * runner.cache_layout.block_bytes

    monkeypatch.setattr(memory, "_kv_budget", budget)
    runners = []
    with sharded(reference.name, 3, prepare=runners.append, num_gpu_blocks_override=None) as engine:
        assert engine.snapshot.capacity.kv_blocks == 20
    assert [one.limits.max_model_len for one in runners] == [20 * 8] * 3
