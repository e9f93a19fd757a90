"""What the Responses and Messages routes must do, as their makers' SDKs see it.

The checks take clients, so that they run both on a `Pipeline` and on a real server.
"""

import json
from typing import Literal

import anthropic.types
import openai.types.responses
from pydantic import BaseModel, Field, TypeAdapter

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
_SAMPLED = {"seed": 3, "temperature": 0.8}
_RESPONSE_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
_MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    country: str = Field(max_length=12)


_SCHEMA = Capital.model_json_schema()
FUNCTION = {"name": "note", "description": "Notes a capital.", "parameters": _SCHEMA}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
RESPONSE_TOOL = {"type": "function"} | FUNCTION
MESSAGE_TOOL = {"name": "note", "description": "Notes a capital.", "input_schema": _SCHEMA}


def named_events(stream):
    """The data of each event in these bytes. Each must be named for its type."""
    events = []
    for frame in stream.decode().removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def response_events(stream):
    """An SDK's own reading lets a missing or mistyped field pass. This does not."""
    events = named_events(stream)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return list(map(_RESPONSE_EVENT.validate_python, events))


def message_events(stream):
    events = (event for event in named_events(stream) if event != {"type": "ping"})
    return list(map(_MESSAGE_EVENT.validate_python, events))


def chat(client, messages, max_tokens, extra=_SAMPLED, **fields):
    return client.chat.completions.create(
        model="", messages=messages, max_tokens=max_tokens, extra_body=extra, **fields
    )


def check_response_text(client):
    system = [{"role": "system", "content": "Be brief."}]
    expected = chat(client, system + QUESTION, 12, logprobs=True, top_logprobs=2)
    [choice], text = expected.choices, expected.choices[0].message.content
    ask = {"model": "", "instructions": "Be brief.", "input": QUESTION[0]["content"]}
    ask |= {"max_output_tokens": 12, "top_logprobs": 2, "store": True, "extra_body": _SAMPLED}
    response = client.responses.create(**ask)
    openai.types.responses.Response.model_validate(response.to_dict())
    assert (response.output_text, response.store) == (text, False)
    assert response.status == {"length": "incomplete", "stop": "completed"}[choice.finish_reason]
    counts = expected.usage.prompt_tokens, expected.usage.completion_tokens
    assert (response.usage.input_tokens, response.usage.output_tokens) == counts
    # The chat route also scores the token that ends the answer.
    scored = choice.logprobs.content[: counts[1] - (choice.finish_reason == "stop")]
    found = response.output[0].content[0].logprobs
    assert [one.bytes for one in found] == [one.bytes for one in scored]
    assert all(abs(a.logprob - b.logprob) < 1e-3 for a, b in zip(found, scored, strict=True))
    counted = client.responses.input_tokens.count(input=ask["input"], instructions="Be brief.")
    assert counted.input_tokens == counts[0]

    with client.responses.stream(**ask) as stream:
        events = list(stream)
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert deltas[-1].snapshot == events[-1].response.output_text == text
    assert [one.token for event in deltas for one in event.logprobs] == [one.token for one in found]
    with client.responses.with_streaming_response.create(**ask, stream=True) as raw:
        assert [one.type for one in response_events(raw.read())] == [one.type for one in events]


def check_parsed_response(client):
    ask = {"model": "", "input": QUESTION, "text_format": Capital, "extra_body": _SAMPLED}
    expected = client.chat.completions.parse(
        model="", messages=QUESTION, response_format=Capital, extra_body=_SAMPLED
    )
    assert isinstance(parsed := expected.choices[0].message.parsed, Capital)
    assert client.responses.parse(**ask).output_parsed == parsed
    with client.responses.stream(**ask) as stream:
        assert stream.get_final_response().output_parsed == parsed


def chat_round_trip(client):
    """The call that the chat route makes, and its reply once it has that call's result."""
    named = {"type": "function", "function": {"name": "note"}}
    calling = chat(client, QUESTION, 200, tools=[CHAT_TOOL], tool_choice=named).choices[0].message
    [call] = calling.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "Noted."}
    history = [*QUESTION, calling.to_dict(), result]
    return call.function, chat(client, history, 8, tools=[CHAT_TOOL], tool_choice="none")


