"""The transport's bookkeeping. tests/e2e runs it across real processes."""

import asyncio
import time
from functools import wraps
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from deployments.config import Config
from deployments.engine import EngineActor
from deployments.transport.dispatcher import Dispatcher, GenerationFailed, Job, Prompt
from deployments.transport.fleet import Member
from engine.messages import Abort, SamplingParams
from postprocess.messages import Close, Delta, TextParams
from tests.engine.driving import request

JOB = Job([Prompt(np.array([5], np.int32), [5], SamplingParams(9))], 1, TextParams())


def in_event_loop(test):
    return wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


async def started_actor(model, **settings):
    settings |= {"device": "cpu", "engine_threads": torch.get_num_threads()}
    actor = EngineActor(1, Config(model=model.name, num_gpu_blocks_override=99, **settings), None)
    await actor.start()
    return actor


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@in_event_loop
async def test_a_client_that_stops_reading_is_cut_off_and_others_go_on(monkeypatch):
    member = Member(1)
    fleet = SimpleNamespace(ready=True, pick=lambda: member)
    monkeypatch.setattr("deployments.transport.dispatcher.Fleet", lambda *_: fleet)
    dispatcher = Dispatcher(Config(model="m", max_stream_buffer_bytes=5000), None, None)
    with dispatcher.run(JOB) as stalled, dispatcher.run(JOB) as reading:
        await member._unsent.take()
        reader = aiter(reading)
        for count in range(50):
            deltas = [
                Delta(one.first_id, "x" * 999, None, count, None, None)
                for one in (stalled, reading)
            ]
            dispatcher._route(deltas)
            assert await anext(reader) == deltas[1:]
        assert await member._unsent.take() == [Abort([stalled.first_id]), Close([stalled.first_id])]
        late_reader = aiter(stalled)
        assert len(await anext(late_reader)) == 5
        with pytest.raises(GenerationFailed, match="too slowly"):
            await anext(late_reader)
    assert member.open_sequences == 0
    assert not dispatcher._generation_of


@in_event_loop
async def test_one_fetch_takes_every_step_that_has_piled_up(tiny_llama):
    actor = await started_actor(tiny_llama)
    await actor.deliver([request([5, 6], 20)])

    async def finished():
        return len(actor._mailboxes[0].items) == 20

    await until(finished)
    assert (await actor.fetch(0)).token_ids.tolist() == tiny_llama.greedy([5, 6], 20)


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
    assert not await actor.hold(1, renewal=False)
    drain = asyncio.create_task(actor.drain())
    await asyncio.sleep(0)
    assert await actor.hold(2, renewal=False)
    await actor.release(2)
    assert not (await asyncio.wait([drain], timeout=0.3))[0]
    actor._sweep(before=time.monotonic())
    await drain
    with pytest.raises(TimeoutError, match="expired"):
        await actor.hold(1, renewal=True)


@pytest.mark.parametrize(
    ("launch", "report"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: time.sleep(2), "a step has run for more")],
    ids=["crashed", "hung"],
)
@in_event_loop
async def test_a_broken_engine_fails_its_health_check(tiny_llama, launch, report):
    actor = await started_actor(tiny_llama, engine_step_timeout_s=0.5)
    await actor.check_health()
    actor._engine.runner.launch = launch
    await actor.deliver([request([5], 5)])

    async def failing():
        [outcome] = await asyncio.gather(actor.check_health(), return_exceptions=True)
        return report in str(outcome)

    await until(failing)
    with pytest.raises((RuntimeError, TimeoutError)):
        await actor.hold(1, renewal=False)
