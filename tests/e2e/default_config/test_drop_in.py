"""What code written for OpenAI or vLLM does, through the `openai` client, on SmolLM2."""

import asyncio
import json
import subprocess
from itertools import product
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from harness.engine.beams import ITEMS, assert_same_beams, exhaustive
from harness.models.text import SMOLLM
from harness.serving.server import BIN
from tests.e2e.prompts import TEXTS

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = {"model": SMOLLM, "temperature": 0, "max_tokens": 80}


class Weather(BaseModel):
    """Gives the weather in a city."""

    city: str = Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


def test_parse_and_a_tool_round_trip(server):
    chats = server.client.chat.completions
    [parsed] = chats.parse(**GREEDY, messages=QUESTION, response_format=Weather).choices
    assert isinstance(parsed.message.parsed, Weather)

    tools = {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    [asking] = chats.parse(**GREEDY, messages=QUESTION, **tools, tool_choice="required").choices
    [call] = asking.message.tool_calls
    assert (asking.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Weather)
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Paris."}
    messages = [*QUESTION, asking.message, result]
    [answer] = chats.create(**GREEDY, messages=messages, **tools, tool_choice="none").choices
    assert "17" in answer.message.content


def test_the_async_client_streams_calls_and_reads_errors(server):
    async def session():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            ask = GREEDY | {"messages": QUESTION}
            named = {"type": "function", "function": {"name": "Weather"}}
            tools = {"tools": [openai.pydantic_function_tool(Weather)], "tool_choice": named}
            async with client.chat.completions.stream(**ask, **tools) as stream:
                streamed, parsed, text = await asyncio.gather(
                    stream.get_final_completion(),
                    client.chat.completions.parse(**ask, response_format=Weather),
                    client.completions.create(**GREEDY, prompt="1, 2, 3, 4,", stop=", 7"),
                )
            structure = {"json": {"contains": {"const": 1}}}
            with pytest.raises(openai.BadRequestError, match="contains"):
                await client.chat.completions.create(
                    **ask, extra_body={"structured_outputs": structure}
                )
        return streamed.choices[0].message, parsed.choices[0].message, text.choices[0].text

    calling, parsed, text = asyncio.run(session())
    assert type(calling.tool_calls[0].function.parsed_arguments) is type(parsed.parsed) is Weather
    assert text == " 5, 6"


def test_prompt_scores_equal_transformers(server, smollm):
    prompts = [smollm.tokenizer.encode(text) for text in TEXTS[1:5]]
    server.complete(prompts, 1)
    for prompt, choice in zip(
        prompts, server.complete(prompts, 1, echo=True, logprobs=1).choices, strict=True
    ):
        tokens = prompt + choice.token_ids
        expected = smollm.logits(prompt).log_softmax(1)[range(len(prompt)), tokens[1:]].tolist()
        assert choice.logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-3)
        assert choice.logprobs.token_logprobs[-1] == max(choice.logprobs.top_logprobs[-1].values())


def test_fifty_beams_over_a_large_catalogue_are_distinct_members(server):
    colours, things = (
        ("red", "dark red", "blue", "green", "black"),
        ("cup", "cupboard", "hat", "loom"),
    )
    items = [
        f"{colour} {thing} {number}"
        for colour, thing, number in product(colours, things, range(5000))
    ]
    fields = {"use_beam_search": True, "structured_outputs": {"choice": items}}
    choices = server.client.chat.completions.create(
        model=SMOLLM, messages=QUESTION, n=50, extra_body=fields
    ).choices
    assert len(items) == 100_000
    assert len({choice.message.content for choice in choices} & set(items)) == len(choices) == 50
    server.wait_until_idle()


def test_enough_beams_rank_a_small_catalogue_as_exhaustive_scoring_does(server, smollm):
    fields = {"use_beam_search": True, "structured_outputs": {"choice": ITEMS}, "ignore_eos": False}
    choices = server.complete("Say:", 16, n=12, **fields).choices
    found = [(tuple(choice.token_ids), choice.score) for choice in choices]
    assert_same_beams(found, exhaustive(smollm, "Say:", ITEMS, eos=2))


def test_a_dead_end_is_a_400_and_leaves_nothing(server):
    fields = {"structured_outputs": {"choice": ["the end"]}, "bad_words": ["end"]}
    with pytest.raises(openai.BadRequestError, match="has no item left"):
        server.complete("a", 5, ignore_eos=False, **fields)
    # A grammar's dead end is found only by the engine.
    fields = {"structured_outputs": {"regex": "[0-1]"}, "bad_words": ["0", "1"]}
    with pytest.raises(openai.BadRequestError, match="allow no next token"):
        server.complete("a", 5, ignore_eos=False, **fields)
    server.wait_until_idle()


def test_tokenize_detokenize_and_version(server, smollm):
    def post(path, **body):
        return json.loads(server.send(path, body)[2])

    tokens = smollm.tokenizer.encode("é 🦜<|im_end|>")
    assert post("/tokenize", prompt="é 🦜<|im_end|>", return_token_strs=True) == {
        "count": len(tokens),
        "max_model_len": 8192,
        "tokens": tokens,
        "token_strs": smollm.tokenizer.convert_ids_to_tokens(tokens),
    }
    assert post("/detokenize", tokens=tokens) == {"prompt": "é 🦜<|im_end|>"}
    chat = smollm.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert post("/tokenize", messages=QUESTION)["tokens"] == chat.input_ids
    assert json.loads(server.send("/version")[2]).keys() == {"version"}


def test_no_origin_is_allowed_by_default(server):
    _, headers, _ = server.send("/v1/models", headers={"Origin": "http://app.test"})
    assert "Access-Control-Allow-Origin" not in headers


def test_the_terminal_chat_keeps_its_history_and_survives_an_error(server):
    lines = ["Say hi.", "word " * 9000, "Say hi."]
    before = server.total("prefix_cache_queries")
    command = [
        BIN / "rayloom",
        "chat",
        "--url",
        server.url,
        "--system-prompt",
        "Answer in one word.",
    ]
    ran = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, timeout=300
    )
    assert (ran.returncode, ran.stderr.count("maximum context length")) == (1, 1)
    assert ran.stdout.count("\n") >= 2
    first = json.loads(
        server.send(
            "/tokenize",
            {
                "messages": [
                    {"role": "system", "content": command[-1]},
                    {"role": "user", "content": lines[0]},
                ]
            },
        )[2]
    )["count"]
    assert server.total("prefix_cache_queries") - before > 2 * first + 10