def check_response_round_trip(client):
    function, expected = chat_round_trip(client)
    ask = {"model": "", "tools": [RESPONSE_TOOL], "extra_body": _SAMPLED}
    first = ask | {"input": QUESTION, "tool_choice": {"type": "function", "name": "note"}}
    with client.responses.stream(**first) as stream:
        [streamed] = stream.get_final_response().output
    with client.responses.with_streaming_response.create(**first, stream=True) as raw:
        pieces = [one.delta for one in response_events(raw.read()) if hasattr(one, "delta")]
    [call] = client.responses.create(**first).output
    assert (call.name, call.arguments) == (function.name, function.arguments)
    assert streamed.arguments == "".join(pieces) == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noted."}
    history = [*QUESTION, call, result]
    answer = client.responses.create(**ask, input=history, tool_choice="none", max_output_tokens=8)
    assert answer.output_text == expected.choices[0].message.content
    assert answer.usage.input_tokens == expected.usage.prompt_tokens


def input_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def check_message_text(client, claude):
    expected = chat(client, [{"role": "system", "content": "Be brief."}, *QUESTION], 12)
    [choice], text = expected.choices, expected.choices[0].message.content
    prompt = {"model": "", "system": [{"type": "text", "text": "Be brief."}], "messages": QUESTION}
    ask = prompt | {"max_tokens": 12, "extra_body": _SAMPLED}
    message = claude.messages.create(**ask)
    anthropic.types.Message.model_validate(message.to_dict())
    assert [block.text for block in message.content] == [text]
    assert message.stop_reason == {"length": "max_tokens", "stop": "end_turn"}[choice.finish_reason]
    assert message.usage.output_tokens == expected.usage.completion_tokens
    assert input_tokens(message.usage) == expected.usage.prompt_tokens
    assert message.usage.cache_read_input_tokens >= 16
    assert claude.messages.count_tokens(**prompt).input_tokens == expected.usage.prompt_tokens

    with claude.messages.stream(**ask) as stream:
        assert "".join(stream.text_stream) == text
        final = stream.get_final_message()
    assert (final.stop_reason, final.usage) == (message.stop_reason, message.usage)
    with claude.messages.with_streaming_response.create(**ask, stream=True) as raw:
        first, *_, last = message_events(raw.read())
    assert (first.message.usage.input_tokens, last.type) == (
        final.usage.input_tokens,
        "message_stop",
    )

    stop = text[len(text) // 2 :][:3]
    stopped = claude.messages.create(**ask, stop_sequences=["never said", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text == text.partition(stop)[0]


def check_parsed_message(claude):
    class City(BaseModel):
        name: Literal["Paris", "Rome"]

    ask = {"model": "", "messages": QUESTION, "max_tokens": 200, "extra_body": _SAMPLED}
    assert isinstance(
        parsed := claude.messages.parse(**ask, output_format=City).parsed_output, City
    )
    with claude.messages.stream(**ask, output_format=City) as stream:
        assert stream.get_final_message().parsed_output == parsed


def check_message_round_trip(client, claude):
    function, expected = chat_round_trip(client)
    ask = {"model": "", "tools": [MESSAGE_TOOL], "extra_body": _SAMPLED}
    first = ask | {"messages": QUESTION, "max_tokens": 200}
    first["tool_choice"] = {"type": "tool", "name": "note"}
    with claude.messages.stream(**first) as stream:
        [streamed] = stream.get_final_message().content
    with claude.messages.with_streaming_response.create(**first, stream=True) as raw:
        assert message_events(raw.read())[-2].delta.stop_reason == "tool_use"
    [call] = (message := claude.messages.create(**first)).content
    assert (message.stop_reason, call.name) == ("tool_use", function.name)
    assert call.input == streamed.input == json.loads(function.arguments)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Noted."}
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    answer = claude.messages.create(
        **ask, messages=QUESTION + turns, max_tokens=8, tool_choice={"type": "none"}
    )
    assert answer.content[0].text == expected.choices[0].message.content
    assert input_tokens(answer.usage) == expected.usage.prompt_tokens
