"""The real app, dispatchers, and engine and pool actors in one process, with no Ray."""

import asyncio
import json
from collections import defaultdict
from contextlib import asynccontextmanager
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import anthropic
import httpx2
import openai

from deployments import catalogue_keeper
from deployments.api import catalogues
from deployments.api.app import Api
from deployments.api.reading.tasks import ReadTaskRunner
from deployments.api.served import ServedModel
from deployments.config import Config
from deployments.metrics.catalogue import MetricValues
from deployments.transport.directory import Directory
from deployments.transport.dispatcher import Deployments, Dispatcher
from deployments.transport.endpoint import Identity
from engine.core import Engine
from harness.engine.actors import Handle, PoolActor, SteppedEngineActor, network, settle
from harness.engine.driving import start
from postprocess.table import StreamTable
from postprocess.vocabulary import Vocabulary
from tests.reading import Reading, path_of, setup_of

_addresses = count(1)


class Refusal(Exception):
    """An answer other than 200, or an error event."""

    def __init__(self, status, problem):
        super().__init__(problem["message"])
        self.status, self.param = status, problem.get("param")


class Answer(NamedTuple):
    status: int
    headers: list
    body: bytes

    def json(self):
        return json.loads(self.body)

    def events(self):
        """The name of each, and its data."""
        frames = [
            dict(line.split(": ", 1) for line in frame.split("\n"))
            for frame in self.body.decode().split("\n\n")
            if frame
        ]
        return [(frame.get("event"), frame["data"]) for frame in frames]


class MetricsByModel:
    """Stands in for the `Reporter`."""

    def __init__(self):
        self._by_model = defaultdict(MetricValues)
        self.demand_sources, self.listeners, self.losses = [], [], []
        self.note_loss, self.is_idle = self.losses.append, False
        self.share_orders = {}

    def metrics_of(self, model):
        return self._by_model[model]

    def relay(self, *_):
        pass

    async def trade_orders(self, orders):
        return orders

    def report_now(self):
        pass

    def count(self, model, name, label=""):
        return self._by_model[model].snapshot().counts.get((name, label), 0)


class Stored:
    """Stands in for a reference to the object store."""

    def __init__(self, value):
        self._value = value

    def __await__(self):
        return asyncio.sleep(0, self._value).__await__()


class Pipeline:
    def __init__(self, model, template=None, keys=None, **settings):
        """`keys` are the server's, and `settings` the engine's."""
        config = Config(model=str(model), chat_template=template, **keys or {})
        if not (setup := setup_of(config)).card.embedding:
            setup = setup_of(config.model_copy(update={"max_model_len": 1024}))
            self._start_generating(setup, settings)
        else:
            settings = {"dtype": "float32", "runner": "pooling"} | settings
            self.engine = Engine.start(config.model_copy(update=settings))
            self.table = None
        self.setup, self.metrics = setup, MetricsByModel()
        self.reading = Reading(setup, self.engine.snapshot.capacity)
        # A test may set it, to have the pool fetch so many steps' tokens at once.
        self.steps_per_fetch = 1

    def _start_generating(self, setup, settings):
        card, vocabulary = setup.card, Vocabulary(setup.encoder._backend.to_str())
        token_bytes = vocabulary.for_grammars(card.vocab_size, card.eos_token_ids)
        settings = {"max_model_len": 1024, "num_gpu_blocks_override": 2000} | settings
        settings |= setup.config.model_dump(include={"speculative_config", "max_loras"})
        settings["enable_lora"] = setup.config.takes_adapters
        self.engine = start(setup.config.model, None, token_bytes, **settings)
        self.table = StreamTable(vocabulary)

    def ask(self, **body):
        return self.ask_all([body])[0]

    def ask_all(self, bodies, lose_after=None):
        """Whole replies, or lists of chunks, of the completion routes."""
        answers = self.post_all([(path_of(body), body) for body in bodies], lose_after)
        return [_parsed(*pair) for pair in zip(answers, bodies, strict=True)]

    def post(self, path, body, headers=()):
        return self.post_all([(path, body, headers)])[0]

    def post_all(self, requests, lose_after=None):
        """All arrive before the first step. After so many steps, they lose their engine."""
        return asyncio.run(serve([self], requests, lose_after))

    def in_one_app(self, ask):
        """For requests in turn. `ask` is an async function of `call` without its `api`."""

        async def run():
            async with app_of([self]) as (api, [actors]):
                return await ask(lambda *one: actors.answer(asyncio.create_task(call(api, *one))))

        return asyncio.run(run())

    def client(self, sdk=openai, api_key="none"):
        """The `openai` or the `anthropic` SDK's own."""

        def handle(request):
            answer = self.post(request.url.path, request.read(), request.headers.items())
            return httpx2.Response(answer.status, headers=answer.headers, content=answer.body)

        http = httpx2.Client(transport=httpx2.MockTransport(handle))
        options = {"api_key": api_key, "max_retries": 0, "http_client": http}
        if sdk is anthropic:
            return anthropic.Anthropic(base_url="http://127.0.0.1", **options)
        return openai.OpenAI(base_url="http://127.0.0.1/v1", **options)


