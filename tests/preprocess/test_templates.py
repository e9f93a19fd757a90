"""Whatever a chat template can do by itself, nothing of a conversation is dropped or refused."""

import json
import random

import pytest
from transformers import AutoTokenizer

from deployments.config import Config
from deployments.model_card import read_model
from engine.config import StartupError
from harness.models.text import SMOLLM
from postprocess.markup.formats import CALL_FORMATS, THINK
from preprocess.errors import RequestError
from tests.chats import (
    GRANITE,
    OWN,
    PARSERS,
    SMOLLM3,
    call,
    chat_job,
    jobs_with,
    prompt_of,
    said,
    template,
    tool,
)
from tests.postprocess.test_markup import parse

TEXT, NUMBER = {"type": "string"}, {"type": "integer", "default": 3, "enum": [3, 7]}
WEATHER = tool("weather", {"type": "object", "properties": {"city": TEXT}}, description="Skies")
# It has no description, and a default that gpt-oss's template cannot print.
CLOCK = tool("clock", {"type": "object", "properties": {"zone": TEXT, "digits": NUMBER}})
CALLS = [call("call_0123456789", "weather", {"city": "Paris"}), call("b", "clock", {"zone": "CET"})]
ROUND_TRIP = [
    said("system", "Be brief."),
    said("user", "How and when?"),
    said("assistant", "Let me look.", tool_calls=CALLS),
    said("tool", "It is noon.", tool_call_id="b"),
    said("tool", "It rains.", tool_call_id="call_0123456789"),
]
ARGUMENTS = {
    "code": 'if a < b:\n    print("}\\\\", [1, (2])  # é🦜\n',
    "digits": "007",
    "count": -2.5,
    "flags": [True, None, {"a": "b"}],
    "sure": False,
    "note": None,
}
_TYPES = {"code": "string", "digits": "string", "sure": "boolean", "note": ["string", "null"]}
RUN = tool(
    "run", {"properties": {key: {"type": kind} for key, kind in _TYPES.items()}}, description=""
)
each_template = pytest.mark.parametrize("name", PARSERS)


def in_order(text, *words):
    at = 0
    for word in words:
        assert word in text[at:], (word, text)
        at = text.index(word, at) + len(word)


@each_template
def test_its_call_format_is_found(name):
    assert (
        chat_job(jobs_with(template(name)), tools=[WEATHER]).text.markup.calls
        in CALL_FORMATS[PARSERS[name]]
    )
    named_in_the_log = jobs_with(template(name)).setup.card.dialect.tool_format.split(",")[0]
    assert CALL_FORMATS[named_in_the_log] == CALL_FORMATS[PARSERS[name]]


def test_an_unknown_way_of_calling_is_warned_of_once_when_the_app_is_built(caplog):
    odd = "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}{{ tools }}"
    card, _ = read_model(Config(model=SMOLLM, chat_template=odd))
    assert card.tool_format == "hermes, as Rayloom's prompt asks"
    assert caplog.text.count("way of calling tools is unknown") == 1


@each_template
@pytest.mark.parametrize(
    "tools", [[WEATHER, CLOCK], [WEATHER], []], ids=["odd tools", "tools", "none"]
)
def test_two_parallel_calls_and_their_results_lose_nothing(name, tools):
    prompt = prompt_of(jobs_with(template(name)), ROUND_TRIP, tools=tools)
    assert all(word in prompt for word in ("Be brief.", *["Skies"] * bool(tools)))
    assert ("digits" in prompt) == (CLOCK in tools)
    in_order(
        prompt, "How and when?", "Let me look.", "weather", "Paris", "It rains.", "It is noon."
    )
    in_order(prompt, "Paris", "clock", "CET", "It is noon.")


@each_template
def test_random_conversations_lose_nothing(name):
    jobs, rng = jobs_with(template(name)), random.Random(0)
    for _ in range(25):
        messages, words = [], []

        def word(words=words):
            words.append(f"w{len(words)}x")
            return words[-1]

        for _ in range(rng.randint(1, 6)):
            role = rng.choice(
                ["system", "developer", "user", "user", "assistant", "critic", "calls"]
            )
            if role != "calls":
                messages.append(said(role, rng.choice([word, lambda: [word(), word()]])()))
                continue
            text = rng.choice([word, lambda: None])()
            calls = [
                call(word() * 2, "weather", {"city": words[-1]}) for _ in range(rng.randint(1, 3))
            ]
            messages.append(said("assistant", text, tool_calls=calls))
            messages += [said("tool", word(), tool_call_id=one["id"]) for one in calls]
        documents = [{"title": "T", "text": word()} for _ in range(rng.randint(0, 1))]
        prompt = prompt_of(jobs, messages, tools=[WEATHER] * rng.randint(0, 1), documents=documents)
        assert [one for one in words if one not in prompt] == [], (messages, prompt)


