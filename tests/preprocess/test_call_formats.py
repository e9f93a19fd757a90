"""Each format's grammar and parser, which come from one description, agree with each other."""

import json
import random
from contextlib import suppress
from functools import cache

import jsonschema
import numpy as np
import pytest

from engine.constraints.matchers import Compiler
from engine.messages import Constraint, SamplingParams
from postprocess.markup.formats import CALL_FORMATS, REASONING_FORMATS
from postprocess.messages import Markup
from preprocess.fields import Function
from preprocess.output_formats.calls import CallGrammar, string_kinds
from preprocess.output_formats.grammars import GrammarWriter
from tests.postprocess.test_markup import parse
from tests.preprocess.test_templates import ARGUMENTS, RUN
from tests.schemas import AGE, SCHEMAS, record

FORMATS = {
    form: f"{name}-{at}" for name, some in CALL_FORMATS.items() for at, form in enumerate(some)
}
each_format = pytest.mark.parametrize("form", FORMATS, ids=FORMATS.get)
# One token for each byte, an end, and then tags that some tokenizers have as special tokens.
END, TAGS = (
    256,
    ["</think>", "[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<arg_key>", "</arg_value>"],
)
TAGS += ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<｜tool▁sep｜>", "</tool_call>"]
TAGS += ['<|"|>', "<|tool_call>", "<|tool_call_argument_begin|>"]
SPECIAL = {tag: END + 1 + at for at, tag in enumerate(TAGS)}
SPELLINGS = [*(bytes([byte]) for byte in range(256)), b"", *map(str.encode, TAGS)]
MIXED = {
    "properties": {"text": {"type": "string"}, "unit": {"enum": ["C", "1"]}, "n": AGE},
    "required": ["unit"],
}
PARAMETERS = [SCHEMAS[0], SCHEMAS[1], SCHEMAS[2], SCHEMAS[6], SCHEMAS[7], MIXED, record()]
PARAMETERS.append({"properties": {"a": AGE, "b": AGE}})
TOOLS = [Function(name=f"f{at}", parameters=one, strict=True) for at, one in enumerate(PARAMETERS)]


@cache
def compiler():
    return Compiler([b"\xff" * (token >= END) + spelt for token, spelt in enumerate(SPELLINGS)])


def matcher_of(writer, start):
    constraint = Constraint(grammar=writer.finish(start), ending=END)
    return compiler().matchers(SamplingParams(max_tokens=1, constraint=constraint))[0]


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()


def random_text(matcher, rng):
    """Free text gets a few letters, and then a closing tag, which it would never hit by chance."""
    matcher, text, pending = matcher.fork(), b"", []
    while True:
        options = allowed(matcher)
        if not pending and ord("\n") in options and len(options) > 150:
            ends = [SPECIAL[tag] for tag in ("</arg_value>", '<|"|>') if SPECIAL[tag] in options]
            pending = [*b"1 2", *(ends or b"\n</parameter>")]
        token = pending.pop(0) if pending else rng.choice(options)
        if token == END:
            return text.decode()
        matcher.consume(token)
        text += SPELLINGS[token]


def accepts(matcher, text, special_tags=TAGS):
    matcher, tokens = matcher.fork(), []
    while text:
        tag = next((tag for tag in special_tags if text.startswith(tag)), None)
        tokens += [SPECIAL[tag]] if tag else list(text[0].encode())
        text = text[len(tag or " ") :]
    for token in tokens:
        if token not in allowed(matcher):
            return False
        matcher.consume(token)
    return END in allowed(matcher)


def calls_in(form, text, tools, cuts=(), **reasoning):
    markup = Markup(
        calls=form, tools={tool.name: string_kinds(tool) for tool in tools}, **reasoning
    )
    thought, content, calls = parse(markup, text, cuts)
    return thought, content, [(name, json.loads(arguments)) for name, arguments in calls]


@each_format
def test_all_that_the_grammar_allows_is_parsed_to_valid_calls(form):
    writer, rng, names = GrammarWriter(2**20, SPECIAL), random.Random(0), set()
    matcher = matcher_of(writer, CallGrammar(writer, form, TOOLS, False).calls(several=True))
    for _ in range(25):
        text = random_text(matcher, rng)
        _, content, calls = calls_in(form, text, TOOLS, rng.sample(range(999), 20))
        assert (content, bool(calls)) == ("", True), text
        for name, arguments in calls:
            jsonschema.validate(arguments, PARAMETERS[int(name[1:])])
            names.add(name)
    assert len(names) >= 5


