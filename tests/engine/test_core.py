"""Whole generations on a tiny model, in each way that the engine can run them."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from engine.execution.outputs.pending import PendingResult
from engine.execution.startup.kernels import first_kernels
from engine.messages import Abort, Finish
from harness.engine.driving import generate, random_prompts, request, start

PROMPTS = random_prompts([1, 7, 8, 9, 16, 33, 70, 150])
GREEDY = [{"prompt": prompt, "max_tokens": 30} for prompt in PROMPTS]
CRAMPED = {"num_gpu_blocks_override": 24, "max_model_len": 184, "max_num_batched_tokens": 40}


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_num_batched_tokens": 5}, {"max_num_seqs": 3}, {"enable_prefix_caching": False}],
    ids=str,
)
def test_greedy_equals_transformers(engine_of, tiny_llama, settings):
    expected = [tiny_llama.greedy(prompt, 30) for prompt in PROMPTS]
    assert generate(engine_of(**settings), GREEDY) == expected


def test_greedy_survives_preemption(engine_of, tiny_llama):
    engine = engine_of(**CRAMPED)
    assert generate(engine, GREEDY) == [tiny_llama.greedy(prompt, 30) for prompt in PROMPTS]
    assert engine.snapshot.stats()["preemptions"] > 0


def test_a_seeded_request_goes_on_in_another_engine_with_the_same_tokens(engine_of):
    job = {"prompt": PROMPTS[5], "max_tokens": 30, "n": 3, "temperature": 1, "seed": 4}
    job |= {"frequency_penalty": 1.5, "min_tokens": 9, "stop_token_ids": tuple(range(15))}
    whole = generate(engine_of(), [job])
    rest = generate(engine_of(), [job | {"outputs": {1: whole[1][:6], 2: []}}])
    assert rest == [[], whole[1][6:], whole[2]]


def test_a_second_turn_reuses_the_first_prompt_and_its_output(engine_of, tiny_llama):
    engine, prompt = engine_of(), PROMPTS[5]
    [output] = generate(engine, [{"prompt": prompt, "max_tokens": 30}])
    again = [*prompt, *output, 9, 9]
    assert generate(engine, [{"prompt": again, "max_tokens": 9}]) == [tiny_llama.greedy(again, 9)]
    assert engine.snapshot.stats()["prefix_cache_hits"] == (33 + 29) // 8 * 8


def test_prompts_of_one_step_share_their_prefix(engine_of, tiny_llama):
    engine, prompts = engine_of(), [[*PROMPTS[6][:64], last] for last in (3, 4, 5)]
    outputs = generate(engine, [{"prompt": prompt, "max_tokens": 5} for prompt in prompts])
    assert outputs == [tiny_llama.greedy(prompt, 5) for prompt in prompts]
    assert engine.snapshot.stats()["prefilled_tokens"] == 64 + 3


def test_forks_prefill_once_and_equal_unforked_samples(engine_of):
    job = {"prompt": PROMPTS[5], "max_tokens": 20, "n": 6, "temperature": 1, "seed": 1}
    forking = engine_of(enable_prefix_caching=False)
    forked = generate(forking, [job])
    assert forking.snapshot.stats()["prefilled_tokens"] == 33
    assert len(set(map(tuple, forked))) == 6
    assert forked == generate(engine_of(max_num_seqs=1, enable_prefix_caching=False), [job])


def test_a_seeded_request_ignores_crowds_and_preemption(engine_of):
    sampling = {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.7, "min_tokens": 9}
    sampling |= {"repetition_penalty": 1.3, "stop_token_ids": (4,), "logit_bias": {4: 2.0}}
    jobs = [job | sampling | {"seed": seed, "n": 2} for seed, job in enumerate(GREEDY)]
    roomy, cramped = engine_of(), engine_of(**CRAMPED)
    alone = [output for job in jobs for output in generate(roomy, [job])]
    assert generate(cramped, jobs) == alone
    assert cramped.snapshot.stats()["preemptions"] > 0


def test_stop_tokens_and_min_tokens_equal_transformers(engine_of, tiny_llama):
    prompt = PROMPTS[4]
    free = tiny_llama.greedy(prompt, 30)
    stops = [free[3], free[11]]
    for minimum in (0, 3, 4, 12):
        job = {"prompt": prompt, "max_tokens": 30, "stop_token_ids": stops, "min_tokens": minimum}
        expected = tiny_llama.greedy(prompt, 30, eos_token_id=stops, min_new_tokens=minimum)
        assert generate(engine_of(), [job]) == [expected]


def test_repetition_penalty_equals_transformers(engine_of, tiny_llama):
    outputs = generate(engine_of(), [job | {"repetition_penalty": 1.8} for job in GREEDY])
    assert outputs == [tiny_llama.greedy(one, 30, repetition_penalty=1.8) for one in PROMPTS]


def test_presence_and_frequency_count_only_the_output(engine_of, tiny_llama):
    prompt, allowed, expected = PROMPTS[3], PROMPTS[3][:5], []
    for _ in range(25):
        times = torch.bincount(torch.tensor(expected, dtype=int), minlength=211)
        scores = tiny_llama.logits(prompt + expected)[-1] - 0.4 * times - 1.1 * (times > 0)
        expected.append(allowed[scores[allowed].argmax()])
    job = {"prompt": prompt, "max_tokens": 25, "frequency_penalty": 0.4, "presence_penalty": 1.1}
    assert generate(engine_of(), [job | {"allowed_token_ids": np.array(allowed)}]) == [expected]


def test_a_slot_forgets_its_last_tenant(engine_of, tiny_llama):
    forced = {"prompt": [5], "max_tokens": 4, "logit_bias": {7: 100}, "stop_token_ids": (1, 2, 3)}
    later = [GREEDY[2] | {"min_tokens": 1}, GREEDY[2]]
    outputs = generate(engine_of(max_num_seqs=1), [forced, *later])
    assert outputs == [[7] * 4, *[tiny_llama.greedy(PROMPTS[2], 30)] * 2]


def test_the_next_step_is_launched_before_the_last_is_awaited(tiny_llama, monkeypatch):
    engine, order = start(tiny_llama.name), []
    submit, wait = engine.executor.submit, PendingResult.result
    monkeypatch.setattr(PendingResult, "ready", lambda _: False)
    monkeypatch.setattr(PendingResult, "result", lambda self: order.append("wait") or wait(self))
    monkeypatch.setattr(engine.executor, "submit", lambda plan: order.append("go") or submit(plan))
    generate(engine, [{"prompt": [5, 6], "max_tokens": 3}])
    assert order == ["go", "go", "wait", "go", "wait", "wait"]


def test_an_abort_is_confirmed_and_nothing_follows_it(engine_of):
    engine = engine_of()
    engine.receive(request([5, 6], 50))
    for _ in range(5):
        engine.step()
    assert engine.receive(Abort([0, 77]))[0].finishes.tolist() == [Finish.ABORTED]
    assert engine.step() == {}
    assert engine.idle


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs these kernels natively")
def test_the_triton_kernels_generate_what_the_cpu_does(tiny_llama, triton_unchecked):
    sampled = {"prompt": PROMPTS[3], "max_tokens": 5, "n": 2, "temperature": 1, "top_k": 20}
    jobs = [{"prompt": PROMPTS[5], "max_tokens": 5}, sampled | {"repetition_penalty": 1.2}]
    with patch("engine.execution.startup.runner.first_kernels", first_kernels):
        expected = generate(start(tiny_llama.name), jobs)
    assert generate(start(tiny_llama.name, max_num_batched_tokens=20), jobs) == expected
