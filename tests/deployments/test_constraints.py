"""Structured output on a random model, which keeps to no form unless it is made to."""

import json
import re
import threading

import jsonschema
import numpy as np
import pytest

from engine.constraints.matchers import Compiler, GrammarMatcher
from engine.masks import allows
from engine.messages import Constraint, SamplingParams
from harness.engine.beams import ITEMS, assert_same_beams, exhaustive
from harness.engine.driving import request
from tests.pipeline import Refusal
from tests.schemas import SCHEMAS, record

EOS = 2
BEAMS = {"use_beam_search": True, "return_token_ids": True}


def texts(reply):
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
    return [choice["text"] for choice in reply["choices"]]


def body(n=8, **structure):
    return {"prompt": "Say:", "max_tokens": 200, "n": n, "seed": 0, "structured_outputs": structure}


def test_samples_of_varied_schemas_all_validate(pipeline):
    for schema, reply in zip(
        SCHEMAS, pipeline.ask_all([body(6, json=one) for one in SCHEMAS]), strict=True
    ):
        for text in texts(reply):
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        assert len(set(texts(reply))) > 1


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{2}/(é|🦜)\n[a-c]"}, r"[0-9]{2}/(é|🦜)\n[a-c]"),
        ({"grammar": 'root ::= "(" item ")"\nitem ::= "x" | "y" | root'}, r"\(+[xy]\)+"),
        ({"grammar": 'start: "SELECT " NAME\nNAME: /[a-z]{3}/'}, "SELECT [a-z]{3}"),
        ({"choice": ["yes", "yes please", "日本", "yes"]}, "yes|yes please|日本"),
        ({"json": '{"enum": [1, 2]}'}, "1|2"),
    ],
    ids=["regex", "GBNF", "Lark", "choice", "schema as text"],
)
@pytest.mark.parametrize("fields", [{}, BEAMS], ids=["samples", "beams"])
def test_each_kind_holds(pipeline, structure, pattern, fields):
    found = texts(pipeline.ask(**body(**structure) | fields | {"max_tokens": 60}))
    assert found
    assert [text for text in found if not re.fullmatch(pattern, text)] == []


def test_response_formats(pipeline, small_model):
    def answer(response_format, **fields):
        [choice] = pipeline.ask(
            prompt="a", seed=0, max_tokens=90, response_format=response_format, **fields
        )["choices"]
        return choice["text"]

    def favouring(text):
        return dict.fromkeys(small_model.tokenizer.encode(text), 100)

    assert json.loads(answer({"type": "json_object"}, logit_bias=favouring("}"))) == {}
    named = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMAS[0]}}
    jsonschema.validate(json.loads(answer(named)), SCHEMAS[0])
    tag = {"begin": "##f", "schema": record(a={"const": 1}), "end": "!"}
    tagged = {"type": "structural_tag", "structures": [tag], "triggers": ["##"]}
    assert re.match(r'(##f\{"a": ?1\}!){2}', answer(tagged, logit_bias=favouring("#")))


@pytest.mark.parametrize("lose_after", [None, 40])
def test_a_seeded_answer_is_the_same_in_a_cramped_crowd_and_after_a_replay(
    pipeline, cramped, lose_after
):
    long = {"prompt": [9] * 100, "max_tokens": 120, "ignore_eos": True, "seed": 1, "n": 4}
    bodies = [long, long | {"prompt": [8] * 90}, body(3, regex="[a-z ]{300}") | {"max_tokens": 400}]
    bodies += [body(2, json=SCHEMAS[2]), body(5, regex="[a-f]{90}") | BEAMS | {"max_tokens": 100}]
    for one, crowded in zip(bodies, cramped.ask_all(bodies, lose_after), strict=True):
        alone = pipeline.ask(**one)["choices"]
        assert [choice["text"] for choice in crowded["choices"]] == [
            choice["text"] for choice in alone
        ]
    assert cramped.engine.snapshot.stats()["preemptions"] > 0


