import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.api.errors import OPENAI_ERRORS
from deployments.api.protocols.body import parse_object
from deployments.api.protocols.completions.bodies import ChatBody, CompletionBody
from deployments.api.reading.tasks import ModelSetup
from deployments.api.routes import ROUTES
from deployments.config import Config
from deployments.model_card import read_model
from harness.models.text import SMOLLM
from preprocess.errors import RequestError
from preprocess.fields import ModelDefaults
from preprocess.prompts import PromptEncoder
from tests.reading import Reading, path_of

CONFIG = Config(model=SMOLLM, max_model_len=100)
BEAMS = {"use_beam_search": True}
BAD_STRUCTURES = [
    {},
    {"regex": "a", "choice": ["a"]},
    {"regex": "("},
    {"regex": "(a)\\1"},
    {"json": "{"},
    {"json": {"type": "array", "contains": {"const": 1}}},
    {"json": {"description": "a" * 2**20}},
    {"grammar": "root ::= nothing"},
    {"choice": []},
    {"choice": ["a<|im_end|>"]},
    {"structural_tag": {"structures": [{"begin": "<a>"}], "triggers": ["<b"]}},
]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model():
    card, tokenizer = read_model(CONFIG)
    return card, PromptEncoder(tokenizer, card.vocab_size, card.max_model_len), tokenizer


@pytest.fixture(scope="module")
def job_for(model):
    card, encoder, _ = model

    def build(defaults=None, **fields):
        card_now = replace(card, defaults=ModelDefaults(**defaults or {}))
        jobs = Reading(ModelSetup(config=CONFIG, card=card_now, encoder=encoder))
        return jobs.job({"prompt": "Hello"} | fields)

    return build


