"""The dispatcher's decisions, with the test playing the actors."""

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from deployments.config import Config
from deployments.metrics.ledger import Answer, Trouble
from deployments.transport.dispatcher import Deployments, Dispatcher
from deployments.transport.endpoint import ActorStatus, Identity
from deployments.transport.failures import Failure, QueueFull, RetriesExhausted, Unavailable
from deployments.transport.replica_set import ReplicaLink
from engine.messages import Abort, Generate, SamplingParams, Team
from postprocess.messages import Close, Delta, TextParams
from preprocess.job import Job, Prompt
from tests.deployments.loops import in_event_loop
from tests.pipeline import MetricsByModel

# It finds nothing, so that a dispatcher has only the replicas that a test gives it.
NO_DIRECTORY = SimpleNamespace(followers=defaultdict(list))
DEPLOYMENTS = [Identity("app", name, "") for name in ("Engine", "Postprocess", "Prefill")]
_addresses = count(1)


def join(dispatcher, replicas, slots=128):
    """Give the set a replica that takes work."""
    replica = ReplicaLink(address := next(_addresses), 1 << address)
    replicas._replicas[replica.address] = replica
    replica.num_slots, replica.may_try_suspects = slots, True
    replica._step_tokens = 512
    hear(dispatcher, replica)
    return replica


def hear(dispatcher, replica, draining=False):
    replica.accepting = not draining
    if not draining:
        replica.open_until = time.monotonic()
    dispatcher.on_report(
        replica, ActorStatus(draining=draining, sequences_of_others=0, snapshot=None)
    )


def sent(replica):
    messages, replica._unsent.items = replica._unsent.items, []
    return messages


class Stage(AsyncExitStack):
    def __init__(self, **settings):
        super().__init__()
        config = Config(model="m", **settings)
        deployments = Deployments(*DEPLOYMENTS[: 3 if config.prefill_replicas else 2])
        self.reporter = MetricsByModel()
        self.dispatcher = Dispatcher(config, deployments, NO_DIRECTORY, self.reporter)
        self.pool = join(self.dispatcher, self.dispatcher._pool)

    def engine(self):
        engine = join(self.dispatcher, self.dispatcher._engines, slots=2)
        self.hear(self.pool)
        return engine

    def hear(self, replica, draining=False):
        hear(self.dispatcher, replica, draining)

    def kill(self, engine):
        del self.dispatcher._engines._replicas[engine.address]
        self.dispatcher.on_lost(engine)

    async def start(self, prompts=1, n=1, tokens=(5,), priority=0, team=None):
        sampling = SamplingParams(max_tokens=9)
        prompt = Prompt(token_ids=np.array(tokens, np.int32), tail=[5], sampling=sampling)
        job = Job(prompts=[prompt] * prompts, n=n, text=TextParams(), priority=priority)
        running = self.dispatcher.run("id", job, time.monotonic(), team)
        return await self.enter_async_context(running)

    def emit(self, generation, choice=0, token=7, text="x", finish=None):
        delta = Delta(generation.assignment.first_id + choice, text, [token], 1, finish, None)
        self.dispatcher._take_deltas([delta])
        return delta


async def read_all(generation):
    return [update async for batch in generation for update in batch]


@in_event_loop
async def test_a_client_that_stops_reading_is_cut_off_and_others_go_on():
    async with Stage(max_stream_buffer_bytes=5000) as stage:
        engine = stage.engine()
        stalled, reading = await stage.start(), await stage.start()
        stalled_ids, reader = [stalled.assignment.first_id], aiter(reading)
        for _ in range(50):
            if stalled.assignment:
                stage.emit(stalled, text="x" * 999)
            delta = stage.emit(reading, text="x" * 999)
            assert await anext(reader) == [(0, delta)]
        assert (sent(engine)[-1], sent(stage.pool)[-1]) == (Abort(stalled_ids), Close(stalled_ids))
        late_reader = aiter(stalled)
        assert len(await anext(late_reader)) == 5
        with pytest.raises(Failure, match="too slowly"):
            await anext(late_reader)
    assert engine.open_sequences == stage.pool.open_sequences == 0
    assert not stage.dispatcher._request_of


