"""The routes that need no engine, called in this process."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from deployments.api.app import Api
from deployments.api.reading.tasks import ModelSetup
from deployments.api.routes import ROUTES
from deployments.api.served import ServedModel
from deployments.config import Config
from engine.snapshot import EngineCapacity
from tests import pipeline

NAMES = ["team/big/model", "short"]


def routes_of(kv_blocks=1000, **settings):
    config = Config(model="m", served_model_name=NAMES, **settings)
    card = SimpleNamespace(
        name=NAMES[0],
        model_id="m",
        max_model_len=4096,
        adapter_shapes={},
        adapters={},
        catalogues={},
    )
    capacity = EngineCapacity(16 * kv_blocks, 1024, kv_blocks) if kv_blocks else None
    setup = ModelSetup(config=config, card=card, encoder=None)
    dispatcher = SimpleNamespace(capacity=capacity, config=config, ready=bool(capacity))
    return Api([ServedModel(setup, dispatcher)], Mock(), Mock())


def call(routes, path, method="GET", key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    answer = asyncio.run(pipeline.call(routes, path, None, headers, method))
    return answer.status, answer.json()


def test_every_name_is_listed_and_can_be_fetched():
    routes = routes_of()
    status, listing = call(routes, "/v1/models")
    assert (status, [model["id"] for model in listing["data"]]) == (200, NAMES)
    assert call(routes, "/v1/models/") == (200, listing)
    for model in listing["data"]:
        assert call(routes, f"/v1/models/{model['id']}") == (200, model)


@pytest.mark.parametrize(("kv_blocks", "context"), [(0, 4096), (10, 160), (1000, 4096)])
def test_the_context_shown_is_the_one_in_force(kv_blocks, context):
    _, listing = call(routes_of(kv_blocks), "/v1/models")
    assert {model["max_model_len"] for model in listing["data"]} == {context}


def test_an_unknown_model_is_a_404_in_openais_shape():
    problem = {"message": "The model `team/big` does not exist.", "type": "NotFoundError"}
    expected = {"error": problem | {"param": "model", "code": 404}}
    assert call(routes_of(), "/v1/models/team/big") == (404, expected)


def test_a_model_is_shown_or_denied_only_with_the_key():
    routes = routes_of(api_key="secret")
    paths = "/v1/models/short", "/v1/models/other"
    assert [call(routes, path)[0] for path in paths] == [401, 401]
    assert [call(routes, path, key="secret")[0] for path in paths] == [200, 404]

    operation = call(routes, "/openapi.json")[1]["paths"]["/v1/models/{id}"]["get"]
    assert operation["security"] == [{"key": []}, {"x-api-key": []}]
    assert operation["parameters"][0]["in"] == "path"


@pytest.mark.parametrize("path", [path for path, route in ROUTES.items() if route.body])
def test_every_post_needs_the_key_and_says_so_in_its_protocols_shape(path):
    status, body = call(routes_of(api_key="secret"), path, "POST", key="wrong")
    kind = "authentication_error" if path.startswith("/v1/messages") else "AuthenticationError"
    assert (status, body["error"]["type"]) == (401, kind)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "secret"}, 200),
        ({"x-api-key": "secret", "Authorization": "Bearer other"}, 200),
        ({"x-api-key": "other", "Authorization": "Bearer secret"}, 200),
        ({"x-api-key": "Bearer secret"}, 401),
        ({"x-api-key": "", "Authorization": "Basic secret"}, 401),
    ],
)
def test_the_key_may_come_in_either_header(headers, status):
    api = routes_of(api_key="secret")
    assert asyncio.run(pipeline.call(api, "/v1/models", None, headers)).status == status


@pytest.mark.parametrize(
    ("method", "path", "status"), [("POST", "/v1/nothing", 404), ("DELETE", "/v1/models/a", 405)]
)
def test_an_unknown_route_is_named(method, path, status):
    found, body = call(routes_of(), path, method)
    assert (found, body["error"]["code"]) == (status, status)
    assert body["error"]["message"].endswith(f"there is no route {method} {path}")
