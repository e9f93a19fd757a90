"""A search over a catalogue returns whole members, and as many as there are."""

import json
import random

import pytest

from deployments.config import Config
from deployments.model_card import read_model
from engine.config import StartupError
from harness.engine.beams import ITEMS, assert_same_beams, exhaustive
from harness.models.tokenizing import tokenizer_of
from postprocess.detokenizer import Detokenizer
from postprocess.messages import TextParams
from postprocess.vocabulary import Vocabulary
from preprocess.catalogues.catalogue import Catalogue
from preprocess.catalogues.rows import Batch
from preprocess.prompts import PromptEncoder
from tests.pipeline import Pipeline, Refusal

LONG = "a very long name " * 8
EOS = 2


def found(pipeline, width, structure, **fields):
    reply = pipeline.ask(
        prompt="Say:", use_beam_search=True, n=width, structured_outputs=structure, **fields
    )
    return [choice["text"] for choice in reply["choices"]]


def test_without_max_tokens_a_long_item_comes_whole(pipeline):
    assert sorted(found(pipeline, 3, {"choice": [LONG, "b"]})) == [LONG, "b"]
    [choice] = pipeline.ask(prompt="a", structured_outputs={"choice": [LONG]})["choices"]
    assert (choice["text"], choice["finish_reason"]) == (LONG, "stop")


def test_random_catalogues_give_as_many_whole_members_as_there_are(pipeline, small_model):
    rng, words = random.Random(0), ["red", "blue", "big", "old", "hat", "car", "box"]
    for _ in range(12):
        items = list({" ".join(rng.choices(words, k=rng.randint(1, 5))) for _ in range(24)})
        bad, excluded, most = rng.choice(words), rng.sample(items, 3), rng.randint(3, 8)
        fitting = (one for one in items if len(small_model.tokenizer.encode(one)) <= most)
        allowed = {one for one in fitting if bad not in one.split() and one not in excluded}
        structure = {"choice": items, "exclude": [*excluded, "no such item"]}
        for width in (5, 30):
            texts = found(pipeline, width, structure, bad_words=[bad], max_tokens=most)
            assert len(texts) == len(set(texts)) == min(width, len(allowed))
            assert set(texts) <= allowed


def ranked(pipeline, width, items):
    fields = {"use_beam_search": True, "n": width, "return_token_ids": True}
    reply = pipeline.ask(prompt="Say:", structured_outputs={"choice": items}, **fields)
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
    return [(tuple(choice["token_ids"]), choice["score"]) for choice in reply["choices"]]


@pytest.mark.parametrize("lengths", [[3], [1, 2, 3, 4]], ids=["one length", "several lengths"])
def test_ids_of_which_none_starts_another_are_ranked_without_eos(pipeline, small_model, lengths):
    rng = random.Random(0)
    drawn = {tuple(rng.choices(range(5, 9), k=rng.choice(lengths))) for _ in range(20)}
    items = [one for one in drawn if not any(o != one and o[: len(one)] == one for o in drawn)]
    assert_same_beams(ranked(pipeline, 20, items), exhaustive(small_model, "Say:", items))
    narrow = dict(ranked(pipeline, 3, items))
    assert len(narrow) == 3
    assert narrow.keys() <= set(items)


def test_ids_are_ranked_with_eos_if_one_starts_another_or_if_they_end_with_it(
    pipeline, small_model
):
    items = [[5, 6, 7], [5, 6, 8], [5, 6]]
    assert_same_beams(ranked(pipeline, 3, items), exhaustive(small_model, "Say:", items, EOS))
    ended = [[*one, EOS] for one in items[:2]]
    assert_same_beams(ranked(pipeline, 3, ended), exhaustive(small_model, "Say:", ended))


