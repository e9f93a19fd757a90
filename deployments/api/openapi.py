"""The OpenAPI description of the table of routes."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import models_json_schema

from deployments.api.routes import ROUTES, Route

_KEY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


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
