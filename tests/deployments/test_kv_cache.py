"""KV that goes from one engine to another: straight, through the store, or as it is computed."""

import asyncio

import pytest

from deployments.engines.cache import EngineCache
from deployments.kv import store_client
from deployments.transport.endpoint import HolderStatus
from engine.messages import Abort
from engine.scheduling import fetches
from harness.engine.driving import random_prompts
from harness.models.adapters import save_adapter
from harness.models.vision import chat, noise
from tests.deployments.kv_cluster import kv_cluster
from tests.deployments.loops import in_event_loop
from tests.engine.test_images import greedy, job_for

# A hybrid's checkpoint for a prompt of 75 tokens is at 64.
PROMPT, QUESTION, *OTHERS = random_prompts([75, 9, 90, 90, 90, 90])
SAVED, BLOCK = 64, 8
FIRST = {"prompt": PROMPT, "max_tokens": 1}
JOB = {"prompt": PROMPT[:SAVED] + QUESTION, "max_tokens": 12}
HYBRIDS = "granitemoehybrid", "nemotron_h", "qwen3_next"
every_kind = pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"kv_cache_dtype": "fp8"}),
        ("mistral", {}),
        ("gemma2", {}),
        ("qwen3_5_text", {}),
        ("qwen3_5_text", {"ranks": 2}),
        *(pytest.param(name, {}, marks=pytest.mark.long) for name in HYBRIDS),
    ],
    ids=["full", "fp8", "window", "window and full", "state and full", "two ranks", *HYBRIDS],
)


async def truth(cluster, reference, settings, job=JOB):
    """transformers has no FP8 cache, so that takes an engine with no other tier."""
    if "kv_cache_dtype" not in settings:
        return reference.greedy(job["prompt"], job["max_tokens"])
    alone = await cluster.add(reference.name, kv_offloading_size=0, **settings)
    return (await cluster.ask(alone, **job))[0]


@every_kind
@in_event_loop
async def test_a_prefix_comes_from_a_peer_and_then_from_the_store(tiny_family, family, settings):
    reference = tiny_family(family)
    async with kv_cluster() as cluster:
        first, second, third = [await cluster.add(reference.name, **settings) for _ in range(3)]
        expected = await truth(cluster, reference, settings), len(QUESTION)
        await cluster.ask(first, **FIRST)
        # So that the pages land elsewhere than they were, and on what others have left.
        await cluster.ask(second, prompt=OTHERS[0], max_tokens=3)
        assert await cluster.ask(second, kv_source=first, **JOB) == expected
        await cluster.remove(first)
        await cluster.until(
            lambda: len(third.life.fetches.cluster.stored) == len(cluster.store._by_key)
        )
        assert await cluster.ask(third, kv_source=first, **JOB) == expected
        hits = [+one.life.hits_by_tier for one in (second, third)]
        assert hits == [{"engine": SAVED}, {"store": SAVED}]


@every_kind
@in_event_loop
async def test_a_moved_request_computes_one_block_at_most(tiny_family, family, settings):
    reference, job = tiny_family(family), {"prompt": PROMPT, "max_tokens": 80}
    async with kv_cluster(store_bytes=0) as cluster:
        old, new = [await cluster.add(reference.name, **settings) for _ in range(2)]
        expected = await truth(cluster, reference, settings, job)
        number = await cluster.send(old, **job)
        await cluster.until(lambda: len(cluster.output(old, number)[0]) >= 47)
        await old.deliver([Abort([number])])
        # The engine is past the end of a block, of which the last tokens were not delivered.
        found = await cluster.ask(new, kv_source=old, outputs={0: expected[:42]}, **job)
        assert found == (expected[42:], (len(PROMPT) + 42) % BLOCK)


@every_kind
@in_event_loop
async def test_a_prefill_engine_computes_all_but_the_end(tiny_family, family, settings):
    reference, settings = tiny_family(family), settings | {"max_num_batched_tokens": 16}
    async with kv_cluster(store_bytes=0) as cluster:
        decode = await cluster.add(reference.name, **settings)
        prefill = await cluster.add(reference.name, **settings)
        tokens, computed = await cluster.ask(decode, prefill_engine=prefill, **JOB)
        assert tokens == await truth(cluster, reference, settings)
        assert computed <= 2 * BLOCK
        assert decode.life.counters.prefix_cache_hits == 0


@in_event_loop
async def test_a_prefill_engine_takes_what_the_decoding_engine_has(tiny_llama):
    async with kv_cluster(store_bytes=0) as cluster:
        decode, prefill = await cluster.add(tiny_llama.name), await cluster.add(tiny_llama.name)
        await cluster.ask(decode, **FIRST)
        job = {"prompt": PROMPT + OTHERS[0], "max_tokens": 5}
        found = await cluster.ask(decode, prefill_engine=prefill, **job)
        assert found == (tiny_llama.greedy(job["prompt"], 5), len(job["prompt"]) % BLOCK)
        assert prefill.life.counters.prefix_cache_hits == 72