@each_template
def test_the_calls_that_it_renders_are_parsed_back_at_any_cuts(name):
    jobs, calls = jobs_with(template(name)), [call("a", "run", ARGUMENTS), call("b", "run", {})]
    question = [said("user", "Go")]
    markup = chat_job(jobs, question, tools=[RUN]).text.markup
    asked = prompt_of(jobs, question, tools=[RUN])
    # A template may refuse parallel calls, which then become a turn each.
    for some in (
        calls[:1],
        calls[1:],
        *[calls] * jobs.setup.card.dialect.traits_with_tools.parallel_calls,
    ):
        history = [*question, said("assistant", tool_calls=some)]
        whole = prompt_of(jobs, history, tools=[RUN], add_generation_prompt=False)
        if whole.startswith(asked):
            turn = whole.removeprefix(asked)
        else:  # The prompt opens a reasoning that the history leaves out.
            turn = THINK.closer + whole.rpartition("Go")[2]
        for cuts in ((), range(len(turn)), random.Random(0).sample(range(len(turn)), 9)):
            found = parse(markup, turn, cuts)[2]
            assert [(one, json.loads(arguments)) for one, arguments in found] == [
                ("run", json.loads(one["function"]["arguments"])) for one in some
            ]


@pytest.mark.parametrize(
    "name", [SMOLLM3, GRANITE, "qwen3.jinja", "qwen3_6.jinja", "glm4moe.jinja"]
)
def test_what_a_template_can_do_is_left_to_it(name):
    messages = [said("user", "Hi"), said("assistant", "Hello"), said("user", "And?")]
    if name.endswith(".jinja"):
        calls = [
            one | {"function": {"name": "weather", "arguments": {"city": "Oslo"}}} for one in CALLS
        ]
        messages += [said("assistant", "So", tool_calls=calls), *reversed(ROUND_TRIP[3:])]
    listed = {"type": "function", "function": {"name": "weather", "description": "Skies"}}
    options = {"chat_template": template(name), "add_generation_prompt": True, "tokenize": False}
    expected = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        messages, [listed], **options
    )
    assert prompt_of(jobs_with(template(name)), messages, tools=[listed]) == expected


def test_a_template_that_ignores_calls_gets_them_in_its_models_own_format():
    smol, granite = (
        prompt_of(jobs_with(template(one)), ROUND_TRIP, tools=[WEATHER])
        for one in (SMOLLM3, GRANITE)
    )
    first = '{"name": "weather", "arguments": {"city": "Paris"}}'
    assert f"Let me look.\n<tool_call>\n{first}\n</tool_call>\n<tool_call>" in smol
    in_order(smol, "user\nResult of weather:\nIt rains.<", "user\nResult of clock:\nIt is noon.<")
    assert "Result of" not in granite
    assert f'Let me look.\n<|tool_call|>[{first}, {{"name": "clock"' in granite
    # The client's system text has displaced Granite's own word on how to call.
    in_order(granite, "Be brief.", "<|tool_call|>[", "Skies")


def test_a_template_that_reads_parts_gets_them_as_transformers_would_give_them():
    texts = {"user": "Is it safe?", "assistant": "It is."}
    in_parts = [said(role, [{"type": "text", "text": text}]) for role, text in texts.items()]
    expected = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        in_parts, chat_template=template("parts"), tokenize=False
    )
    assert (
        prompt_of(jobs_with(template("parts")), list(map(said, texts, texts.values()))) == expected
    )


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[-1].content }}",
        "{% for one in messages[-4:] %}{{ one.content }}{% endfor %}",
        "{% for one in messages %}{{ one.content[:40] }}{% endfor %}",
        "{% for one in messages %}{{ one.content.split('---')[-1] }}{% endfor %}",
    ],
)
def test_a_chat_of_which_the_template_drops_text_is_refused(source):
    turns = [said("assistant", "So?"), said("user", "Well?")] * 2
    with pytest.raises(RequestError, match=r"messages: the chat template leaves out .*'Before ---"):
        chat_job(jobs_with(source), [said("user", "Before --- after" * 9), *turns])


