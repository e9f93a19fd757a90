"""What coding agents send by default. Nothing in a history may end its chat."""

import asyncio
import base64
import json
import logging
from unittest.mock import Mock

import anthropic
import openai
import pytest

from deployments.api import app
from deployments.api.reading import tasks
from deployments.api.reading.readers import Readers
from deployments.api.replies import writer
from harness.models.vision import as_file, noise
from preprocess.errors import RequestError
from preprocess.jobs import chats
from tests.chats import OWN, call, jobs_with, said, template
from tests.pipeline import Pipeline, app_of
from tests.pipeline import call as call_app
from tests.protocols import (
    CHAT_TOOL,
    MESSAGE_TOOL,
    QUESTION,
    RESPONSE_TOOL,
    message_events,
    named_events,
    response_events,
)

CHAT, RESPONSES, MESSAGES = ROUTES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
each_route = pytest.mark.parametrize("path", ROUTES)
PNG = as_file(noise(60, 40))
NOTE = "[Left out: an image that this model cannot read.]"


def body_of(path, messages=QUESTION, limit=32000, **fields):
    if path == RESPONSES:
        return {"input": messages, "max_output_tokens": limit} | fields
    return {"messages": messages, "max_tokens": limit} | fields


def prompt_of(path, messages=QUESTION, source=OWN["hermes"], **fields):
    jobs = jobs_with(source)
    return jobs.detokenize(jobs.job(body_of(path, messages, **fields), path).prompts[0].token_ids)


def text_part(path, words):
    return {"type": "input_text" if path == RESPONSES else "text", "text": words}


def image_part(path, file=PNG):
    data = base64.b64encode(file).decode()
    if path == MESSAGES:
        return {"type": "image", "source": {"type": "base64", "data": data}}
    url = f"data:image/png;base64,{data}"
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url}
    return {"type": "image_url", "image_url": {"url": url}}


def with_result(path, parts):
    if path == RESPONSES:
        called = {"type": "function_call", "call_id": "a", "name": "note", "arguments": "{}"}
        return [
            *QUESTION,
            called,
            {"type": "function_call_output", "call_id": "a", "output": parts},
        ]
    if path == MESSAGES:
        used = said("assistant", [{"type": "tool_use", "id": "a", "name": "note"}])
        result = {"type": "tool_result", "tool_use_id": "a", "content": parts}
        return [*QUESTION, used, said("user", [result])]
    called = said("assistant", tool_calls=[call("a", "note", {})])
    return [*QUESTION, called, said("tool", parts, tool_call_id="a")]


@each_route
def test_an_output_limit_is_cut_to_the_room_that_is_left(pipeline, path):
    [prompt] = pipeline.reading.job(body_of(path), path).prompts
    assert len(prompt.token_ids) + prompt.sampling.max_tokens == 1024
    for counted_on in ({"ignore_eos": True}, {"truncate_prompt_tokens": -1}, {"min_tokens": 1020}):
        assert pipeline.post(path, body_of(path, **counted_on)).status == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_has_the_words_on_which_agents_compact(pipeline, stream):
    ask = {"model": "", "stream": stream}
    long, client = [said("user", "word " * 1100)], pipeline.client()
    for create, fields in (
        (client.chat.completions.create, body_of(CHAT, long)),
        (client.responses.create, body_of(RESPONSES, long)),
        (client.completions.create, {"prompt": long[0]["content"]}),
    ):
        with pytest.raises(
            openai.BadRequestError, match="maximum context length is 1024"
        ) as raised:
            create(**ask, **fields)
        assert raised.value.code == "context_length_exceeded"
    claude = pipeline.client(anthropic)
    size = claude.messages.count_tokens(model="", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError) as raised:
        claude.messages.create(**ask, **body_of(MESSAGES, long, 100))
    assert (
        raised.value.body["error"]["message"] == f"prompt is too long: {size} tokens > 1023 maximum"
    )


def knowing(*efforts):
    """As Qwen3.8's template, which refuses the others."""
    return (
        f"{{% set effort = reasoning_effort | default('{efforts[-1]}') %}}"
        f"{{% if effort not in {list(efforts)} %}}"
        "{{ raise_exception('Unexpected') }}{% endif %}"
        "Effort: {{ effort }}. " + OWN["hermes"]
    )


