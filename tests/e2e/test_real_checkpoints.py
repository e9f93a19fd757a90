"""Models that are too large for CI. transformers needs 13 GiB for the larger."""

import pytest

from harness.models.text import Reference
from harness.serving.server import Server

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
QUESTIONS = "What is a loom?", "Write a Python function that reverses a list.", "Wie geht es dir?"


@pytest.mark.parametrize(
    "model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
)
def test_greedy_tokens_equal_transformers(model):
    reference = Reference(model)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = reference.tokenizer.apply_chat_template(chats, add_generation_prompt=True)[
        "input_ids"
    ]
    expected = [reference.greedy(prompt, 32) for prompt in prompts]
    del reference
    with Server() as server:
        server.serve_run(model=model, dtype="float32", max_model_len=2048, model_impl="native")
        assert [one.token_ids for one in server.complete(prompts, 32).choices] == expected
