"""Stops that spell special tokens, and stops in a chat that reasons, from the body to the reply."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.messages import Finish
from harness.models.decoding import encode, vocabulary_of
from postprocess.markup.formats import HERMES, REASONING_FORMATS, THINK
from postprocess.messages import Markup, Open, ResponseTemplate
from postprocess.table import StreamTable
from tests.chats import OWN, jobs_with
from tests.pipeline import Pipeline
from tests.postprocess.test_table import ENGINE, INGRESS, feed

START, END = "<|im_start|>", "<|im_end|>"
MAY_THINK = Markup(reasoning=THINK, thinking="possible", calls=HERMES, tools={"f": {}})
HARMONY = Markup(reasoning=REASONING_FORMATS["openai_gptoss"], thinking="possible")
FIELDS = {"thinking": {"open": "<think>", "close": "</think>"}, "content": {}}
TEMPLATED = Markup(template=ResponseTemplate({"start_anchor": "A:", "fields": FIELDS}, "A:", []))
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
reading = cache(jobs_with)


def reply(output, stop, markup=None, cuts=(), moves_at=None, last=Finish.LENGTH, **fields):
    """The reasoning, the content, the text of the tokens that count, and the stop reason."""
    params = reading().job({"prompt": "a", "stop": stop, "max_tokens": 99} | fields).text
    text = replace(params, markup=markup)
    request = Open(first_id=0, n=1, prompt_tail=[], text=text, engine=ENGINE, reply_to=INGRESS)
    tokens, deltas = encode("byte-level", output), []
    moved = (moves_at or 0) % len(tokens)
    for part, finish in ((tokens[:moved], Finish.RUNNING), (tokens[moved:], last)):
        if part and not (deltas and deltas[-1].finish_reason):
            table = StreamTable(vocabulary_of("byte-level"))
            table.open(replace(request, outputs={0: tokens[:moved] if deltas else []}))
            deltas += feed(table, part, cuts, finish)[0]
    used = [token for delta in deltas for token in delta.token_ids]
    return (
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.text for delta in deltas),
        vocabulary_of("byte-level").tokenizer.decode(used, skip_special_tokens=False),
        deltas[-1].stop_reason,
    )


anyhow = {"cuts": st.lists(st.integers(0, 60), max_size=9), "moves_at": st.integers(0, 60)}
_pieces = st.lists(st.sampled_from(["a", " the", "\n", "é", START, "<repo_name>"]), min_size=1)


@settings(max_examples=150)
@given(_pieces, st.data(), st.booleans(), st.booleans(), st.fixed_dictionaries(anyhow))
def test_a_stop_matches_the_special_tokens_that_it_spells(pieces, data, skip, include, how):
    output, at = "".join(pieces), data.draw(st.integers(0, len(pieces) - 1))
    stop = "".join(pieces[at : at + 3]) + data.draw(st.sampled_from(["", "", "a"]))
    unseen = [one for one in (START, "<repo_name>") if skip and one not in stop]

    def without(text, spellings):
        for spelling in spellings:
            text = text.replace(spelling, "")
        return text

    before, found, _ = without(output, unseen).partition(stop)
    expected = without(before + found * include, (START, "<repo_name>") * skip)
    fields = {"skip_special_tokens": skip, "include_stop_str_in_output": include}
    _, text, _, reason = reply(output, [stop], **fields, **how)
    assert (text, reason) == (expected, found or None)


def test_a_skipped_token_has_no_text_for_other_stops_to_match():
    assert reply(f"a{START}b|c", ["|", f"{START}user"])[1:] == ("ab", f"a{START}b|", "|")


def test_a_stop_may_end_with_the_models_own_end_of_text():
    assert reply(f"a.{END}", [f".{END}"], last=Finish.STOP_TOKEN)[1::2] == ("a", None)
    assert reply(f"a{END}b", [END], ignore_eos=True)[1::2] == ("a", END)


@pytest.mark.parametrize(
    ("markup", "used", "rest", "stop", "reasoning", "content"),
    [
        (MAY_THINK, "<think>a\n\nb</think>\n\nc\n\n", "d", "\n\n", "a\n\nb", "c"),
        (TEMPLATED, "<think>a\n\nb</think>\n\nc\n\n", "d", "\n\n", "a\n\nb", "\n\nc"),
        (replace(MAY_THINK, thinking="begun"), "a.b</think>c.", "d", ".", "a.b", "c"),
        (MAY_THINK, "<think></think>\n\nc\n\n", "d", "\n\n", "", "c"),
        (MAY_THINK, "c\n\n", "d", "\n\n", "", "c"),
        (MAY_THINK, "<think>a < b</think>c think", " d", "think", "a < b", "c "),
        (MAY_THINK, "<think>a</think><think>b.</think>c.", "d", ".", "ab.", "c"),
        (MAY_THINK, "<think>a</think><think>b. c", "", ".", "a", "b"),
        (MAY_THINK, "<think>a\n</think>", " b", "\n</think>", "a", ""),
        (MAY_THINK, f"<think>a{START}b</think>{START}", "c", START, "ab", ""),
        (MAY_THINK, f"<think>{CALL}</think>\n<tool_call>", CALL[11:], "<tool_call>", CALL, ""),
        (
            HARMONY,
            "<|channel|>analysis<|message|>a n<|end|><|start|>assistant"
            "<|channel|>final<|message|>x n",
            " y",
            "n",
            "a n",
            "x ",
        ),
        (
            HARMONY,
            "<|channel|>analysis<|message|>n<|end|><|start|>assistant<|channel|>analysis"
            "<|message|>n<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>x n",
            " y",
            "n",
            "n\nn",
            "x ",
        ),
    ],
)
@settings(max_examples=10)
@given(how=st.fixed_dictionaries(anyhow))
def test_only_the_answer_has_stops(markup, used, rest, stop, reasoning, content, how):
    found = reply(used + rest, [stop, "never"], markup, **how)
    assert found[:2] == (reasoning, content)
    assert (found[2].rstrip(), found[3]) == (used.rstrip(), stop)


@pytest.mark.parametrize("fields", [{}, {"use_beam_search": True, "n": 3}], ids=str)
def test_samples_and_beams_end_at_a_special_token(pipeline, small_model, fields):
    [start], [letter] = map(small_model.tokenizer.encode, (START, "a"))
    body = {"prompt": "a", "allowed_token_ids": [start, letter], "max_tokens": 12, "seed": 0}
    body |= {"stop": [f"a{START}"], "return_token_ids": True} | fields
    skipped, shown = (
        pipeline.ask(**body, skip_special_tokens=skip)["choices"] for skip in (True, False)
    )
    assert [one["token_ids"] for one in skipped] == [one["token_ids"] for one in shown]
    assert f"a{START}" in [one["stop_reason"] for one in skipped]


def test_beams_reason_past_a_stop(small_model):
    pipeline = Pipeline(small_model.name, OWN["hermes"] + "<think>")
    body = {"messages": [{"role": "user", "content": "Hi"}], "use_beam_search": True, "n": 3}
    form = {"regex": "[xy]{2}-z"}
    body |= {"thinking_token_budget": 4, "structured_outputs": form, "max_tokens": 30}
    body["logit_bias"] = {small_model.tokenizer.encode("-")[0]: 20}
    for choice in pipeline.ask(**body, stop="-")["choices"]:
        message = choice["message"]
        assert "-" in message["reasoning"]
        assert (len(message["content"]), choice["stop_reason"]) == (2, "-")
