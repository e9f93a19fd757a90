"""Real models over HTTP: one that sees, and one that runs through its transformers class."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.beams import assert_same_beams
from tests.e2e.prompts import TEXTS
from tests.e2e.server import Server, wait_until
from tests.models import Reference
from tests.vision import SMOLVLM, VisionReference, as_file, chat, image_part, noise

GPT2 = "openai-community/gpt2"
# Strips, because a square image is 17 tiles, and each takes a CPU over a second.
WIDE, TALL = noise(333, 71), noise(61, 301, seed=1)


class TestSmolVlm:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        with Server() as server:
            # Fewer than a tile's 64 tokens, so chunks end inside every image.
            server.serve_run(model=SMOLVLM, max_num_batched_tokens=50)
            yield server

    @pytest.fixture(scope="class")
    @staticmethod
    def reference():
        return VisionReference(SMOLVLM)

    @staticmethod
    def ask(server, messages, max_tokens, **fields):
        fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | fields
        return server.client.chat.completions.create(
            model=SMOLVLM, messages=messages, max_tokens=max_tokens, extra_body=fields
        )

    @pytest.mark.parametrize(
        "messages",
        [
            chat([WIDE, "What colours are these?"]),
            chat(["Compare", WIDE, "with", TALL], ["They differ."], ["How?"]),
            chat(["What is a loom?"]),
        ],
        ids=["one", "several in an earlier turn", "none"],
    )
    def test_prompt_and_answer_equal_transformers(self, server, reference, messages):
        prompt, inputs = reference.inputs(messages)
        expected = reference.greedy(prompt, 12, **inputs)
        reply = self.ask(server, messages, 12)
        assert (reply.prompt_token_ids, reply.usage.prompt_tokens) == (prompt, len(prompt))
        assert reply.choices[0].token_ids == expected
        assert reply.choices[0].message.content == reference.tokenizer.decode(expected, True)

    def test_beams_equal_transformers(self, server, reference):
        messages = chat([WIDE, "Name a colour."])
        prompt, inputs = reference.inputs(messages)
        choices = self.ask(server, messages, 4, n=2, use_beam_search=True).choices
        beams = [(tuple(one.token_ids), one.score) for one in choices]
        assert_same_beams(beams, reference.beams(prompt, 2, 4, **inputs), tolerance=1e-3)

    def test_pixels_cross_the_object_store_and_leave_it(self, server):
        server.wait_until_idle()
        before = server.ask_probe("stored_objects")
        with server.client.chat.completions.create(
            model=SMOLVLM, messages=chat([WIDE]), stream=True, extra_body={"ignore_eos": True}
        ) as stream:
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
    def test_a_bad_image_is_named(self, server, source, error, why):
        with pytest.raises(error, match=why):
            self.ask(server, [{"role": "user", "content": [*map(image_part, [WIDE, source])]}], 1)


def test_gpt2_equals_transformers():
    with Server() as server:
        server.serve_run(wait=False, model=GPT2, max_num_batched_tokens=32)
        reference = Reference(GPT2)
        prompts = [reference.tokenizer.encode(text) for text in TEXTS]
        expected = [reference.greedy(prompt, 16) for prompt in prompts]
        server.wait_until_healthy()
        with ThreadPoolExecutor(len(TEXTS)) as users:
            choices = list(users.map(lambda text: server.complete(text, 16).choices[0], TEXTS))
        assert [choice.token_ids for choice in choices] == expected
        assert choices[1].text == reference.tokenizer.decode(expected[1])
        found = server.complete(prompts[1], 6, n=5, use_beam_search=True).choices
        beams = [(tuple(one.token_ids), one.score) for one in found]
        assert_same_beams(beams, reference.beams(prompts[1], 5, 6), tolerance=1e-3)