@each_template
def test_every_system_message_and_the_tools_reach_the_model(name):
    messages = [said("system", "One."), said("system", "Two."), said("user", "Hi")]
    messages += [said("assistant", "Yes"), said("system", "Three."), said("user", "And?")]
    prompt = prompt_of(jobs_with(template(name)), messages, tools=[WEATHER])
    assert all(word in prompt for word in ("One.", "Two.", "Three.", "Skies"))


def test_tools_reach_the_model_where_a_switch_in_the_system_text_would_drop_them():
    messages = [said("system", "/system_override Be brief."), said("user", "Hi")]
    assert "Skies" in prompt_of(jobs_with(template(SMOLLM3)), messages, tools=[WEATHER])


@pytest.mark.parametrize("name", ["last-system-only", "qwen3.jinja", "qwen3_6.jinja"])
def test_an_answer_that_mentions_the_end_of_reasoning_stays_whole(name):
    answer = "Models write </think> and then answer."
    for sent in (answer, f"<think>Hm.</think>{answer}"):
        messages = [said("user", "How?"), said("assistant", sent), said("user", "Why?")]
        prompt = prompt_of(jobs_with(template(name)), messages)
        assert (answer in prompt, "Hm." in prompt) == (True, False)


def round_of(number, text=None):
    calls = [call(str(number), "weather", {"city": f"City {number}"})]
    return [
        said("assistant", text, tool_calls=calls, reasoning=f"Thought {number}."),
        said("tool", f"Result {number}.", tool_call_id=str(number)),
    ]


# As Qwen3.5's: only the first message may be the system's, and a user's ends the reasoning.
FORGETFUL = (
    "{% for one in messages %}{% if one.role == 'system' and not loop.first %}"
    "{{ raise_exception('too late') }}{% endif %}"
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}{{ one.reasoning }}"
    "{% endif %}{% endfor %}" + OWN["hermes"]
)


@pytest.mark.parametrize("name", [None, "qwen3_5_think.jinja", "qwen3.jinja", "gptoss.jinja"])
@pytest.mark.parametrize("place", [1, 2, 4])
def test_a_system_message_among_calls_and_results_keeps_their_reasoning(name, place):
    loop = [*round_of(1), *round_of(2)]
    loop.insert(place, said("system", "Hurry."))
    jobs = jobs_with(template(name) if name else FORGETFUL)
    prompt = prompt_of(jobs, [said("user", "Go"), *loop], tools=[WEATHER])
    in_order(prompt, "Thought 1.", "Thought 2.", "Result 2.")
    in_order(prompt, "City 1", "Hurry.")


def test_kimis_calls_are_numbered_through_the_chat_whatever_ids_the_client_gave():
    source = template("kimi-k2").replace(
        "{{ one.content }}", "{{ one.tool_call_id }}{{ one.content }}"
    )
    prompt = prompt_of(jobs_with(source), [said("user", "Go"), *round_of(7), *round_of(3)])
    first, second = "functions.weather:0", "functions.weather:1"
    in_order(prompt, first, "City 7", f"{first}Result 7.", second, "City 3", f"{second}Result 3.")


def test_gemma_4_reasons_and_then_calls():
    jobs = jobs_with(template("gemma-4") + "{{ '<|channel>thought\\n<channel|>' if not thinking }}")
    assert chat_job(jobs, tools=[WEATHER]).text.markup.thinking is None
    markup = chat_job(jobs, tools=[WEATHER], reasoning_effort="high").text.markup
    text = (
        '<|channel>thought\nHm.<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
    )
    assert parse(markup, text, range(len(text))) == ("Hm.", "", [["weather", '{"city": "Oslo"}']])


def test_text_that_a_template_would_put_after_the_results_gets_a_turn_before_the_call():
    source = "{% for one in messages if one.role != 'tool' %}[{{ one.role }}]"
    source += "{% for each in one.tool_calls %}<tool_call>{{ each.function | tojson }}</tool_call>"
    source += "{% endfor %}{% for next in messages[messages.index(one) + 1:][:1] "
    source += "if next.role == 'tool' %}{{ next.content }}{% endfor %}{{ one.content }}{% endfor %}"
    prompt = prompt_of(jobs_with(source), [said("user", "Go"), *round_of(1, "Wait.")])
    in_order(prompt, "Wait.", "City 1", "Result 1.")


