from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from harness.models.decoding import (
    KINDS,
    after_any_text,
    any_ids,
    encode,
    ids_of_text,
    in_context,
    vocabulary_of,
)
from postprocess.detokenizer import Detokenizer
from postprocess.messages import TextParams
from postprocess.vocabulary import Vocabulary

each_kind = pytest.mark.parametrize("kind", KINDS)


def detokenize(vocabulary, prompt, output, **params):
    detokenizer = Detokenizer(vocabulary, prompt, TextParams(**params))
    return "".join(map(detokenizer.step, output)) + detokenizer.flush()


@each_kind
@settings(max_examples=400)
@given(data=st.data(), skip=st.booleans())
def test_valid_text_equals_one_shot_decoding_in_context(kind, data, skip):
    prompt, output = data.draw(ids_of_text(kind)), data.draw(ids_of_text(kind))
    text = detokenize(vocabulary_of(kind), prompt, output, skip_special_tokens=skip)
    assert text == in_context(kind, prompt, output, skip)


@each_kind
@settings(max_examples=600)
@given(data=st.data(), skip=st.booleans())
def test_any_ids_after_any_prompt_decode_as_python_would(kind, data, skip):
    prompt, output = encode(kind, "a") + data.draw(any_ids(kind)), data.draw(any_ids(kind))
    text = detokenize(vocabulary_of(kind), prompt, output, skip_special_tokens=skip)
    assert text == after_any_text(kind, output, skip)


@each_kind
@given(data=st.data())
def test_token_bytes_join_to_the_text(kind, data):
    output = data.draw(any_ids(kind))
    raw = b"".join(vocabulary_of(kind)[token].bytes for token in output)
    assert raw.decode(errors="replace") == after_any_text(kind, output, skip_special_tokens=False)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_prompt_that_ends_inside_a_character_stays_out_of_the_output(kind):
    ids = encode(kind, "the secret 🦜")
    output = [ids[-1], *encode(kind, "é")[-1:]]
    assert detokenize(vocabulary_of(kind), ids[:-1], output) == "\ufffdé"


@pytest.mark.parametrize("content", ["café", "été", "<\uff5cend▁of▁turn\uff5c>", "two words"])
def test_added_tokens_come_out_as_they_were_added(content):
    tokenizer = Tokenizer.from_str(vocabulary_of("byte-level").tokenizer.to_str())
    tokenizer.add_tokens([content])
    output = [tokenizer.token_to_id(content)]
    assert detokenize(Vocabulary(tokenizer.to_str()), [], output) == content


@pytest.mark.parametrize(("spaces", "expected"), [(True, " <a> <b> y"), (False, " <a><b> y")])
def test_spaces_between_special_tokens(spaces, expected):
    tokenizer = Tokenizer(models.WordLevel({"x": 0, "y": 1}, unk_token="x"))
    tokenizer.add_special_tokens(["<a>", "<b>"])
    params = {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
    assert detokenize(Vocabulary(tokenizer.to_str()), [0], [2, 3, 1], **params) == expected


@pytest.mark.parametrize("kind", KINDS[:2])
def test_long_runs_without_text_leave_nothing_piling_up(kind, monkeypatch):
    vocabulary, fed = vocabulary_of(kind), []
    stream = SimpleNamespace(step=lambda _, token: fed.append(token))
    monkeypatch.setattr("postprocess.detokenizer.DecodeStream", lambda *_, **__: stream)
    detokenizer = Detokenizer(vocabulary, [], TextParams())
    stray_byte, special = encode(kind, "🦜")[-1], vocabulary.tokenizer.token_to_id("<s>")
    pieces = [detokenizer.step(token) for token in [stray_byte, special, 10**6] * 1000]
    assert pieces == ["\ufffd", "", ""] * 1000
    assert fed == []
