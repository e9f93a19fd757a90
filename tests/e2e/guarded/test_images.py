"""Images over HTTP."""

import json

import openai
import pytest

from harness.engine.beams import assert_same_beams
from harness.models.vision import CHATS, TALL, WIDE, as_file, chat, image_part
from harness.serving import paced
from harness.serving.server import wait_until


def ask(server, messages, max_tokens, stream=False, **fields):
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | fields
    return server.client.chat.completions.create(
        model="", messages=messages, max_tokens=max_tokens, stream=stream, extra_body=fields
    )


@pytest.mark.parametrize("messages", CHATS.values(), ids=CHATS)
def test_prompt_and_answer_equal_transformers(server, reference, messages):
    prompt, inputs = reference.inputs(messages)
    expected = reference.greedy(prompt, 12, **inputs)
    reply = ask(server, messages, 12)
    assert (reply.prompt_token_ids, reply.usage.prompt_tokens) == (prompt, len(prompt))
    assert reply.choices[0].token_ids == expected
    assert reply.choices[0].message.content == reference.tokenizer.decode(expected, True)


def test_the_other_protocols_see_the_same_image(server):
    [message] = messages = chat([WIDE, "Name a colour."])
    expected, url = ask(server, messages, 8), message["content"][0]["image_url"]["url"]
    text, size = expected.choices[0].message.content, expected.usage.prompt_tokens
    more = {"model": "", "extra_body": {"temperature": 0, "ignore_eos": True}}

    parts = [{"type": "input_image", "image_url": url}, message["content"][1]]
    items = [{"role": "user", "content": parts}]
    response = server.client.responses.create(input=items, max_output_tokens=8, **more)
    assert (response.output_text, response.usage.input_tokens) == (text, size)

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts[0] = {"type": "image", "source": source}
    claude = server.anthropic_client.messages
    assert claude.create(messages=items, max_tokens=8, **more).content[0].text == text
    assert claude.count_tokens(model="", messages=items).input_tokens == size
    assert (
        json.loads(server.send("/tokenize", {"messages": messages})[2])["tokens"]
        == expected.prompt_token_ids
    )


def test_beams_equal_transformers(server, reference):
    messages = chat([WIDE, "Name a colour."])
    prompt, inputs = reference.inputs(messages)
    choices = ask(server, messages, 4, n=2, use_beam_search=True).choices
    beams = [(tuple(one.token_ids), one.score) for one in choices]
    assert_same_beams(beams, reference.beams(prompt, 2, 4, **inputs), tolerance=1e-3)


@pytest.fixture
def slow_steps(server):
    """So that a stream outlasts the seconds that counting the store takes."""
    paced.set_shortest_step(server, 0.1)
    yield
    paced.set_shortest_step(server, 0)


@pytest.mark.usefixtures("slow_steps")
def test_pixels_cross_the_object_store_and_leave_it(server):
    server.wait_until_idle()
    before = server.ask_probe("stored_objects")
    with ask(server, chat([WIDE]), None, stream=True) as stream:
        next(stream)
        assert server.ask_probe("stored_objects") == before + 1
    wait_until(lambda: server.ask_probe("stored_objects") == before, seconds=20)


@pytest.mark.parametrize(
    ("source", "error", "why"),
    [
        (as_file(TALL)[:200], openai.BadRequestError, "image 2 is broken"),
        ("file:///photo.png", openai.UnprocessableEntityError, "image 2 needs a data:"),
    ],
    ids=["broken", "disallowed"],
)
def test_a_bad_image_is_named(server, source, error, why):
    with pytest.raises(error, match=why):
        ask(server, [{"role": "user", "content": [*map(image_part, [WIDE, source])]}], 1)