@each_format
def test_what_it_writes_is_parsed_back_letter_by_letter(form):
    run = Function(**RUN["function"])
    calls = [("run", ARGUMENTS), ("run", {})][: 1 + form.parallel]
    prose = "Let me see." if form.markers[0] else ""
    text = f"{prose}\n{form.write(calls)}\n"
    for cuts in ((), range(len(text))):
        assert calls_in(form, text, [run], cuts) == ("", prose, calls)


@each_format
def test_any_text_is_sorted_alike_at_any_cuts(form):
    rng, whole = random.Random(0), form.write([("f", {"a": "b", "c": [1]})] * 2)
    pieces = [whole, *form.markers, *'{}[]()"\\<;, \na', form.separator, form.closer]
    markup = Markup(calls=form, tools={"f": {}})
    for _ in range(120):
        some = (
            rng.choice(pieces)[rng.choice([0, 0, 3]) : rng.choice([None, rng.randrange(200)])]
            for _ in range(6)
        )
        text, finish = "".join(some), rng.choice(["stop", None])
        assert parse(markup, text, (), finish) == parse(markup, text, range(len(text)), finish), (
            text
        )


@each_format
def test_under_auto_prose_is_free_and_a_strict_call_is_held(form):
    writer, tools = (
        GrammarWriter(2**20, SPECIAL),
        [Function(name="f", parameters=record(n=AGE), strict=True)],
    )
    matcher = matcher_of(writer, CallGrammar(writer, form, tools, False).prose_or_calls(""))
    assert accepts(matcher, "No call, {or} [so].")
    assert accepts(matcher, form.write([("f", {"n": 7})] * (1 + form.parallel)))
    assert not accepts(matcher, form.write([("f", {"n": 700})]))
    assert not accepts(matcher, form.write([("g", {"n": 7})]))


def test_a_special_closing_tag_ends_the_reasoning_under_a_grammar():
    writer, think = GrammarWriter(2**20, SPECIAL), REASONING_FORMATS["qwen3"]
    matcher = matcher_of(writer, writer.after_thinking(think, False, writer.json(AGE)))
    assert accepts(matcher, "<think>Hm {.</think>\n\n7")
    assert accepts(matcher, "7")
    assert not accepts(matcher, "<think>Hm.</think>\n\nseven")


_THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
_CALL = [("f", {"n": 7})]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{_THOUGHT}<|channel|>final<|message|>Seven.", ("Hm.", "Seven.", [])),
        ("<|channel|>final<|message|>Seven.", ("", "Seven.", [])),
        (
            f'{_THOUGHT}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{"n":7}}',
            ("Hm.", "", _CALL),
        ),
        (
            f'{_THOUGHT} to=functions.f<|channel|>commentary json<|message|>{{"n":7}}<|call|>',
            ("Hm.", "", _CALL),
        ),
        (
            f"{_THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.f<|message|>{"n":7}',
            ("Hm.", "Wait.", _CALL),
        ),
        ('<|channel|>commentary to=functions.f code<|message|>{"n":7}', ("", "", _CALL)),
        (' to=functions.f<|channel|>analysis code<|message|>{"n":7}', ("", "", _CALL)),
        ('<|channel|>analysis to=f<|constrain|>json<|message|>{"n":7}', ("", "", _CALL)),
        ("<|channel|>commentary to=functions.a b json<|message|>{}", ("", "", [("a b", {})])),
        ("<|channel|>commentary to=functions.g code<|message|>{}", ("", "", [("g", {})])),
        (f"{_THOUGHT}<|channel|>final <|constrain|>json<|message|>[7]", ("Hm.", "[7]", [])),
        (f"{_THOUGHT}{_THOUGHT}<|channel|>final<|message|>7", ("Hm.\nHm.", "7", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1<|call|>", ("1 + 1", "", [])),
        ("<|channel|>final<|message|>Use to=functions.f", ("", "Use to=functions.f", [])),
        (f"{_THOUGHT}<|channel|>commentary to=functions.f", ("Hm.", "", [])),
        ("<|channel|>finalSeven, with no tag.", ("", "Seven, with no tag.", [])),
        (" and so on.", ("", " and so on.", [])),
    ],
)
def test_gpt_oss_channels(text, expected):
    [form], reasoning = CALL_FORMATS["openai"], REASONING_FORMATS["openai_gptoss"]
    tools = [Function(name="f"), Function(name="a b")]
    for cuts in ((), range(len(text))):
        found = calls_in(form, text, tools, cuts, reasoning=reasoning, thinking="possible")
        assert found == expected