@pytest.mark.parametrize("mishap", ["death", "abort"])
@in_event_loop
async def test_pages_come_chunk_by_chunk_until_a_death_or_an_abort(tiny_llama, mishap):
    async with kv_cluster(store_bytes=0) as cluster:
        decode = await cluster.add(tiny_llama.name)
        prefill = await cluster.add(tiny_llama.name, max_num_batched_tokens=2, max_num_seqs=1)
        prompt = OTHERS[0] + OTHERS[1]
        number = await cluster.send(decode, prefill_engine=prefill, prompt=prompt, max_tokens=5)
        await cluster.until(lambda: decode.life.kv.moves.host.allocators[0].num_cached >= 5)
        if mishap == "abort":
            await decode.deliver([Abort([number])])
            await cluster.until(lambda: not prefill.life.sequences)
            assert prefill.life.counters.prefilled_tokens < len(prompt)
            return
        cluster.kill(prefill)
        await cluster.until(lambda: cluster.output(decode, number)[1])
        assert cluster.output(decode, number)[0] == tiny_llama.greedy(prompt, 5)
        assert 2 * BLOCK < decode.life.counters.prefilled_tokens <= len(prompt) - 5 * BLOCK


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
@in_event_loop
async def test_images_and_adapters_move_and_each_partition_finds_only_its_own(
    tiny_vision_models, tiny_llama, tmp_path, family
):
    seer, tuned = tiny_vision_models(family), save_adapter(tiny_llama, tmp_path, 0)
    async with kv_cluster(store_bytes=0) as cluster:
        chats = [chat([noise(50, 40, seed), "What is it? " * 20]) for seed in range(2)]
        (seen, vision), (unseen, _) = [await asyncio.to_thread(job_for, seer, one) for one in chats]
        first, second = [await cluster.add(seer.name, vision=vision) for _ in range(2)]
        await cluster.ask(first, **seen)
        tokens, computed = await cluster.ask(second, kv_source=first, **unseen)
        assert (tokens, computed > 32) == (greedy(seer, chats[1]), True)
        tokens, computed = await cluster.ask(second, kv_source=first, **seen)
        assert (tokens, computed <= BLOCK) == (greedy(seer, chats[0]), True)

        first, second = [await cluster.add(tiny_llama.name, enable_lora=True) for _ in range(2)]
        await cluster.ask(first, adapter=tuned.adapter, salt=b"ours", **FIRST)
        for reference, adapter, salt, computed in [
            (tiny_llama, None, b"ours", len(JOB["prompt"])),
            (tuned, tuned.adapter, b"theirs", len(JOB["prompt"])),
            (tuned, tuned.adapter, b"ours", len(QUESTION)),
        ]:
            found = await cluster.ask(second, kv_source=first, adapter=adapter, salt=salt, **JOB)
            assert found == (reference.greedy(JOB["prompt"], 12), computed)


@pytest.mark.parametrize(
    "other", [{"model_id": "another commit"}, {"dtype": "bfloat16"}, {"ranks": 2}], ids=str
)
@in_event_loop
async def test_the_pages_of_another_model_are_a_miss(tiny_llama, other):
    async with kv_cluster() as cluster:
        theirs, ours = (
            await cluster.add(tiny_llama.name, **other),
            await cluster.add(tiny_llama.name),
        )
        await cluster.ask(theirs, **FIRST)
        await cluster.during(theirs._cache.hand_over())
        assert cluster.store._size
        found = await cluster.ask(ours, kv_source=theirs, **JOB)
        assert found == (tiny_llama.greedy(JOB["prompt"], 12), len(JOB["prompt"]))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("damage", ["lost", "cut short", "dead store"])
@in_event_loop
async def test_a_page_that_any_rank_lacks_is_a_miss(tiny_llama, ranks, damage):
    async with kv_cluster() as cluster:
        first, second = [await cluster.add(tiny_llama.name, ranks) for _ in range(2)]
        await cluster.ask(first, **FIRST)
        await cluster.remove(first)
        await cluster.until(lambda: second.life.fetches.cluster.stored)
        [stored], damaged = cluster.store._parcels, asyncio.Future()
        if damage == "cut short":
            damaged.set_result(stored.parcel.parts[-1].result()[..., :-4])
        else:
            damaged.set_exception(store_client.RayError())
        stored.parcel.parts[-1] = damaged
        if damage == "dead store":
            cluster.store_handle.kill()
            cluster.new_store()
        found = await cluster.ask(second, **JOB)
        assert found == (tiny_llama.greedy(JOB["prompt"], 12), len(JOB["prompt"]))
        await cluster.until(lambda: second.life.fetches.cluster.store is cluster.store_handle)


