"""Granite 4, Nemotron-H and Qwen3-Next, each through a real server."""

import pytest

from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY
from harness.serving import paced
from harness.serving.server import Server
from tests.e2e.recovering import busiest
from tests.families import save_family

# In CI, `tests/engine/models` checks them without a server.
pytestmark = pytest.mark.long


@pytest.mark.parametrize("family", ["granitemoehybrid", "nemotron_h", "qwen3_next"])
def test_turns_beams_and_a_recovered_stream_equal_transformers(small_model, tmp_path, family):
    reference = save_family(tmp_path, family, vocab_size=SERVABLE_VOCABULARY)
    small_model.tokenizer.save_pretrained(tmp_path)
    prompt, more, other = random_prompts([70, 9, 20])
    with Server() as server:
        server.run_in_every_process(paced)
        server.serve_run(model=str(tmp_path), dtype="float32", max_num_beams=8)
        answer = server.complete(prompt, 30).choices[0].token_ids
        assert answer == reference.greedy(prompt, 30)
        turn = server.complete(prompt + answer + more, 8)
        assert turn.choices[0].token_ids == reference.greedy(prompt + answer + more, 8)
        assert turn.usage.prompt_tokens_details.cached_tokens == 96

        beams = server.complete(other, 6, n=4, use_beam_search=True).choices
        expected = [ids for ids, _ in reference.beams(other, 4, 6)]
        assert [tuple(one.token_ids) for one in beams] == expected

        paced.set_shortest_step(server, 0.05)
        tokens = []
        for number, chunk in enumerate(server.complete(other, 120, stream=True)):
            tokens += chunk.choices[0].token_ids
            if number == 5:
                engine = busiest(server.engines(), "running")
                assert server.total("running") == 1
                engine.kill()
        assert tokens == reference.greedy(other, 120)