@pytest.mark.parametrize("drafts", [False, True])
def test_a_sample_ends_with_its_items_last_id(pipeline, small_model, drafts):
    if drafts:
        ngram = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
        pipeline = Pipeline(small_model.name, keys={"speculative_config": ngram})
    items = [[9], [5, 6, 7], [5, 6, 8, 5, 6, 7]]
    body = {"prompt": [5, 6, 8, 5, 6, 7] * 3, "n": 32, "seed": 0, "return_token_ids": True}
    reply = pipeline.ask(**body, max_tokens=6, structured_outputs={"choice": items})
    endings = {(one["finish_reason"], one["stop_reason"]) for one in reply["choices"]}
    assert {tuple(one["token_ids"]) for one in reply["choices"]} == set(map(tuple, items))
    assert endings == {("stop", None)}


def test_a_lines_leading_space_is_part_of_its_item(small_model, pipeline, tmp_path):
    (file := tmp_path / "words.txt").write_bytes(b" the \r\n \r\n in the\r\nout")
    configured = Pipeline(small_model.name, keys={"catalogues": {"words": str(file)}})
    sent = found(pipeline, 3, {"choice": [" the", " in the", "out"]})
    assert found(configured, 3, {"catalogue": "words"}) == sent


@pytest.mark.parametrize("name", ["google-t5/t5-small", "byte-fallback"])
@pytest.mark.parametrize("item", [" the end", "the end"])
def test_an_item_comes_back_as_given_if_the_tokenizer_adds_a_space_itself(name, item):
    tokenizer = tokenizer_of(name)
    rows = PromptEncoder(tokenizer, len(tokenizer), 99).speller([]).rows(Batch([item]))
    tokens = (catalogue := Catalogue.compile([rows], [])).trie.tokens[1:-1].tolist()
    vocabulary = Vocabulary(tokenizer.backend_tokenizer.to_str())
    detokenizer = Detokenizer(vocabulary, tokens[: catalogue.loses_space], TextParams())
    assert "".join(map(detokenizer.step, tokens)) == item


def test_a_catalogue_with_nothing_left_is_refused_at_once(pipeline):
    with pytest.raises(Refusal, match="structured_outputs: the catalogue has no item left"):
        found(pipeline, 2, {"choice": ["the end", LONG]}, bad_words=["end"], max_tokens=9)


def test_an_operators_catalogues_are_named_in_place_of_a_choice(small_model, pipeline, tmp_path):
    ids = [small_model.tokenizer.encode(item) for item in ITEMS]
    (tmp_path / "texts.json").write_text(json.dumps(ITEMS))
    (tmp_path / "ids.json").write_text(json.dumps(ids))
    # As a spreadsheet on Windows saves it.
    (tmp_path / "lines.txt").write_bytes(("\ufeff" + "\r\n".join(ITEMS) + "\r\n\r\n").encode())
    files = {path.stem: str(path) for path in tmp_path.iterdir()}
    configured = Pipeline(small_model.name, keys={"catalogues": files})
    sent = found(pipeline, 5, {"choice": ITEMS[2:]})
    assert sent == found(pipeline, 5, {"choice": ids[2:]})
    for name in files:
        assert found(configured, 5, {"catalogue": name, "exclude": [ITEMS[0], ids[1]]}) == sent


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("[", "Expecting value"),
        ("[]", "at least one item"),
        ('["a", 5]', "neither text nor token ids: 5"),
        ("[[99999]]", "the model cannot write"),
        (f"[[5, {EOS}, 6]]", "the model cannot write"),
        ('["a"]'.encode("utf-16-le").decode(), "must be UTF-8"),
    ],
)
def test_a_bad_catalogue_stops_the_start_by_name(small_model, tmp_path, text, message):
    if text:
        (tmp_path / "shoes.json").write_text(text)
    with pytest.raises(StartupError, match=f"catalogues: 'shoes', in .*{message}"):
        read_model(
            Config(model=small_model.name, catalogues={"shoes": str(tmp_path / "shoes.json")})
        )