def test_a_form_goes_in_gpt_oss_final_channel():
    [form], reasoning = CALL_FORMATS["openai"], REASONING_FORMATS["openai_gptoss"]
    writer, tools = GrammarWriter(2**20, SPECIAL), [Function(name="f", parameters=record(n=AGE))]
    answer = CallGrammar(writer, form, tools, False).prose_or_calls(reasoning.answer_opener)
    matcher = matcher_of(writer, writer.after_thinking(reasoning, False, answer))
    assert accepts(matcher, f"{_THOUGHT}<|channel|>final<|message|>Seven.")
    assert accepts(matcher, _THOUGHT + form.write(_CALL))
    assert not accepts(matcher, f"{_THOUGHT}Seven.")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("granite", '[{"arguments": {"n": 7}, "name": "f"}]', ("", _CALL)),
        (
            "granite",
            '<tool_call>[\n  {\n    "name": "f",\n "arguments": {"n": 7}\n }\n]',
            ("", _CALL),
        ),
        ("granite", '[{"name": "Ann"}] is a list', ('[{"name": "Ann"}] is a list', [])),
        ("pythonic", "[f(n = 7)] Done.", ("Done.", _CALL)),
        (
            "pythonic",
            "[f(from='a, b)', x=(1, None))]",
            ("", [("f", {"from": "a, b)", "x": [1, None]})]),
        ),
        ("pythonic", "[see(page 3)] for more", ("[see(page 3)] for more", [])),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=n>7</parameter></function>",
            ("", _CALL),
        ),
        ("qwen3_coder", "a <tool_call>\nnone", ("a <tool_call>\nnone", [])),
        ("gemma4", "<|tool_call>call:f{ n: 7 }<tool_call|>", ("", _CALL)),
        (
            "gemma4",
            '<|tool_call>call:f{1:None,a b:[{<|"|>c<|"|>:"\\"}\\\\"},plain]}<tool_call|>',
            ("", [("f", {"1": None, "a b": [{"c": '"}\\'}, "plain"]})]),
        ),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|> <|tool_call_begin|>functions.f:12 "
            '<|tool_call_argument_begin|> {"n": 7} <|tool_call_end|> <|tool_calls_section_end|>',
            ("", _CALL),
        ),
        ("phi4_mini_json", 'functools[{"name": "f", "arguments": {"n": 7}}]', ("", _CALL)),
        ("phi4_mini_json", "import functools\n", ("import functools\n", [])),
    ],
)
def test_calls_as_models_really_write_them(name, text, expected):
    for cuts in ((), range(len(text))):
        assert calls_in(CALL_FORMATS[name][0], text, [Function(name="f")], cuts)[1:] == expected


def valid_calls_in(form, text, cuts=()):
    valid = []
    for name, arguments in parse(Markup(calls=form, tools={"f": {}}), text, cuts)[2]:
        with suppress(ValueError):
            valid.append((name, json.loads(arguments)))
    return valid


@each_format
def test_a_call_that_is_cut_anywhere_is_no_other_valid_call(form):
    call = "f", {"path": "a", "lines": 12, "force": False}
    text = form.write([call])
    for end in range(len(text)):
        assert valid_calls_in(form, text[:end]) in ([], [call]), text[:end]


@each_format
@pytest.mark.parametrize("code", ['say "hi"', 'print("}")', 'x = "}}" + y', 'a", b'])
def test_quotes_that_the_model_left_unescaped_make_no_other_valid_call(form, code):
    text = form.write([("f", {"c": "CODE"})]).replace("'", '"').replace("CODE", code)
    for cuts in ((), range(len(text))):
        assert valid_calls_in(form, text, cuts) in ([], [("f", {"c": code})]), text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "args": {"n": 7}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "n": 7}</tool_call>'),
        ("pythonic", "[f(n=7, 8)]"),
        ("pythonic", "[f(n=3 + m)]"),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=c>a</parameter>b</parameter></function>",
        ),
    ],
)
def test_arguments_that_cannot_be_read_are_not_left_out(name, text):
    assert valid_calls_in(CALL_FORMATS[name][0], text) == []


def test_a_large_integer_keeps_its_digits_whatever_the_order_of_the_fields():
    text = f'<tool_call>{{"arguments": {{"n": {10**30 + 1}}}, "name": "f"}}'
    assert valid_calls_in(CALL_FORMATS["hermes"][0], text) == [("f", {"n": 10**30 + 1})]