@each_route
@pytest.mark.parametrize(
    ("known", "nearest"),
    [
        (
            ("low", "medium", "xhigh"),
            {"none": "low", "minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"},
        ),
        (("none", "high"), {"none": "none", "minimal": "high", "max": "high", "own word": "high"}),
        (("own word", "low"), {"own word": "own word", "high": "low", 17: "low"}),
    ],
)
def test_an_effort_takes_the_nearest_that_the_template_knows(path, known, nearest):
    field = {RESPONSES: "reasoning", MESSAGES: "output_config"}.get(path)
    for wanted, given in nearest.items():
        hints = {field: {"effort": wanted}} if field else {"reasoning_effort": wanted}
        hints |= {"verbosity": "low", "text": {"verbosity": "low"}}
        assert prompt_of(path, source=knowing(*known), **hints).startswith(f"Effort: {given}.")


def test_gpt_oss_gets_only_the_efforts_that_it_was_trained_on():
    for wanted, given in {"max": "high", "minimal": "low", "own word": "medium"}.items():
        prompt = prompt_of(CHAT, source=template("gptoss.jinja"), reasoning_effort=wanted)
        assert f"Reasoning: {given}\n" in prompt


def test_the_history_can_change_the_effort_and_the_tools():
    source, other = knowing("low", "xhigh"), RESPONSE_TOOL | {"name": "other"}
    change = {"add": [{"definition": other}], "remove": [{"type": "function", "name": "note"}]}
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": change}
    prompt = prompt_of(RESPONSES, [update, *QUESTION], source, tools=[RESPONSE_TOOL])
    assert (prompt[:11], '"other"' in prompt, '"note"' in prompt) == ("Effort: low", True, False)

    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "note"}}
    passing = said("system", "For one turn.", clear_at="next_user_message")
    turns = [*QUESTION, said("system", [removal], output_config={"effort": "low"}), passing]
    prompt = prompt_of(MESSAGES, turns, source, tools=[MESSAGE_TOOL])
    assert (prompt[:11], "For one" in prompt, '"note"' in prompt) == ("Effort: low", True, False)
    assert "For one" not in prompt_of(MESSAGES, turns + QUESTION, source)


@pytest.mark.parametrize(
    ("path", "own", "hosted"),
    [
        (CHAT, CHAT_TOOL, {"type": "web_search"}),
        (RESPONSES, RESPONSE_TOOL, {"type": "shell", "environment": {"type": "container_auto"}}),
        (MESSAGES, MESSAGE_TOOL, {"type": "web_search_20250305", "name": "web_search"}),
    ],
)
def test_a_hosted_tool_is_left_out_with_one_log_line(pipeline, caplog, path, own, hosted):
    assert prompt_of(path, tools=[own, hosted]) == prompt_of(path, tools=[own])
    app._log_left_out.cache_clear()
    with caplog.at_level(logging.INFO, "rayloom"):
        answers = pipeline.post_all([(path, body_of(path, limit=1, tools=[own, hosted]))] * 2)
    assert [one.status for one in answers] == [200, 200]
    assert [hosted["type"] in line for line in caplog.messages] == [True]


def test_tools_that_the_makers_models_know_by_heart_are_described():
    editor = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}
    prompt = prompt_of(MESSAGES, tools=[editor, {"type": "bash_20250124", "name": "bash"}])
    listed = json.loads(prompt.removeprefix("TOOLS ").partition("\n")[0])
    found = {one["function"]["name"]: one["function"]["parameters"]["properties"] for one in listed}
    assert ("old_str" in found[editor["name"]], "command" in found["bash"]) == (True, True)
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    assert "start: hunk+" in prompt_of(
        RESPONSES, tools=[{"type": "custom", "name": "p", "format": grammar}]
    )


@pytest.mark.parametrize(
    ("path", "tool"), [(CHAT, CHAT_TOOL), (RESPONSES, RESPONSE_TOOL), (MESSAGES, MESSAGE_TOOL)]
)
def test_a_function_with_a_misspelt_type_is_not_taken_for_a_hosted_tool(path, tool):
    with pytest.raises(RequestError, match=r"^tools\.0: .*unknown type 'fnuction'"):
        prompt_of(path, tools=[tool | {"type": "fnuction"}])


