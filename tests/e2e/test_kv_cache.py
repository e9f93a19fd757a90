"""Small tiers and a prefill engine, under a real `serve run`."""

from itertools import count

import psutil
import pytest

from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY
from harness.serving import paced
from harness.serving.load import completion, in_background
from harness.serving.server import Server, wait_until

LONG = 400
_seeds = count()


def new_prompt(length):
    return random_prompts([length], SERVABLE_VOCABULARY, next(_seeds))[0]


@pytest.fixture(scope="module")
def server(small_model):
    with Server() as server:
        server.run_in_every_process(paced)
        server.environment["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"] = str(200 * 2**20)
        server.serve_run(
            model=small_model.name,
            dtype="float32",
            engine_cpus=0.25,
            num_gpu_blocks_override=400,
            max_num_batched_tokens=128,
            kv_offloading_size=2**-7,
            prefill_replicas=1,
            prefill_min_tokens=LONG,
            drain_s=0,
        )
        yield server


@pytest.fixture(autouse=True)
def _whole(server):
    wait_until(lambda: server.each("holds") == [1, 1, 1], 180)
    paced.set_shortest_step(server, 0)


def cached_tokens(server, reference, prompt, **fields):
    reply = server.complete(prompt, 4, **fields)
    assert reply.choices[0].token_ids == reference.greedy(prompt, 4)
    return reply.usage.prompt_tokens_details.cached_tokens


def wait_for_hits(server, tier, more_than=0):
    wait_until(lambda: server.metric("rayloom:kv_hits_total", tier=tier) > more_than, 20)
    assert server.metric("rayloom:kv_load_seconds_count", tier=tier) > 0
    assert server.metric("rayloom:kv_read_bytes_total", tier=tier) > 0


def fill(server, tokens):
    for _ in range(-(-tokens // (8 * 320))):
        server.complete([new_prompt(320) for _ in range(8)], 1)


def test_a_prefix_sinks_through_the_tiers_and_never_to_disk(server, small_model):
    prompt = new_prompt(321)
    assert cached_tokens(server, small_model, prompt) == 0
    fill(server, 400 * 16)
    assert cached_tokens(server, small_model, prompt) == 320
    wait_for_hits(server, "host")
    device, host = (
        server.metric("rayloom:kv_tier_capacity_bytes", tier=tier) for tier in ("device", "host")
    )
    fill(server, int(400 * 16 * (1 + host / device)))
    spilled = server.ask_probe("spilled_by_a_flood")
    assert spilled["flood"] > 0 == spilled["store"]
    assert cached_tokens(server, small_model, prompt, cache_salt="another") == 0
    assert cached_tokens(server, small_model, prompt) == 320
    wait_for_hits(server, "store")


def test_a_long_prompt_is_computed_by_the_prefill_engine_or_else_by_its_own(server, small_model):
    assert cached_tokens(server, small_model, new_prompt(2 * LONG + 1)) == 0
    wait_for_hits(server, "prefill", 2 * LONG - 1)
    assert server.replicas()["Prefill"] == 1

    paced.set_shortest_step(server, 0.1)
    body = completion(prompt := new_prompt(4000), 4, return_token_ids=True)
    [prefill] = server.descendants("ray::PrefillActor")

    def computed():
        [own] = (one for one in server.engines() if one["pid"] == prefill.pid)
        return own["prefilled_tokens"]

    before = computed()
    with in_background(server.url, [body], 1) as outcomes:
        wait_until(lambda: computed() > before + 1000)
        for victim in prefill, *server.descendants("ray::KVStore"):
            victim.kill()
        paced.set_shortest_step(server, 0)
    assert outcomes[0].token_ids[0] == small_model.greedy(prompt, 4)
    assert cached_tokens(server, small_model, new_prompt(LONG + 1)) == 0


def test_a_removed_engine_hands_over_its_requests_and_its_cache(server, small_model):
    server.scale("Engine", 2)
    wait_until(lambda: server.each("holds") == [1] * 4, 180)
    prompts = [new_prompt(161) for _ in range(4)]
    assert [cached_tokens(server, small_model, one) for one in prompts] == [0] * 4
    paced.set_shortest_step(server, 0.1)
    bodies = [completion(new_prompt(99), 500, return_token_ids=True) for _ in range(4)]
    with in_background(server.url, bodies, 4) as outcomes:
        wait_until(lambda: sorted(server.each("running")) == [0, 2, 2])
        engines = [psutil.Process(one["pid"]) for one in server.engines()]
        server.scale("Engine", 1)
        wait_until(lambda: not all(one.is_running() for one in engines))
        paced.set_shortest_step(server, 0)
    assert all(one.token_ids[0] == small_model.greedy(one.body["prompt"], 500) for one in outcomes)
    assert [cached_tokens(server, small_model, one) for one in prompts] == [160] * 4
    wait_until(
        lambda: server.metric("rayloom:recomputed_tokens_bucket", cause="moved", le="16") == 2
    )
    assert server.metric("rayloom:recomputed_tokens_count", cause="moved") == 2
