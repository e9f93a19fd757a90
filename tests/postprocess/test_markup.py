import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from postprocess.markup.formats import CALL_FORMATS, THINK
from postprocess.markup.message import parser_for
from postprocess.messages import Delta, Markup


def markup_of(name, thinking="possible", **tools):
    form, tools = CALL_FORMATS[name][0], {"f": {}, "g": {}} | tools
    return Markup(reasoning=THINK, thinking=thinking, calls=form, tools=tools)


HERMES, LLAMA = markup_of("hermes"), markup_of("llama3_json")
TRICKY = '{"a": "}\\\\\\"</tool_call>", "b": {"c": [1, {}]}}'


def parse(markup, text, cuts=(), finish="stop"):
    parser, reasoning, content, calls = parser_for(markup), "", "", []
    bounds = sorted({0, len(text), *(cut % (len(text) + 1) for cut in cuts)})
    pieces = [(text[start:end], None) for start, end in pairwise(bounds)] + [("", finish)]
    for piece, reason in pieces:
        delta = parser.sort(Delta(0, piece, [], 0, reason, None))
        reasoning, content = reasoning + delta.reasoning, content + delta.text
        for number, name, arguments in delta.calls:
            calls += [[name, ""]] if name else []
            calls[number][1] += arguments
    return reasoning, content, calls


def tagged(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


F = f'{{"name": "f", "arguments": {TRICKY}}}'
G = '{"name": "g", "parameters": {}}'
BOTH = [["f", TRICKY], ["g", "{}"]]


@pytest.mark.parametrize(
    ("markup", "text", "expected"),
    [
        (HERMES, " a <b> <tool_ c\n", ("", " a <b> <tool_ c\n", [])),
        (HERMES, "\n<think>a</b></think>\n\nc <think>", ("a</b>", "c <think>", [])),
        (HERMES, "<think>a</think>\n</think>\nb", ("a", "b", [])),
        (HERMES, "<think>a</think>\n<think>\n\nb", ("a", "b", [])),
        (HERMES, "<think>a</think>\n<think>\nb\n</think>\n\nc", ("a\nb\n", "c", [])),
        (HERMES, f"<think>a</think><think>\n{tagged(F)}{tagged(G)}", ("a", "", BOTH)),
        (HERMES, "<think>cut </thi", ("cut </thi", "", [])),
        (Markup(reasoning=THINK, thinking="begun"), "a</think> b", ("a", "b", [])),
        (HERMES, f"<think>{tagged(G)}</think>", (tagged(G), "", [])),
        (HERMES, f"Sure.\n{tagged(F)}\n{tagged(G)}\n", ("", "Sure.", BOTH)),
        (HERMES, tagged('{"arguments": {"é": 1}, "name": "h"}'), ("", "", [["h", '{"é": 1}']])),
        (HERMES, tagged('{"name": "f", "arguments": "{}"}'), ("", "", [["f", "{}"]])),
        (HERMES, tagged('{"name": "f"}'), ("", "", [["f", "{}"]])),
        (HERMES, tagged(F[:-1]) + tagged(G), ("", "", BOTH)),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a', ("", "", [["f", '{"a']])),
        (
            HERMES,
            f"a {tagged('{oops}')}{tagged('no')}",
            ("", f"a {tagged('{oops}')}{tagged('no')}", []),
        ),
        (LLAMA, f"<|python_tag|>{F}; {G}", ("", "", BOTH)),
        (LLAMA, f"Like {G}", ("", f"Like {G}", [])),
        (
            LLAMA,
            ' {"name": "Ann", "parameters": {}}',
            ("", ' {"name": "Ann", "parameters": {}}', []),
        ),
    ],
)
def test_messages_are_sorted_whole_or_letter_by_letter(markup, text, expected):
    assert parse(markup, text) == parse(markup, text, range(len(text))) == expected


PIECES = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    F,
    G,
    G[:-3],
    *'{}"\\<; \na',
]


@settings(max_examples=1500)
@given(
    st.sampled_from([HERMES, LLAMA, markup_of("hermes", "begun")]),
    st.lists(st.sampled_from(PIECES), max_size=9).map("".join),
    st.lists(st.integers(0, 400), max_size=30),
    st.sampled_from(["stop", None]),
)
def test_what_is_sent_depends_on_the_text_alone_not_on_its_cuts(markup, text, cuts, finish):
    whole = parse(markup, text, finish=finish)
    assert (
        whole == parse(markup, text, cuts, finish) == parse(markup, text, range(len(text)), finish)
    )


values = st.recursive(
    st.text() | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.text(), values, max_size=3), st.booleans())
def test_any_arguments_come_through(arguments, escaped):
    call = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=escaped)
    [[_, found]] = parse(HERMES, tagged(call))[2]
    assert json.loads(found) == arguments