def test_a_history_gives_no_more_text_than_it_has():
    long, berths = "word " * 200, {"type": "tool_reference", "name": "berths"}
    tool = {"name": "berths", "description": long, "input_schema": {}, "defer_loading": True}
    changes = [{"type": kind, "tool": berths} for kind in ("tool_removal", "tool_addition")] * 9
    turns = [*with_result(MESSAGES, [{long: [1, {"a": 2}] * 9}]), said("system", changes)]
    assert prompt_of(MESSAGES, turns, tools=[MESSAGE_TOOL, tool]).count(long) == 2


def test_two_tools_cannot_share_a_name():
    namespace = {"type": "namespace", "name": "crm", "tools": [RESPONSE_TOOL]}
    with pytest.raises(RequestError, match="both be called 'crm__note'"):
        prompt_of(RESPONSES, tools=[namespace, RESPONSE_TOOL | {"name": "crm__note"}])


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_tool_that_a_search_finds_is_callable_and_keeps_the_cached_prefix(path):
    found = {"name": "berths", "description": "Lists the berths."}
    if path == MESSAGES:
        before = [MESSAGE_TOOL]
        after = [MESSAGE_TOOL, found | {"input_schema": {}, "defer_loading": True}]
        history = with_result(path, [{"type": "tool_reference", "tool_name": "berths"}])
        assert prompt_of(path, tools=after) == prompt_of(path, tools=before)
        hosted_search = {"type": "tool_search_tool_regex_20251119"}
        assert "Lists the berths." in prompt_of(path, tools=[*after, hosted_search])
    else:
        before = after = [{"type": "tool_search", "execution": "client"}]
        search = {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "berths"}}
        output = {"type": "tool_search_output", "call_id": "a"}
        history = [*QUESTION, search, output | {"tools": [found | {"type": "function"}]}]
    first, later = prompt_of(path, tools=before), prompt_of(path, history, tools=after)
    assert (later.startswith(first), later.count("Lists the berths.")) == (True, 1)
    job = jobs_with(OWN["hermes"]).job(body_of(path, history, tools=after), path)
    assert "berths" in job.text.markup.tools


@each_route
def test_a_text_model_gets_a_note_for_a_tools_image(path):
    parts = [text_part(path, "Before"), image_part(path), text_part(path, "After")]
    assert f"TOOL:\nBefore\n{NOTE}\nAfter\n" in prompt_of(path, with_result(path, parts))


@each_route
def test_a_users_image_is_refused_only_while_the_user_can_take_it_back(path):
    pasted = said("user", [image_part(path)])
    assert NOTE in prompt_of(path, [pasted, *QUESTION])
    assert NOTE in prompt_of(path, [*with_result(path, "The image follows."), pasted])
    if path == MESSAGES:
        assert NOTE in prompt_of(path, [pasted])
    else:
        with pytest.raises(RequestError, match="takes no images"):
            prompt_of(path, [pasted, said("developer", "Be brief.")])


def test_a_text_file_is_read():
    data = base64.b64encode("\ufeffBerth 7: é".encode()).decode()
    for file in ({"file_data": f"data:text/csv;base64,{data}"}, {"file_data": data}):
        file["filename"] = "berths.txt"
        expected = "USER:\nfilename: berths.txt\nBerth 7: é\nEND"
        assert expected in prompt_of(RESPONSES, [said("user", [{"type": "input_file", **file}])])
        assert expected in prompt_of(CHAT, [said("user", [{"type": "file", "file": file}])])