@pytest.mark.parametrize(
    "fields",
    [
        *({"prompt": bad} for bad in (None, "", [], [[]], [""], 5, ["a", [1]], [1.5], [[1, "a"]])),
        *({"prompt": bad} for bad in ([-1], [49152], [2**40], [2**70], ["a"] * 1025, [1] * 100)),
        *({"max_tokens": bad} for bad in (0, -1, 1.5, "many")),
        *({"stop": bad} for bad in ("", [""], ["a"] * 65, "a" * 1025, [1], {})),
        *({"logit_bias": bad} for bad in ({"x": 1}, {"49152": 1}, {"-1": 1}, {"1": "nan"}, [])),
        *({"allowed_token_ids": bad} for bad in ([], [49152], "a")),
        *({"stop_token_ids": bad} for bad in ([-1], [1] * 129)),
        {"temperature": -0.1},
        {"temperature": 2.1},
        {"top_p": 0},
        {"top_k": -2},
        {"min_p": 1.1},
        {"presence_penalty": 3},
        {"frequency_penalty": -3},
        {"repetition_penalty": 0},
        {"seed": 2**63},
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"n": 16384, "prompt": ["a", "b"]},
        {"min_tokens": 6, "max_tokens": 5},
        {"allowed_token_ids": [2], "min_tokens": 1},
        {"stream_options": {"include_usage": True}},
        {"logprobs": 21},
        {"logprobs": -1},
        {"prompt_logprobs": 21},
        {"prompt_logprobs": 1, "stream": True},
        {"prompt_logprobs": 0, **BEAMS},
        {"prompt": [5] * 80, "prompt_logprobs": 20, "n": 700},
        {"echo": True, "logprobs": 0, **BEAMS},
        *({"truncate_prompt_tokens": bad} for bad in (0, -2, 101)),
        {"best_of": 2},
        *({"bad_words": bad} for bad in ([""], ["a"] * 129)),
        {"priority": 2**31},
        {"suffix": "the end"},
        {"logprob_token_ids": [5]},
        {"mm_processor_kwargs": {"max_pixels": 5}, "messages": HELLO},
        {"repetition_detection": {"max_pattern_size": 3}},
        {"modalities": ["audio"], "messages": HELLO},
        {"truncation_side": "middle"},
        {"thinking_token_budget": 5},
        {"thinking_token_budget": -2, "messages": HELLO},
        {"guided_regex": "("},
        {"guided_regex": ""},
        {"guided_regex": "a", "guided_choice": ["a"]},
        {"guided_json": {"type": "ten"}},
        {"structured_outputs": {"catalogue": "shoes"}},
        {"structured_outputs": {"regex": "a", "exclude": ["a"]}},
        *({"structured_outputs": {"choice": [ids]}} for ids in ([], [-1], [49152], [2**70], [2])),
        {
            "tool_choice": {"type": "allowed_tools", "tools": [{"function": {"name": "g"}}]},
            "tools": [{"function": {"name": "f"}}],
            "messages": HELLO,
        },
        {"length_penalty": 2},
        {"early_stopping": True},
        {"length_penalty": 33, **BEAMS},
        {"early_stopping": "soon", **BEAMS},
        {"n": 1025, **BEAMS},
        {"n": 1000, "max_tokens": 40, **BEAMS},
        {"n": 1000, "max_tokens": 13, "logprobs": 20, **BEAMS},
        {"logprobs": 21, **BEAMS},
        {"top_logprobs": 21, "logprobs": True, "messages": HELLO},
        {"top_logprobs": 2, "messages": HELLO, **BEAMS},
        *({"response_format": bad} for bad in ({"type": "yaml"}, {"type": "json_schema"})),
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "ten"}}}},
        *({"structured_outputs": bad} for bad in BAD_STRUCTURES),
        {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
        {"ignore_eos": True, "structured_outputs": {"choice": ["a"]}},
        {"min_tokens": 2, "structured_outputs": {"regex": "a"}},
        *({"tools": [bad], "messages": HELLO} for bad in ({}, {"function": {"name": 'a"'}})),
        {
            "tools": [{"function": {"name": "f", "parameters": {"$ref": "#/no"}, "strict": True}}],
            "messages": HELLO,
        },
        {"tool_choice": "required", "messages": HELLO},
        {
            "tool_choice": {"function": {"name": "g"}},
            "tools": [{"function": {"name": "f"}}],
            "messages": HELLO,
        },
        {"cache_salt": ""},
        {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]},
        {"messages": []},
        {"messages": ["Hello"]},
        {"messages": [{"content": "Hello"}]},
        {"messages": [{"role": "user", "content": 5}]},
        {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"messages": HELLO * 101},
        {"max_completion_tokens": 0, "messages": HELLO},
        {"chat_template_kwargs": {"chat_template": "{{ 7 }}"}, "messages": HELLO},
        {"continue_final_message": True, "add_generation_prompt": True, "messages": HELLO},
    ],
    ids=lambda fields: f"{fields!s:.60}",
)
def test_a_bad_field_is_a_400_that_names_it(job_for, fields):
    with pytest.raises(RequestError) as refusal:
        job_for(**fields)
    ROUTES[path_of(fields)].name_field_of(refusal.value)
    error, field = OPENAI_ERRORS.body(refusal.value)["error"], next(iter(fields))
    code = "context_length_exceeded" if "context length" in error["message"] else 400
    assert (refusal.value.status, error["code"], error["param"]) == (400, code, field)
    assert field in error["message"]


def test_the_context_error_gives_all_three_sizes(job_for):
    with pytest.raises(RequestError) as refusal:
        job_for(prompt=[5] * 90, max_tokens=11)
    assert str(refusal.value).startswith(
        "This model's maximum context length is 100 tokens. "
        "The prompt has 90 tokens, and the output needs 11."
    )


def test_nulls_unknown_fields_and_neutral_values_change_nothing(job_for):
    extras = dict.fromkeys([*CompletionBody.model_fields.keys() - {"prompt", "seed"}, "tools"])
    extras |= {"best_of": 1, "user": "u", "logprobs": False, "echo": False, "tool_choice": "none"}
    plain, padded = job_for(seed=1), job_for(seed=1, **extras)
    assert (padded.prompts[0].sampling, padded.text) == (plain.prompts[0].sampling, plain.text)


def test_the_request_wins_over_the_models_defaults_which_win_over_ours(job_for):
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "max_new_tokens": 30}
    sampling = job_for(defaults, top_k=-1, top_p=None).prompts[0].sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p) == (
        0.6,
        0.9,
        0,
        0,
    )
    assert sampling.max_tokens == 16
    assert job_for(defaults, messages=HELLO).prompts[0].sampling.max_tokens == 30


