"""The transport's bookkeeping. tests/e2e runs it across real processes."""

import asyncio
import gc
import math
import pickle
import threading
import time
import zlib

import pytest
import torch

from deployments.config import Config
from deployments.engines.actor import EngineActor
from deployments.engines.log_lines import ModelLabel
from deployments.engines.rank import RankPlacement
from deployments.transport.endpoint import HolderStatus
from deployments.transport.generation import InFlightGeneration
from harness.engine.actors import WITHOUT_A_STORE
from harness.engine.driving import request
from preprocess.job import Job, Prompt
from tests.deployments.loops import in_event_loop


async def started_actor(model, **settings):
    settings |= {
        "inline_batch_bytes": 2**20,
        "device": "cpu",
        "dtype": "float32",
        "engine_threads": torch.get_num_threads(),
    }
    config = Config(model=model.name, num_gpu_blocks_override=99, **settings)
    no_tokens = zlib.compress(pickle.dumps([]))
    actor = EngineActor(
        1, config, ModelLabel("m"), None, no_tokens, RankPlacement(None, None), WITHOUT_A_STORE
    )
    await actor.start()
    gc.unfreeze()  # An actor has its process to itself, and a test does not.
    return actor


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@in_event_loop
async def test_one_fetch_takes_every_step_that_has_piled_up(tiny_llama):
    actor = await started_actor(tiny_llama)
    await actor.deliver([request([5, 6], 20)])

    async def finished():
        return len(actor._mailboxes[0].items) == 20

    await until(finished)
    assert pickle.loads(await actor.fetch(0)).token_ids.tolist() == tiny_llama.greedy([5, 6], 20)


@in_event_loop
async def test_an_engine_waits_for_a_pool_that_is_behind_but_not_for_one_that_is_gone(tiny_llama):
    actor, tokens = await started_actor(tiny_llama), []
    actor.most_unfetched, mailbox = 8, actor._mailboxes[0]
    mailbox.last_seen = math.inf
    await actor.deliver([request([5, 6], 200)])

    async def has_paused():
        return actor._paused_s > 0.2

    async def has_ended():
        return not actor._engine.snapshot.num_running

    await until(has_paused)
    assert actor._engine.snapshot.counters["generated_tokens"] < 100
    while len(tokens) < 100:
        parcel = await actor.fetch(0)
        tokens += pickle.loads(parcel).token_ids.tolist()
    assert tokens == tiny_llama.greedy([5, 6], 200)[: len(tokens)]
    mailbox.last_seen = -math.inf
    await until(has_ended)


@in_event_loop
async def test_prompts_count_as_load_and_decoding_only_by_its_slots(tiny_llama):
    actor = await started_actor(tiny_llama)
    await actor.deliver([request([5] * 150, 60)])
    await actor.fetch(0)
    of_the_prompt = actor._engine.prompt_s
    while actor._engine.snapshot.num_running:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert actor._engine.prompt_s == of_the_prompt > 0


@in_event_loop
async def test_an_engine_drops_the_work_of_a_pool_that_has_gone_silent(tiny_llama):
    actor = await started_actor(tiny_llama, max_num_seqs=1)
    await actor.deliver([request([5], 250, n=5000)])
    await actor.fetch(0)
    actor._sweep(before=time.monotonic())

    async def freed():
        stats = await actor.stats()
        return stats["waiting"] == stats["kv_blocks_used"] == 0

    await until(freed)
    assert (await actor.stats())["generated_tokens"] < 250 * 100


@in_event_loop
async def test_a_drain_waits_for_holds_and_an_expired_hold_cannot_be_renewed(tiny_llama):
    actor = await started_actor(tiny_llama)
    assert not (await actor.hold(HolderStatus(holder=1))).draining
    assert not await actor.drain()
    assert (await actor.hold(HolderStatus(holder=2))).draining
    await actor.release(2)
    assert not await actor.drain()
    actor._sweep(before=time.monotonic())
    await until(actor.drain)
    with pytest.raises(TimeoutError, match="expired"):
        await actor.hold(HolderStatus(holder=1, renewal=True))


@in_event_loop
async def test_a_holder_hears_of_the_others_load_and_of_each_change_of_contents_once(tiny_llama):
    actor = await started_actor(tiny_llama, max_num_seqs=9, kv_offloading_size=0)
    await actor.hold(HolderStatus(holder=1, sequences=30, queued_tokens=70))

    async def report_after(salts, version):
        for salt in salts:
            await actor.deliver([request([5] * 161, 1, salt=bytes([salt]))])
            await actor.fetch(0)
        return await actor.hold(HolderStatus(holder=2, sequences=5, contents_version=version))

    first = await report_after([0], 0)
    assert (first.sequences_of_others, first.queued_tokens_of_others, first.num_slots) == (
        30,
        70,
        9,
    )
    prompt = Prompt(token_ids=request([5] * 161, 1).prompt, tail=[], sampling=None)
    job = Job(prompts=[prompt], n=1, text=None, salt=bytes([0]))
    routed_by = InFlightGeneration("", job, 0, None).needs(16, first.short_context).prefix_hashes
    assert sorted(first.contents.gained) == sorted(routed_by)
    # They take every block.
    second = (await report_after(range(1, 11), first.contents.version)).contents
    assert {*second.lost} >= {*routed_by}
    assert (await report_after([], second.version)).contents == (second.version, [], [])


@in_event_loop
async def test_every_sequence_that_ends_is_timed(tiny_llama):
    actor, observed = await started_actor(tiny_llama, max_num_seqs=2), []
    actor._metrics.observe = lambda name, _: observed.append(name)
    await actor.deliver([request([5, 6], 3, n=5)])

    async def all_timed():
        return observed.count("vllm:request_decode_time_seconds") == 5

    await until(all_timed)
    assert actor._engine.snapshot.demand == 0


@in_event_loop
async def test_one_ingress_at_a_time_may_try_suspects(tiny_llama):
    actor = await started_actor(tiny_llama)
    turns = [(2, False), (1, True), (2, True), (1, True), (1, False), (2, True), (1, True)]
    reports = [
        await actor.hold(HolderStatus(holder=holder, has_suspects=has)) for holder, has in turns
    ]
    assert [report.may_try_suspects for report in reports] == [0, 1, 0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("launch", "report"),
    [
        (lambda _: 1 / 0, "ZeroDivisionError"),
        (lambda _: threading.Event().wait(), "a step has run for more"),
    ],
    ids=["crashed", "hung"],
)
@in_event_loop
async def test_a_broken_engine_fails_its_health_check(tiny_llama, launch, report):
    actor = await started_actor(tiny_llama, engine_step_timeout_s=0.5)
    await actor.check_health()
    actor._engine.executor.runner.launch = launch
    await actor.deliver([request([5], 5)])

    async def failing():
        [outcome] = await asyncio.gather(actor.check_health(), return_exceptions=True)
        return report in str(outcome)

    await until(failing)
    with pytest.raises((RuntimeError, TimeoutError)):
        await actor.hold(HolderStatus(holder=1))