def test_gpt_oss_gets_text_beside_a_call_as_commentary():
    jobs, text = jobs_with(template("gptoss.jinja")), 'Next, "é".\n'
    messages = [said("user", "Go"), *round_of(1), *round_of(2, text)]
    aside = f"<|start|>assistant<|channel|>commentary<|message|>{text}<|end|><|start|>assistant to="
    prompt = prompt_of(jobs, messages, tools=[WEATHER])
    in_order(prompt, "Thought 1.", "Result 1.", f"Thought 2.<|end|>{aside}", "Result 2.")
    assert (prompt.count("Thought 2."), "<|channel|>final" in prompt) == (1, False)
    later = prompt_of(jobs, [*messages, said("assistant", "Done"), said("user")], tools=[WEATHER])
    assert (aside in later, "Thought" in later) == (True, False)


def test_a_call_in_openais_older_field_reaches_the_model():
    [first, _] = CALLS
    result, jobs = said("function", "It rains.", name="weather"), jobs_with()
    assert prompt_of(jobs, [said("assistant", function_call=first["function"]), result]) == (
        prompt_of(jobs, [said("assistant", tool_calls=[first]), result])
    )


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking", "no_switch"])
def test_reasoning_is_turned_off_whatever_switch_the_template_has(switch):
    jobs = jobs_with(OWN["hermes"] + f"<think>{{{{ '</think>' if {switch} is false }}}}")
    job = chat_job(jobs, reasoning_effort="none")
    if switch == "no_switch":
        assert job.prompts[0].sampling.constraint.thinking_budget.tokens == 0
    else:
        assert (job.text.markup.thinking, job.prompts[0].sampling.constraint) == (None, None)


@pytest.mark.parametrize(
    ("name", "opener", "thinking"),
    [
        (SMOLLM, None, None),
        (GRANITE, None, None),
        (SMOLLM3, "<think>", "possible"),
        ("qwen3_instruct_2507.jinja", None, None),
        ("qwen3_5_think.jinja", "<think>", "begun"),
        ("deepseekv3.jinja", "<think>", "begun"),
        ("glm4moe.jinja", "<think>", "possible"),
        ("gptoss.jinja", "<|channel|>analysis<|message|>", "possible"),
    ],
)
def test_its_reasoning_format_is_found(name, opener, thinking):
    markup = chat_job(jobs_with(template(name)), tools=[WEATHER]).text.markup
    assert (markup.reasoning and markup.reasoning.opener, markup.thinking) == (opener, thinking)


def test_documents_go_to_a_template_that_takes_them_and_else_into_the_system_text():
    documents, question = (
        [{"title": "Looms", "text": "They weave."}, "So do spiders."],
        [said("user", "?")],
    )
    granite = prompt_of(jobs_with(template(GRANITE)), question, documents=documents)
    assert "|>Document 0\ntitle: Looms\nThey weave.\n\nDocument 1\nSo do spiders." in granite
    in_order(
        prompt_of(jobs_with(), question, documents=documents),
        "system",
        "Looms",
        "weave",
        "spiders",
        "user",
    )


def test_a_document_is_kept_whatever_its_keys():
    documents = [{"page_content": "They weave."}]
    assert "weave" in prompt_of(jobs_with(template(GRANITE)), [said("user")], documents=documents)


def test_default_variables_yield_to_the_requests_own():
    jobs = jobs_with(template(SMOLLM3), default_chat_template_kwargs={"enable_thinking": False})
    assert chat_job(jobs).text.markup.thinking is None
    for fields in (
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"reasoning_effort": "low"},
    ):
        assert chat_job(jobs, **fields).text.markup.thinking == "possible"


def test_a_template_that_refuses_on_purpose_is_heard():
    with pytest.raises(RequestError, match="messages: the chat template refused them: no mood"):
        chat_job(jobs_with("{{ mood or raise_exception('no mood') }}"))


def test_a_template_comes_from_a_file_as_editors_save_it(small_model, tmp_path):
    source = "{% for one in messages %}\n{{ one.content }}\n{% endfor %}"
    (file := tmp_path / "chat.jinja").write_bytes(
        b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode()
    )
    for given in (str(file), source):
        assert (
            read_model(Config(model=small_model.name, chat_template=given))[0].chat_template
            == source
        )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"chat_template": "no/such.jinja"}, "cannot read chat_template: .*no/such.jinja"),
        ({"chat_template": "a\n{% for %}"}, "chat_template, line 2"),
        ({"tool_call_parser": "jamba"}, "'jamba' is not supported; there are auto, hf, hermes"),
        ({"reasoning_parser": "hf"}, "has no response_template"),
        ({"default_chat_template_kwargs": {"tools": []}}, "may not set tools"),
    ],
)
def test_a_wrong_chat_setting_stops_the_start(small_model, keys, message):
    with pytest.raises(StartupError, match=message):
        read_model(Config(model=small_model.name, **keys))