@in_event_loop
async def test_a_prefix_that_is_late_is_computed(tiny_llama, monkeypatch):
    monkeypatch.setattr(fetches, "_GRACE_S", 0.05)
    async with kv_cluster(store_bytes=0) as cluster:
        first, second = await cluster.add(tiny_llama.name), await cluster.add(tiny_llama.name)
        await cluster.ask(first, **FIRST)
        first.is_frozen = True
        found = await cluster.ask(second, kv_source=first, **JOB)
        assert found == (tiny_llama.greedy(JOB["prompt"], 12), len(JOB["prompt"]))


@in_event_loop
async def test_a_crowd_of_requests_shares_its_calls(tiny_llama):
    async with kv_cluster(store_bytes=0) as cluster:
        first, second = await cluster.add(tiny_llama.name), await cluster.add(tiny_llama.name)
        for prompt in OTHERS:
            await cluster.ask(first, prompt=prompt, max_tokens=1)
        reads, read = [], first.read
        first.read = lambda *given: reads.append(given) or read(*given)
        jobs = [
            {"prompt": [*prompt, end], "max_tokens": 1} for prompt in OTHERS for end in range(9)
        ]
        numbers = [await cluster.send(second, kv_source=first, **job) for job in jobs]
        await cluster.until(lambda: all(cluster.output(second, one)[1] for one in numbers))
        assert len(reads) <= 2
        assert second.life.counters.prefix_cache_hits == 88 * len(jobs)


@in_event_loop
async def test_pages_sink_through_the_tiers_and_the_store_evicts_by_use(tiny_llama):
    prompts = random_prompts([81] * 26, seed=1)
    async with kv_cluster() as cluster:
        block = (await cluster.add(tiny_llama.name)).life.capacity.page_bytes[0]
    async with kv_cluster(store_bytes=120 * block) as cluster:
        sizes = {"num_gpu_blocks_override": 14, "kv_offloading_size": 100 * block / 2**30}
        engine = await cluster.add(tiny_llama.name, max_model_len=100, **sizes)

        async def computed(prompt):
            tokens, count = await cluster.ask(engine, prompt=prompt, max_tokens=2)
            assert tokens == tiny_llama.greedy(prompt, 2)
            await cluster.during(asyncio.sleep(0.03))
            assert cluster.store._size <= 120 * block
            return count

        assert [await computed(one) for one in prompts[:14]] == [81] * 14
        assert await computed(prompts[0]) == 1
        assert engine.life.hits_by_tier["store"] == 80
        assert [await computed(one) for one in prompts[14:]] == [81] * 12
        assert [await computed(one) for one in prompts[:2]] == [1, 81]


@in_event_loop
async def test_an_engine_that_holds_up_its_gpu_leaves_what_can_wait(tiny_llama, monkeypatch):
    monkeypatch.setattr(EngineCache, "holds_up_a_gpu", lambda _: True)
    monkeypatch.setattr(store_client, "_REST_S", 1000)
    async with kv_cluster() as cluster:
        block = (await cluster.add(tiny_llama.name)).life.capacity.page_bytes[0]
        sizes = {"num_gpu_blocks_override": 14, "kv_offloading_size": 100 * block / 2**30}
        engine = await cluster.add(tiny_llama.name, max_model_len=100, **sizes)
        for prompt in random_prompts([81] * 14):
            await cluster.ask(engine, prompt=prompt, max_tokens=2)
        await cluster.until(lambda: cluster.store._parcels)
        assert len(cluster.store._parcels) == 1
        assert engine._report(HolderStatus(holder=1)).contents is None
        assert engine._report(HolderStatus(holder=1, has_choice=True)).contents.gained
        await cluster.remove(engine)
        assert len(cluster.store._by_key) >= 100


@in_event_loop
async def test_a_new_engine_fetches_the_most_used_prefixes_as_it_starts(tiny_llama, monkeypatch):
    monkeypatch.setattr(store_client, "_PERIOD_S", 0.3)
    monkeypatch.setattr(store_client, "_DECAY", 1)
    async with kv_cluster() as cluster:
        first = await cluster.add(tiny_llama.name)
        for prompt in [*OTHERS, *[PROMPT] * 4]:
            await cluster.ask(first, prompt=prompt, max_tokens=1)
        await cluster.until(lambda: any(one.uses for one in cluster.store._parcels))
        cluster.kill(first)
        second = await cluster.add(tiny_llama.name)
        await cluster.until(lambda: second.life.kv.moves.host.allocators[0].num_cached)
        assert len(second._cache.contents().since(0).gained) == len(PROMPT) // BLOCK
        assert await cluster.ask(second, **JOB) == (tiny_llama.greedy(JOB["prompt"], 12), 9)
        assert +second.life.hits_by_tier == {"host": SAVED}
