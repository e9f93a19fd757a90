"""Whole beam searches on a tiny model, through the engine and the pool's books."""

import random
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch

from engine.execution.outputs import selector
from harness.engine.beams import assert_same_beams, messages, plain_search, scored, search
from harness.engine.driving import generate, random_prompts, request, start
from harness.models.decoding import after_any_text, encode
from harness.models.text import save_tiny

[PROMPT] = random_prompts([21])
LETTERS = encode("byte-level", "a b c d e".replace(" ", "\n"))[::2]
ROOMY = {"num_gpu_blocks_override": 2000}


@cache
def grid(reference):
    """Jobs, and transformers' answers. Prompts end before, on and after a block's end."""
    rng, jobs = random.Random(0), []
    settings = product([2, 3, 8, 30, 64], [-1.0, 0.0, 0.7, 2.0], [False, True, "never"])
    for seed, (width, length_penalty, early_stopping) in enumerate(list(settings) * 2):
        [prompt] = random_prompts([rng.choice([1, 7, 8, 9, 16, 31, 40])], seed=seed)
        eos = tuple(rng.sample(range(211), rng.choice([0, 1, 3, 12, 30, 50, 80])))
        job = {
            "prompt": prompt,
            "width": width,
            "max_tokens": rng.choice([1, 5, 9, 18, 18]),
            "eos": eos,
        }
        jobs.append(job | {"length_penalty": length_penalty, "early_stopping": early_stopping})
    return jobs, [reference.beams(**job) for job in jobs]


@pytest.mark.parametrize("lag", [0, 3])
def test_the_grid_equals_transformers(engine_of, tiny_llama, lag):
    jobs, expected = grid(tiny_llama)
    for beams, wanted in zip(search(engine_of(**ROOMY), jobs, lag), expected, strict=True):
        assert_same_beams(scored(beams), wanted)


def test_the_grid_has_searches_that_end_early_and_beams_of_mixed_lengths(tiny_llama):
    jobs, expected = grid(tiny_llama)
    lengths = [{len(tokens) for tokens, _ in beams} for beams in expected]
    assert sum(max(one) < job["max_tokens"] for job, one in zip(jobs, lengths, strict=True)) > 8
    assert sum(len(one) > 2 for one in lengths) > 15


def test_the_grid_survives_preemption_beside_sampling(engine_of, tiny_llama):
    jobs, expected = grid(tiny_llama)
    engine = engine_of(num_gpu_blocks_override=200, max_num_beams=400, max_num_batched_tokens=24)
    for number, prompt in enumerate(random_prompts([30] * 12)):
        engine.receive(request(prompt, 200, first_id=1000 + number))
    for beams, wanted in zip(search(engine, jobs, lag=1), expected, strict=True):
        assert_same_beams(scored(beams), wanted)
    assert engine.snapshot.stats()["preemptions"] > 0


@pytest.mark.parametrize("stop", [(), ("zzz",)], ids=["running ahead", "waiting for the pool"])
def test_a_preempted_search_starts_again_unseen(engine_of, tiny_llama, stop):
    job = {"prompt": PROMPT, "width": 4, "max_tokens": 60}
    engine = engine_of(num_gpu_blocks_override=36)
    for beams in search(engine, [job | {"stop": stop}] * 5, lag=1):
        assert_same_beams(scored(beams), tiny_llama.beams(**job))
    assert engine.snapshot.stats()["preemptions"] > 0


def test_sampling_is_undisturbed_by_searches_in_its_steps(engine_of, tiny_llama):
    engine, prompts = engine_of(), random_prompts([5, 30, 12])
    for number in range(3):
        engine.receive(messages(100 + number, PROMPT, 11, 6 + 5 * number)[0])
    outputs = generate(engine, [{"prompt": prompt, "max_tokens": 25} for prompt in prompts])
    assert outputs == [tiny_llama.greedy(prompt, 25) for prompt in prompts]


def test_a_search_wider_than_one_call_and_a_sliding_window(tmp_path, monkeypatch):
    monkeypatch.setattr(selector, "MAX_ROWS", 7)
    reference = save_tiny(tmp_path, "mistral", sliding_window=20)
    job = {"prompt": random_prompts([60])[0], "width": 24, "max_tokens": 9, "eos": (4, 5, 6)}
    narrow = job | {"width": 3}
    found = search(start(tmp_path), [job | {"repetition_penalty": 1.2}, narrow, job])
    expected = [reference.beams(**job, repetition_penalty=1.2)]
    expected += [reference.beams(**narrow), reference.beams(**job)]
    for beams, wanted in zip(found, expected, strict=True):
        assert_same_beams(scored(beams), wanted)


def test_beams_whose_own_tokens_are_too_many_for_a_graph_or_for_one_run(tiny_llama, monkeypatch):
    monkeypatch.setattr("engine.execution.row_inputs._MOST_CELLS_IN_A_GRAPH", 64)
    job = {"prompt": PROMPT, "width": 3, "max_tokens": 140}
    [beams] = search(start(tiny_llama.name), [job])
    assert_same_beams(scored(beams), tiny_llama.beams(**job))


def test_min_tokens_bias_and_repetition_equal_transformers(engine_of, tiny_llama):
    job = {"prompt": PROMPT, "width": 6, "max_tokens": 12, "eos": tuple(range(40))}
    ours = {"min_tokens": 5, "repetition_penalty": 1.4, "logit_bias": {PROMPT[0]: 6.0, 7: 2.0}}
    theirs = {"min_new_tokens": 5, "repetition_penalty": 1.4}
    theirs["sequence_bias"] = [[[PROMPT[0]], 6.0], [[7], 2.0]]
    [beams] = search(engine_of(), [job | ours])
    assert_same_beams(scored(beams), tiny_llama.beams(**job, **theirs))


