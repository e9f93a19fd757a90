"""What one client's key keeps from another's, and the settings that narrow what clients get."""

import anthropic
import openai
import pytest

from tests.pipeline import Pipeline

PROMPT = list(range(5, 105))
HELLO = [{"role": "user", "content": "Hello " * 40}]
TOOL = {"type": "function", "function": {"name": "look"}}


def test_each_key_has_its_own_part_of_the_cache(small_model):
    pipeline = Pipeline(small_model.name, keys={"api_key": ["first \n", " pa$$word"]})

    def cached(key, **fields):
        client = pipeline.client(api_key=key)
        reply = client.completions.create(model="", prompt=PROMPT, max_tokens=1, extra_body=fields)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(key) for key in ("first", "pa$$word", "first", "pa$$word")] == [0, 0, 96, 96]
    assert [cached(key, cache_salt="a") for key in ("first", "pa$$word", "first")] == [0, 0, 96]

    def cached_on_messages(key):
        client = pipeline.client(anthropic, key)
        reply = client.messages.create(model="", messages=HELLO, max_tokens=1)
        return reply.usage.cache_read_input_tokens > 0

    assert [cached_on_messages(key) for key in ("first", "pa$$word", "first")] == [0, 0, 1]


def test_settings_that_turn_something_off_do_so(small_model):
    keys = {"enable_prompt_tokens_details": False, "enable_auto_tool_choice": False}
    client = Pipeline(small_model.name, keys=keys | {"scheduling_policy": "fcfs"}).client()

    def chat(**fields):
        return client.chat.completions.create(model="", messages=HELLO, max_tokens=1, **fields)

    assert chat(tools=[TOOL], tool_choice="none").usage.prompt_tokens_details is None
    with pytest.raises(openai.BadRequestError, match=r"tool_choice.*enable_auto_tool_choice"):
        chat(tools=[TOOL])
    with pytest.raises(openai.BadRequestError, match=r"priority.*fcfs"):
        chat(extra_body={"priority": -1})