@in_event_loop
async def test_only_unfinished_choices_go_on_each_from_its_last_token():
    async with Stage() as stage:
        first = stage.engine()
        generation = await stage.start(prompts=2, n=3)
        for choice in (0, 1, 2, 3):
            stage.emit(generation, choice, finish="stop")
        late = stage.emit(generation, 4, token=11)
        stage.kill(first)
        [request] = sent(stage.engine())
        assert (request.n, request.outputs) == (3, {1: [11], 2: []})
        assert sent(stage.pool)[-1].outputs == request.outputs
        stage.dispatcher._take_deltas([late])
        stage.emit(generation, 4, finish="stop")
        stage.emit(generation, 5, finish="stop")
        assert [index for index, _ in await read_all(generation)] == [0, 1, 2, 3, 4, 4, 5]
    assert not stage.dispatcher._request_of


@in_event_loop
async def test_the_engines_of_one_dead_node_cost_a_request_one_retry():
    async with Stage(max_retries=1) as stage:
        doomed = [stage.engine() for _ in range(8)]
        generation = await stage.start()
        for engine in doomed:
            stage.kill(engine)
            stage.hear(stage.pool)
        assert stage.engine() is generation.assignment.engine


@in_event_loop
async def test_suspects_are_tried_one_at_a_time_and_only_the_killer_fails():
    async with Stage() as stage:
        engine = stage.engine()
        older, killer, younger = [await stage.start() for _ in range(3)]
        for _ in range(2):
            stage.kill(engine)
            engine = stage.engine()
        assert [bool(one.assignment) for one in (older, killer, younger)] == [False, False, True]
        stage.emit(younger)
        stage.kill(engine)
        with pytest.raises(RetriesExhausted, match="after 3 attempts"):
            await read_all(killer)
        stage.engine()
        for innocent in (older, younger):
            stage.emit(innocent, finish="length")
            assert await read_all(innocent)


@in_event_loop
async def test_a_request_that_keeps_killing_engines_between_tokens_is_given_up():
    async with Stage(max_retries=4) as stage:
        engine = stage.engine()
        generation = await stage.start()
        for _ in range(5):
            stage.emit(generation)
            stage.kill(engine)
            engine = stage.engine()
        assert not sent(engine)
        with pytest.raises(RetriesExhausted, match="after 5 attempts"):
            await read_all(generation)


@in_event_loop
async def test_waiting_for_an_engine_ends():
    async with Stage(recovery_timeout_s=0.1) as stage:
        engine = stage.engine()
        generation = await stage.start()
        stage.kill(engine)
        with pytest.raises(Unavailable):
            await stage.start()
        with pytest.raises(Unavailable):
            await read_all(generation)
    assert not stage.dispatcher._stranded


@in_event_loop
async def test_a_draining_engine_keeps_its_work_until_there_is_another():
    async with Stage(drain_s=0, max_retries=0) as stage:
        old = stage.engine()
        generation = await stage.start()
        stage.hear(old, draining=True)
        assert generation.assignment.engine is old
        new = stage.engine()
        stage.hear(old, draining=True)
        stage.hear(new)
        stage.hear(stage.pool)
        messages = sent(old) + sent(new)
        assert [type(message) for message in messages] == [Generate, Abort, Generate]
        assert (messages[-1].kv_source, old.num_borrowers) == (old.address, 1)
        stage.emit(generation)
        assert old.num_borrowers == 0


@in_event_loop
async def test_only_much_uncached_work_goes_to_a_prefill_engine_and_only_if_one_is_ready():
    async with Stage(prefill_replicas=1, prefill_min_tokens=100) as stage:
        engine = stage.engine()
        await stage.start(tokens=[1] * 200)
        prefill = join(stage.dispatcher, stage.dispatcher._prefills)
        for tokens in [2] * 99, [1] * 250, [3] * 100:
            await stage.start(tokens=tokens)
        assert [one.prefill_engine for one in sent(engine)] == [None, None, None, prefill.address]
        assert (prefill.queued_tokens, prefill.num_borrowers) == (100, 1)
    assert engine.queued_tokens == prefill.queued_tokens == prefill.num_borrowers == 0


