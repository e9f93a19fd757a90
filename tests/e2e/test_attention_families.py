"""Latent attention and Gemma 4, each through a real server."""

import pytest

from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY
from harness.serving import paced
from harness.serving.server import Server
from tests.e2e.recovering import busiest
from tests.families import save_family

# In CI, `tests/engine/models` checks these models without a server.
pytestmark = pytest.mark.long
GEMMA = {"vocab_size_per_layer_input": SERVABLE_VOCABULARY}


@pytest.mark.parametrize(("name", "changes"), [("deepseek_v3", {}), ("gemma4_text", GEMMA)])
def test_turns_beams_and_an_engines_death(small_model, tmp_path, name, changes):
    reference = save_family(tmp_path, name, vocab_size=SERVABLE_VOCABULARY, **changes)
    small_model.tokenizer.save_pretrained(tmp_path)
    (prompt, more), tokens = random_prompts([70, 9]), []
    with Server() as server:
        server.run_in_every_process(paced)
        server.serve_run(model=str(tmp_path), dtype="float32", max_num_beams=8, block_size=16)
        answer = server.complete(prompt, 30).choices[0].token_ids
        assert answer == reference.greedy(prompt, 30)
        turn = server.complete(prompt + answer + more, 8)
        assert turn.choices[0].token_ids == reference.greedy(prompt + answer + more, 8)
        assert turn.usage.prompt_tokens_details.cached_tokens == 96

        beams = server.complete(more, 6, n=4, use_beam_search=True).choices
        expected = [ids for ids, _ in reference.beams(more, 4, 6)]
        assert [tuple(one.token_ids) for one in beams] == expected

        paced.set_shortest_step(server, 0.05)
        for number, chunk in enumerate(server.complete(more, 200, stream=True)):
            tokens += chunk.choices[0].token_ids
            if number == 5:
                engine = busiest(server.engines(), "running")
                assert server.total("running") == 1
                engine.kill()
        assert tokens == reference.greedy(more, 200)
