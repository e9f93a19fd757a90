"""SmolLM2 with every tier, and prefill engines that autoscale."""

from itertools import count

import pytest

from harness.engine.driving import random_prompts
from harness.serving.load import completion, in_background
from harness.serving.server import Server, wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]
STORY = "The weaver set up her loom, chose a red thread, and began to count the rows. "


def test_queued_prompts_add_a_prefill_engine_and_the_tokens_are_transformers(smollm):
    prompt = smollm.tokenizer.encode(STORY * 16)
    expected = smollm.greedy(prompt, 24)
    flood = (completion(random_prompts([300], seed=seed)[0], 1) for seed in count())
    with Server() as server:
        server.serve_run(
            dtype="float32",
            engine_cpus=0.25,
            num_gpu_blocks_override=120,
            kv_offloading_size=0.15,
            kv_store_size=2,
            prefill_replicas=1,
            prefill_max_replicas=2,
            prefill_min_tokens=200,
            prefill_target_tokens=400,
            upscale_delay_s=0,
        )
        wait_until(lambda: server.each("holds") == [1] * 3)
        assert server.complete(prompt, 24).choices[0].token_ids == expected
        with in_background(server.url, flood, users=4) as outcomes:
            wait_until(lambda: server.replicas()["Prefill"] == 2 and len(outcomes) > 30, 150)
        assert {one.error for one in outcomes} == {None}
        assert server.replicas()["Engine"] == 1
        reply = server.complete(prompt, 24)
        assert reply.choices[0].token_ids == expected
        assert reply.usage.prompt_tokens_details.cached_tokens > len(prompt) - 17
        for tier in "prefill", "store":
            wait_until(lambda tier=tier: server.metric("rayloom:kv_hits_total", tier=tier), 10)
