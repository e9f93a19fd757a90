"""A quantized Qwen3.5 with experts and MTP, in its vision wrapper, through a real server.

The server has a second model, whose engine cannot start. That must disturb none of these tests.
"""

import openai
import pytest

from harness.engine.driving import random_prompts
from harness.models.heads import Mtp
from harness.models.text import SERVABLE_VOCABULARY
from harness.models.vision import chat, noise
from harness.serving import paced
from harness.serving.server import Server, wait_until
from tests.e2e.recovering import busiest
from tests.families import save_family
from tests.packing import pack

# In CI, `tests/engine/test_states.py` checks such a model without a server.
pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def served(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    plain = save_family(folder / "plain", "qwen3_5_moe", vocab_size=SERVABLE_VOCABULARY)
    reference = pack(plain, folder, "fp8-block")
    Mtp(plain.model).shaken().add_to(folder / "packed")
    small_model.tokenizer.save_pretrained(folder / "packed")
    with Server() as server:
        server.run_in_every_process(paced)
        broken = {"model": small_model.name, "served_model_name": "broken", "recovery_timeout_s": 1}
        broken |= {"max_model_len": 999, "num_gpu_blocks_override": 2}
        hybrid = {"model": str(folder / "packed"), "served_model_name": "hybrid"}
        hybrid["speculative_config"] = {"method": "qwen3_5_mtp", "adaptive": False}
        settings = {"dtype": "float32", "max_num_beams": 8, "engine_cpus": 0.5}
        server.serve_run(model=None, models=[broken, hybrid], **settings)
        yield server, reference


def complete(server, prompt, max_tokens, **fields):
    return server.complete(prompt, max_tokens, model="hybrid", **fields)


def test_a_next_turn_resumes_from_a_saved_state(served):
    (server, reference), (prompt, more) = served, random_prompts([70, 9])
    answer = complete(server, prompt, 30).choices[0].token_ids
    assert answer == reference.greedy(prompt, 30)
    turn = complete(server, prompt + answer + more, 8, n=2, temperature=1, top_k=1)
    assert [one.token_ids for one in turn.choices] == [
        reference.greedy(prompt + answer + more, 8)
    ] * 2
    assert turn.usage.prompt_tokens_details.cached_tokens == 96
    wait_until(lambda: server.metric("vllm:spec_decode_num_drafts_total", model_name="hybrid"), 10)


def test_beams_equal_transformers(served):
    (server, reference), [prompt] = served, random_prompts([30], seed=1)
    beams = complete(server, prompt, 6, n=4, use_beam_search=True).choices
    assert [tuple(one.token_ids) for one in beams] == [
        ids for ids, _ in reference.beams(prompt, 4, 6)
    ]


def test_text_is_served_and_images_are_refused_by_name(served):
    create = served[0].client.chat.completions.create
    assert create(model="hybrid", messages=chat(["Hello"]), max_tokens=3).usage.completion_tokens
    with pytest.raises(openai.BadRequestError, match="has no preprocessor_config"):
        create(model="hybrid", messages=chat(["Hello", noise(20, 20)]), max_tokens=3)


def test_a_stream_goes_on_after_its_engine_dies(served):
    (server, reference), [prompt], tokens = served, random_prompts([20], seed=2), []
    paced.set_shortest_step(server, 0.05)
    for number, chunk in enumerate(complete(server, prompt, 120, stream=True)):
        tokens += chunk.choices[0].token_ids
        if number == 5:
            engine = busiest(server.engines(), "running")
            assert server.total("running") == 1
            engine.kill()
    assert tokens == reference.greedy(prompt, 120)


def test_it_answers_also_once_serve_has_given_up_on_the_other_model(served):
    server, body = served[0], {"prompt": "a", "max_tokens": 1}
    wait_until(lambda: "The engine cannot start: Engine-broken: " in server.log)
    wait_until(lambda: server.ask_probe("deployments")["Engine-broken"] == "DEPLOY_FAILED", 300)
    replies = [
        server.send("/v1/completions", body | {"model": one}) for one in ("broken", "hybrid")
    ]
    assert [status for status, *_ in replies] == [503, 200]
    assert (server.is_healthy(), server.is_healthy("broken")) == (True, False)
