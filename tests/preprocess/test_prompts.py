import numpy as np
import pytest
from transformers import AutoTokenizer

from harness.models.text import SMOLLM
from preprocess.prompts import PromptEncoder, PromptError, PromptTooLong


def encoder_for(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    return PromptEncoder(tokenizer, len(tokenizer), max_model_len=1000)


@pytest.mark.parametrize("name", [SMOLLM, "google-t5/t5-small"])
@pytest.mark.parametrize("special", [False, True])
def test_text_is_encoded_as_transformers_does(name, special):
    text = " Naïve 日本語 🦜\n<|im_end|></s> " + "long " * 600
    expected = AutoTokenizer.from_pretrained(name).encode(text, add_special_tokens=special)
    assert encoder_for(name).from_text(text, special).tolist() == expected


def test_text_that_cannot_fit_is_refused_without_tokenizing():
    with pytest.raises(PromptTooLong) as refusal:
        encoder_for(SMOLLM).from_text("a " * 10**7, True)
    assert 1000 < refusal.value.at_least <= 10**7


def test_the_tail_reaches_back_past_tokens_that_are_not_shown():
    encoder, prompt = encoder_for(SMOLLM), np.array([300, 301, 302, 60_000, *[2] * 20])
    assert encoder.tail(prompt, skip_special_tokens=True) == [301, 302]
    assert encoder.tail(prompt, skip_special_tokens=False) == [2, 2]


def test_templates_get_their_variables_and_may_refuse():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = "{{ mood or raise_exception('no mood') }}: {{ messages[0].content }}"
    render = PromptEncoder(tokenizer, 49152, 100).render_chat
    messages = [{"role": "user", "content": "{{ 1 + 1 }}"}]
    assert render(messages, {"mood": "calm"}) == "calm: {{ 1 + 1 }}"
    with pytest.raises(PromptError, match="no mood"):
        render(messages, {})
    tokenizer.chat_template = None
    with pytest.raises(PromptError, match="no chat template"):
        render(messages, {})