def test_enough_beams_rank_a_catalogue_as_exhaustive_scoring_does(pipeline, small_model):
    reply = pipeline.ask(**body(12, choice=ITEMS) | BEAMS)
    found = [(tuple(choice["token_ids"]), choice["score"]) for choice in reply["choices"]]
    assert_same_beams(found, exhaustive(small_model, "Say:", ITEMS, EOS))
    assert sorted(texts(reply)) == sorted(ITEMS)


def test_bad_words_bar_the_token_that_would_complete_one(pipeline, small_model):
    a, b, c = small_model.tokenizer.encode(" a b c")
    fields = {"prompt": "x", "allowed_token_ids": [a, b, c], "max_tokens": 40, "n": 4, "seed": 0}
    fields |= {"frequency_penalty": 2}
    for kind in ({}, BEAMS):
        free, barred = (
            "|".join(
                one["text"] for one in pipeline.ask(**fields, **kind, bad_words=words)["choices"]
            )
            for words in ([], ["a b", "c c a"])
        )
        assert " a b" in free
        assert not re.search(" a b| c c a", barred)
        assert all(word in barred for word in (" a", " b", " c"))


@pytest.mark.parametrize("word", ["the", "é", "a!", "!", "<|im_start|>", "t<|im_start|>"])
def test_a_bad_word_cannot_be_spelt_with_other_tokens(pipeline, small_model, word):
    pieces = ["t", "h", "e", " t", "th", "he", " the", "é", "a", " a", "!", "<|im_start|>"]
    allowed = [token for piece in pieces for token in small_model.tokenizer.encode(piece)]
    fields = {"prompt": "x", "allowed_token_ids": allowed, "max_tokens": 60, "n": 12, "seed": 0}
    fields |= {"temperature": 2, "skip_special_tokens": "<" not in word}
    free, barred = (
        [word in choice["text"] for choice in pipeline.ask(**fields, bad_words=words)["choices"]]
        for words in ([], [word])
    )
    assert (any(free), any(barred)) == (True, False)


def test_a_bad_word_bars_no_longer_word_or_tag_that_is_one_token():
    kept = [b"concat", b" category", b"<cat>", b"\xff<|cat|>", b"c", b"atom"]
    spelt = [*kept, b"at", b"cat", b" cat", b"(cat", b"a!\n"]
    sampling = SamplingParams(max_tokens=1, constraint=Constraint(bad_words=(b"cat", b"!")))
    [matcher] = Compiler(spelt).matchers(sampling)
    matcher.consume(spelt.index(b"c"))
    assert [one for token, one in enumerate(spelt) if allows(matcher.mask(), token)] == kept


def test_a_request_that_no_token_can_follow_fails_alone(small_model, pipeline):
    letters = [small_model.tokenizer.encode(letter)[0] for letter in "th"]
    with pytest.raises(Refusal, match="allow no next token"):
        pipeline.ask(
            **body(1, regex="the"), bad_words=["e"], logit_bias=dict.fromkeys(letters, 100)
        )
    assert len(pipeline.ask(prompt="a")["choices"]) == 1


def test_a_slow_mask_holds_up_no_other_request(pipeline, monkeypatch):
    engine, release = pipeline.engine, threading.Event()
    monkeypatch.setattr(GrammarMatcher, "consume", lambda *_: release.wait(60))
    job = pipeline.reading.job(body(regex="a+"))
    slow = Constraint(grammar=job.prompts[0].sampling.constraint.grammar, ending=EOS)
    engine.receive(request([5], 2, constraint=slow))
    seen = []
    while not seen:
        seen += [one for batch in engine.step().values() for one in batch.sequence_ids]
    engine.receive(request([5], 30, first_id=1))
    while seen.count(1) < 30:
        seen += [one for batch in engine.step().values() for one in batch.sequence_ids]
    assert np.bincount(seen).tolist() == [1, 30]
    release.set()
    while not engine.idle:
        seen += [one for batch in engine.step().values() for one in batch.sequence_ids]
    assert np.bincount(seen).tolist() == [2, 30]
