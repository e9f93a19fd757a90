"""A search over a catalogue returns whole members, and as many as there are."""

import json
import random

import pytest

from deployments.config import Config
from deployments.model_card import read_model
from engine.config import StartupError
from harness.engine.beams import ITEMS
from tests.pipeline import Pipeline, Refusal

LONG = "a very long name " * 8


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
    ],
)
def test_a_bad_catalogue_stops_the_start_by_name(small_model, tmp_path, text, message):
    if text:
        (tmp_path / "shoes.json").write_text(text)
    with pytest.raises(StartupError, match=f"catalogues: 'shoes', in .*{message}"):
        read_model(
            Config(model=small_model.name, catalogues={"shoes": str(tmp_path / "shoes.json")})
        )
