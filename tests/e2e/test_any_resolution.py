"""A tiny model of each family that takes images of any size, through a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.engine.beams import assert_same_beams
from harness.models.vision import chat, noise
from harness.serving import paced
from harness.serving.server import Server
from tests.e2e.recovering import busiest

# In CI, `tests/engine/test_images.py` checks these models without a server.
pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]
FAMILIES = "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "mistral3"
FAMILIES += "gemma4", "gemma4_unified"
ONE = chat([noise(333, 71), "What is it?"])
CHATS = [ONE, chat(["Hi"]), chat(["a", noise(9, 40, 1)], ["a cat"], [noise(64, 48, 2), "And?"])]


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tiny_vision_models):
    reference = tiny_vision_models(request.param)
    with Server() as server:
        server.run_in_every_process(paced)
        paced.set_shortest_step(server, 0)
        settings = {"max_num_batched_tokens": 16, "max_num_beams": 4, "engine_threads": 1}
        server.serve_run(model=reference.name, dtype="float32", **settings)
        yield server, reference


def ask(server, messages, max_tokens, stream=False, **fields):
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | fields
    return server.client.chat.completions.create(
        model="", messages=messages, max_tokens=max_tokens, stream=stream, extra_body=fields
    )


def test_prompts_answers_and_beams_equal_transformers(served):
    server, reference = served
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda messages: ask(server, messages, 12), CHATS))
    for messages, reply in zip(CHATS, replies, strict=True):
        prompt, inputs = reference.inputs(messages)
        assert reply.prompt_token_ids == prompt
        assert reply.choices[0].token_ids == reference.greedy(prompt, 12, **inputs)
    prompt, inputs = reference.inputs(ONE)
    found = ask(server, ONE, 4, n=3, use_beam_search=True)
    assert found.usage.prompt_tokens_details.cached_tokens > 0
    beams = [(tuple(one.token_ids), one.score) for one in found.choices]
    assert_same_beams(beams, reference.beams(prompt, 3, 4, **inputs), tolerance=1e-3)


def test_a_request_sets_the_size_of_its_images(served):
    server, reference = served
    if reference.model.config.model_type.startswith("gemma4"):
        smaller, larger = {"max_soft_tokens": 70}, {"max_soft_tokens": 140}
    elif reference.model.config.model_type == "mistral3":
        smaller, larger = ({"size": {"longest_edge": edge}} for edge in (24, 900))
    else:
        smaller, larger = ({"size": {"shortest_edge": 64, "longest_edge": n}} for n in (640, 10**6))
    prompt, inputs = reference.inputs(ONE, **smaller)
    reply = ask(server, ONE, 6, mm_processor_kwargs=smaller)
    assert reply.choices[0].token_ids == reference.greedy(prompt, 6, **inputs)
    counted = server.send("/tokenize", {"messages": ONE, "mm_processor_kwargs": smaller})[2]
    assert json.loads(counted)["tokens"] == reply.prompt_token_ids == prompt
    with pytest.raises(openai.BadRequestError, match="of the server's own mm_processor_kwargs"):
        ask(server, ONE, 1, mm_processor_kwargs=larger)


def test_a_stream_goes_on_after_its_engine_dies(served):
    (server, reference), tokens = served, []
    if reference.model.config.model_type != "qwen3_vl":
        pytest.skip("one family with offsets for its positions is enough")
    # The stream must outlast the look at the engines, however busy the machine is.
    paced.set_shortest_step(server, 0.5)
    for number, chunk in enumerate(ask(server, ONE, 100, stream=True)):
        tokens += getattr(chunk.choices[0], "token_ids", None) or []
        if number == 5:
            engine = busiest(server.engines(), "running")
            assert server.total("running") == 1
            engine.kill()
            paced.set_shortest_step(server, 0)
    prompt, inputs = reference.inputs(ONE)
    assert tokens == reference.greedy(prompt, 100, **inputs)