def test_a_search_takes_no_sampling_default_and_its_default_length_shrinks_to_fit(job_for):
    defaults = {"repetition_penalty": 1.5, "skip_special_tokens": False}
    job = job_for(defaults, messages=HELLO, n=1000, temperature=0, **BEAMS)
    [prompt] = job.prompts
    assert (prompt.sampling.adjusted, job.text.skip_special_tokens) == (False, False)
    # Each beam gets a thousandth of what the prompt leaves. Its last token takes no room.
    assert prompt.sampling.max_tokens == prompt.ranking.max_tokens
    assert prompt.sampling.max_tokens == (2000 * 16 - len(prompt.token_ids)) // 1000 + 1


def test_chat_limits(job_for):
    [prompt] = job_for(messages=HELLO).prompts
    assert len(prompt.token_ids) + prompt.sampling.max_tokens == 100
    [prompt] = job_for(messages=HELLO, max_tokens=9, max_completion_tokens=4).prompts
    assert prompt.sampling.max_tokens == 4


@pytest.mark.parametrize(("keep", "kept"), [(5, 5), (-1, 90), (90, 90)])
def test_truncation_keeps_the_tail_of_a_prompt_of_any_length(job_for, model, keep, kept):
    text = " ".join(map(str, range(20000)))
    [prompt] = job_for(prompt=text, truncate_prompt_tokens=keep, max_tokens=10, echo=True).prompts
    expected = model[2].encode(text)[-kept:]
    assert (prompt.token_ids.tolist(), prompt.echo) == (expected, model[2].decode(expected))


def test_a_catalogue_is_compiled_once(model):
    jobs = Reading(ModelSetup(config=CONFIG, card=model[0], encoder=model[1]))
    body = {"prompt": "a", "structured_outputs": {"choice": ["b", "c"]}}
    first, second = (jobs.job(body).prompts[0].sampling.constraint for _ in range(2))
    assert first.items.trie is second.items.trie


def test_values_are_clamped(job_for):
    sampling = job_for(temperature=1e-9, logit_bias={"5": 1e9, "6": -101}).prompts[0].sampling
    assert (sampling.temperature, sampling.logit_bias) == (0.01, {5: 100, 6: -100})


@pytest.mark.parametrize(
    "options", [{"add_generation_prompt": False}, {"continue_final_message": True}]
)
def test_chats_render_as_in_transformers(job_for, model, options):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    answer = {"role": "assistant", "content": "Three"}
    [prompt] = job_for(messages=[{"role": "user", "content": parts}, answer], **options).prompts
    plain = [{"role": "user", "content": "One\ntwo"}, answer]
    assert prompt.token_ids.tolist() == model[2].apply_chat_template(plain, **options).input_ids


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('[]{}"\\a1'),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "1", '\\"[']), inner, max_size=3
        )
    ),
    max_leaves=12,
)


@settings(max_examples=1000)
@given(
    route=st.sampled_from([{}, {"messages": HELLO}]),
    field=st.sampled_from(sorted(ChatBody.model_fields | CompletionBody.model_fields)),
    value=json_values,
)
def test_any_value_of_any_field_gives_a_job_that_fits_or_a_4xx(job_for, route, field, value):
    try:
        job = job_for(**route | {field: value})
    except RequestError as error:
        status, reply = error.status, OPENAI_ERRORS.response(error).body
    else:
        assert all(len(one.token_ids) + one.sampling.max_tokens <= 100 for one in job.prompts)
        return
    code = "context_length_exceeded" if b"context length" in reply else status
    assert (json.loads(reply)["error"]["code"], status in (400, 404)) == (code, True)


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


@settings(max_examples=300)
@given(
    json_values.filter(lambda value: not any(word in json.dumps(value) for word in ("NaN", "Inf")))
)
def test_depth_is_counted_outside_strings(value):
    body, levels = json.dumps({"a": value}).encode(), depth(value) + 1
    assert parse_object(body, levels).keys() == {"a"}
    with pytest.raises(RequestError, match=f"limit of {levels - 1} levels"):
        parse_object(body, levels - 1)


@pytest.mark.parametrize("body", [b"", b"[]", b'{"a": NaN}', b'{"a": "\xff"}'])
def test_a_body_that_is_not_a_json_object_is_a_400(body):
    with pytest.raises(RequestError, match="JSON"):
        parse_object(body, 64)