@each_route
def test_a_vision_model_gets_a_note_for_each_image_of_a_tools_that_it_cannot_take(
    tiny_vision_models, monkeypatch, path
):
    monkeypatch.setattr("ray.put", lambda tiles: tiles)
    pipeline, jobs = Pipeline(tiny_vision_models("llava").name, keys={"max_images": 4}), []

    async def keep(self, exchange, prepared, writer):
        jobs.append(prepared.job)
        await writer.json([b"{}"])

    monkeypatch.setattr(app.Api, "_run", keep)
    good, cut_off, other = (image_part(path, one) for one in (PNG, PNG[:2000], b"<svg/>"))
    remote = {"type": "image_url", "image_url": "http://127.0.0.1/not/allowed.png"}
    note = text_part(path, NOTE)
    for sent, meant in (
        ([good, cut_off, other, good, remote], [note, note, note, good, note]),
        ([cut_off], [note]),
    ):
        for parts in (sent, meant):
            assert pipeline.post(path, body_of(path, with_result(path, parts))).status == 200
        found, expected = (job.prompts[0] for job in jobs[-2:])
        assert found.token_ids.tolist() == expected.token_ids.tolist()
        assert len(found.images) == meant.count(good)


@each_route
@pytest.mark.parametrize("trouble", [None, "a broken image", "no engine yet"])
def test_a_chat_with_images_is_parsed_once(tiny_vision_models, monkeypatch, path, trouble):
    monkeypatch.setattr("ray.put", lambda tiles: tiles)
    pipeline, jobs, in_readers = Pipeline(tiny_vision_models("llava").name), [], []
    monkeypatch.setattr(tasks, "parse_object", parse := Mock(wraps=tasks.parse_object))
    monkeypatch.setattr(chats, "read_messages", read := Mock(wraps=chats.read_messages))
    files = [PNG, PNG[:2000]] if trouble == "a broken image" else [PNG]
    body = body_of(path, with_result(path, [image_part(path, file) for file in files]))

    async def as_a_reader_would(task):
        in_readers.append(task)
        return pipeline.reading._runner.run(task)

    async def keep(exchange, prepared, writer):
        jobs.append(prepared.job)
        await writer.json([b"{}"])

    async def ask():
        async with app_of([pipeline]) as (api, [actors]):
            api._readers, api._run = Readers([pipeline.setup]), keep
            api._readers._run_in_reader = as_a_reader_would
            if trouble == "no engine yet":
                await actors.kill_engine()
                actors.dispatcher.capacity = None
            request = asyncio.create_task(call_app(api, path, body))
            if trouble == "no engine yet":
                while not actors.dispatcher._waiters:
                    await actors.step()
                await actors.start_engine()
            return await request

    assert asyncio.run(ask()).status == 200
    assert (parse.call_count, read.call_count, len(jobs[0].prompts[0].images)) == (1, 1, 1)
    assert len(in_readers) == len(files)
    assert not any(base64.b64encode(PNG)[:200] in task.body for task in in_readers)


@each_route
@pytest.mark.parametrize("has_engine", [True, False])
def test_a_stream_that_waits_is_kept_alive_in_its_protocols_form(
    pipeline, monkeypatch, path, has_engine
):
    body = body_of(path, limit=3, stream=True, seed=0)
    expected = pipeline.post(path, body).body
    monkeypatch.setattr(writer, "_LONGEST_SILENCE_S", 0.01)
    kept_alive, events = [], writer.ReplyWriter.events
    monkeypatch.setattr(
        writer.ReplyWriter, "events", lambda *a, **k: kept_alive.append(0) or events(*a, **k)
    )

    async def wait_and_answer():
        async with app_of([pipeline]) as (api, [actors]):
            if not has_engine:
                await actors.kill_engine()
            request = asyncio.create_task(call_app(api, path, body))
            while len(kept_alive) < 4:  # noqa: ASYNC110 - nothing signals it
                await asyncio.sleep(0.01)
            if not has_engine:
                await actors.start_engine()
            return await actors.answer(request)

    answer = asyncio.run(wait_and_answer())
    if path == CHAT:
        assert answer.body.startswith(b": keep-alive\n\n" * 3)
        assert answer.body.count(b"data: ") == expected.count(b"data: ")
        return
    (response_events if path == RESPONSES else message_events)(answer.body)
    kinds, usual = (
        [event["type"] for event in named_events(one)] for one in (answer.body, expected)
    )
    sign = "response.in_progress" if path == RESPONSES else "ping"
    assert kinds[:4] == [usual[0], sign, sign, sign]
    assert [one for one in kinds if one != sign] == [one for one in usual if one != sign]
