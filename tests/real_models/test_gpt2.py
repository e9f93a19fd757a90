"""A real model that runs through its transformers class, from bodies to replies with no Ray."""

import pytest

from harness.engine.beams import assert_same_beams
from harness.models.text import Reference
from tests.e2e.prompts import TEXTS
from tests.pipeline import Pipeline

GPT2 = "openai-community/gpt2"
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def gpt2():
    return Reference(GPT2)


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(GPT2, dtype="float32", max_num_batched_tokens=32)


def test_a_crowd_equals_transformers(pipeline, gpt2):
    expected = [gpt2.greedy(gpt2.tokenizer.encode(text), 16) for text in TEXTS]
    replies = pipeline.ask_all([GREEDY | {"prompt": text, "max_tokens": 16} for text in TEXTS])
    choices = [reply["choices"][0] for reply in replies]
    assert [choice["token_ids"] for choice in choices] == expected
    assert choices[1]["text"] == gpt2.tokenizer.decode(expected[1])


def test_beams_equal_transformers(pipeline, gpt2):
    prompt = gpt2.tokenizer.encode(TEXTS[1])
    reply = pipeline.ask(**GREEDY, prompt=prompt, max_tokens=6, n=5, use_beam_search=True)
    beams = [(tuple(one["token_ids"]), one["score"]) for one in reply["choices"]]
    assert_same_beams(beams, gpt2.beams(prompt, 5, 6), tolerance=1e-3)
