"""The answers of the GET routes, among them the OpenAPI description of the table of routes."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema

from deployments.api.admission import OpenRequests
from deployments.api.errors import json_response, unknown_model
from deployments.api.keys import Keys
from deployments.api.protocols.catalogues import CatalogueStates
from deployments.api.reading.tasks import fingerprint
from deployments.api.routes import ROUTES, Route
from deployments.api.served import ServedModel
from deployments.api.status import status_for
from deployments.metrics.catalogue import OF_KEYS
from deployments.metrics.exposition import render
from deployments.metrics.reporter import Reporter
from preprocess.errors import RequestError

_KEY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILE_HEADERS = {
    # A page holds a key and shows what users wrote. So it may load only its own files, call only
    # this server, and turn no string into HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Pages:
    def __init__(
        self,
        models: Sequence[ServedModel],
        open_requests: OpenRequests,
        reporter: Reporter,
        keys: Keys,
    ) -> None:
        self._models = models
        self._by_name = {name: model for model in models for name in model.config.model_names}
        self._open_requests = open_requests
        self._reporter = reporter
        self._keys = keys
        self._files = {file.name: file for file in _STATIC.iterdir() if file.suffix in _MEDIA_TYPES}
        self._started = int(time.time())

    async def models(self, http: Request) -> Response:
        described = [self._describe(*named) for named in (await self._open_to(http)).items()]
        return json_response({"object": "list", "data": described})

    async def catalogues(self, http: Request) -> Response:
        models = (one for one in self._models if http.state.key.may_use(*one.config.model_names))
        states = [state for model in models for state in model.catalogue_states()]
        return json_response(CatalogueStates(data=states).model_dump())

    async def model(self, http: Request) -> Response:
        if not (name := http.path_params["id"]):  # The list's path may end with a slash.
            return await self.models(http)
        if (model := (await self._open_to(http)).get(name)) is None:
            raise unknown_model(name)
        described = self._describe(name, model)
        # An adapter's takes reading its files, which the list cannot do for all of them.
        if name not in self._by_name:
            with suppress(RequestError):
                adapter = await model.adapters.find(name)
                described["fingerprint"] = fingerprint(*_weights_in_use(model), adapter.digest)
        return json_response(described)

    async def health(self, http: Request) -> Response:
        """One model is enough, or a load balancer would drop them all when one of them fails."""
        name = http.query_params.get("model")
        asked_about = self._named(name).versions if name else self._models
        is_ready = any(model.dispatcher.can_answer for model in asked_about)
        return Response(status_code=200 if is_ready and not self._open_requests.stopping else 503)

    async def metrics(self, http: Request) -> Response:
        if (totals := await self._reporter.totals()) is None:
            raise RequestError("The metrics are not ready. Try again shortly.", status=503)
        if not self._has_admin_key(http):
            totals = {key: value for key, value in totals.items() if key[1][0] not in OF_KEYS}
        names = list(dict.fromkeys(model.card.name for model in self._models))
        shares = {one.config.label: one.share for one in self._models if one.config.model_version}
        return Response(render(totals, names, shares), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(self, http: Request) -> Response:
        if (overview := await self._reporter.overview()) is None:
            raise RequestError("The ledger, which keeps the figures, does not answer.", status=503)
        status = status_for(http.state.key, overview, self._models)
        answer = json_response(status | {"is_stopping": self._open_requests.stopping})
        answer.headers["Cache-Control"] = "no-store"
        return answer

    async def version(self, _: Request) -> Response:
        return json_response({"version": version("rayloom")})

    async def openapi(self, _: Request) -> Response:
        return json_response(self._description)

    async def docs(self, _: Request) -> Response:
        return self._file("docs.html")

    async def home(self, _: Request) -> Response:
        return self._file("index.html")

    async def static(self, http: Request) -> Response:
        return self._file(http.path_params["id"])

    def _file(self, name: str) -> Response:
        if (file := self._files.get(name)) is None:
            raise RequestError("The pages have no such file.", status=404)
        return Response(file.read_bytes(), 200, _FILE_HEADERS, _MEDIA_TYPES[file.suffix])

    def _has_admin_key(self, http: Request) -> bool:
        """For a route that also answers without one."""
        with suppress(RequestError):
            return self._keys.check(http.headers).is_admin
        return False

    @cached_property
    def _description(self) -> dict[str, Any]:
        return describe(version("rayloom"), needs_key=self._keys.are_needed)

    def _named(self, name: str) -> ServedModel:
        if name not in self._by_name:
            raise unknown_model(name)
        return self._by_name[name]

    async def _open_to(self, http: Request) -> dict[str, ServedModel]:
        """The models and the adapters that its key may use."""
        may_use, named = http.state.key.may_use, self._by_name.items()
        by_name = {name: model for name, model in named if may_use(*model.config.model_names)}
        for model in self._models:
            await model.adapters.refresh()
            adapters, taken = filter(may_use, model.adapters.names), self._by_name | by_name
            by_name |= {name: model for name in adapters if name not in taken}
        return by_name

    def _describe(self, name: str, model: ServedModel) -> dict[str, Any]:
        is_adapter, versions = name not in self._by_name, model.versions
        if not is_adapter:
            model = max(versions, key=lambda one: one.share)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "rayloom",
            "root": model.adapters.path_of(name) if is_adapter else model.config.model,
            "parent": model.card.name if is_adapter else None,
            "max_model_len": min(one.max_model_len for one in _in_use(model)),
            "permission": [],
            "fingerprint": None if is_adapter else fingerprint(*_weights_in_use(model)),
            "versions": [
                {
                    "id": one.version,
                    "root": one.config.model,
                    "share": one.share,
                    "ready": one.dispatcher.ready,
                }
                for one in versions
            ],
        }


def _in_use(model: ServedModel) -> Sequence[ServedModel]:
    return [one for one in model.versions if one.share] or model.versions


def _weights_in_use(model: ServedModel) -> list[str]:
    return [one.card.model_id for one in _in_use(model)]


def describe(version: str, needs_key: bool) -> dict[str, Any]:
    shapes: list[Any] = [
        (shape, "validation")
        for route in ROUTES.values()
        for shape in (route.body, route.chat_body, route.answer, route.errors.schema)
        if isinstance(shape, type)
    ]
    found, definitions = models_json_schema(shapes, ref_template="#/components/schemas/{model}")
    references = {shape: reference for (shape, _), reference in found.items()}
    paths = {
        path.replace(":path", ""): {route.method.lower(): _operation(route, references, needs_key)}
        for path, route in ROUTES.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Rayloom", "version": version},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": _KEY_SCHEMES},
    }


def _operation(route: Route, references: Mapping[Any, Any], needs_key: bool) -> dict[str, Any]:
    def content(*shapes: Any) -> dict[str, Any]:
        if not (forms := [references[shape] for shape in shapes if isinstance(shape, type)]):
            return {media_type: {} for media_type in shapes if media_type}
        return {"application/json": {"schema": forms[0] if len(forms) == 1 else {"anyOf": forms}}}

    answer = content(route.answer)
    if route.body and "stream" in route.body.model_fields:
        answer["text/event-stream"] = {}
    failure = content(route.errors.schema) if route.answer else {}
    operation: dict[str, Any] = {
        "summary": route.summary,
        "responses": {
            "200": {"description": "The answer", "content": answer},
            "default": {"description": "An error", "content": failure},
        },
    }
    if "{id" in route.path:
        name = {"type": "string", "minLength": 1}
        operation["parameters"] = [{"name": "id", "in": "path", "required": True, "schema": name}]
    if route.body:
        body = content(route.body, route.chat_body)
        operation["requestBody"] = {"required": True, "content": body}
    if needs_key and route.needs_key:
        operation["security"] = [{scheme: []} for scheme in _KEY_SCHEMES]
    return operation
