"""A quantized Qwen3.5 with experts, in its vision wrapper, through a real server."""

import openai
import pytest

from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY
from harness.models.vision import chat, noise
from harness.serving import paced
from harness.serving.server import Server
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
    small_model.tokenizer.save_pretrained(folder / "packed")
    with Server() as server:
        server.run_in_every_process(paced)
        server.serve_run(model=str(folder / "packed"), dtype="float32", max_num_beams=8)
        yield server, reference


def test_a_next_turn_resumes_from_a_saved_state(served):
    (server, reference), (prompt, more) = served, random_prompts([70, 9])
    answer = server.complete(prompt, 30).choices[0].token_ids
    assert answer == reference.greedy(prompt, 30)
    turn = server.complete(prompt + answer + more, 8, n=2, temperature=1, top_k=1)
    assert [one.token_ids for one in turn.choices] == [
        reference.greedy(prompt + answer + more, 8)
    ] * 2
    assert turn.usage.prompt_tokens_details.cached_tokens == 96


def test_beams_equal_transformers(served):
    (server, reference), [prompt] = served, random_prompts([30], seed=1)
    beams = server.complete(prompt, 6, n=4, use_beam_search=True).choices
    assert [tuple(one.token_ids) for one in beams] == [
        ids for ids, _ in reference.beams(prompt, 4, 6)
    ]


def test_text_is_served_and_images_are_refused_by_name(served):
    create = served[0].client.chat.completions.create
    assert create(model="", messages=chat(["Hello"]), max_tokens=3).usage.completion_tokens
    with pytest.raises(openai.BadRequestError, match="lacks the vision tower of qwen3_5_moe"):
        create(model="", messages=chat(["Hello", noise(20, 20)]), max_tokens=3)


def test_a_stream_goes_on_after_its_engine_dies(served):
    (server, reference), [prompt], tokens = served, random_prompts([20], seed=2), []
    paced.set_shortest_step(server, 0.05)
    for number, chunk in enumerate(server.complete(prompt, 120, stream=True)):
        tokens += chunk.choices[0].token_ids
        if number == 5:
            engine = busiest(server.engines(), "running")
            assert server.total("running") == 1
            engine.kill()
    assert tokens == reference.greedy(prompt, 120)