class Actors:
    """A pipeline's dispatcher, and the actors that it finds and holds."""

    def __init__(self, pipeline, network, metrics):
        self._pipeline, self._network, self._steps = pipeline, network, 0
        app, self._directory = str(next(_addresses)), Directory()
        pool = Identity(app, "Postprocess", "") if pipeline.table else None
        self._deployments = Deployments(Identity(app, "Engine", ""), pool)
        config = pipeline.setup.config
        self.dispatcher = Dispatcher(config, self._deployments, self._directory, metrics)

    async def start(self):
        if table := self._pipeline.table:
            address = next(_addresses)
            await self._network.add(address, PoolActor(address, table), self._deployments.pool)
        await self.start_engine()

    async def start_engine(self):
        self._address = address = next(_addresses)
        self._actor = SteppedEngineActor(address, self._pipeline.engine)
        await self._network.add(address, self._actor, self._deployments.engines)
        await self._network.skip_until(
            lambda: self.dispatcher.ready and not self.dispatcher._stranded
        )

    async def kill_engine(self):
        address, self._address = self._address, None
        self._network.handles[address].kill()
        self._actor.abandon()
        await settle()

    async def step(self):
        self._actor.turn()
        self._steps += 1
        if not (self._steps % self._pipeline.steps_per_fetch and self._actor.has_work):
            await settle()

    async def answer(self, request):
        """Steps until this task is done, and gives its result."""
        while not request.done():
            await self.step()
        return request.result()

    async def wind_down(self):
        await settle()
        if self._address is None:
            await self.start_engine()
        while self._actor.has_work:
            await self.step()
        stats, table = self._pipeline.engine.snapshot.stats(), self._pipeline.table
        [engine] = self.dispatcher._engines.accepting()
        assert stats["kv_blocks_used"] == stats["waiting"] == engine.open_sequences == 0
        assert not self.dispatcher._request_of
        assert not (table and table.streams)
        self._directory.close()
        await self.dispatcher.close()


@asynccontextmanager
async def app_of(pipelines):
    """The `Api` in front of these pipelines, and the `Actors` of each. All must end empty."""
    metrics, setups = pipelines[0].metrics, [pipeline.setup for pipeline in pipelines]
    runner = pipelines[0].reading._runner
    if len(pipelines) > 1:
        runner = ReadTaskRunner(setups, lambda field: None)

    async def read_in_place(task):
        return runner.run(task)

    async with network() as shared:
        actors = [Actors(pipeline, shared, metrics) for pipeline in pipelines]
        for one in actors:
            await one.start()
        models = list(map(ServedModel, setups, (one.dispatcher for one in actors)))
        async with _following([one for model in models for one in model.catalogues.values()]):
            yield Api(models, SimpleNamespace(run=read_in_place), metrics), actors
        for one in actors:
            await one.wind_down()


@asynccontextmanager
async def _following(followers):
    keeper = Handle(catalogue_keeper.CatalogueKeeper())
    with (
        patch.object(catalogues, "find_keeper", lambda _: keeper),
        patch.object(catalogue_keeper, "ray", SimpleNamespace(put=Stored)),
    ):
        for follower in followers:
            await follower.start("app")
        yield
        for follower in followers:
            await follower.close()


async def call(api, path, body=None, headers=(), method=None):
    """A body that is not bytes is sent as JSON. Without one, it is a GET."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    path, _, query = path.partition("?")
    scope = {
        "type": "http",
        "method": method or ("GET" if body is None else "POST"),
        "path": path,
        "query_string": query.encode(),
        "headers": [
            (name.lower().encode(), value.encode()) for name, value in dict(headers).items()
        ],
    }
    messages = []

    async def receive():
        return {"type": "http.request", "body": data}

    async def send(message):
        messages.append(message)

    await api.app(scope, receive, send)
    start, *parts = messages
    return Answer(start["status"], start["headers"], b"".join(part["body"] for part in parts))


async def serve(pipelines, requests, lose_after=None):
    async with app_of(pipelines) as (api, actors):
        calls = [asyncio.create_task(call(api, *request)) for request in requests]
        await settle()
        for step in count():
            if all(one.done() for one in calls):
                break
            for one in actors:
                if step == lose_after:
                    await one.kill_engine()
                    await one.start_engine()
                await one.step()
    return [one.result() for one in calls]


def _parsed(answer, body):
    if answer.status != 200:
        raise Refusal(answer.status, answer.json()["error"])
    if not body.get("stream"):
        return answer.json()
    *chunks, done = (data for _, data in answer.events())
    assert done == "[DONE]"
    chunks = list(map(json.loads, chunks))
    if problem := chunks[-1].get("error"):
        raise Refusal(problem["code"], problem)
    return chunks