def only(allowed, frequency=0.0, presence=0.0):
    def adjust(tokens, logprobs):
        times = np.bincount(np.array(tokens, int), minlength=len(logprobs))
        penalised = logprobs - frequency * times - presence * (times > 0)
        return np.where(np.isin(np.arange(len(logprobs)), allowed), penalised, -np.inf)

    return adjust


def test_masks_and_penalties_count_in_the_score(engine_of, tiny_llama):
    job, allowed = {"prompt": PROMPT, "width": 5, "max_tokens": 11}, PROMPT[:6]
    ours = {"frequency_penalty": 0.4, "presence_penalty": -0.7}
    [beams] = search(engine_of(), [job | ours | {"allowed_token_ids": np.array(allowed)}])
    assert_same_beams(
        scored(beams), plain_search(tiny_llama, **job, adjust=only(allowed, 0.4, -0.7))
    )


def test_fewer_candidates_than_beams_give_fewer_choices(engine_of, tiny_llama):
    job = {"prompt": PROMPT, "width": 30, "max_tokens": 3, "eos": (9,)}
    [beams] = search(engine_of(), [job | {"allowed_token_ids": np.array([7, 8, 9])}])
    assert len(beams) == 1 + 2 + 4 * 3
    assert_same_beams(scored(beams), plain_search(tiny_llama, **job, adjust=only([7, 8, 9])))


@pytest.mark.parametrize("early_stopping", [False, "never"])
def test_width_one(engine_of, tiny_llama, early_stopping):
    job = {"prompt": PROMPT, "width": 1, "max_tokens": 20, "early_stopping": early_stopping}
    job["eos"] = (tiny_llama.greedy(PROMPT, 4)[-1],)
    [beams] = search(engine_of(), [job])
    assert_same_beams(scored(beams), plain_search(tiny_llama, **job))


@pytest.mark.parametrize(
    "stop", [("ab",), ("cc", "dad", "e"), ("a", "b", "c", "de", "dd"), tuple("abcde")], ids=str
)
@pytest.mark.parametrize("min_tokens", [0, 3])
def test_stop_strings_end_candidates(engine_of, tiny_llama, stop, min_tokens):
    job = {"prompt": PROMPT, "width": 6, "max_tokens": 10, "stop": stop, "min_tokens": min_tokens}
    job["early_stopping"] = "never"
    [beams] = search(engine_of(), [job | {"allowed_token_ids": np.array(LETTERS)}], lag=2)
    assert_same_beams(scored(beams), plain_search(tiny_llama, **job, adjust=only(LETTERS)))
    for beam in beams:
        whole = after_any_text("byte-level", beam.token_ids)
        assert beam.text + (beam.stop_reason or "") == whole
        assert beam.finish_reason == ("stop" if beam.stop_reason else "length")


def test_logprobs_are_the_models_own(engine_of, tiny_llama, monkeypatch):
    monkeypatch.setattr(selector, "MAX_ROWS", 4)
    job = {"prompt": PROMPT, "width": 9, "max_tokens": 7, "eos": tuple(range(20)), "logprobs": 3}
    [beams] = search(engine_of(), [job | {"repetition_penalty": 1.5, "logit_bias": {70: 1.0}}])
    assert len({len(beam.token_ids) for beam in beams}) > 1
    for beam in beams:
        logits = tiny_llama.logits(PROMPT + beam.token_ids[:-1])[len(PROMPT) - 1 :]
        rows = zip(beam.logprobs, logits.log_softmax(1), beam.token_ids, strict=True)
        for entry, logprobs, token in rows:
            assert entry.logprob == pytest.approx(float(logprobs[token]), abs=1e-4)
            top = logprobs.topk(3).values.tolist()
            assert [value for _, value, _ in entry.top] == pytest.approx(top, abs=1e-4)


def test_the_prompt_is_prefilled_and_held_once(tiny_llama):
    engine, used = start(tiny_llama.name), []
    engine.receive(messages(0, random_prompts([160])[0], width=30, max_tokens=8)[0])
    while not engine.idle:
        engine.step()
        used.append(engine.snapshot.stats()["kv_blocks_used"])
    assert engine.snapshot.stats()["prefilled_tokens"] == 160
    assert max(used) == 160 // 8 + -(-30 * 7 // 8)


def test_an_engine_refuses_a_search_that_cannot_fit_and_runs_one_that_just_does(tiny_llama):
    job = {"prompt": PROMPT, "width": 10, "max_tokens": 24}
    jobs = [job | {"max_tokens": 25}, job | {"width": 17, "max_tokens": 1}, job]
    engine = start(tiny_llama.name, num_gpu_blocks_override=32, max_num_beams=16)
    *refused, beams = search(engine, jobs)
    assert refused == [None, None]
    assert_same_beams(scored(beams), tiny_llama.beams(**job))


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs these kernels natively")
def test_the_triton_kernels_find_the_same_beams(tiny_llama, triton_unchecked):
    job = {"prompt": PROMPT, "width": 3, "max_tokens": 6}
    [beams] = search(start(tiny_llama.name), [job])
    assert_same_beams(scored(beams), tiny_llama.beams(**job))