@pytest.mark.parametrize("policy", ["fair", "priority"])
@in_event_loop
async def test_a_full_engine_gets_only_a_request_that_may_preempt(policy):
    async with Stage(engine_max_replicas=2, scheduling_policy=policy) as stage:
        stage.engine()
        *placed, waiting = [await stage.start() for _ in range(4)]
        urgent = await stage.start(priority=-1)
        assert all(one.assignment for one in placed)
        assert (waiting.assignment, bool(urgent.assignment)) == (None, policy == "priority")
        assert stage.engine() is waiting.assignment.engine


@in_event_loop
async def test_a_short_prompt_is_not_held_back_by_long_ones():
    async with Stage(engine_max_replicas=2) as stage:
        join(stage.dispatcher, stage.dispatcher._engines)
        first, second, short = [await stage.start(tokens=[5] * size) for size in (1100, 1100, 9)]
        assert (second.assignment, bool(short.assignment)) == (None, True)
        stage.emit(first)
        await asyncio.sleep(0)
        assert second.assignment


@in_event_loop
async def test_the_line_does_not_wait_for_ever_and_says_why():
    async with Stage(engine_max_replicas=2, recovery_timeout_s=0.1) as stage:
        engine = stage.engine()
        *_, waiting = [await stage.start() for _ in range(4)]
        stage.kill(engine)
        stage.dispatcher._hear_of_trouble(Answer({}, {"Engine": Trouble("No GPU.", None)}, True))
        with pytest.raises(Unavailable, match="No GPU"):
            await read_all(waiting)
    assert not stage.dispatcher._line


@in_event_loop
async def test_the_queue_limit_grows_with_the_engines():
    async with Stage(max_queue_length=3) as stage:
        for _ in range(2):
            engine = stage.engine()
            for _ in range(engine.num_slots + 3):
                await stage.start()
            with pytest.raises(QueueFull):
                await stage.start()


@pytest.mark.parametrize("limit", [{"max_queue_length": 48}, {"max_open_choices": 50}])
@in_event_loop
async def test_a_huge_request_fills_the_queue_only_for_other_huge_ones(limit):
    async with Stage(**limit) as stage:
        engine = stage.engine()
        await stage.start(n=500)
        with pytest.raises(QueueFull):
            await stage.start(prompts=10, n=5)
        await stage.start(n=20)
        for _ in range(48):
            await stage.start()
        with pytest.raises(QueueFull):
            await stage.start()
    assert not engine.backlog


@in_event_loop
async def test_a_burst_is_not_blamed_on_a_client_that_is_waiting_for_it():
    async with Stage(max_stream_buffer_bytes=5000) as stage:
        stage.engine()
        generation = await stage.start()
        reading = asyncio.create_task(read_all(generation))
        await asyncio.sleep(0)
        for _ in range(50):
            stage.emit(generation, text="x" * 999)
        stage.emit(generation, finish="length")
        assert len(await reading) == 51


@in_event_loop
async def test_a_request_with_logits_that_are_not_finite_is_not_tried_again():
    async with Stage() as stage:
        stage.engine()
        generation = await stage.start()
        stage.emit(generation, finish="broken")
        with pytest.raises(RetriesExhausted):
            await read_all(generation)


@in_event_loop
async def test_teams_share_the_queue_and_the_engines_by_weight_whoever_came_first():
    heavy, other, light = Team("heavy", 3), Team("other", 1), Team("light", 1)
    async with Stage(engine_replicas=4, max_queue_length=8) as stage:
        engines = [stage.engine() for _ in range(4)]

        async def flood(team):
            admitted = []
            with pytest.raises(QueueFull):  # noqa: PT012
                while True:
                    admitted.append(await stage.start(team=team))
            return admitted

        assert len(await flood(other)) == 40
        assert len(await flood(heavy)) == 30
        assert await flood(other) == []
        given = Counter(message.team for engine in engines for message in sent(engine))
        assert given[heavy] == 6
        assert (await stage.start(team=light)).assignment
