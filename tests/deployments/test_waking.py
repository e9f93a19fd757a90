"""The first request to a model that has never had an engine."""

import asyncio
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest

from deployments.api.app import Api
from deployments.api.replies import writer
from deployments.api.served import ServedModel
from deployments.metrics.ledger import Answer, Trouble
from harness.engine.actors import network, settle
from tests.pipeline import Actors, Pipeline, call

CHAT = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}


@pytest.fixture(scope="module")
def pipeline(small_model):
    return Pipeline(small_model.name, keys={"engine_replicas": 0, "engine_max_replicas": 1})


def client_of_a_slow_wake(pipeline, sdk, fails):
    async def read_in_place(task):
        return pipeline.reading._runner.run(task)

    async def answer(request):
        async with network() as shared:
            actors = Actors(pipeline, shared, pipeline.metrics)
            model = ServedModel(pipeline.setup, actors.dispatcher)
            api = Api([model], SimpleNamespace(run=read_in_place), pipeline.metrics)
            reply = asyncio.create_task(call(api, request.url.path, request.read()))
            await settle()
            await asyncio.sleep(0.1)
            assert actors.dispatcher._demands()["Engine"].requests == 1
            if fails:
                failure = {"Engine": Trouble("too little memory", 1.0)}
                actors.dispatcher._hear_of_trouble(Answer({}, failure, True))
                return await reply
            await actors.start()
            return await actors.answer(reply)

    def handle(request):
        status, headers, body = asyncio.run(answer(request))
        assert body.startswith(b": keep-alive\n\n")
        return httpx2.Response(status, headers=headers, content=body)

    http = httpx2.Client(transport=httpx2.MockTransport(handle))
    if sdk is anthropic:
        return anthropic.Anthropic(base_url="http://127.0.0.1", api_key="none", http_client=http)
    return openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http)


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_a_stream_is_kept_alive_and_then_gets_its_answer_or_the_cause(pipeline, sdk, monkeypatch):
    def stream(fails):
        client = client_of_a_slow_wake(pipeline, sdk, fails)
        route = client.messages if sdk is anthropic else client.chat.completions
        return list(route.create(**CHAT, stream=True))

    monkeypatch.setattr(writer, "_LONGEST_SILENCE_S", 0.01)
    last = stream(fails=False)[-1]
    assert last.type == "message_stop" if sdk is anthropic else last.choices[0].finish_reason
    with pytest.raises(sdk.APIError, match="cannot start: too little memory"):
        stream(fails=True)
